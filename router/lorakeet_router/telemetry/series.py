"""Counters, gauges and histograms as plain numbers, for code that runs only on the event loop.

prometheus_client's own take a lock at each update, and list all their samples in one go.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import INF, floatToGoString

from lorakeet_core.telemetry.metrics import counters, gauges
from lorakeet_router.telemetry.scrape import SAMPLES_AT_A_TIME

Labels = tuple[str, ...]

T = TypeVar("T")


class Counters:
    _make_family = staticmethod(counters)

    def __init__(self, name: str, text: str, labels: Labels) -> None:
        self.series: defaultdict[Labels, float] = defaultdict(int)
        self._family = name, text, labels

    def parts(self) -> Iterator[Metric]:
        """Yield the family in the parts that `render` joins."""
        for some in _split(self.series, SAMPLES_AT_A_TIME):
            yield self._make_family(*self._family, some)


class Gauges(Counters):
    _make_family = staticmethod(gauges)


@dataclass(slots=True)
class _Histogram:
    counts: list[int]
    total: float = 0.0


class Histograms:
    def __init__(self, name: str, text: str, labels: Labels, buckets: Sequence[float]) -> None:
        edges = [*map(float, buckets), INF]
        self.series: defaultdict[Labels, _Histogram] = defaultdict(
            lambda: _Histogram([0] * len(edges))
        )
        self._name = name
        self._text = text
        self._labels = labels
        self._edges = edges

    def observe(self, labels: Labels, value: float) -> None:
        histogram = self.series[labels]
        histogram.counts[bisect_left(self._edges, value)] += 1
        histogram.total += value

    def parts(self) -> Iterator[Metric]:
        """Yield the family in the parts that `render` joins."""
        edges = list(map(floatToGoString, self._edges))
        for some in _split(self.series, SAMPLES_AT_A_TIME // len(edges)):
            family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
            for labels, histogram in some:
                buckets = list(zip(edges, accumulate(histogram.counts), strict=True))
                family.add_metric(labels, buckets, histogram.total)
            yield family


def _split(series: dict[Labels, T], size: int) -> Iterator[list[tuple[Labels, T]]]:
    """Yield the series that there are now, a few at a time. With none, yield an empty list."""
    listed = list(series.items())
    for start in range(0, len(listed) or 1, size):
        yield listed[start : start + size]
