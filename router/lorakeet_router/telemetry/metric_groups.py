"""Groups of request metrics that share their labels, and how their series begin and end."""

import time
from collections.abc import Container, Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.registry import Collector

from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.telemetry.series import Counters, Histograms

IDLE_SECONDS = 3600.0
# No namespace or adapter can have this name.
OTHERS = "_other"


class Group(Collector):
    """Metrics that share their first labels. Every group counts requests by outcome."""

    def __init__(self, prefix: str, *labels: str) -> None:
        self._prefix = prefix
        self._labels = labels
        self._requests = Counters(
            f"{prefix}_requests", "Generation requests that have ended.", (*labels, "outcome")
        )
        self._counters: list[Counters] = []
        self._histograms: list[Histograms] = []

    def collect(self) -> Iterator[Metric]:
        for metric in self._metrics():
            yield from metric.parts()

    def _metrics(self) -> tuple[Counters | Histograms, ...]:
        return self._requests, *self._counters, *self._histograms

    def _counter(self, name: str, text: str) -> Counters:
        self._counters.append(Counters(f"{self._prefix}_{name}", text, self._labels))
        return self._counters[-1]

    def _histogram(self, name: str, text: str, buckets: Sequence[float]) -> Histograms:
        self._histograms.append(Histograms(f"{self._prefix}_{name}", text, self._labels, buckets))
        return self._histograms[-1]

    def _start_series(self, *labels: str, outcomes: Sequence[str] = ()) -> None:
        """Start series at 0, since `rate` cannot see the rise with which a series appears."""
        for outcome in outcomes:
            self._requests.series[*labels, outcome] += 0
        for counter in self._counters:
            counter.series[labels] += 0
        # Requests with no pool or tenant have no first token, so they need no histograms.
        for histogram in self._histograms if labels[0] else ():
            histogram.series[labels]

    def _remove_series(self, names: Container[str]) -> None:
        """Remove every series whose first label is one of `names`."""
        for metric in self._metrics():
            for labels in [labels for labels in metric.series if labels[0] in names]:
                del metric.series[labels]


class UsageGroup(Group):
    """A group that also counts tokens."""

    def __init__(self, prefix: str, label: str) -> None:
        super().__init__(prefix, label)
        self._prompt = self._counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._cached = self._counter("cached_tokens", "Prompt tokens served from a cache.")
        self._output = self._counter("output_tokens", "Tokens generated.")
        self._device = self._counter("device_seconds", "Their share of the devices' time.")

    def _count(self, name: str, record: RequestRecord) -> None:
        labels = (name,)
        usage = record.usage
        self._requests.series[name, record.outcome] += 1
        self._prompt.series[labels] += usage.prompt_tokens
        self._cached.series[labels] += usage.cached_tokens
        self._output.series[labels] += usage.completion_tokens
        self._device.series[labels] += usage.device_seconds


class CappedGroup(UsageGroup):
    """A group in which the first names to come get series, and the rest share those of `OTHERS`."""

    def __init__(self, prefix: str, label: str) -> None:
        super().__init__(prefix, label)
        # This has each name with series of its own, and the time of its last request.
        self._last_seen: dict[str, float] = {}

    def _has_room(self) -> bool:
        raise NotImplementedError

    def _label_of(self, name: str) -> str:
        """Return a name's label, after giving it series of its own if there is room."""
        if name not in self._last_seen:
            if not self._has_room():
                return OTHERS
            self._last_seen[name] = time.monotonic()
            self._start_series(name)
        return name

    def _count(self, name: str, record: RequestRecord) -> None:
        if name in self._last_seen:
            self._last_seen[name] = record.started
        super()._count(name, record)

    def _idle(self) -> set[str]:
        since = time.monotonic() - IDLE_SECONDS
        return {name for name, at in self._last_seen.items() if at < since}

    def _forget(self, names: set[str]) -> None:
        if names:
            self._remove_series(names)
        for name in names:
            del self._last_seen[name]
