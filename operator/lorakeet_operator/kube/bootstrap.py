"""Generates credentials into the chart's empty Secret, so that no render holds a random value."""
# MERGED Overrides in the chart's empty ConfigMap, which an upgrade leaves as it is.

import asyncio
import base64
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable

from lorakeet_core.errors import SetupError, Unreachable
from lorakeet_core.storage.state_files import dump_state, parse_state
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_core.types import Json
from lorakeet_operator.kube.client import Api, ApiRefusal, ResourceKind
from lorakeet_operator.overrides import SavedOverrides

SECRETS = ResourceKind("", "v1", "secrets")
TOKEN_KEY = "token"
REDIS_PASSWORD_KEY = "redis-password"
ADMIN_TOKEN_KEY = "admin-token"
RETRY_SECONDS = 1.0
# A forced upgrade empties the Secret and starts a new operator, while the other pods go on with the
# old values. So a running operator puts them back quickly, and a new one gives it time to.
CHECK_SECONDS = 2.0
PATIENCE_SECONDS = 15.0

log = logging.getLogger(__name__)

CONFIG_MAPS = ResourceKind("", "v1", "configmaps")
KEY = "overrides.json"


class GeneratedSecret:
    def __init__(self, api: Api, namespace: str, name: str, keys: Iterable[str]) -> None:
        self.values = {key: secrets.token_hex(32) for key in keys}
        self._api = api
        self._path = SECRETS.path(namespace, name)
        self._outage = OutageLog(log, f"filling in the Secret {name}")

    async def adopt(self, has_predecessor: Callable[[], Awaitable[bool]]) -> None:
        """Take the values that it has, and give it those that it lacks."""
        started = time.monotonic()
        while True:
            try:
                is_patient = time.monotonic() - started < PATIENCE_SECONDS
                data = await self._read(fill_in=not (is_patient and await has_predecessor()))
                self._outage.ends()
                if all(data.get(key) for key in self.values):
                    break
            except Unreachable as error:
                self._complain(error)
            await asyncio.sleep(RETRY_SECONDS)
        self.values = {key: base64.b64decode(data[key]).decode().strip() for key in self.values}

    async def keep_filled(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                await self._read(fill_in=True)
                self._outage.ends()
            except Unreachable as error:
                self._complain(error)

    async def _read(self, *, fill_in: bool) -> dict[str, str]:
        secret = await self._api.call("GET", self._path)
        data: dict[str, str] = secret.get("data") or {}
        if fill_in and (missing := [key for key in self.values if not data.get(key)]):
            data |= {key: base64.b64encode(self.values[key].encode()).decode() for key in missing}
            await self._api.call("PUT", self._path, secret | {"data": data})
            log.info("the Secret lacked %s, and now has this process's", " and ".join(missing))
        return data

    def _complain(self, error: Unreachable) -> None:
        # On a conflict, another replica has just filled it in.
        if not (isinstance(error, ApiRefusal) and error.status == 409):
            self._outage.begins(error)


class OverrideMap:
    def __init__(self, api: Api, namespace: str, name: str | None) -> None:
        self._api = api
        self._namespace = namespace
        self._name = name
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
