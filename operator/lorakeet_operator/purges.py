"""The record of purges, and the expiry of tenants that have no key. Both count only once saved."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Protocol

from lorakeet_core.errors import SetupError, Unreachable
from lorakeet_core.protocol.purges import Purges
from lorakeet_core.telemetry.logs import OutageLog

KEYLESS_SECONDS = 24 * 3600.0
# Every desired state carries the purges. With the longest names, both fit a ConfigMap's 1 MiB.
MAX_PURGES = 1024
MAX_TENANTS = 8192

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Purge:
    id: str
    time: float
    """This is only shown. Nothing is ordered by it."""
    is_known: bool = True
    is_automatic: bool = False
    has_files_left: bool = False
    """Whether the operator has yet to erase the tombstones and archives of deleted Adapters."""


@dataclass(frozen=True)
class SavedPurges:
    """Its fields are the format of purges.json."""

    purges: dict[str, Purge] = field(default_factory=dict)
    """Each namespace's last purge, the oldest first."""
    tenants: dict[str, float | None] = field(default_factory=dict)
    """The namespaces that may have KV. One with no key has the time since when it has had none."""

    def with_purge(self, namespace: str, purge: Purge) -> "SavedPurges":
        purges = {name: each for name, each in self.purges.items() if name != namespace}
        if len(purges) >= MAX_PURGES:
            # Mistyped names go first, so any number of them push out at most one real purge.
            del purges[min(purges, key=lambda name: purges[name].is_known)]
        return replace(self, purges=purges | {namespace: purge})

    def knows(self, namespace: str) -> bool:
        earlier = self.purges.get(namespace)
        return namespace in self.tenants or bool(earlier and earlier.is_known)

    def with_callers(self, callers: Set[str], now: float) -> "SavedPurges":
        """Note which namespaces can call now, and purge those that could not for a day."""
        saved = self
        tenants: dict[str, float | None] = {}
        for namespace, since in self.tenants.items():
            if namespace in callers:
                tenants[namespace] = None
            elif since is None or since > now:
                tenants[namespace] = now
            elif now - since < KEYLESS_SECONDS:
                tenants[namespace] = since
            else:
                earlier = self.purges.get(namespace)
                has_files_left = bool(earlier and earlier.has_files_left)
                purge = Purge(_new_id(), now, is_automatic=True, has_files_left=has_files_left)
                saved = saved.with_purge(namespace, purge)
        newcomers = sorted(callers - tenants.keys())
        tenants |= dict.fromkeys(islice(newcomers, max(MAX_TENANTS - len(tenants), 0)))
        return replace(saved, tenants=tenants)


class PurgeStore(Protocol):
    """Both calls raise Unreachable for a fault that may pass, and SetupError for any other."""

    async def read(self) -> SavedPurges: ...

    async def write(self, saved: SavedPurges) -> None: ...


class PurgeRecord:
    def __init__(self, store: PurgeStore | None, on_change: Callable[[], None]) -> None:
        self.saved = SavedPurges()
        self.orders: Purges | None = None
        """What agents and routers are told, once the store has been read."""
        self._store = store
        self._on_change = on_change
        self._lock = asyncio.Lock()
        self._outage = OutageLog(log, "keeping the record of purges")

    async def refresh(self) -> bool:
        """Read the store. Return False if that failed, and is worth a retry."""
        return await self._try(lambda saved: saved)

    async def begin(self, namespace: str, *, is_known: bool) -> None:
        """Save a new purge, or raise the store's error."""

        def add(saved: SavedPurges) -> SavedPurges:
            known = is_known or saved.knows(namespace)
            purge = Purge(_new_id(), time.time(), known, has_files_left=True)
            return saved.with_purge(namespace, purge)

        # What is saved must come into force, even if the caller has hung up.
        await asyncio.shield(self._change(add))

    async def note_files_erased(self, namespace: str, purge: Purge) -> None:
        def note(saved: SavedPurges) -> SavedPurges:
            if saved.purges.get(namespace) != purge:
                return saved
            done = replace(purge, has_files_left=False)
            return replace(saved, purges=saved.purges | {namespace: done})

        await self._try(note)

    async def note_callers(self, callers: Set[str], now: float) -> None:
        if self.orders is None or self.saved.with_callers(callers, now) != self.saved:
            await self._try(lambda saved: saved.with_callers(callers, now))

    async def _try(self, change: Callable[[SavedPurges], SavedPurges]) -> bool:
        try:
            await self._change(change)
        except (SetupError, Unreachable) as error:
            self._outage.begins(error)
            return isinstance(error, SetupError)
        self._outage.ends()
        return True

    async def _change(self, change: Callable[[SavedPurges], SavedPurges]) -> None:
        if self._store is None:
            raise SetupError("this operator has nowhere to keep purges")
        async with self._lock:
            self._adopt(await self._store.read())
            if (changed := change(self.saved)) != self.saved:
                await self._store.write(changed)
                for namespace, purge in changed.purges.items():
                    if self.orders and self.orders.ids.get(namespace) != purge.id:
                        why = "it has had no key for a day" if purge.is_automatic else "as asked"
                        log.info("purging namespace %s: %s", namespace, why)
                self._adopt(changed)

    def _adopt(self, saved: SavedPurges) -> None:
        self.saved = saved
        ids = {namespace: purge.id for namespace, purge in saved.purges.items()}
        orders = Purges(ids, any(purge.is_known for purge in saved.purges.values()))
        if orders != self.orders:
            self.orders = orders
            self._on_change()


def _new_id() -> str:
    return secrets.token_hex(8)
