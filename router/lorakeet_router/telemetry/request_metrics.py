"""Prometheus metrics. A label that holds a tenant's or an adapter's name has a cap."""
# MERGED This router's requests, by pool.
# MERGED This router's requests, by tenant. Only so many tenants have series of their own.
# MERGED Metrics by adapter and side. They exist only while a canary does, so their number is bounded.

import asyncio
import copy
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet_core.errors import RequestError
from lorakeet_core.protocol.catalog import CanaryEntry
from lorakeet_core.telemetry.metrics import counters, gauges
from lorakeet_router.fleet.directory import CANARY, STABLE, Target
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.telemetry.fleet_metrics import FleetMetrics, TierMetrics
from lorakeet_router.telemetry.tallies import (
    ENDED,
    Batches,
    Distribution,
    Tally,
    histograms,
    tally_families,
)
from lorakeet_router.tenants.limits import Limiter
from lorakeet_router.text.tokenizer_cache import TokenizerCache

MAX_CANARIES = 500
_PREFIX = "lorakeet_canary"
_LABELS = ("adapter", "side")

FIRST_TOKEN_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_DURATION_BOUNDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600, 1800)
_TOKEN_BOUNDS = (0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)
_RATIO_BOUNDS = (0.125, 0.25, 0.5, 0.8, 1, 1.25, 2, 4, 8, 16)
# By the attribute of `_Pool` that each shows.
_HISTOGRAMS = {
    "first_token": ("time_to_first_token_seconds", "From a request's arrival to its first token."),
    "predicted": ("predicted_time_to_first_token_seconds", "What routing expected that to be."),
    "surprise": ("first_token_actual_to_predicted_ratio", "The one over the other."),
    "per_token": ("time_per_output_token_seconds", "A whole reply's mean, after its first token."),
    "duration": ("request_duration_seconds", "From arrival to the end of a whole reply."),
}

MAX_TENANTS = 1000
IDLE_SECONDS = 3600.0
# No namespace can have either name.
NO_TENANT = ""
OTHERS = "_other"

SAMPLES_AT_A_TIME = 250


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
        self._fleet = fleet
        self._buckets = buckets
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


def _codes(kind: type[RequestError]) -> Iterator[str]:
    yield kind.code
    for subclass in kind.__subclasses__():
        yield from _codes(subclass)


class _Pool:
    def __init__(self) -> None:
        # All start at 0, since `rate` cannot see the rise with which a series appears.
        self.tally = Tally(dict.fromkeys(("ok", "aborted", *_codes(RequestError)), 0))
        self.first_token = Distribution(FIRST_TOKEN_BOUNDS)
        self.predicted = Distribution(FIRST_TOKEN_BOUNDS)
        self.surprise = Distribution(_RATIO_BOUNDS)
        self.per_token = Distribution(_TOKEN_BOUNDS)
        self.duration = Distribution(_DURATION_BOUNDS)


class PoolMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        # A request that is refused before its model is known has the pool "".
        self._pools = defaultdict(_Pool, {"": _Pool()})

    def observe(self, record: RequestRecord) -> None:
        pool = self._pools[record.target.pool if record.target else ""]
        pool.tally.add(record)
        if (first_token := record.first_token_seconds) is None:
            return
        pool.first_token.add(first_token)
        if predicted := record.predicted_seconds:
            pool.predicted.add(predicted)
            pool.surprise.add(first_token / predicted)
        if record.outcome == "ok":
            pool.duration.add(seconds := record.seconds)
            if (later_tokens := record.usage.completion_tokens - 1) > 0:
                pool.per_token.add((seconds - first_token) / later_tokens)

    def collect(self) -> Iterator[Metric]:
        known = self._fleet.catalog.base_models.values() if self._fleet.catalog else ()
        pools = {name: self._pools[name] for name in sorted({*known, *self._pools})}
        yield from tally_families("lorakeet", "pool", {n: p.tally for n, p in pools.items()})
        for attribute, (name, text) in _HISTOGRAMS.items():
            series = (([pool], getattr(own, attribute)) for pool, own in pools.items() if pool)
            yield histograms(f"lorakeet_{name}", text, ["pool"], series)


class TenantMetrics(Collector):
    def __init__(self, fleet: Fleet, limiter: Limiter) -> None:
        self._fleet = fleet
        self._limiter = limiter
        self._own: dict[str, Tally] = {}
        self._shared = {NO_TENANT: Tally(), OTHERS: Tally()}

    def observe(self, record: RequestRecord) -> None:
        if (caller := record.caller) is None:
            tally = self._shared[NO_TENANT]
        else:
            tally = self._tally_of(caller.tenant) or self._shared[OTHERS]
        tally.add(record)

    def collect(self) -> Iterator[Metric]:
        self._forget_idle()
        running = Counter[str]()
        for tenant, count in (+self._limiter.running).items():
            running[tenant if self._tally_of(tenant) else OTHERS] += count
        tallies = self._own | self._shared
        yield gauges(
            "lorakeet_tenant_requests_in_flight",
            "Its requests on this router.",
            ["tenant"],
            (([tenant], running[tenant]) for tenant in tallies),
        )
        yield from tally_families("lorakeet_tenant", "tenant", tallies)

    def _tally_of(self, tenant: str) -> Tally | None:
        if (tally := self._own.get(tenant)) is None and len(self._own) < MAX_TENANTS:
            tally = self._own[tenant] = Tally(last_started=time.monotonic())
        return tally

    def _forget_idle(self) -> None:
        """Only for a cause, since Prometheus misses the first rise of a series that returns."""
        since = time.monotonic() - IDLE_SECONDS
        running = self._limiter.running
        idle = {
            t for t, tally in self._own.items() if tally.last_started < since and not running[t]
        }
        if idle and len(self._own) < MAX_TENANTS and (catalog := self._fleet.catalog):
            if not catalog.access.requires_keys:
                return
            idle -= {key.tenant for key in catalog.access.keys.values()}
        for tenant in idle:
            del self._own[tenant]


class Metrics:
    def __init__(self, fleet: Fleet, tokenizers: TokenizerCache, limiter: Limiter) -> None:
        self.registry = CollectorRegistry()
        self._pools = PoolMetrics(fleet)
        self._tenants = TenantMetrics(fleet, limiter)
        self._canaries = CanaryMetrics(fleet, FIRST_TOKEN_BOUNDS)
        self._ended = Batches(self._count)
        for collector in (
            _Flusher(self._ended),
            self._pools,
            self._tenants,
            self._canaries,
            FleetMetrics(fleet),
            TierMetrics(fleet),
            _TokenizerMetrics(tokenizers),
        ):
            self.registry.register(collector)
        ProcessCollector("lorakeet_router", registry=self.registry)

    def count(self, name: str, text: str, read: Callable[[], float]) -> None:
        """Shows a count that is kept elsewhere."""
        self.registry.register(
            _Collected(lambda: CounterMetricFamily(f"lorakeet_{name}", text, read()))
        )

    def observe(self, record: RequestRecord) -> None:
        self._ended.add(record)
        # At once, since it counts only what ends while there is a canary.
        if target := record.target:
            seconds = record.first_token_seconds
            tokens = record.usage.completion_tokens
            self._canaries.observe(target, record.outcome, seconds, tokens)

    def _count(self, record: RequestRecord) -> None:
        self._pools.observe(record)
        self._tenants.observe(record)


async def render(registry: Collector) -> bytes:
    """As `generate_latest` does, but a little at a time, so that streams go on meanwhile."""
    pieces = []
    for family in registry.collect():
        for start in range(0, len(family.samples) or 1, SAMPLES_AT_A_TIME):
            await asyncio.sleep(0)
            text = _text_of(family, slice(start, start + SAMPLES_AT_A_TIME))
            # Only the first piece keeps the lines HELP and TYPE.
            pieces.append(text.split(b"\n", 2)[2] if start else text)
    return b"".join(pieces)


def _text_of(family: Metric, samples: slice) -> bytes:
    part = copy.copy(family)
    part.samples = family.samples[samples]
    return generate_latest(_Collected(lambda: part))


class _Collected(Collector):
    def __init__(self, family: Callable[[], Metric]) -> None:
        self._family = family

    def collect(self) -> Iterator[Metric]:
        yield self._family()


class _Flusher(Collector):
    """It is registered first, so that the others have every request."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def collect(self) -> list[Metric]:
        self._batches.flush()
        return []


class _TokenizerMetrics(Collector):
    def __init__(self, cache: TokenizerCache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        cache = self._cache
        name = "lorakeet_tokenizer"
        yield GaugeMetricFamily(f"{name}s", "Adapters' tokenizers in the cache.", len(cache.own))
        yield GaugeMetricFamily(f"{name}_capacity", "How many it may hold.", cache.capacity())
        yield CounterMetricFamily(f"{name}_loads", "Tokenizers loaded.", cache.loads)
        yield CounterMetricFamily(f"{name}_evictions", "Tokenizers evicted.", cache.evictions)
