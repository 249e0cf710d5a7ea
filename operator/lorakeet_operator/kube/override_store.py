"""Stores the overrides in the chart's empty ConfigMap, which an upgrade leaves as it is."""

from dataclasses import dataclass, field

from lorakeet_core.errors import SetupError
from lorakeet_core.storage.state_files import dump_state, parse_state
from lorakeet_core.types import Json
from lorakeet_operator.kube.client import CONFIG_MAPS, Api, ApiError
from lorakeet_operator.overrides import SavedOverrides

KEY = "overrides.json"


@dataclass
class OverrideConfigMap:
    """An `OverrideStore` whose writes fail if the ConfigMap has changed since it was read."""

    api: Api
    namespace: str
    name: str | None
    _last_read: Json = field(default_factory=dict)

    async def read(self) -> SavedOverrides:
        if self.name is None:
            return SavedOverrides()
        self._last_read = await self._call("GET")
        if not (text := (self._last_read.get("data") or {}).get(KEY)):
            return SavedOverrides()
        return parse_state(text.encode(), SavedOverrides, f"{KEY} of the ConfigMap {self.name}")

    async def write(self, saved: SavedOverrides) -> None:
        data = (self._last_read.get("data") or {}) | {KEY: dump_state(saved).decode()}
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
