"""Agents and adapters, as this router sees them."""
# MERGED Each agent's KV tiers, as it last reported them.

import heapq
import time
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet_core.protocol.catalog import Catalog
from lorakeet_core.telemetry.metrics import gauges, tier_families
from lorakeet_router.fleet.fleet import Fleet

MAX_UNMET_PINS = 100


class FleetMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        catalog = self._fleet.catalog or Catalog()
        yield from self._agents(catalog)
        ready = sum(entry.status.ready.holds for entry in catalog.adapters.values())
        states = (["ready"], ready), (["not_ready"], len(catalog.adapters) - ready)
        yield gauges("lorakeet_adapters", "Adapters, by state.", ["state"], states)
        yield _unmet_pins(catalog)

    def _agents(self, catalog: Catalog) -> tuple[Metric, ...]:
        labels = ["pool", "agent"]
        pools = self._fleet.pools
        up = GaugeMetricFamily("lorakeet_agent_up", "Whether its stream is open.", labels=labels)
        in_flight = GaugeMetricFamily(
            "lorakeet_requests_in_flight", "This router's requests on an agent.", labels=labels
        )
        ejected = GaugeMetricFamily(
            "lorakeet_agent_ejected", "Whether it is up, but passed over as hung.", labels=labels
        )
        for agent in catalog.agents:
            names = [agent.pool, agent.name]
            view = pools[agent.pool].agents.get(agent.name)
            up.add_metric(names, view is not None)
            in_flight.add_metric(names, view.requests if view else 0)
            ejected.add_metric(names, view is not None and not view.is_healthy(time.monotonic()))
        return up, in_flight, ejected


def _unmet_pins(catalog: Catalog) -> Metric:
    unmet = (
        (-entry.priority, name, entry.pool, entry.status.pinned.reason)
        for name, entry in catalog.adapters.items()
        if entry.status.pin_state == "unmet"
    )
    return gauges(
        "lorakeet_adapter_pin_unmet",
        f"An adapter with fewer pins than it asks for: the {MAX_UNMET_PINS} of highest priority.",
        ["adapter", "pool", "reason"],
        ((values, 1) for _, *values in heapq.nsmallest(MAX_UNMET_PINS, unmet)),
    )


class TierMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        tiers = [
            ([agent.pool, agent.name, tier], stats)
            for agent, state in self._fleet.live.items()
            for tier, stats in state.gauges.tiers.items()
        ]
        return tier_families("lorakeet_kv", ["pool", "agent", "tier"], tiers)
