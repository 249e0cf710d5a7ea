"""Measures time: moving averages of rates, and what each request waited for."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

from lorakeet_core.protocol.generate import Timings

# Each wait is a field of `Timings`.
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
    """What a request waited for from moment to moment, up to its first token. It reads no clock."""

    def __init__(self) -> None:
        self._changes: list[tuple[Wait, float]] = []

    def switch_to(self, wait: Wait, since: float) -> None:
        """Start another wait. `since` may be in the past, but rewrites no earlier change."""
        if not self._changes:
            self._changes.append((wait, since))
        elif wait != self._changes[-1][0]:
            self._changes.append((wait, max(since, self._changes[-1][1])))

    def end_with(self, spans: tuple[WaitSpan, ...], now: float) -> None:
        """Append spans that were measured on another clock, of which the last has just ended."""
        for wait, start, _ in spans:
            self.switch_to(wait, now - (spans[-1].end - start))

    def until(self, end: float) -> tuple[WaitSpan, ...]:
        pairs = pairwise([*self._changes, (None, end)])
        return tuple(
            WaitSpan(w, start, stop) for (w, start), (_, stop) in pairs if w and stop > start
        )


@dataclass(frozen=True)
class EngineTimings(Timings):
    """The waits inside an engine. The agent counts any time that they leave out as queue."""

    spans: tuple[WaitSpan, ...] = ()


def seconds_by_wait(spans: Iterable[WaitSpan]) -> dict[str, float]:
    seconds: dict[str, float] = dict.fromkeys(WAITS, 0.0)
    for wait, start, end in spans:
        seconds[wait] += end - start
    return seconds
