"""Reads a router's admin port."""

import os
import ssl
from functools import cached_property
from typing import Any
from urllib.parse import quote

import httpx

from lorakeet_cli.services.environment import ADMIN_TOKEN, READ_TOKEN, admin_token, read_token
from lorakeet_core.errors import NotFound, SetupError
from lorakeet_core.names import LOOPBACK, http_url
from lorakeet_core.types import Json

API_KEY = "LORAKEET_API_KEY"


class AdminPort:
    def __init__(self, port: int) -> None:
        self._url = http_url(LOOPBACK, port)
        token = admin_token() or read_token() or _api_key()
        headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}
        # The port speaks plain HTTP. By default httpx would read every root certificate even so.
        no_roots = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._http = httpx.Client(headers=headers, timeout=10, trust_env=False, verify=no_roots)

    def close(self) -> None:
        self._http.close()

    @cached_property
    def tenant(self) -> str | None:
        """The tenant whose view this is, if an API key opened it."""
        return self._get("viewer")[1].get("tenant")

    def state(self) -> Json:
        state = self._get("state")[1]
        if "adapters" not in state:
            raise SetupError(f"{self._url} is not Lorakeet's admin port: see --admin-port")
        return state

    def get(self, route: str, name: str | None = None, **query: object) -> Json:
        # Dots are escaped too, or the client would resolve `..` as a path.
        path = route if name is None else f"{route}/{quote(name, safe='').replace('.', '%2E')}"
        status, answer = self._get(path, **query)
        if status == httpx.codes.OK and answer:
            return answer
        if message := refusal_in(answer):
            raise NotFound(message)
        self.state()  # This raises a better error if the port is not Lorakeet's.
        raise SetupError(f"the router at {self._url} answered /admin/{route} with status {status}")

    def _get(self, path: str, **query: Any) -> tuple[int, Json]:
        return self.call("GET", path, params=query)

    def call(self, method: str, path: str, **options: Any) -> tuple[int, Json]:
        """Return the status and the answer, even of a refusal."""
        try:
            response = self._http.request(method, f"{self._url}/admin/{path}", **options)
            if response.status_code == httpx.codes.UNAUTHORIZED:
                raise SetupError(
                    f"{self._url} needs a token or key that it knows: "
                    f"set {ADMIN_TOKEN}, {READ_TOKEN} or {API_KEY}"
                )
            answer = response.json()
        except httpx.InvalidURL:
            raise NotFound("that name is too long") from None
        except httpx.HTTPError:
            raise SetupError(f"nothing answers at {self._url}: is `lorakeet up` running?") from None
        except ValueError:
            answer = None
        return response.status_code, answer if isinstance(answer, dict) else {}


def refusal_in(answer: Json) -> str:
    """Return the router's reason for refusing a call, or "" if it gave none or lacks the route."""
    error = answer.get("error")
    message = str(error.get("message", "")) if isinstance(error, dict) else ""
    return "" if message.startswith("Not Found") else message


def _api_key() -> str:
    if not (key := os.environ.get(API_KEY, "").strip()).isprintable():
        raise SetupError(f"{API_KEY} should be one line of text")
    return key
