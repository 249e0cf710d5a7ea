"""Gives synthetic adapters to traffic that has none."""

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from lorakeet_cli.traffic.trace import Trace

DEFAULT_ZIPF = 1.0


class Popularity:
    """The n-th adapter is drawn 1 / n^zipf times as often as the first."""

    def __init__(self, adapters: Sequence[str], zipf: float, rng: random.Random) -> None:
        self._adapters, self._rng = adapters, rng
        weights = (rank**-zipf for rank in range(1, len(adapters) + 1))
        self._cumulative = list(itertools.accumulate(weights))

    def draw(self) -> str | None:
        if not self._adapters:
            return None
        return self._rng.choices(self._adapters, cum_weights=self._cumulative)[0]


def with_adapters(trace: Trace, adapters: Sequence[str], zipf: float, seed: int) -> Trace:
    """A conversation keeps its adapter. It is known by its first block that most others lack."""
    popularity = Popularity(adapters, zipf, random.Random(seed))
    uses = Counter(block for each in trace.requests for block in set(each.blocks))
    most = len(trace.requests) / 2
    chosen: dict[int, str | None] = {}
    requests = []
    for each in trace.requests:
        own = next((block for block in each.blocks if uses[block] <= most), each.blocks[-1])
        if own not in chosen:
            chosen[own] = popularity.draw()
        requests.append(replace(each, adapter=chosen[own]))
    return trace.of(requests)
