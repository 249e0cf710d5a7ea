"""Calls to the API server, in plain JSON. Each has a time limit, and fails with Unreachable."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, ApiException, Configuration

from lorakeet_core.errors import SetupError, Unreachable
from lorakeet_core.protocol.adapter import GROUP, VERSION
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_core.types import Json

CALL_SECONDS = 10.0
RETRY_SECONDS = 1.0
API_VERSION = f"{GROUP}/{VERSION}"

T = TypeVar("T")


class ResourceKind(NamedTuple):
    group: str
    version: str
    plural: str

    def path(self, namespace: str | None = None, *rest: str) -> str:
        root = f"/apis/{self.group}/{self.version}" if self.group else f"/api/{self.version}"
        scope = ("namespaces", namespace) if namespace else ()
        return "/".join((root, *scope, self.plural, *rest))


ADAPTERS = ResourceKind(GROUP, VERSION, "adapters")
CONFIG_MAPS = ResourceKind("", "v1", "configmaps")
CRDS = ResourceKind("apiextensions.k8s.io", "v1", "customresourcedefinitions")
EVENTS = ResourceKind("", "v1", "events")
LEASES = ResourceKind("coordination.k8s.io", "v1", "leases")
NODES = ResourceKind("", "v1", "nodes")
PODS = ResourceKind("", "v1", "pods")
SECRETS = ResourceKind("", "v1", "secrets")


class ApiError(Unreachable):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the API server answered {status}: {message}")
        self.status = status


def has_status(error: Unreachable, *statuses: int) -> bool:
    return isinstance(error, ApiError) and error.status in statuses


async def retry(call: Callable[[], Awaitable[T]], outage: OutageLog) -> T:
    """Repeat a call to the API server at a steady rate until it succeeds."""
    while True:
        try:
            result = await call()
        except Unreachable as error:
            outage.begins(error)
            await asyncio.sleep(RETRY_SECONDS)
        else:
            outage.ends()
            return result


async def load_credentials() -> Configuration:
    """Return the credentials of the pod's ServiceAccount, or else those of the kubeconfig."""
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
        answer: Json = await self.call_for(dict, method, path, body, query, seconds)
        return answer

    async def call_for(
        self,
        kind: type[T],
        method: str,
        path: str,
        body: Json | None = None,
        query: Mapping[str, str] | None = None,
        seconds: float = CALL_SECONDS,
        accept: str = "application/json",
    ) -> T:
        """Make a call, and decode only what `kind` has of its answer."""
        try:
            request = await self._client.param_serialize(
                method,
                path,
                query_params=dict(query or {}),
                header_params={"Accept": accept},
                body=body,
                auth_settings=["BearerToken"],
            )
            timeout = aiohttp.ClientTimeout(total=seconds)
            response = await self._client.call_api(*request, _request_timeout=timeout)
            content = await response.read()
        except (aiohttp.ClientError, ApiException, OSError) as error:
            raise Unreachable(f"the API server: {str(error) or 'no answer'}") from None
        try:
            if response.status < 300:
                return msgspec.json.decode(content, type=kind)
            refusal = msgspec.json.decode(content, type=dict)
        except msgspec.DecodeError:
            raise ApiError(response.status, "not JSON") from None
        raise ApiError(response.status, refusal.get("message", ""))

    async def get(self, path: str) -> Json | None:
        """Return the object at the path, or None if it does not exist."""
        try:
            return await self.call("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise
