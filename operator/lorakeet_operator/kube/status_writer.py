"""Writes the statuses that have changed: outcomes first, and transient states only if they last."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from lorakeet_core.errors import Unreachable
from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.runtime.backoff import backoff
from lorakeet_core.runtime.tasks import Notifier, wait_for_event
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_operator.kube.catalog_publisher import CatalogPublisher
from lorakeet_operator.kube.client import ADAPTERS, API_VERSION, Api, ApiError
from lorakeet_operator.kube.events import EventRecorder
from lorakeet_operator.kube.informer import Cache
from lorakeet_operator.kube.status import AdapterObject, parse_adapter, status_fields
from lorakeet_operator.kube.status_schema import StatusFields
from lorakeet_operator.planner.model import Record
from lorakeet_operator.planner.plan import Plan
from lorakeet_operator.reconciler import Reconciler

WORKERS = 8
TICK_SECONDS = 0.02
TRANSIENT_SECONDS = 1.0
# In a burst each Adapter waits for the others, and writing that down would only prolong it.
TRANSIENT_SECONDS_EACH = 0.05
MOST_TRANSIENT_SECONDS = 15.0
MAX_RETRY_SECONDS = 30.0

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Planned:
    """An adapter's record and status in the newest plan."""

    record: Record
    status: AdapterStatus
    published_in: Stamp
    """The first catalog in which this generation and revision are as ready as they are now."""


@dataclass(slots=True)
class _PendingWrite:
    since: float
    pauses: Iterator[float] = field(default_factory=lambda: backoff(0.2, MAX_RETRY_SECONDS))
    retry_at: float = 0.0
    is_in_flight: bool = False


@dataclass
class StatusWriter:
    """A work queue that brings each Adapter's stored status in line with the newest plan."""

    api: Api
    adapters: Cache[AdapterObject]
    reconciler: Reconciler
    publisher: CatalogPublisher
    events: EventRecorder

    def __post_init__(self) -> None:
        self._planned: dict[str, _Planned] = {}
        self._pending: dict[str, _PendingWrite] = {}
        self._pending_added = asyncio.Event()
        self._queue: list[str] = []
        self._queue_filled = Notifier()
        self._outage = OutageLog(log, "writing a status")

    @property
    def is_failing(self) -> bool:
        return self._outage.is_on and any(write.retry_at for write in self._pending.values())

    def enqueue(self, name: str) -> None:
        """Note that an Adapter's stored status may differ from its planned one."""
        if name not in self._pending:
            self._pending[name] = _PendingWrite(time.monotonic())
            self._pending_added.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_plans())
            tasks.create_task(self._schedule())
            for _ in range(WORKERS):
                tasks.create_task(self._work())

    async def _follow_plans(self) -> None:
        last = Plan({}, {}, {})
        while True:
            plan = self.reconciler.plan
            for name in sorted(plan.changed_since(last)):
                old = self._planned.pop(name, None)
                if (status := plan.statuses.get(name)) is None:
                    continue
                record = plan.records[name]
                stamp = self.reconciler.catalog_stamp
                if old and _readiness(old.record, old.status) == _readiness(record, status):
                    stamp = old.published_in
                self._planned[name] = _Planned(record, status, stamp)
                self.enqueue(name)
            last = plan
            await self.reconciler.planned.wait()

    async def _schedule(self) -> None:
        while True:
            await wait_for_event(self._pending_added, 0 if self._pending else MAX_RETRY_SECONDS)
            now = time.monotonic()
            patience = TRANSIENT_SECONDS_EACH * len(self._pending)
            patience = min(max(patience, TRANSIENT_SECONDS), MOST_TRANSIENT_SECONDS)
            urgent = []
            transient = []
            for name, write in self._pending.items():
                if write.is_in_flight or now < write.retry_at:
                    continue
                if self._is_urgent(name):
                    urgent.append(name)
                elif now - write.since >= patience:
                    transient.append(name)
            self._queue = (urgent + transient)[::-1]
            self._queue_filled.notify()
            rest = max(TICK_SECONDS, self.reconciler.rest_seconds, 10 * (time.monotonic() - now))
            await asyncio.sleep(rest)

    def _is_urgent(self, name: str) -> bool:
        planned = self._planned.get(name)
        stored = self.adapters.objects.get(name)
        if planned is None or stored is None:
            return True
        # The planner does not switch to a candidate until it is stored.
        for candidate in (planned.record.candidate, planned.record.canary.candidate):
            if candidate and candidate.digest not in stored.status.candidate_digests:
                return True
        return planned.status.settled and not self._is_publishing(planned, stored.status)

    def _is_publishing(self, planned: _Planned, stored: StatusFields) -> bool:
        """Return whether an adapter is newly Ready or suspended, but some may not know yet."""
        status = planned.status
        if planned.published_in <= self.publisher.confirmed:
            return False
        if not status.ready.holds:
            return status.is_suspended and not stored.is_suspended
        reported = stored.observed_generation, stored.revision, stored.holds("Ready")
        return reported != (status.observed_generation, status.revision, True)

    async def _work(self) -> None:
        while True:
            while not self._queue:
                await self._queue_filled.wait()
            name = self._queue.pop()
            write = self._pending[name]
            write.is_in_flight = True
            try:
                if await self._sync(name):
                    del self._pending[name]
            except Unreachable as error:
                self._outage.begins(error)
                write.retry_at = time.monotonic() + next(write.pauses)
            write.is_in_flight = False
            write.since = time.monotonic()
            # A new leader finds thousands with nothing to write, and must still renew its Lease.
            await asyncio.sleep(0)

    async def _sync(self, name: str) -> bool:
        """Write one status if it differs, and return whether nothing is left to write."""
        planned = self._planned.get(name)
        stored = self.adapters.objects.get(name)
        if planned is None or stored is None:
            return True
        status = planned.status
        desired = stored.desired
        if (planned.record.uid, status.observed_generation) != (desired.uid, desired.generation):
            return True
        if is_publishing := self._is_publishing(planned, stored.status):
            waiting = Condition(False, "Publishing", self.publisher.wait_reason)
            status = replace(status, ready=waiting)
            if status.is_suspended:  # A router that has not heard goes on serving it.
                serving = replace(waiting, holds=stored.status.holds("Serving"))
                status = replace(status, serving=serving)
        fields = status_fields(planned.record, status, stored.status)
        if fields != stored.status:
            if not await self._put(stored, fields):
                return False
            if self.adapters.objects.get(name, stored).status != fields:
                return False
        return not is_publishing and self._planned.get(name) is planned

    async def _put(self, stored: AdapterObject, fields: StatusFields) -> bool:
        """Update the status, or return False if the Adapter has changed since it was cached."""
        path = ADAPTERS.path(stored.namespace, stored.name)
        body = {
            "apiVersion": API_VERSION,
            "kind": "Adapter",
            # With the version, a former leader cannot write over a later one's status.
            "metadata": {"name": stored.name, "resourceVersion": stored.resource_version},
            "status": fields.model_dump(mode="json", by_alias=True, exclude_none=True),
        }
        try:
            written = await self.api.call("PUT", f"{path}/status", body)
        except ApiError as error:
            if error.status != 409:
                raise
            self.adapters.update(await self.api.call("GET", path))
            return False
        self._outage.ends()
        self.adapters.update(written)
        after = parse_adapter(written)
        self.events.record(stored, after)
        if after.status != fields:
            raise Unreachable("the API server changed a status as it stored it: is the CRD older?")
        return True


def _readiness(record: Record, status: AdapterStatus) -> object:
    revisions = status.revision, status.canary_revision
    return record.uid, status.observed_generation, revisions, status.ready.holds
