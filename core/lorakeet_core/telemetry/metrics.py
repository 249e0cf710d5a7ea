"""Builds Prometheus metrics from numbers that are kept elsewhere, such as the KV tiers' figures."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from lorakeet_core.protocol.state_stream import TierStats

Series = Iterable[tuple[Sequence[str], float]]
"""The samples of one metric, each as its label values and its number."""


def gauges(name: str, text: str, labels: Sequence[str], series: Series) -> Metric:
    return _filled(GaugeMetricFamily(name, text, labels=labels), series)


def counters(name: str, text: str, labels: Sequence[str], series: Series) -> Metric:
    return _filled(CounterMetricFamily(name, text, labels=labels), series)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, series: Series) -> Metric:
    for values, number in series:
        family.add_metric(values, number)
    return family


# These tables give the metric for each field of `TierStats`.
_PLAIN = {
    "bytes": (gauges, "bytes", "KV that the tier holds."),
    "size": (gauges, "size_bytes", "The most that it may hold."),
    "failing": (gauges, "failing", "Whether it is set aside."),
    "restore_token": (gauges, "restore_token_seconds", "To restore one token."),
    "budget_left": (gauges, "budget_left_bytes", "What it may write, under a budget."),
    "hit_tokens": (counters, "hit_tokens", "Prompt tokens that it served."),
    "spills": (counters, "spills", "Conversations that it took from above."),
    "written_bytes": (counters, "written_bytes", "KV written to it."),
    "read_bytes": (counters, "read_bytes", "KV read back from it to the device."),
    "restore_seconds": (counters, "restore_seconds", "Time spent restoring from it."),
}
_BY_LABEL = {
    "drops": ("reason", "dropped_blocks", "Blocks that it turned away or let go."),
    "faults": ("fault", "faults", "Reads and writes that failed."),
}


def tier_families(
    prefix: str, labels: Sequence[str], tiers: Sequence[tuple[Sequence[str], TierStats]]
) -> Iterator[Metric]:
    """Yield the metrics of one agent's tiers, or a fleet's. Each comes with its label values."""
    for field, (kind, name, text) in _PLAIN.items():
        known = ((at, value) for at, stats in tiers if (value := getattr(stats, field)) is not None)
        yield kind(f"{prefix}_{name}", text, labels, known)
    for field, (label, name, text) in _BY_LABEL.items():
        by_cause = (
            ([*at, cause], count)
            for at, stats in tiers
            for cause, count in getattr(stats, field).items()
        )
        yield counters(f"{prefix}_{name}", text, [*labels, label], by_cause)
