"""Counts each adapter's requests of the last hour, and remembers when it was last used."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import CatalogEntry
from lorakeet_core.runtime.batches import batches
from lorakeet_router.fleet.directory import ADAPTERS_AT_A_TIME, CANARY
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.telemetry.traffic_stats import TrafficCounts

KEPT_SECONDS = 3600
# There may be thousands of adapters, so their steps are few.
STEP_SECONDS = 900
# This limits the pairs of an adapter and another tenant that it is shared with. Further pairs
# count in the adapter's figures, but not in their tenant's own.
MAX_GUESTS = 50_000

Adapters = Callable[[], Mapping[str, CatalogEntry]]


@dataclass(slots=True)
class AdapterFigures:
    last_used: float = 0.0
    counts: TrafficCounts = field(default_factory=TrafficCounts)

    def include(self, other: "AdapterFigures") -> None:
        self.last_used = max(self.last_used, other.last_used)
        self.counts.include(other.counts)


class _Step(Struct, frozen=True, gc=False):
    """Requests that are counted together."""

    start: int
    """Steps follow the wall clock, on which all routers agree."""
    side: str | None
    digest: str | None
    canary: str | None
    """This is the canary that the adapter had, whichever side the requests took."""


class _Use(Struct, gc=False):
    """One tenant's use of one adapter."""

    last: float
    steps: dict[_Step, tuple[float, TrafficCounts]]
    """Each has the arrival of its first request, and its counts."""


class AdapterUsage:
    """No request waits for a sweep: each new step tidies two adapters, in turn."""

    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters
        # Each adapter has its uses by tenant, with None for requests that had no key.
        self._uses: OrderedDict[str, dict[str | None, _Use]] = OrderedDict()
        self._guests = 0

    def observe(self, record: RequestRecord, now: float) -> None:
        if (name := record.adapter) is None or (entry := self._adapters().get(name)) is None:
            return
        use = self._use_of(name, record.key_tenant)
        use.last = now
        side = record.target.side if record.target else None
        canary = entry.canary.revision if entry.canary else None
        step = _Step(_start_of(now), side, record.digest, canary)
        if (counted := use.steps.get(step)) is None:
            counted = record.time, TrafficCounts()
            use.steps = _recent_steps(use, now) | {step: counted}
            self._tidy_next(now)
            self._tidy_next(now)
        counted[1].add(record)

    async def figures(
        self, tenant: str | None, now: float
    ) -> AsyncIterator[tuple[str, AdapterFigures]]:
        """Yield the figures of each adapter that has been used, by `tenant` if there is one."""
        adapters = self._adapters()
        async for names in batches(list(self._uses), ADAPTERS_AT_A_TIME):
            for name in names:
                if name in adapters and (uses := self._uses_by(name, tenant)):
                    figures = AdapterFigures(max(use.last for use in uses))
                    for _, _, counts in _steps_of(uses, now):
                        figures.counts.include(counts)
                    yield name, figures

    def by_side(
        self, sides: dict[str, RevisionId], tenant: str | None, now: float
    ) -> tuple[dict[str, TrafficCounts], float | None]:
        """Return each side's counts, and the arrival of the first request that they include.

        While there is a canary, the stable side too counts only requests that it could have had.
        """
        canary = sides[CANARY].digest if CANARY in sides else None
        found = {side: TrafficCounts() for side in sides}
        arrivals = []
        for side, revision in sides.items():
            for step, first, counts in _steps_of(self._uses_by(revision.name, tenant), now):
                is_compared = canary is None or step.canary == canary
                if step.side == side and step.digest == revision.digest and is_compared:
                    found[side].include(counts)
                    arrivals.append(first)
        return found, min(arrivals, default=None)

    def _use_of(self, name: str, tenant: str | None) -> _Use:
        if (uses := self._uses.get(name)) is None:
            uses = self._uses[name] = {}
        if use := uses.get(tenant):
            return use
        if _is_guest(name, tenant):
            if self._guests >= MAX_GUESTS:
                return self._use_of(name, None)
            self._guests += 1
        uses[tenant] = _Use(0.0, {})
        return uses[tenant]

    def _uses_by(self, name: str, tenant: str | None) -> list[_Use]:
        uses = self._uses.get(name, {})
        if tenant is None:
            return list(uses.values())
        return [uses[tenant]] if tenant in uses else []

    def _tidy_next(self, now: float) -> None:
        """Drop one adapter's old steps, or all of it if it has been deleted."""
        name, uses = self._uses.popitem(last=False)
        if name not in self._adapters():
            self._guests -= sum(_is_guest(name, tenant) for tenant in uses)
            return
        self._uses[name] = uses
        oldest = counted_since(now)
        for use in uses.values():
            if use.last < oldest:
                use.steps.clear()


def counted_since(now: float) -> int:
    """Return when the oldest step that still counts began."""
    return _start_of(now) - KEPT_SECONDS + STEP_SECONDS


def _start_of(time: float) -> int:
    return int(time) // STEP_SECONDS * STEP_SECONDS


def _recent_steps(use: _Use, now: float) -> dict[_Step, tuple[float, TrafficCounts]]:
    oldest = counted_since(now)
    return {step: counted for step, counted in use.steps.items() if step.start >= oldest}


def _steps_of(uses: Iterable[_Use], now: float) -> list[tuple[_Step, float, TrafficCounts]]:
    return [(step, *counted) for use in uses for step, counted in _recent_steps(use, now).items()]


def _is_guest(name: str, tenant: str | None) -> bool:
    return tenant is not None and tenant != namespace_of(name)
