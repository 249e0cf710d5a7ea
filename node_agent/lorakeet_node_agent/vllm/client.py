"""vLLM's HTTP routes."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from lorakeet_core.errors import LorakeetError, Unreachable

Json = dict[str, Any]
CALL_SECONDS = 10.0
# Below the 5 s after which vLLM closes an idle connection.
_KEEP_ALIVE_SECONDS = 2.0
_MESSAGE_CHARACTERS = 500
_DATA = b"data: "


class Refusal(LorakeetError):
    """vLLM's answer to a call that it did not carry out."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status = status
        try:
            message, self.has_route = json.loads(body)["error"]["message"], True
        except (ValueError, KeyError, TypeError):
            message, self.has_route = body.decode(errors="replace"), status not in (404, 405)
        super().__init__(" ".join(str(message).split())[:_MESSAGE_CHARACTERS] or str(status))


class VllmClient:
    """Each call raises Refusal or Unreachable."""

    def __init__(self, url: str) -> None:
        self.url = url
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        self._session = aiohttp.ClientSession(connector=connector)

    async def aclose(self) -> None:
        await self._session.close()

    async def text(self, path: str) -> str:
        async with self._call("GET", path, None, CALL_SECONDS) as response:
            return await response.text(errors="replace")

    async def json(self, path: str) -> Any:
        return json.loads(await self.text(path))

    async def load(self, name: str, folder: Path) -> None:
        await self._post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    async def unload(self, name: str) -> None:
        await self._post("/v1/unload_lora_adapter", {"lora_name": name})

    async def complete(self, body: Json) -> AsyncGenerator[Json, None]:
        """The events of a streamed reply. Closing the generator aborts it."""
        async with self._call("POST", "/v1/completions", body, None) as response:
            rest = b""
            # Not by aiohttp's lines, which are shorter than the event that repeats the prompt.
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(_DATA + b"{"):
                        event = json.loads(data := line[len(_DATA) :])
                        if error := event.get("error"):
                            raise Refusal(error.get("code") or 500, data)
                        yield event

    async def _post(self, path: str, body: Json) -> None:
        async with self._call("POST", path, body, None) as response:
            await response.read()

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, body: Json | None, seconds: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async def send() -> aiohttp.ClientResponse:
            patience = aiohttp.ClientTimeout(total=seconds)
            return await self._session.request(
                method, self.url + path, json=body, timeout=patience, allow_redirects=False
            )

        try:
            try:
                response = await send()
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                response = await send()  # It may have closed an idle connection just then.
            async with response:
                if response.status >= 300:
                    raise Refusal(response.status, await response.read())
                yield response
        except TimeoutError as error:
            raise Unreachable(f"it does not answer within {seconds:g} s") from error
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(f"no connection can be made: {error.strerror}") from error
        except aiohttp.ClientError as error:
            raise Unreachable("the connection broke") from error
