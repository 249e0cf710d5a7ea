"""Metrics by adapter and side. They exist only while a canary does, so their number is bounded."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from lorakeet_core.catalog import CanaryEntry
from lorakeet_core.metric_families import counters, gauges
from lorakeet_router.fleet import Fleet
from lorakeet_router.sides import CANARY, STABLE
from lorakeet_router.tallies import ENDED, Distribution, histograms
from lorakeet_router.tenants.directory import Target

MAX_CANARIES = 500
_PREFIX, _LABELS = "lorakeet_canary", ("adapter", "side")


@dataclass(slots=True)
class _Side:
    first_token: Distribution
    outcomes: Counter[str] = field(default_factory=lambda: Counter(ok=0))
    output_tokens: int = 0


@dataclass(slots=True)
class _Trial:
    digest: str
    sides: dict[str, _Side]


class CanaryMetrics(Collector):
    def __init__(self, fleet: Fleet, buckets: Sequence[float]) -> None:
        self._fleet, self._buckets = fleet, buckets
        self._trials: dict[str, _Trial] = {}

    def observe(self, target: Target, outcome: str, first_token: float | None, tokens: int) -> None:
        if not target.revision or not (canary := self._canary(name := target.revision.name)):
            return
        if target.side == CANARY and target.revision.digest != canary.revision:
            return
        trial = self._trials.get(name)
        if trial is None and len(self._trials) >= MAX_CANARIES:
            return
        if trial is None or trial.digest != canary.revision:
            sides = {side: _Side(Distribution(self._buckets)) for side in (STABLE, CANARY)}
            trial = self._trials[name] = _Trial(canary.revision, sides)
        side = trial.sides[target.side]
        side.outcomes[outcome] += 1
        side.output_tokens += tokens
        if first_token is not None:
            side.first_token.add(first_token)

    def collect(self) -> Iterator[Metric]:
        shares = {
            name: canary.percent
            for name, trial in self._trials.items()
            if (canary := self._canary(name)) and canary.revision == trial.digest
        }
        self._trials = {name: self._trials[name] for name in shares}
        sides = [
            ((name, side), own)
            for name, trial in self._trials.items()
            for side, own in trial.sides.items()
        ]
        yield gauges(
            f"{_PREFIX}_percent",
            "A canary's share of conversations.",
            ["adapter"],
            (([name], percent) for name, percent in shares.items()),
        )
        yield counters(
            f"{_PREFIX}_requests",
            ENDED,
            [*_LABELS, "outcome"],
            (((*at, outcome), n) for at, side in sides for outcome, n in side.outcomes.items()),
        )
        yield counters(
            f"{_PREFIX}_output_tokens",
            "Tokens generated.",
            _LABELS,
            ((at, side.output_tokens) for at, side in sides),
        )
        yield histograms(
            f"{_PREFIX}_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            _LABELS,
            ((at, side.first_token) for at, side in sides),
        )

    def _canary(self, name: str) -> CanaryEntry | None:
        entry = self._fleet.catalog and self._fleet.catalog.adapters.get(name)
        return entry.canary if entry else None
