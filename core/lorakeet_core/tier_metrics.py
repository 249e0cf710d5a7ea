"""KV tiers as Prometheus metrics. Each agent exports its own, and each router those of all."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from lorakeet_core.wire import TierStats

# By the field of `TierStats` that each shows.
_PLAIN = {
    "bytes": (GaugeMetricFamily, "bytes", "KV that the tier holds."),
    "size": (GaugeMetricFamily, "size_bytes", "The most that it may hold."),
    "failing": (GaugeMetricFamily, "failing", "Whether it is set aside."),
    "restore_token": (GaugeMetricFamily, "restore_token_seconds", "To restore one token."),
    "budget_left": (GaugeMetricFamily, "budget_left_bytes", "What it may write, under a budget."),
    "hit_tokens": (CounterMetricFamily, "hit_tokens", "Prompt tokens that it served."),
    "spills": (CounterMetricFamily, "spills", "Conversations that it took from above."),
    "written_bytes": (CounterMetricFamily, "written_bytes", "KV written to it."),
    "read_bytes": (CounterMetricFamily, "read_bytes", "KV read back from it to the device."),
    "restore_seconds": (CounterMetricFamily, "restore_seconds", "Time spent restoring from it."),
}
_BY_LABEL = {
    "drops": ("reason", "dropped_blocks", "Blocks that it turned away or let go."),
    "faults": ("fault", "faults", "Reads and writes that failed."),
}


def tier_families(
    prefix: str, labels: Sequence[str], tiers: Sequence[tuple[Sequence[str], TierStats]]
) -> Iterator[Metric]:
    """Each tier comes with its values for `labels`."""
    for field, (kind, name, text) in _PLAIN.items():
        family = kind(f"{prefix}_{name}", text, labels=labels)
        for values, stats in tiers:
            if (value := getattr(stats, field)) is not None:
                family.add_metric(values, value)
        yield family
    for field, (label, name, text) in _BY_LABEL.items():
        family = CounterMetricFamily(f"{prefix}_{name}", text, labels=[*labels, label])
        for values, stats in tiers:
            for cause, count in getattr(stats, field).items():
                family.add_metric([*values, cause], count)
        yield family
