"""Renders the metrics page without holding up the event loop."""

import asyncio
import copy
from collections.abc import Callable, Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

SAMPLES_AT_A_TIME = 250


class FunctionCollector(Collector):
    """Collects the one metric family that a function returns."""

    def __init__(self, family: Callable[[], Metric]) -> None:
        self._family = family

    def collect(self) -> Iterator[Metric]:
        yield self._family()


async def render(registry: Collector) -> bytes:
    """Return what `generate_latest` would, a little at a time, so that streams keep flowing."""
    pieces = []
    for family in registry.collect():
        for start in range(0, len(family.samples) or 1, SAMPLES_AT_A_TIME):
            await asyncio.sleep(0)
            text = _render_samples(family, start)
            # Only the first piece keeps the lines HELP and TYPE.
            pieces.append(text.split(b"\n", 2)[2] if start else text)
    return b"".join(pieces)


def _render_samples(family: Metric, start: int) -> bytes:
    part = copy.copy(family)
    part.samples = family.samples[start : start + SAMPLES_AT_A_TIME]
    return generate_latest(FunctionCollector(lambda: part))
