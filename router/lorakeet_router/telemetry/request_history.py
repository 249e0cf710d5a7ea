"""One router's share of the traffic, and how it answers an inquiry about it."""
# MERGED The requests that can still be explained. A flood of quick or refused ones evicts no slow one.

import heapq
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Any, Literal

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.types import Json
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.telemetry.explain import explanation, summary
from lorakeet_router.telemetry.keepsake import Keepsake
from lorakeet_router.telemetry.tallies import Batches
from lorakeet_router.telemetry.traffic_stats import Steps, TrafficCounts, TrafficTimeline, total

MOST_SERVED = 5000
MOST_OF_EACH_OTHER = 1000
# A request remembers each agent that it could have gone to, so a large pool keeps fewer.
CANDIDATES_EACH = 16
SLOWEST_OF_SECONDS = 5

Show = Literal["recent", "slowest", "failed"]

STEP_SECONDS = 5
# There may be thousands of revisions, so their steps are few.
REVISION_STEP_SECONDS = 300


class _Shelf:
    def __init__(self, size: int) -> None:
        self.kept: OrderedDict[str, Keepsake] = OrderedDict()
        self._room = size * CANDIDATES_EACH

    def add(self, request: Keepsake) -> None:
        self.kept[request.id] = request
        self._room -= max(request.candidates, CANDIDATES_EACH)
        while self._room < 0:
            self._room += max(self.kept.popitem(last=False)[1].candidates, CANDIDATES_EACH)

    def discard(self, request: Keepsake) -> None:
        if self.kept.pop(request.id, None):
            self._room += max(request.candidates, CANDIDATES_EACH)


class Recollection:
    def __init__(self) -> None:
        self._running: dict[str, RequestRecord] = {}
        self._served = _Shelf(MOST_SERVED)
        self._refused, self._failed, self._slow = (_Shelf(MOST_OF_EACH_OTHER) for _ in range(3))
        shelves = self._served, self._refused, self._failed, self._slow
        self._all: list[dict[str, Any]] = [self._running, *(shelf.kept for shelf in shelves)]
        self._slowest_now: tuple[float, Keepsake] | None = None

    def begin(self, record: RequestRecord) -> None:
        self._running[record.id] = record

    def end(self, record: RequestRecord, now: float) -> None:
        del self._running[record.id]
        kept = Keepsake(record)
        if not record.status:
            self._served.add(kept)
        else:
            (self._failed if record.attempts or record.status >= 500 else self._refused).add(kept)
        if record.attempts:
            self._keep_if_slowest(kept, now)

    def find(self, request_id: str) -> RequestRecord | None:
        return next((_whole(held[request_id]) for held in self._all if request_id in held), None)

    def pick(self, show: Show, model: str | None, limit: int) -> list[RequestRecord]:
        found: dict[str, RequestRecord | Keepsake] = {}
        failed: list[dict[str, Any]] = [self._failed.kept, self._refused.kept]
        for held in failed if show == "failed" else self._all:
            # Newest first, so that the heap seldom changes.
            requests = (r for r in reversed(held.values()) if model is None or r.model == model)
            found |= {r.id: r for r in islice(requests, None if show == "slowest" else limit)}
        rank = attrgetter("waited_seconds" if show == "slowest" else "time")
        return list(map(_whole, heapq.nlargest(limit, found.values(), key=rank)))

    def _keep_if_slowest(self, request: Keepsake, now: float) -> None:
        period = now // SLOWEST_OF_SECONDS
        if self._slowest_now and self._slowest_now[0] == period:
            if request.waited_seconds <= self._slowest_now[1].waited_seconds:
                return
            self._slow.discard(self._slowest_now[1])
        self._slowest_now = period, request
        self._slow.add(request)


def _whole(request: RequestRecord | Keepsake) -> RequestRecord:
    return request.unpack() if isinstance(request, Keepsake) else request


@dataclass(frozen=True)
class Listing:
    show: Show
    model: str | None
    limit: int


@dataclass(frozen=True)
class Inquiry:
    """Routers exchange this and `Findings`, so a new field needs a default."""

    traffic_since: float | None = None
    sides: dict[str, RevisionId] = field(default_factory=dict)
    listing: Listing | None = None
    request_id: str | None = None


@dataclass
class Findings:
    traffic: Steps = field(default_factory=dict)
    """By agent, with the empty name for requests that reached none."""
    sides: dict[str, TrafficCounts] = field(default_factory=dict)
    requests: list[Json] = field(default_factory=list)
    explanation: Json | None = None


class RequestHistory:
    def __init__(self, router: str) -> None:
        self.router = router
        self._requests = Recollection()
        self._by_agent = TrafficTimeline(STEP_SECONDS)
        self._by_revision = TrafficTimeline(REVISION_STEP_SECONDS)
        self._ended = Batches(self._count)
        self.observe = self._ended.add

    @property
    def sides_since(self) -> int:
        return self._by_revision.oldest(time.time())

    def begin(self, record: RequestRecord, headers: Mapping[bytes, bytes]) -> None:
        self._requests.begin(record)

    def _count(self, record: RequestRecord) -> None:
        now = record.time + record.seconds
        attempt = record.deciding_attempt
        target = record.target
        self._requests.end(record, now)
        self._by_agent.tally(attempt.chosen.agent if attempt else "", now).count(record)
        if target and target.revision:
            self._by_revision.tally(_key(target.side, target.revision), now).count(record)

    def answer(self, inquiry: Inquiry) -> Findings:
        self._ended.flush()
        now = time.time()
        found = Findings()
        if inquiry.traffic_since is not None:
            found.traffic = self._by_agent.since(inquiry.traffic_since, now)
        for side, revision in inquiry.sides.items():
            key = _key(side, revision)
            steps = self._by_revision.since(0, now).values()
            found.sides[side] = total(step[key] for step in steps if key in step)
        if listing := inquiry.listing:
            picked = self._requests.pick(listing.show, listing.model, listing.limit)
            found.requests = [summary(record, self.router) for record in picked]
        if inquiry.request_id and (record := self._requests.find(inquiry.request_id)):
            found.explanation = explanation(record, self.router)
        return found


def _key(side: str, revision: RevisionId) -> str:
    return f"{side} {revision.name} {revision.digest}"
