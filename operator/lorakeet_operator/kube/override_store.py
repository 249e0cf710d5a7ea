"""Stores overrides and purges in the chart's empty ConfigMap, which an upgrade leaves as it is."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from lorakeet_core.errors import SetupError
from lorakeet_core.storage.state_files import dump_state, parse_state
from lorakeet_core.types import Json
from lorakeet_operator.kube.client import CONFIG_MAPS, Api, ApiError

T = TypeVar("T")


@dataclass
class ConfigMapEntry(Generic[T]):
    """Stores state under one key. A write fails if the ConfigMap has changed since it was read."""

    api: Api
    namespace: str
    name: str | None
    key: str
    kind: type[T]
    _last_read: Json = field(default_factory=dict)

    async def read(self) -> T:
        if self.name is None:
            return self.kind()
        self._last_read = await self._call("GET")
        if not (text := (self._last_read.get("data") or {}).get(self.key)):
            return self.kind()
        return parse_state(text.encode(), self.kind, f"{self.key} of the ConfigMap {self.name}")

    async def write(self, saved: T) -> None:
        data = (self._last_read.get("data") or {}) | {self.key: dump_state(saved).decode()}
        self._last_read = await self._call("PUT", self._last_read | {"data": data})

    async def _call(self, method: str, body: Json | None = None) -> Json:
        if self.name is None:
            raise SetupError("the operator has no ConfigMap for them: give it --overrides")
        try:
            return await self.api.call(method, CONFIG_MAPS.path(self.namespace, self.name), body)
        except ApiError as error:
            if error.status in (403, 404):
                raise SetupError(f"the ConfigMap {self.name} cannot be used: {error}") from None
            raise
