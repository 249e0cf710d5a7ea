"""Prometheus metrics from numbers that are kept elsewhere."""

from collections.abc import Iterable, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

Series = Iterable[tuple[Sequence[str], float]]
"""Each with a value for every label."""


def gauges(name: str, text: str, labels: Sequence[str], series: Series) -> Metric:
    return _filled(GaugeMetricFamily(name, text, labels=labels), series)


def counters(name: str, text: str, labels: Sequence[str], series: Series) -> Metric:
    return _filled(CounterMetricFamily(name, text, labels=labels), series)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, series: Series) -> Metric:
    for values, number in series:
        family.add_metric(values, number)
    return family
