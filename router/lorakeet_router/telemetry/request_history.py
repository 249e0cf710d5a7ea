"""Keeps one router's recent requests and traffic, and answers the admin port's queries on them."""

import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.runtime.batches import batches
from lorakeet_core.types import Json
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.telemetry.adapter_usage import AdapterFigures, Adapters, AdapterUsage
from lorakeet_router.telemetry.explain import explanation, summary
from lorakeet_router.telemetry.traffic_stats import (
    Steps,
    TrafficCounts,
    TrafficTimeline,
    totals_by_key,
)

MAX_SERVED = 5000
# This limits each of the refused, the failed and the slow requests.
MAX_OF_OTHER_KINDS = 1000
# A record has each agent that it could have gone to, so with more than these, fewer are kept.
CANDIDATES_PER_RECORD = 16
SLOWEST_PERIOD_SECONDS = 5
STEP_SECONDS = 5
# There may be a thousand tenants, so their steps are fewer.
TENANT_STEP_SECONDS = 30
# A shorter start of an id would often be that of several requests.
MIN_ID_START = 6
RECORDS_AT_A_TIME = 500

Show = Literal["recent", "slowest", "failed"]


@dataclass(frozen=True)
class Listing:
    """Which requests to list."""

    show: Show
    model: str | None
    limit: int


@dataclass(frozen=True)
class HistoryQuery:
    """What the admin port wants to know. Routers send it to each other, and get a result back."""

    traffic_since: float | None = None
    sides: dict[str, RevisionId] = field(default_factory=dict)
    listing: Listing | None = None
    request_id: str | None = None
    adapters: bool = False
    tenant: str | None = None
    """If there is one, only the requests made with its keys count."""


@dataclass
class HistoryResult:
    traffic: Steps = field(default_factory=dict)
    """Each step's counts are by agent, with the name "" for requests that reached none.

    A tenant's are all under "".
    """
    sides: dict[str, TrafficCounts] = field(default_factory=dict)
    requests: list[Json] = field(default_factory=list)
    explanation: Json | None = None
    adapters: dict[str, AdapterFigures] = field(default_factory=dict)
    sides_since: float | None = None
    """This is when the first of the requests in `sides` arrived."""
    totals: dict[str, TrafficCounts] = field(default_factory=dict)
    """These are by agent too, and cover every step that is kept, however few were asked for."""
    started: float = 0.0
    """The router knows of no request before this time."""


class RequestHistory:
    def __init__(self, router: str, adapters: Adapters) -> None:
        self.router = router
        self._started = time.time()
        self._by_agent = TrafficTimeline(STEP_SECONDS)
        self._by_tenant = TrafficTimeline(TENANT_STEP_SECONDS)
        self._by_adapter = AdapterUsage(adapters)
        self._records = RecordStore()

    def begin(self, record: RequestRecord) -> None:
        self._records.begin(record)

    def observe(self, record: RequestRecord) -> None:
        now = record.time + record.seconds
        self._records.end(record, now)
        self._by_agent.counts(record.agent or "", now).add(record)
        if tenant := record.key_tenant:
            self._by_tenant.counts(tenant, now).add(record)
        self._by_adapter.observe(record, now)

    async def answer(self, query: HistoryQuery) -> HistoryResult:
        now = time.time()
        tenant = query.tenant
        result = HistoryResult(started=self._started)
        if query.traffic_since is not None:
            result.traffic = self._traffic(query.traffic_since, tenant, now)
            result.totals = await totals_by_key(self._traffic(0, tenant, now))
        if query.sides:
            result.sides, result.sides_since = self._by_adapter.by_side(query.sides, tenant, now)
        if query.adapters:
            result.adapters = {
                name: figures async for name, figures in self._by_adapter.figures(tenant, now)
            }
        if listing := query.listing:
            records = await self._records.select(listing.show, listing.model, listing.limit, tenant)
            result.requests = [summary(record, self.router) for record in records]
        if query.request_id and (record := await self._records.find(query.request_id, tenant)):
            result.explanation = explanation(record, self.router)
        return result

    def _traffic(self, since: float, tenant: str | None, now: float) -> Steps:
        if tenant is None:
            return self._by_agent.since(since, now)
        steps = self._by_tenant.since(since, now)
        return {start: {"": step[tenant]} for start, step in steps.items() if tenant in step}


class RecordStore:
    """Keeps each kind of request apart, so a flood of quick or refused ones evicts no slow one."""

    def __init__(self) -> None:
        self._running: dict[str, RequestRecord] = {}
        self._served = _BoundedRecords(MAX_SERVED)
        self._refused = _BoundedRecords(MAX_OF_OTHER_KINDS)
        self._failed = _BoundedRecords(MAX_OF_OTHER_KINDS)
        self._slow = _BoundedRecords(MAX_OF_OTHER_KINDS)
        self._all = self._running, self._served, self._refused, self._failed, self._slow
        self._slowest: tuple[float, RequestRecord] | None = None

    def begin(self, record: RequestRecord) -> None:
        self._running[record.id] = record

    def end(self, record: RequestRecord, now: float) -> None:
        del self._running[record.id]
        if not record.status:
            self._served.add(record)
        elif record.attempts or record.status >= 500:
            self._failed.add(record)
        else:
            self._refused.add(record)
        if record.attempts:
            self._keep_if_slowest(record, period=now // SLOWEST_PERIOD_SECONDS)

    async def find(self, text: str, tenant: str | None = None) -> RequestRecord | None:
        """Return the request that `text` names best, and of several the latest."""
        own = own_id_in(text)
        found = next((records[own] for records in self._all if own in records), None)
        if found and tenant in (None, found.key_tenant):
            return found
        named = []
        async for records in _newest_first(self._all, tenant):
            named += [r for r in records if r.client_id == text or _begins(r.id, own)]
        return max(named, key=lambda r: (closeness(text, r.id, r.client_id), r.time), default=None)

    async def select(
        self, show: Show, model: str | None, limit: int, tenant: str | None = None
    ) -> list[RequestRecord]:
        rank = attrgetter("waited_seconds" if show == "slowest" else "time")
        best: list[RequestRecord] = []
        kinds = (self._failed, self._refused) if show == "failed" else self._all
        async for records in _newest_first(kinds, tenant):
            matches = [record for record in records if model is None or record.model == model]
            # A slow request is also among those of another kind.
            distinct = {record.id: record for record in best + matches}
            best = sorted(distinct.values(), key=rank, reverse=True)[:limit]
        return best

    def _keep_if_slowest(self, record: RequestRecord, period: float) -> None:
        if self._slowest and self._slowest[0] == period:
            if record.waited_seconds <= self._slowest[1].waited_seconds:
                return
            self._slow.discard(self._slowest[1])
        self._slowest = period, record
        self._slow.add(record)


class _BoundedRecords(OrderedDict[str, RequestRecord]):
    """Holds the newest `size` records by id, or fewer if they have many candidates."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._room = size * CANDIDATES_PER_RECORD

    def add(self, record: RequestRecord) -> None:
        self[record.id] = record
        self._room -= _weight(record)
        while self._room < 0:
            self._room += _weight(self.popitem(last=False)[1])

    def discard(self, record: RequestRecord) -> None:
        if self.pop(record.id, None):
            self._room += _weight(record)


async def _newest_first(
    kinds: Iterable[dict[str, RequestRecord]], tenant: str | None
) -> AsyncIterator[list[RequestRecord]]:
    """Yield batches of the records that are kept now, whichever come and go meanwhile."""
    kept = [record for records in kinds for record in reversed(records.values())]
    async for some in batches(kept, RECORDS_AT_A_TIME):
        yield some if tenant is None else [each for each in some if each.key_tenant == tenant]


def closeness(text: str, own_id: str, client_id: str | None) -> tuple[bool, bool]:
    """Rank a request that `text` found: by its id, then by its client's, then by its id's start."""
    # A client may have named its request after another's.
    return own_id == own_id_in(text), client_id == text


def _begins(own_id: str, start: str) -> bool:
    return len(start) >= MIN_ID_START and own_id.startswith(start)


def own_id_in(text: str) -> str:
    """Return the request's id in a reply's id, which has a prefix."""
    return text.replace("_", "-").rpartition("-")[2]


def _weight(record: RequestRecord) -> int:
    candidates = 0
    for attempt in record.attempts:
        candidates += len(attempt.context.candidates)
    return max(candidates, CANDIDATES_PER_RECORD)
