"""The requests that can still be explained. A flood of quick or refused ones evicts no slow one."""

import heapq
from collections import OrderedDict
from itertools import islice
from operator import attrgetter
from typing import Any, Literal

from lorakeet_router.journal.keepsake import Keepsake
from lorakeet_router.tenants.record import RequestRecord

MOST_SERVED, MOST_OF_EACH_OTHER = 5000, 1000
# A request remembers each agent that it could have gone to, so a large pool keeps fewer.
CANDIDATES_EACH = 16
SLOWEST_OF_SECONDS = 5

Show = Literal["recent", "slowest", "failed"]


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
