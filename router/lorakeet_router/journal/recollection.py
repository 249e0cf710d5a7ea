"""The requests that can still be explained. A flood of quick or refused ones evicts no slow one."""

import heapq
from collections import OrderedDict
from itertools import islice
from operator import attrgetter
from typing import Literal

from lorakeet_router.tenants.record import RequestRecord

MOST_SERVED, MOST_OF_EACH_OTHER = 5000, 1000
# A request remembers each agent that it could have gone to, so a large pool keeps fewer.
CANDIDATES_EACH = 16
SLOWEST_OF_SECONDS = 5

Show = Literal["recent", "slowest", "failed"]


class _Shelf:
    def __init__(self, size: int) -> None:
        self.records: OrderedDict[str, RequestRecord] = OrderedDict()
        self._room = size * CANDIDATES_EACH

    def add(self, record: RequestRecord) -> None:
        self.records[record.id] = record
        self._room -= _weight(record)
        while self._room < 0:
            self._room += _weight(self.records.popitem(last=False)[1])

    def discard(self, record: RequestRecord) -> None:
        if self.records.pop(record.id, None):
            self._room += _weight(record)


class Recollection:
    def __init__(self) -> None:
        self._running: dict[str, RequestRecord] = {}
        self._served = _Shelf(MOST_SERVED)
        self._refused, self._failed, self._slow = (_Shelf(MOST_OF_EACH_OTHER) for _ in range(3))
        shelves = self._served, self._refused, self._failed, self._slow
        self._all = [self._running, *(shelf.records for shelf in shelves)]
        self._slowest_now: tuple[float, RequestRecord] | None = None

    def begin(self, record: RequestRecord) -> None:
        self._running[record.id] = record

    def end(self, record: RequestRecord, now: float) -> None:
        del self._running[record.id]
        if not record.status:
            self._served.add(record)
        else:
            (self._failed if record.attempts or record.status >= 500 else self._refused).add(record)
        if record.attempts:
            self._keep_if_slowest(record, now)

    def find(self, request_id: str) -> RequestRecord | None:
        return next((held[request_id] for held in self._all if request_id in held), None)

    def pick(self, show: Show, model: str | None, limit: int) -> list[RequestRecord]:
        shelves = (self._failed.records, self._refused.records) if show == "failed" else self._all
        found: dict[str, RequestRecord] = {}
        for held in shelves:
            # Newest first, so that the heap seldom changes.
            records = (r for r in reversed(held.values()) if model is None or r.model == model)
            found |= {r.id: r for r in islice(records, None if show == "slowest" else limit)}
        rank = attrgetter("waited_seconds" if show == "slowest" else "time")
        return heapq.nlargest(limit, found.values(), key=rank)

    def _keep_if_slowest(self, record: RequestRecord, now: float) -> None:
        period = now // SLOWEST_OF_SECONDS
        if self._slowest_now and self._slowest_now[0] == period:
            if record.waited_seconds <= self._slowest_now[1].waited_seconds:
                return
            self._slow.discard(self._slowest_now[1])
        self._slowest_now = period, record
        self._slow.add(record)


def _weight(record: RequestRecord) -> int:
    candidates = 0
    for attempt in record.attempts:
        candidates += len(attempt.question.candidates)
    return max(candidates, CANDIDATES_EACH)
