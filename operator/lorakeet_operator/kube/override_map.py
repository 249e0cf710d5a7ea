"""Overrides in the chart's empty ConfigMap, which an upgrade leaves as it is."""

from lorakeet_core.errors import SetupError
from lorakeet_core.state_files import dump_state, parse_state
from lorakeet_operator.kube.api import Api, ApiRefusal, Json, Kind
from lorakeet_operator.override_keeper import SavedOverrides

CONFIG_MAPS = Kind("", "v1", "configmaps")
KEY = "overrides.json"


class OverrideMap:
    def __init__(self, api: Api, namespace: str, name: str | None) -> None:
        self._api, self._namespace, self._name = api, namespace, name
        self._last_read: Json = {}

    async def read(self) -> SavedOverrides:
        if self._name is None:
            return SavedOverrides()
        self._last_read = await self._call("GET")
        if not (text := (self._last_read.get("data") or {}).get(KEY)):
            return SavedOverrides()
        return parse_state(text.encode(), SavedOverrides, f"{KEY} of the ConfigMap {self._name}")

    async def write(self, saved: SavedOverrides) -> None:
        """Refused if the ConfigMap has changed since it was read."""
        data = (self._last_read.get("data") or {}) | {KEY: dump_state(saved).decode()}
        self._last_read = await self._call("PUT", self._last_read | {"data": data})

    async def _call(self, method: str, body: Json | None = None) -> Json:
        if self._name is None:
            raise SetupError("the operator has no ConfigMap for them: give it --overrides")
        try:
            return await self._api.call(method, CONFIG_MAPS.path(self._namespace, self._name), body)
        except ApiRefusal as refusal:
            if refusal.status in (403, 404):
                raise SetupError(f"the ConfigMap {self._name} cannot be used: {refusal}") from None
            raise
