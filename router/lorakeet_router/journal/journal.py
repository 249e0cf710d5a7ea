"""One router's share of the traffic, and how it answers an inquiry about it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from lorakeet_core.block_keys import RevisionId
from lorakeet_router.batches import Batches
from lorakeet_router.journal.explanation import explanation, summary
from lorakeet_router.journal.recollection import Recollection, Show
from lorakeet_router.journal.tally import Tally, total
from lorakeet_router.journal.timeline import Steps, Timeline
from lorakeet_router.openai_api.replies import Json
from lorakeet_router.tenants.record import RequestRecord

STEP_SECONDS = 5
# There may be thousands of revisions, so their steps are few.
REVISION_STEP_SECONDS = 300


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
    sides: dict[str, Tally] = field(default_factory=dict)
    requests: list[Json] = field(default_factory=list)
    explanation: Json | None = None


class Journal:
    def __init__(self, router: str) -> None:
        self.router = router
        self._requests = Recollection()
        self._by_agent, self._by_revision = Timeline(STEP_SECONDS), Timeline(REVISION_STEP_SECONDS)
        self._ended = Batches(self._count)
        self.observe = self._ended.add

    @property
    def sides_since(self) -> int:
        return self._by_revision.oldest(time.time())

    def begin(self, record: RequestRecord, headers: Mapping[bytes, bytes]) -> None:
        self._requests.begin(record)

    def _count(self, record: RequestRecord) -> None:
        now, attempt, target = record.time + record.seconds, record.deciding_attempt, record.target
        self._requests.end(record, now)
        self._by_agent.tally(attempt.chosen.agent if attempt else "", now).count(record)
        if target and target.revision:
            self._by_revision.tally(_key(target.side, target.revision), now).count(record)

    def answer(self, inquiry: Inquiry) -> Findings:
        self._ended.flush()
        now, found = time.time(), Findings()
        if inquiry.traffic_since is not None:
            found.traffic = self._by_agent.since(inquiry.traffic_since, now)
        for side, revision in inquiry.sides.items():
            key, steps = _key(side, revision), self._by_revision.since(0, now).values()
            found.sides[side] = total(step[key] for step in steps if key in step)
        if listing := inquiry.listing:
            picked = self._requests.pick(listing.show, listing.model, listing.limit)
            found.requests = [summary(record, self.router) for record in picked]
        if inquiry.request_id and (record := self._requests.find(inquiry.request_id)):
            found.explanation = explanation(record, self.router)
        return found


def _key(side: str, revision: RevisionId) -> str:
    return f"{side} {revision.name} {revision.digest}"
