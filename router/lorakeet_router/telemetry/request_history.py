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
from lorakeet_router.telemetry.explain import explanation, summary
from lorakeet_router.telemetry.traffic_stats import Steps, TrafficCounts, TrafficTimeline, total

MAX_SERVED = 5000
# This limits each of the refused, the failed and the slow requests.
MAX_OF_OTHER_KINDS = 1000
# A record has each agent that it could have gone to, so with more than these, fewer are kept.
CANDIDATES_PER_RECORD = 16
SLOWEST_PERIOD_SECONDS = 5
STEP_SECONDS = 5
# There may be thousands of revisions, so their steps are few.
REVISION_STEP_SECONDS = 300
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


@dataclass
class HistoryResult:
    traffic: Steps = field(default_factory=dict)
    """Each step's counts are by agent, with the name "" for requests that reached none."""
    sides: dict[str, TrafficCounts] = field(default_factory=dict)
    requests: list[Json] = field(default_factory=list)
    explanation: Json | None = None


class RequestHistory:
    def __init__(self, router: str) -> None:
        self.router = router
        self.by_revision = TrafficTimeline(REVISION_STEP_SECONDS)
        self._by_agent = TrafficTimeline(STEP_SECONDS)
        self._records = RecordStore()

    def begin(self, record: RequestRecord) -> None:
        self._records.begin(record)

    def observe(self, record: RequestRecord) -> None:
        now = record.time + record.seconds
        self._records.end(record, now)
        self._by_agent.counts(record.agent or "", now).add(record)
        if (target := record.target) and target.revision:
            self.by_revision.counts(_key(target.side, target.revision), now).add(record)

    async def answer(self, query: HistoryQuery) -> HistoryResult:
        now = time.time()
        result = HistoryResult()
        if query.traffic_since is not None:
            result.traffic = self._by_agent.since(query.traffic_since, now)
        for side, revision in query.sides.items():
            key = _key(side, revision)
            steps = self.by_revision.since(0, now).values()
            result.sides[side] = total(step[key] for step in steps if key in step)
        if listing := query.listing:
            records = await self._records.select(listing.show, listing.model, listing.limit)
            result.requests = [summary(record, self.router) for record in records]
        if query.request_id and (record := await self._records.find(query.request_id)):
            result.explanation = explanation(record, self.router)
        return result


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

    async def find(self, request_id: str) -> RequestRecord | None:
        """Find a request by its own id or its reply's, or else the latest that a client gave it."""
        own = own_id_in(request_id)
        if found := next((records[own] for records in self._all if own in records), None):
            return found
        named = []
        async for records in _newest_first(self._all):
            named += [record for record in records if record.client_id == request_id]
        return max(named, key=attrgetter("time"), default=None)

    async def select(self, show: Show, model: str | None, limit: int) -> list[RequestRecord]:
        rank = attrgetter("waited_seconds" if show == "slowest" else "time")
        best: list[RequestRecord] = []
        kinds = (self._failed, self._refused) if show == "failed" else self._all
        async for records in _newest_first(kinds):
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


def _newest_first(kinds: Iterable[dict[str, RequestRecord]]) -> AsyncIterator[list[RequestRecord]]:
    """Yield batches of the records that are kept now, whichever come and go meanwhile."""
    kept = [record for records in kinds for record in reversed(records.values())]
    return batches(kept, RECORDS_AT_A_TIME)


def own_id_in(text: str) -> str:
    """Return the request's id in a reply's id, which has a prefix."""
    return text.replace("_", "-").rpartition("-")[2]


def _weight(record: RequestRecord) -> int:
    candidates = 0
    for attempt in record.attempts:
        candidates += len(attempt.context.candidates)
    return max(candidates, CANDIDATES_PER_RECORD)


def _key(side: str, revision: RevisionId) -> str:
    return f"{side} {revision.name} {revision.digest}"
