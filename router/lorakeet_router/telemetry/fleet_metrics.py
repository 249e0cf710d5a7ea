"""Prometheus gauges that are read at each scrape: agents, adapters, KV tiers and tokenizers."""

import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet_core.protocol.catalog import Catalog
from lorakeet_core.runtime.batches import batches
from lorakeet_core.telemetry.metrics import gauges, tier_families
from lorakeet_router.fleet.directory import ADAPTERS_AT_A_TIME
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.text.tokenizer_cache import TokenizerCache

MAX_UNMET_PINS = 100


class FleetMetrics(Collector):
    def __init__(self, fleet: Fleet, tokenizers: TokenizerCache) -> None:
        self._fleet = fleet
        self._tokenizers = tokenizers

    def collect(self) -> Iterator[Metric]:
        catalog = self._fleet.catalog or Catalog()
        yield from self._agents(catalog)
        pools = sorted(set(catalog.base_models.values()))
        waiting = (([pool], self._fleet.awaiting_agent[pool]) for pool in pools)
        text = "Requests that wait for their pool to have an agent."
        yield gauges("lorakeet_requests_awaiting_agent", text, ["pool"], waiting)
        tiers = [
            ([agent.pool, agent.name, tier], stats)
            for agent, state in self._fleet.live.items()
            for tier, stats in state.gauges.tiers.items()
        ]
        yield from tier_families("lorakeet_kv", ["pool", "agent", "tier"], tiers)
        cache = self._tokenizers
        name = "lorakeet_tokenizer"
        yield GaugeMetricFamily(f"{name}s", "Adapters' tokenizers in the cache.", len(cache.own))
        yield GaugeMetricFamily(f"{name}_capacity", "How many it may hold.", cache.capacity())
        yield CounterMetricFamily(f"{name}_loads", "Tokenizers loaded.", cache.loads)
        yield CounterMetricFamily(f"{name}_evictions", "Tokenizers evicted.", cache.evictions)

    def _agents(self, catalog: Catalog) -> tuple[Metric, ...]:
        labels = ["pool", "agent"]
        up = GaugeMetricFamily("lorakeet_agent_up", "Whether its stream is open.", labels=labels)
        in_flight = GaugeMetricFamily(
            "lorakeet_requests_in_flight", "This router's requests on an agent.", labels=labels
        )
        ejected = GaugeMetricFamily(
            "lorakeet_agent_ejected", "Whether it is up, but passed over as hung.", labels=labels
        )
        for agent in catalog.agents:
            names = [agent.pool, agent.name]
            view = self._fleet.pools[agent.pool].agents.get(agent.name)
            up.add_metric(names, view is not None)
            in_flight.add_metric(names, view.requests if view else 0)
            ejected.add_metric(names, view is not None and not view.is_healthy(time.monotonic()))
        return up, in_flight, ejected


async def adapter_families(catalog: Catalog) -> list[Metric]:
    counts = dict.fromkeys(("ready", "suspended", "not_ready"), 0)
    unmet: list[tuple[int, str, str, str]] = []
    async for adapters in batches(catalog.adapters.items(), ADAPTERS_AT_A_TIME):
        for name, entry in adapters:
            counts[entry.status.readiness] += 1
            if entry.status.pin_state == "unmet":
                unmet.append((-entry.priority, name, entry.pool, entry.status.pinned.reason))
        unmet = sorted(unmet)[:MAX_UNMET_PINS]
    states = (([state], count) for state, count in counts.items())
    text = f"An adapter with fewer pins than it asks for: the {MAX_UNMET_PINS} of highest priority."
    pins = ((pin[1:], 1) for pin in unmet)
    return [
        gauges("lorakeet_adapters", "Adapters, by state.", ["state"], states),
        gauges("lorakeet_adapter_pin_unmet", text, ["adapter", "pool", "reason"], pins),
    ]
