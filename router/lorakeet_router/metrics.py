"""Prometheus metrics. A label that holds a tenant's or an adapter's name has a cap."""

import asyncio
import copy
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet_router.batches import Batches
from lorakeet_router.canary_metrics import CanaryMetrics
from lorakeet_router.fleet import Fleet
from lorakeet_router.fleet_metrics import FleetMetrics
from lorakeet_router.pool_metrics import FIRST_TOKEN_BOUNDS, PoolMetrics
from lorakeet_router.tenant_metrics import TenantMetrics
from lorakeet_router.tenants.limits import Limiter
from lorakeet_router.tenants.record import RequestRecord
from lorakeet_router.text.cache import TokenizerCache
from lorakeet_router.tier_metrics import TierMetrics

SAMPLES_AT_A_TIME = 250


class Metrics:
    def __init__(self, fleet: Fleet, tokenizers: TokenizerCache, limiter: Limiter) -> None:
        self.registry = CollectorRegistry()
        self._pools, self._tenants = PoolMetrics(fleet), TenantMetrics(fleet, limiter)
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
            seconds, tokens = record.first_token_seconds, record.usage.completion_tokens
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
        cache, name = self._cache, "lorakeet_tokenizer"
        yield GaugeMetricFamily(f"{name}s", "Adapters' tokenizers in the cache.", len(cache.own))
        yield GaugeMetricFamily(f"{name}_capacity", "How many it may hold.", cache.capacity())
        yield CounterMetricFamily(f"{name}_loads", "Tokenizers loaded.", cache.loads)
        yield CounterMetricFamily(f"{name}_evictions", "Tokenizers evicted.", cache.evictions)
