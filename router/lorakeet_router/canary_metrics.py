"""Metrics by adapter and side. They exist only while a canary does, so their number is bounded."""

from collections.abc import Iterator, Sequence

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet_core.catalog import CanaryEntry
from lorakeet_router.fleet import Fleet
from lorakeet_router.sides import CANARY, STABLE
from lorakeet_router.tenants.directory import Target

MAX_CANARIES = 500


class CanaryMetrics(Collector):
    def __init__(self, fleet: Fleet, buckets: Sequence[float]) -> None:
        self._fleet, labels = fleet, ["adapter", "side"]
        # The canary's digest, and the outcomes seen, by adapter.
        self._counted: dict[str, tuple[str, set[tuple[str, str]]]] = {}
        self._requests = Counter(
            "lorakeet_canary_requests",
            "Requests that have ended.",
            [*labels, "outcome"],
            registry=None,
        )
        self._output_tokens = Counter(
            "lorakeet_canary_output_tokens", "Tokens generated.", labels, registry=None
        )
        self._first_token = Histogram(
            "lorakeet_canary_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            labels,
            buckets=buckets,
            registry=None,
        )

    def observe(self, target: Target, outcome: str, first_token: float | None, tokens: int) -> None:
        if not target.revision or not (canary := self._canary(name := target.revision.name)):
            return
        if target.side == CANARY and target.revision.digest != canary.revision:
            return
        if name not in self._counted or self._counted[name][0] != canary.revision:
            self._forget_ended()
            if len(self._counted) >= MAX_CANARIES:
                return
            self._counted[name] = canary.revision, set()
            for side in (STABLE, CANARY):
                self._output_tokens.labels(name, side)
                self._first_token.labels(name, side)
        self._counted[name][1].add((target.side, outcome))
        self._requests.labels(name, target.side, outcome).inc()
        self._output_tokens.labels(name, target.side).inc(tokens)
        if first_token is not None:
            self._first_token.labels(name, target.side).observe(first_token)

    def collect(self) -> Iterator[Metric]:
        self._forget_ended()
        share = GaugeMetricFamily(
            "lorakeet_canary_percent", "A canary's share of conversations.", labels=["adapter"]
        )
        for name in self._counted:
            if canary := self._canary(name):
                share.add_metric([name], canary.percent)
        yield share
        for metric in (self._requests, self._output_tokens, self._first_token):
            yield from metric.collect()

    def _canary(self, name: str) -> CanaryEntry | None:
        entry = self._fleet.catalog and self._fleet.catalog.adapters.get(name)
        return entry.canary if entry else None

    def _forget_ended(self) -> None:
        for name, (digest, outcomes) in list(self._counted.items()):
            if (canary := self._canary(name)) and canary.revision == digest:
                continue
            del self._counted[name]
            for side, outcome in outcomes:
                self._requests.remove(name, side, outcome)
            for side in (STABLE, CANARY):
                self._output_tokens.remove(name, side)
                self._first_token.remove(name, side)
