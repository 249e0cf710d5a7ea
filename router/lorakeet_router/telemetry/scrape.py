"""Renders the metrics page without holding up the event loop."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from lorakeet_core.runtime.batches import batches

SAMPLES_AT_A_TIME = 100


class FunctionCollector(Collector):
    """Collects the one metric family that a function returns."""

    def __init__(self, family: Callable[[], Metric]) -> None:
        self._family = family

    def collect(self) -> Iterator[Metric]:
        yield self._family()


async def render(families: Iterable[Metric]) -> list[bytes]:
    """Return in pieces what `generate_latest` would. A family may come in consecutive parts."""
    pieces = []
    last_name = None
    async for (part,) in batches(_short_parts(families), 1):
        text = generate_latest(FunctionCollector(partial(copy.copy, part)))
        # Only a family's first piece keeps the lines HELP and TYPE.
        pieces.append(text.split(b"\n", 2)[2] if part.name == last_name else text)
        last_name = part.name
    return pieces


def _short_parts(families: Iterable[Metric]) -> Iterator[Metric]:
    for family in families:
        for start in range(0, len(family.samples) or 1, SAMPLES_AT_A_TIME):
            part = copy.copy(family)
            part.samples = family.samples[start : start + SAMPLES_AT_A_TIME]
            yield part
