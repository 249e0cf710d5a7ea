"""Keeps the newest catalog in Redis, and learns when routers and agents have acknowledged it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable

from lorakeet_core.catalog.redis import POLL_SECONDS, RedisCatalog
from lorakeet_core.errors import HandshakeFailed, Unreachable
from lorakeet_core.protocol.catalog import Catalog
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.runtime.tasks import wait_for_event
from lorakeet_core.telemetry.logs import OutageLog

RECEIPT_POLL_SECONDS = 0.02
# One stuck router or agent holds Ready up for this long. Agents keep a retired revision longer.
DEADLINE_SECONDS = 10.0
# We and each router go through a catalog's every adapter, so a long one waits for more changes.
REST_SECONDS_EACH = 0.0001
LONGEST_REST_SECONDS = 0.5

log = logging.getLogger(__name__)


class CatalogPublisher:
    """Publishes catalogs. An Adapter's status says Ready only once its catalog is `confirmed`."""

    def __init__(self, store: RedisCatalog) -> None:
        self.confirmed = Stamp()
        """The newest catalog for whose adapters a request would succeed."""
        self.receipts: dict[str, Stamp] = {}
        """The newest catalog that each router was last seen to have acknowledged."""
        self._store = store
        self._routers: list[str] = []
        self._newest: Catalog | None = None
        self._published = Stamp()
        self._rest_until = 0.0
        self._overdue = Stamp()
        self._unconfirmed: deque[tuple[Stamp, float]] = deque()
        self._cause = ""
        self._outage = OutageLog(log, "publishing the catalog")
        self._due = asyncio.Event()

    async def publish(self, catalog: Catalog) -> None:
        """Queue the catalog and return, so that agents are synced whether or not Redis is up."""
        self._newest = catalog
        self._due.set()

    def set_routers(self, ready: Iterable[str]) -> None:
        self._routers = list(ready)
        self._due.set()

    @property
    def is_failing(self) -> bool:
        return self._outage.is_on

    @property
    def wait_reason(self) -> str:
        """Why a catalog is unconfirmed, as the message of the reason `Publishing`."""
        if self.is_failing:
            return f"routers cannot be told of it, since {self._cause}"
        return "routers have yet to hear of it" if self._routers else "no router is ready"

    async def run(self, delivered: Callable[[], Stamp], on_behind: Callable[[bool], None]) -> None:
        """Publish until cancelled, and tell `on_behind` if a router may have an old catalog."""
        while True:
            is_waiting = self._unconfirmed and self._routers and not self._outage.is_on
            await wait_for_event(self._due, RECEIPT_POLL_SECONDS if is_waiting else POLL_SECONDS)
            if self._newest is None:
                continue
            if self._newest.stamp > self._published:
                await asyncio.sleep(max(self._rest_until - time.monotonic(), 0))
            try:
                await self._put(self._newest)
                routers = self._routers
                receipts = await self._store.receipts(routers)
            except Unreachable as error:
                self._outage.begins(error)
                # Other errors would show tenants where Redis is, and help them little.
                shown = error if isinstance(error, HandshakeFailed) else "Redis"
                self._cause = f"the operator cannot write to {shown}"
                on_behind(True)
                continue
            self._outage.ends()
            self.receipts = dict(zip(routers, receipts, strict=True))
            if receipts:
                self._confirm(min(*receipts, delivered()))
            on_behind(min(receipts, default=Stamp()) < self._overdue or not receipts)

    async def _put(self, catalog: Catalog) -> None:
        # Redis is checked even if nothing has changed, since it may have been emptied.
        held = await self._store.stamp()
        if held > catalog.stamp:
            raise Unreachable("Redis holds the catalog of a later leader")
        if held < catalog.stamp:
            await self._store.publish(catalog)
            rest = min(REST_SECONDS_EACH * len(catalog.adapters), LONGEST_REST_SECONDS)
            self._rest_until = time.monotonic() + rest
        if catalog.stamp > self._published:
            self._published = catalog.stamp
            if not self._routers:
                self._unconfirmed.clear()  # The newest stands for them all.
            self._unconfirmed.append((catalog.stamp, time.monotonic()))

    def _confirm(self, acknowledged: Stamp) -> None:
        while self._unconfirmed:
            stamp, since = self._unconfirmed[0]
            if stamp > acknowledged:
                if time.monotonic() - since < DEADLINE_SECONDS:
                    return
                log.warning(
                    "a router or an agent has not heard of a change in %g s", DEADLINE_SECONDS
                )
                self._overdue = stamp
            self.confirmed = stamp
            self._unconfirmed.popleft()
