"""Each agent's KV tiers, as it last reported them."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from lorakeet_core.tier_metrics import tier_families
from lorakeet_router.fleet import Fleet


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
