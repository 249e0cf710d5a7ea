"""Generates credentials into the chart's empty Secret, so that no render holds a random value."""

import asyncio
import base64
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable

from lorakeet_core.errors import Unreachable
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_operator.kube.client import RETRY_SECONDS, SECRETS, Api, has_status

TOKEN_KEY = "token"
REDIS_PASSWORD_KEY = "redis-password"
ADMIN_TOKEN_KEY = "admin-token"
READ_TOKEN_KEY = "read-token"
# A forced upgrade empties the Secret and starts a new operator, while the other pods go on with the
# old values. So a running operator puts them back quickly, and a new one gives it time to.
CHECK_SECONDS = 2.0
PREDECESSOR_WAIT_SECONDS = 15.0

log = logging.getLogger(__name__)


class GeneratedSecret:
    """The credentials that an installation's services share, and the Secret that holds them."""

    def __init__(self, api: Api, namespace: str, name: str, keys: Iterable[str]) -> None:
        self.values = {key: secrets.token_hex(32) for key in keys}
        self._api = api
        self._path = SECRETS.path(namespace, name)
        self._outage = OutageLog(log, f"filling in the Secret {name}")

    async def adopt(self, has_predecessor: Callable[[], Awaitable[bool]]) -> None:
        """Take the values that the Secret has, and give it those that it lacks."""
        started = time.monotonic()
        while True:
            try:
                may_wait = time.monotonic() - started < PREDECESSOR_WAIT_SECONDS
                data = await self._read(fill_in=not (may_wait and await has_predecessor()))
                if all(data.get(key) for key in self.values):
                    break
            except Unreachable as error:
                self._log_failure(error)
            await asyncio.sleep(RETRY_SECONDS)
        self.values = {key: base64.b64decode(data[key]).decode().strip() for key in self.values}

    async def keep_filled(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                await self._read(fill_in=True)
            except Unreachable as error:
                self._log_failure(error)

    async def _read(self, *, fill_in: bool) -> dict[str, str]:
        secret = await self._api.call("GET", self._path)
        data: dict[str, str] = secret.get("data") or {}
        if fill_in and (missing := [key for key in self.values if not data.get(key)]):
            data |= {key: base64.b64encode(self.values[key].encode()).decode() for key in missing}
            await self._api.call("PUT", self._path, secret | {"data": data})
            log.info("the Secret lacked %s, and now has this process's", " and ".join(missing))
        self._outage.ends()
        return data

    def _log_failure(self, error: Unreachable) -> None:
        # A conflict means that another replica has just filled the Secret in.
        if not has_status(error, 409):
            self._outage.begins(error)
