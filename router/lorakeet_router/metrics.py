"""Prometheus metrics. No label holds text that a client chose, so their number is bounded."""

import time
from collections.abc import Callable, Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet_core.catalog import Catalog
from lorakeet_router.canary_metrics import CanaryMetrics
from lorakeet_router.fleet import Fleet
from lorakeet_router.tenants.limits import Limiter
from lorakeet_router.tenants.record import RequestRecord
from lorakeet_router.text.cache import TokenizerCache
from lorakeet_router.tier_metrics import TierMetrics

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_TOKENS = {
    "prompt_tokens": "Prompt tokens, cached or not.",
    "cached_tokens": "Prompt tokens served from a cache.",
    "output_tokens": "Tokens generated.",
}


class Metrics:
    def __init__(self, fleet: Fleet, tokenizers: TokenizerCache, limiter: Limiter) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_FleetGauges(fleet))
        registry.register(_TenantGauges(limiter))
        self._canaries = CanaryMetrics(fleet, _LATENCY_BUCKETS)
        registry.register(self._canaries)
        registry.register(TierMetrics(fleet))
        registry.register(_TokenizerMetrics(tokenizers))

        def counter(name: str, text: str, *labels: str) -> Callable[..., Counter]:
            return cache(Counter(f"lorakeet_{name}", text, labels, registry=registry).labels)

        ended = "Generation requests that have ended."
        self._requests = counter("requests", ended, "pool", "outcome")
        self._tenant_requests = counter("tenant_requests", ended, "tenant", "outcome")
        self._tokens = [
            (counter(name, text, "pool"), counter(f"tenant_{name}", text, "tenant"))
            for name, text in _TOKENS.items()
        ]
        first_token = Histogram(
            "lorakeet_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            ["pool"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self._first_token = cache(first_token.labels)

    def count(self, name: str, text: str, read: Callable[[], float]) -> None:
        """Shows a count that is kept elsewhere."""
        self.registry.register(_Count(f"lorakeet_{name}", text, read))

    def observe(self, record: RequestRecord) -> None:
        target, usage, seconds = record.target, record.usage, record.first_token_seconds
        pool, tenant = target.pool if target else "", record.caller.tenant if record.caller else ""
        if target:
            self._canaries.observe(target, record.outcome, seconds, usage.completion_tokens)
        self._requests(pool, record.outcome).inc()
        self._tenant_requests(tenant, record.outcome).inc()
        if seconds is not None:
            self._first_token(pool).observe(seconds)
        if usage.prompt_tokens:
            counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
            for (by_pool, by_tenant), tokens in zip(self._tokens, counts, strict=True):
                by_pool(pool).inc(tokens)
                by_tenant(tenant).inc(tokens)


class _Count(Collector):
    def __init__(self, name: str, text: str, read: Callable[[], float]) -> None:
        self._name, self._text, self._read = name, text, read

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(self._name, self._text, self._read())


class _TenantGauges(Collector):
    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter

    def collect(self) -> Iterator[Metric]:
        in_flight = GaugeMetricFamily(
            "lorakeet_tenant_requests_in_flight", "Its requests on this router.", labels=["tenant"]
        )
        for tenant, count in self._limiter.running.items():
            in_flight.add_metric([tenant], count)
        yield in_flight


class _FleetGauges(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[GaugeMetricFamily]:
        fleet = self._fleet
        catalog = fleet.catalog or Catalog()
        labels = ["pool", "agent"]
        up = GaugeMetricFamily("lorakeet_agent_up", "Whether its stream is open.", labels=labels)
        in_flight = GaugeMetricFamily(
            "lorakeet_requests_in_flight", "This router's requests on an agent.", labels=labels
        )
        ejected = GaugeMetricFamily(
            "lorakeet_agent_ejected", "Whether it is up, but passed over as hung.", labels=labels
        )
        for agent in catalog.agents:
            names, view = [agent.pool, agent.name], fleet.pools[agent.pool].agents.get(agent.name)
            up.add_metric(names, view is not None)
            in_flight.add_metric(names, view.requests if view else 0)
            ejected.add_metric(names, view is not None and not view.is_healthy(time.monotonic()))
        adapters = GaugeMetricFamily("lorakeet_adapters", "Adapters, by state.", labels=["state"])
        ready = sum(entry.status.ready.holds for entry in catalog.adapters.values())
        adapters.add_metric(["ready"], ready)
        adapters.add_metric(["not_ready"], len(catalog.adapters) - ready)
        yield from (up, in_flight, ejected, adapters)


class _TokenizerMetrics(Collector):
    def __init__(self, cache: TokenizerCache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        cache, name = self._cache, "lorakeet_tokenizer"
        yield GaugeMetricFamily(f"{name}s", "Adapters' tokenizers in the cache.", len(cache.own))
        yield GaugeMetricFamily(f"{name}_capacity", "How many it may hold.", cache.capacity())
        yield CounterMetricFamily(f"{name}_loads", "Tokenizers loaded.", cache.loads)
        yield CounterMetricFamily(f"{name}_evictions", "Tokenizers evicted.", cache.evictions)
