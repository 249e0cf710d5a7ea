"""Prometheus metrics. No label holds text that a client chose, so their number is bounded."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet_core.catalog import Catalog
from lorakeet_router.canary_metrics import CanaryMetrics
from lorakeet_router.fleet import Fleet, Target
from lorakeet_router.openai_api.replies import Usage
from lorakeet_router.text.cache import TokenizerCache
from lorakeet_router.tier_metrics import TierMetrics

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


@dataclass
class RequestRecord:
    id: str
    target: Target | None = None
    outcome: str = "aborted"
    usage: Usage = field(default_factory=Usage)
    started: float = field(default_factory=time.monotonic)
    first_token_seconds: float | None = None

    def note_output(self, prompt_tokens: int, cached_tokens: int) -> None:
        if self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self.started
            self.usage.prompt_tokens, self.usage.cached_tokens = prompt_tokens, cached_tokens


class Metrics:
    def __init__(self, fleet: Fleet, tokenizers: TokenizerCache) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_FleetGauges(fleet))
        self._canaries = CanaryMetrics(fleet, _LATENCY_BUCKETS)
        registry.register(self._canaries)
        registry.register(TierMetrics(fleet))
        registry.register(_TokenizerMetrics(tokenizers))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"lorakeet_{name}", text, ["pool", *labels], registry=registry)

        self._requests = counter("requests", "Generation requests that have ended.", "outcome")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens served from a cache.")
        self._output_tokens = counter("output_tokens", "Tokens generated.")
        self._first_token = Histogram(
            "lorakeet_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            ["pool"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )

    def observe(self, record: RequestRecord) -> None:
        pool = record.target.pool if record.target else ""
        if record.target:
            tokens = record.usage.completion_tokens
            self._canaries.observe(
                record.target, record.outcome, record.first_token_seconds, tokens
            )
        self._requests.labels(pool, record.outcome).inc()
        if record.first_token_seconds is not None:
            self._first_token.labels(pool).observe(record.first_token_seconds)
            self._prompt_tokens.labels(pool).inc(record.usage.prompt_tokens)
            self._cached_tokens.labels(pool).inc(record.usage.cached_tokens)
            self._output_tokens.labels(pool).inc(record.usage.completion_tokens)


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
        for agent in catalog.agents:
            up.add_metric([agent.pool, agent.name], agent in fleet.live)
            in_flight.add_metric([agent.pool, agent.name], len(fleet.dispatches[agent].in_flight))
        adapters = GaugeMetricFamily("lorakeet_adapters", "Adapters, by state.", labels=["state"])
        ready = sum(entry.status.ready.holds for entry in catalog.adapters.values())
        adapters.add_metric(["ready"], ready)
        adapters.add_metric(["not_ready"], len(catalog.adapters) - ready)
        yield from (up, in_flight, adapters)


class _TokenizerMetrics(Collector):
    def __init__(self, cache: TokenizerCache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        cache, name = self._cache, "lorakeet_tokenizer"
        yield GaugeMetricFamily(f"{name}s", "Adapters' tokenizers in the cache.", len(cache.own))
        yield GaugeMetricFamily(f"{name}_capacity", "How many it may hold.", cache.capacity())
        yield CounterMetricFamily(f"{name}_loads", "Tokenizers loaded.", cache.loads)
        yield CounterMetricFamily(f"{name}_evictions", "Tokenizers evicted.", cache.evictions)
