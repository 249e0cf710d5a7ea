"""Generates credentials into the chart's empty Secrets, so that no render holds a random value."""

import asyncio
import base64
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from lorakeet_core.errors import Unreachable
from lorakeet_core.protocol.auth import TOKEN_KEY, ClusterToken
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_core.transport.tls import Tls
from lorakeet_core.types import Json
from lorakeet_operator.kube.certificates import Entries, next_authority, next_certificate
from lorakeet_operator.kube.client import RETRY_SECONDS, SECRETS, Api, has_status

REDIS_PASSWORD_KEY = "redis-password"
ADMIN_TOKEN_KEY = "admin-token"
READ_TOKEN_KEY = "read-token"
# A forced upgrade empties the Secrets and starts a new operator, while the other pods go on with
# the old values. So a running operator puts them back quickly, and a new one gives it time to.
CHECK_SECONDS = 2.0
PREDECESSOR_WAIT_SECONDS = 15.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TlsSecrets:
    certificate: str
    authority: str
    """No pod mounts this Secret, so the CA's key reaches no node."""


class _Secret:
    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self.name = name
        self._api = api
        self._path = SECRETS.path(namespace, name)
        self._body: Json = {}
        self._entries: Entries = {}

    async def read(self) -> Entries:
        self._body = await self._api.call("GET", self._path)
        data = self._body.get("data") or {}
        self._entries = {key: base64.b64decode(text) for key, text in data.items() if text}
        return self._entries

    async def write(self, entries: Entries) -> None:
        """Store the entries if they are new. This fails if another has written since `read`."""
        if entries != self._entries:
            data = {key: base64.b64encode(value).decode() for key, value in entries.items()}
            await self._api.call("PUT", self._path, self._body | {"data": data})
            changed = [key for key, value in entries.items() if value != self._entries.get(key)]
            log.info("wrote %s to the Secret %s", ", ".join(changed), self.name)


class KeptSecret:
    """A Secret that every operator keeps filled. The API server settles their races."""

    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self.entries: Entries = {}
        self._secret = _Secret(api, namespace, name)
        self._outage = OutageLog(log, f"filling in the Secret {name}")

    async def adopt(self, has_predecessor: Callable[[], Awaitable[bool]], started: float) -> None:
        """Take the values that the Secret has, and give it those that it lacks."""
        while not self.entries:
            try:
                may_wait = time.monotonic() - started < PREDECESSOR_WAIT_SECONDS
                await self._update(may_be_refilled=may_wait and await has_predecessor())
            except Unreachable as error:
                self._log_failure(error)
            if not self.entries:
                await asyncio.sleep(RETRY_SECONDS)

    async def keep_filled(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                await self._update(may_be_refilled=False)
            except Unreachable as error:
                self._log_failure(error)

    async def _complete(self, entries: Entries) -> Entries:
        raise NotImplementedError

    def _use(self, entries: Entries) -> None:
        raise NotImplementedError

    async def _update(self, *, may_be_refilled: bool) -> None:
        found = await self._secret.read()
        if may_be_refilled and not found:
            return
        entries = await self._complete(found or self.entries)
        await self._secret.write(entries)
        if entries != self.entries:
            self._use(entries)
        self.entries = entries
        self._outage.ends()

    def _log_failure(self, error: Unreachable) -> None:
        # A conflict means that another replica has just filled the Secret in.
        if not has_status(error, 409):
            self._outage.begins(error)


class GeneratedSecret(KeptSecret):
    """The tokens and the password that an installation's services share."""

    def __init__(
        self, api: Api, namespace: str, name: str, keys: Iterable[str], token: ClusterToken
    ) -> None:
        super().__init__(api, namespace, name)
        self._keys = tuple(keys)
        self._token = token

    @property
    def values(self) -> Mapping[str, str]:
        return {key: self.entries[key].decode().strip() for key in self._keys}

    async def _complete(self, entries: Entries) -> Entries:
        own = {key: self.entries.get(key) or secrets.token_hex(32).encode() for key in self._keys}
        return {**own, **entries}

    def _use(self, entries: Entries) -> None:
        if TOKEN_KEY in self._keys:
            self._token.load(entries)


class GeneratedCertificate(KeptSecret):
    """The pods' certificate. If the CA's Secret is emptied, a new CA takes over by steps."""

    def __init__(self, api: Api, namespace: str, names: TlsSecrets, tls: Tls) -> None:
        super().__init__(api, namespace, names.certificate)
        self._authority = _Secret(api, namespace, names.authority)
        self._tls = tls

    async def _complete(self, entries: Entries) -> Entries:
        now = datetime.now(UTC)
        authority = next_authority(await self._authority.read(), now)
        await self._authority.write(authority)
        assert self._tls.name
        return next_certificate(entries, authority, self._tls.name, now)

    def _use(self, entries: Entries) -> None:
        self._tls.load(entries)
