"""Averages that follow a changing machine."""
# MERGED What a request waited for, from moment to moment, up to its first token. It is told the time.

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

from lorakeet_core.protocol.generate import Timings

# Each is a field of `Timings`.
Wait = Literal["queue", "slot_wait", "adapter_load", "restore", "prefill"]
WAITS: tuple[Wait, ...] = get_args(Wait)


class MovingRate:
    """Seconds per unit, where a sample counts by its size and older samples fade."""

    def __init__(self, fade: float = 0.9) -> None:
        self._fade = fade
        self._seconds = 0.0
        self._units = 0.0

    def add(self, seconds: float, units: float = 1) -> None:
        self._seconds = self._seconds * self._fade + seconds
        self._units = self._units * self._fade + units

    @property
    def value(self) -> float:
        return max(self._seconds, 0.0) / self._units if self._units else 0.0


class WaitSpan(NamedTuple):
    wait: Wait
    start: float
    end: float


class WaitTimeline:
    def __init__(self) -> None:
        self._turns: list[tuple[Wait, float]] = []

    @property
    def wait(self) -> Wait | None:
        return self._turns[-1][0] if self._turns else None

    def turn_to(self, wait: Wait, since: float) -> None:
        """`since` may be past, but it changes nothing before the last turn."""
        if wait != self.wait:
            self._turns.append((wait, max(since, self._turns[-1][1]) if self._turns else since))

    def end_with(self, stretches: tuple[WaitSpan, ...], now: float) -> None:
        """Take over those of another clock, whose last has just ended."""
        for wait, start, _ in stretches:
            self.turn_to(wait, now - (stretches[-1].end - start))

    def until(self, end: float) -> tuple[WaitSpan, ...]:
        turns = pairwise([*self._turns, (None, end)])
        return tuple(
            WaitSpan(w, start, stop) for (w, start), (_, stop) in turns if w and stop > start
        )


@dataclass(frozen=True)
class EngineTimings(Timings):
    """An engine's part, for the agent alone, which counts any time that it leaves out as queue."""

    stretches: tuple[WaitSpan, ...] = ()


def seconds_by_wait(stretches: Iterable[WaitSpan]) -> dict[str, float]:
    seconds: dict[str, float] = dict.fromkeys(WAITS, 0.0)
    for wait, start, end in stretches:
        seconds[wait] += end - start
    return seconds
