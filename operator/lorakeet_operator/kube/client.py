"""Calls to the API server, in plain JSON. Each has a time limit, and fails with our own error."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, ApiException, Configuration

from lorakeet_core.errors import SetupError, Unreachable
from lorakeet_core.types import Json

CALL_SECONDS = 10.0
PAGE_SIZE = 500


@dataclass(frozen=True)
class ResourceKind:
    group: str
    version: str
    plural: str

    def path(self, namespace: str | None = None, *rest: str) -> str:
        root = f"/apis/{self.group}/{self.version}" if self.group else f"/api/{self.version}"
        scope = ("namespaces", namespace) if namespace else ()
        return "/".join((root, *scope, self.plural, *rest))


class ApiRefusal(Unreachable):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the API server answered {status}: {message}")
        self.status = status


async def load_credentials() -> Configuration:
    """The pod's ServiceAccount, or else the kubeconfig."""
    configuration = Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
        else:
            await config.load_kube_config(
                os.environ.get("KUBECONFIG"), client_configuration=configuration
            )
    except (config.ConfigException, OSError) as error:
        raise SetupError(f"no credentials for Kubernetes: {error}") from None
    return configuration


class Api:
    def __init__(self, credentials: Configuration) -> None:
        self._client = ApiClient(credentials)
        self._client.user_agent = "lorakeet-operator"

    async def aclose(self) -> None:
        await self._client.close()

    async def call(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: Mapping[str, str] | None = None,
        seconds: float = CALL_SECONDS,
    ) -> Json:
        try:
            request = await self._client.param_serialize(
                method,
                path,
                query_params=dict(query or {}),
                header_params={"Accept": "application/json"},
                body=body,
                auth_settings=["BearerToken"],
            )
            timeout = aiohttp.ClientTimeout(total=seconds)
            response = await self._client.call_api(*request, _request_timeout=timeout)
            content = await response.read()
        except (aiohttp.ClientError, ApiException, OSError) as error:
            raise Unreachable(f"the API server: {str(error) or 'no answer'}") from None
        try:
            answer: Json = json.loads(content)
        except ValueError:
            raise ApiRefusal(response.status, "not JSON") from None
        if response.status >= 300:
            raise ApiRefusal(response.status, answer.get("message", ""))
        return answer

    async def get(self, path: str) -> Json | None:
        try:
            return await self.call("GET", path)
        except ApiRefusal as refusal:
            if refusal.status == 404:
                return None
            raise
