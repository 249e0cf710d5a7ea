"""Prometheus metrics of the requests that have ended: by pool, tenant, adapter and canary."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import Metric

from lorakeet_core.errors import RequestError
from lorakeet_core.protocol.catalog import CanaryEntry
from lorakeet_core.telemetry.metrics import gauges
from lorakeet_router.fleet.directory import CANARY, STABLE
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.telemetry.metric_groups import OTHERS, CappedGroup, Group, UsageGroup
from lorakeet_router.telemetry.series import Counters, Gauges, Histograms
from lorakeet_router.tenants.limits import Limiter

MAX_ADAPTERS = 1000
MAX_CANARIES = 500
MAX_TENANTS = 1000
# No namespace can have this name.
NO_TENANT = ""

_FIRST_TOKEN_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
# Each bucket is a series for every adapter.
_ADAPTER_BUCKETS = (0.1, 0.5, 2.5, 10)
_DURATION_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600, 1800)
_TOKEN_BUCKETS = (0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)
_RATIO_BUCKETS = (0.125, 0.25, 0.5, 0.8, 1, 1.25, 2, 4, 8, 16)
_FIRST_TOKEN_HELP = "From a request's arrival to its first token."


class PoolMetrics(UsageGroup):
    """Requests by pool. One that is refused before its model is known has the pool ""."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__("lorakeet", "pool")
        self._fleet = fleet
        self._pools: set[str] = set()
        self._first_token = self._histogram(
            "time_to_first_token_seconds", _FIRST_TOKEN_HELP, _FIRST_TOKEN_BUCKETS
        )
        self._predicted = self._histogram(
            "predicted_time_to_first_token_seconds",
            "What routing expected that to be.",
            _FIRST_TOKEN_BUCKETS,
        )
        self._ratio = self._histogram(
            "first_token_actual_to_predicted_ratio", "The one over the other.", _RATIO_BUCKETS
        )
        self._per_token = self._histogram(
            "time_per_output_token_seconds",
            "A whole reply's mean, after its first token.",
            _TOKEN_BUCKETS,
        )
        self._duration = self._histogram(
            "request_duration_seconds",
            "From arrival to the end of a whole reply.",
            _DURATION_BUCKETS,
        )

    def observe(self, record: RequestRecord) -> None:
        pool = record.pool or ""
        self._pools.add(pool)
        self._count(pool, record)
        if (first_token := record.first_token_seconds) is None:
            return
        labels = (pool,)
        self._first_token.observe(labels, first_token)
        if predicted := record.predicted_seconds:
            self._predicted.observe(labels, predicted)
            self._ratio.observe(labels, first_token / predicted)
        if record.outcome == "ok":
            seconds = record.seconds
            self._duration.observe(labels, seconds)
            if (later_tokens := record.usage.completion_tokens - 1) > 0:
                self._per_token.observe(labels, (seconds - first_token) / later_tokens)

    def collect(self) -> Iterator[Metric]:
        listed = self._fleet.catalog.base_models.values() if self._fleet.catalog else ()
        for pool in sorted({"", *listed, *self._pools}):
            self._start_series(pool, outcomes=("ok", "aborted", *_error_codes(RequestError)))
        return super().collect()


class TenantMetrics(CappedGroup):
    """Requests by tenant, for up to `MAX_TENANTS`."""

    def __init__(self, fleet: Fleet, limiter: Limiter) -> None:
        super().__init__("lorakeet_tenant", "tenant")
        self._fleet = fleet
        self._limiter = limiter
        self._start_series(NO_TENANT)
        self._start_series(OTHERS)

    def observe(self, record: RequestRecord) -> None:
        self._count(self._label_of(record.caller.tenant) if record.caller else NO_TENANT, record)

    def collect(self) -> Iterator[Metric]:
        self._forget_idle()
        running: dict[str, int] = defaultdict(int)
        for tenant, count in (+self._limiter.running).items():
            running[self._label_of(tenant)] += count
        yield gauges(
            "lorakeet_tenant_requests_in_flight",
            "Its requests on this router.",
            ["tenant"],
            (([label], running[label]) for label in (*self._last_seen, NO_TENANT, OTHERS)),
        )
        yield from super().collect()

    def _has_room(self) -> bool:
        return len(self._last_seen) < MAX_TENANTS

    def _forget_idle(self) -> None:
        """Remove an idle tenant's series, but only to make room or if it has no key left."""
        idle = {name for name in self._idle() if not self._limiter.running[name]}
        # Prometheus misses the first rise of a series that returns, so idleness is not enough.
        if idle and self._has_room() and (catalog := self._fleet.catalog):
            if not catalog.access.requires_keys:
                return
            idle -= {key.tenant for key in catalog.access.keys.values()}
        self._forget(idle)


class AdapterMetrics(CappedGroup):
    """Requests by adapter, for up to `MAX_ADAPTERS`. An idle one goes only to make room."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__("lorakeet_adapter", "adapter")
        self._fleet = fleet
        self._first_token = self._histogram(
            "time_to_first_token_seconds", _FIRST_TOKEN_HELP, _ADAPTER_BUCKETS
        )
        self._last_used = Gauges(
            "lorakeet_adapter_last_used_timestamp_seconds",
            "When its last request on this router ended.",
            self._labels,
        )
        self._start_series(OTHERS)

    def observe(self, record: RequestRecord) -> None:
        if name := record.adapter:
            label = self._label_of(name)
            self._count(label, record)
            self._last_used.series[(label,)] = record.time + record.seconds
            if record.first_token_seconds is not None:
                self._first_token.observe((label,), record.first_token_seconds)

    def collect(self) -> Iterator[Metric]:
        adapters = self._fleet.catalog.adapters if self._fleet.catalog else {}
        self._forget({name for name in self._last_seen if name not in adapters})
        if not self._has_room():
            self._forget(self._idle())
        return super().collect()

    def _metrics(self) -> tuple[Counters | Histograms, ...]:
        return *super()._metrics(), self._last_used

    def _has_room(self) -> bool:
        return len(self._last_seen) < MAX_ADAPTERS


class CanaryMetrics(Group):
    """Requests by adapter and side, for up to `MAX_CANARIES` adapters while they have a canary."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__("lorakeet_canary", "adapter", "side")
        self._fleet = fleet
        # This has each adapter with series, and the canary revision that they count.
        self._digests: dict[str, str] = {}
        self._output = self._counter("output_tokens", "Tokens generated.")
        self._first_token = self._histogram(
            "time_to_first_token_seconds", _FIRST_TOKEN_HELP, _FIRST_TOKEN_BUCKETS
        )

    def observe(self, record: RequestRecord) -> None:
        if not record.target or not record.target.revision:
            return
        name = record.target.revision.name
        side = record.target.side
        canary = self._canary_of(name)
        if not canary or (side == CANARY and record.digest != canary.revision):
            return
        if self._digests.get(name) != canary.revision:
            if name in self._digests:
                self._remove_series({name})
            elif len(self._digests) >= MAX_CANARIES:
                return
            self._digests[name] = canary.revision
            self._start_series(name, STABLE, outcomes=["ok"])
            self._start_series(name, CANARY, outcomes=["ok"])
        self._requests.series[name, side, record.outcome] += 1
        self._output.series[name, side] += record.usage.completion_tokens
        if record.first_token_seconds is not None:
            self._first_token.observe((name, side), record.first_token_seconds)

    def collect(self) -> Iterator[Metric]:
        percents = {
            name: canary.percent
            for name, digest in self._digests.items()
            if (canary := self._canary_of(name)) and canary.revision == digest
        }
        self._remove_series(self._digests.keys() - percents.keys())
        self._digests = {name: self._digests[name] for name in percents}
        series = (([name], percent) for name, percent in percents.items())
        text = "A canary's share of conversations."
        yield gauges("lorakeet_canary_percent", text, ["adapter"], series)
        yield from super().collect()

    def _canary_of(self, adapter: str) -> CanaryEntry | None:
        entry = self._fleet.catalog.adapters.get(adapter) if self._fleet.catalog else None
        return entry.canary if entry else None


def _error_codes(kind: type[RequestError]) -> Iterator[str]:
    yield kind.code
    for subclass in kind.__subclasses__():
        yield from _error_codes(subclass)
