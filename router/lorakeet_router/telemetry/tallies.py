"""Counts in plain numbers. The library's own take a lock, and cost a request several times more."""
# MERGED Counts requests some at a time. Done between other work, it runs cold and takes twice as long.

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from lorakeet_core.telemetry.metrics import counters
from lorakeet_router.inference.request_record import RequestRecord

ENDED = "Generation requests that have ended."
_TOKENS = {
    "prompt_tokens": "Prompt tokens, cached or not.",
    "cached_tokens": "Prompt tokens served from a cache.",
    "output_tokens": "Tokens generated.",
}

SIZE = 64

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Tally:
    outcomes: dict[str, int] = field(default_factory=dict)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    last_started: float = 0.0

    def add(self, record: RequestRecord) -> None:
        usage = record.usage
        outcomes = self.outcomes
        outcomes[record.outcome] = outcomes.get(record.outcome, 0) + 1
        self.prompt_tokens += usage.prompt_tokens
        self.cached_tokens += usage.cached_tokens
        self.output_tokens += usage.completion_tokens
        self.last_started = record.started


def tally_families(prefix: str, label: str, tallies: Mapping[str, Tally]) -> Iterator[Metric]:
    ended = (
        ((owner, outcome), count)
        for owner, tally in tallies.items()
        for outcome, count in tally.outcomes.items()
    )
    yield counters(f"{prefix}_requests", ENDED, [label, "outcome"], ended)
    for name, text in _TOKENS.items():
        tokens = (([owner], getattr(tally, name)) for owner, tally in tallies.items())
        yield counters(f"{prefix}_{name}", text, [label], tokens)


class Distribution:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


def histograms(
    name: str,
    text: str,
    labels: Sequence[str],
    series: Iterable[tuple[Sequence[str], Distribution]],
) -> Metric:
    family = HistogramMetricFamily(name, text, labels=labels)
    edges = list[str]()
    for values, each in series:
        edges = edges or [*map(floatToGoString, each.bounds), "+Inf"]
        buckets = list(zip(edges, accumulate(each.counts), strict=True))
        family.add_metric(values, buckets, each.total)
    return family


class Batches:
    def __init__(self, count: Callable[[RequestRecord], None]) -> None:
        self._count = count
        self._waiting: list[RequestRecord] = []

    def add(self, record: RequestRecord) -> None:
        self._waiting.append(record)
        if len(self._waiting) >= SIZE:
            self.flush()

    def flush(self) -> None:
        """Before the counts are read."""
        waiting = self._waiting
        self._waiting = []
        for record in waiting:
            try:
                self._count(record)
            except Exception:  # The others, and whoever happened to flush, are not to blame.
                log.exception("the request %s could not be counted", record.id)
