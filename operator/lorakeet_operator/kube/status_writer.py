"""Writes the statuses that have changed: outcomes first, and passing states only if they last."""

import asyncio
import logging
import time
from dataclasses import dataclass, replace

from lorakeet_core.errors import Unreachable
from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.runtime.tasks import Signal, wait_for_event
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_operator.kube.catalog_publisher import CatalogPublisher
from lorakeet_operator.kube.client import Api, ApiRefusal
from lorakeet_operator.kube.events import Events
from lorakeet_operator.kube.informer import Mirror
from lorakeet_operator.kube.status import (
    ADAPTERS,
    API_VERSION,
    AdapterObject,
    parse_adapter,
    status_fields,
)
from lorakeet_operator.kube.status_schema import StatusFields
from lorakeet_operator.planner.model import Record
from lorakeet_operator.reconciler import Reconciler

WRITERS = 8
TICK_SECONDS = 0.02
PASSING_SECONDS = 1.0
MAX_RETRY_SECONDS = 30.0

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Wanted:
    record: Record
    status: AdapterStatus
    announced_in: Stamp
    """The first catalog in which this generation and revision are as ready as they are now."""


@dataclass(slots=True)
class PendingWrite:
    since: float
    failures: int = 0
    retry_at: float = 0.0
    is_being_paid: bool = False


class StatusWriter:
    def __init__(
        self,
        api: Api,
        mirror: Mirror[AdapterObject],
        reconciler: Reconciler,
        publisher: CatalogPublisher,
        events: Events,
    ) -> None:
        self._api = api
        self._mirror = mirror
        self._events = events
        self._reconciler = reconciler
        self._publisher = publisher
        self._wanted: dict[str, _Wanted] = {}
        self._debts: dict[str, PendingWrite] = {}
        self._queue: list[str] = []
        self._owed = asyncio.Event()
        self._queued = Signal()
        self._outage = OutageLog(log, "writing a status")

    @property
    def is_failing(self) -> bool:
        return self._outage.is_on and any(debt.failures for debt in self._debts.values())

    def check(self, name: str) -> None:
        """Its stored status may differ from the wanted one."""
        if name not in self._debts:
            self._debts[name] = PendingWrite(time.monotonic())
            self._owed.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_plans())
            tasks.create_task(self._schedule())
            for _ in range(WRITERS):
                tasks.create_task(self._write_in_turn())

    async def _follow_plans(self) -> None:
        while True:
            plan = self._reconciler.plan
            for name in self._wanted.keys() - plan.statuses.keys():
                del self._wanted[name]
            for name, status in plan.statuses.items():
                record = plan.records[name]
                old = self._wanted.get(name)
                if old and old.record is record and old.status == status:
                    continue
                stamp = self._reconciler.catalog_stamp
                if old and _promise(old.record, old.status) == _promise(record, status):
                    stamp = old.announced_in
                self._wanted[name] = _Wanted(record, status, stamp)
                self.check(name)
            await self._reconciler.planned.wait()

    async def _schedule(self) -> None:
        while True:
            await wait_for_event(self._owed, 0 if self._debts else MAX_RETRY_SECONDS)
            now = time.monotonic()
            outcomes = []
            passing = []
            for name, debt in self._debts.items():
                if debt.is_being_paid or now < debt.retry_at:
                    continue
                if self._is_urgent(name):
                    outcomes.append(name)
                elif now - debt.since >= PASSING_SECONDS:
                    passing.append(name)
            self._queue = (outcomes + passing)[::-1]
            self._queued.notify()
            await asyncio.sleep(max(TICK_SECONDS, 10 * (time.monotonic() - now)))

    def _is_urgent(self, name: str) -> bool:
        wanted = self._wanted.get(name)
        stored = self._mirror.objects.get(name)
        if wanted is None or stored is None:
            return True
        # The planner does not switch to a candidate until it is stored.
        if wanted.record.candidate or wanted.record.canary.candidate:
            return True
        return wanted.status.settled and not self._is_unheard(wanted, stored.status)

    def _is_unheard(self, wanted: _Wanted, stored: StatusFields) -> bool:
        """Ready, but a request might yet fail."""
        status = wanted.status
        if not status.ready.holds or wanted.announced_in <= self._publisher.confirmed:
            return False
        promised = stored.observed_generation, stored.revision, stored.holds("Ready")
        return promised != (status.observed_generation, status.revision, True)

    async def _write_in_turn(self) -> None:
        while True:
            while not self._queue:
                await self._queued.wait()
            name = self._queue.pop()
            debt = self._debts[name]
            debt.is_being_paid = True
            try:
                is_paid = await self._write(name)
            except Unreachable as error:
                self._outage.begins(error)
                debt.failures = min(debt.failures + 1, 10)
                debt.retry_at = time.monotonic() + min(0.1 * 2**debt.failures, MAX_RETRY_SECONDS)
                is_paid = False
            debt.is_being_paid = False
            debt.since = time.monotonic()
            if is_paid:
                del self._debts[name]

    async def _write(self, name: str) -> bool:
        """Whether nothing is left to write until the plan or the object changes."""
        wanted = self._wanted.get(name)
        stored = self._mirror.objects.get(name)
        if wanted is None or stored is None:
            return True
        status = wanted.status
        wish = stored.wish
        if (wanted.record.uid, status.observed_generation) != (wish.uid, wish.generation):
            return True
        if is_unheard := self._is_unheard(wanted, stored.status):
            status = replace(status, ready=Condition(False, "Publishing", self._publisher.holdup))
        fields = status_fields(wanted.record, status, stored.status)
        if fields != stored.status:
            if not await self._put(stored, fields):
                return False
            if self._mirror.objects.get(name, stored).status != fields:
                return False
        return not is_unheard and self._wanted.get(name) is wanted

    async def _put(self, stored: AdapterObject, fields: StatusFields) -> bool:
        path = ADAPTERS.path(stored.namespace, stored.name)
        body = {
            "apiVersion": API_VERSION,
            "kind": "Adapter",
            # With the version, a former leader cannot write over a later one's status.
            "metadata": {"name": stored.name, "resourceVersion": stored.resource_version},
            "status": fields.model_dump(mode="json", by_alias=True, exclude_none=True),
        }
        try:
            written = await self._api.call("PUT", f"{path}/status", body)
        except ApiRefusal as refusal:
            if refusal.status != 409:
                raise
            self._mirror.take(await self._api.call("GET", path))
            return False
        self._outage.ends()
        self._mirror.take(written)
        after = parse_adapter(written)
        self._events.note(stored, after)
        if after.status != fields:
            raise Unreachable("the API server changed a status as it stored it: is the CRD older?")
        return True


def _promise(record: Record, status: AdapterStatus) -> object:
    revisions = status.revision, status.canary_revision
    return record.uid, status.observed_generation, revisions, status.ready.holds
