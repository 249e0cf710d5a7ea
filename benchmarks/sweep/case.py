"""A case, and how it is measured at its two sizes."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from sweep.inputs import Inputs
from sweep.meter import Usage

FACTOR = 10
MOST_GROWTH = 12
# Allocators take memory in large pieces and keep it, so a smaller rise says nothing.
MEMORY_FLOOR = 8 * 1024**2


@dataclass(frozen=True)
class Case:
    name: str
    size: int
    """The usual size, in the unit that the name ends with."""
    run: Callable[..., Usage]
    """It takes the `Lab`, the `Inputs` and a size, and does the work once."""
    has_attention: bool = False
    """If True, the engine's time is quadratic by nature, and is left out of the growth."""
    is_slow: bool = False
    """If True, a call takes long enough to be steady, and has nothing to warm up."""


@dataclass(frozen=True)
class Result:
    case: Case
    size: int
    usual: Usage
    large: Usage

    @property
    def seconds(self):
        return self._counted(self.large)

    @property
    def growth(self):
        return self.seconds / self._counted(self.usual)

    @property
    def memory_growth(self):
        return max(self.large.memory, MEMORY_FLOOR) / max(self.usual.memory, MEMORY_FLOOR)

    @property
    def grows_too_fast(self):
        return max(self.growth, self.memory_growth) > MOST_GROWTH

    def _counted(self, usage):
        attention = usage.seconds["engine"] if self.case.has_attention else 0
        return sum(usage.seconds.values()) - attention


def measure(case, lab, seed, scale, seconds):
    """Take turns between the sizes for `seconds`, and for longer if the growth looks too fast."""
    size = max(round(case.size * scale), 1)
    samples = {size: [], size * FACTOR: []}

    def call(size, turn):
        return case.run(lab, Inputs(f"{seed} {case.name} {size} {turn}", lab.vocabulary), size)

    def sample(turns):
        deadline = time.monotonic() + seconds
        while turns > 0 or time.monotonic() < deadline:
            turns -= 1
            for each, found in samples.items():
                found.append(call(each, len(found)))
        return Result(case, size, *map(_typical, samples.values()))

    if not case.is_slow:
        call(size, "warm-up")
    result = sample(1 if case.is_slow else 3)
    return sample(2 if case.is_slow else 4) if result.grows_too_fast else result


def _typical(samples):
    """Return the median time, and the most memory, since later calls reuse what the first took."""
    parts = samples[0].seconds
    seconds = {part: statistics.median(each.seconds[part] for each in samples) for part in parts}
    return Usage(seconds, max(each.memory for each in samples))
