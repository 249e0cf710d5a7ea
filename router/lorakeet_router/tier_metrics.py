"""Each agent's KV tiers, as it last reported them."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet_router.fleet import Fleet

_LABELS = ["pool", "agent", "tier"]
# By the field of `TierStats` that each shows.
_PLAIN = {
    "bytes": (GaugeMetricFamily, "bytes", "KV that the tier holds."),
    "size": (GaugeMetricFamily, "size_bytes", "The most that it may hold."),
    "failing": (GaugeMetricFamily, "failing", "Whether it is set aside."),
    "restore_token": (GaugeMetricFamily, "restore_token_seconds", "To restore one token."),
    "hit_tokens": (CounterMetricFamily, "hit_tokens", "Prompt tokens that it served."),
    "spills": (CounterMetricFamily, "spills", "Conversations that it took from above."),
    "written_bytes": (CounterMetricFamily, "written_bytes", "KV written to it."),
    "read_bytes": (CounterMetricFamily, "read_bytes", "KV read back from it to the device."),
}
_BY_LABEL = {
    "drops": ("reason", "dropped_blocks", "Blocks that it turned away or let go."),
    "faults": ("fault", "faults", "Reads and writes that failed."),
}


class TierMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        tiers = [
            ([agent.pool, agent.name, tier], stats)
            for agent, state in self._fleet.live.items()
            for tier, stats in state.gauges.tiers.items()
        ]
        for field, (kind, name, text) in _PLAIN.items():
            family = kind(f"lorakeet_kv_{name}", text, labels=_LABELS)
            for labels, stats in tiers:
                if (value := getattr(stats, field)) is not None:
                    family.add_metric(labels, value)
            yield family
        for field, (label, name, text) in _BY_LABEL.items():
            family = CounterMetricFamily(f"lorakeet_kv_{name}", text, labels=[*_LABELS, label])
            for labels, stats in tiers:
                for cause, count in getattr(stats, field).items():
                    family.add_metric([*labels, cause], count)
            yield family
