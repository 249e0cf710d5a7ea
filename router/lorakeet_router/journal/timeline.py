"""Tallies in steps of the wall clock, on which all routers agree."""

from collections import defaultdict

from lorakeet_router.journal.tally import Tally

KEPT_SECONDS = 900

Steps = dict[int, dict[str, Tally]]
"""By the time at which each begins."""


class Timeline:
    def __init__(self, step_seconds: int) -> None:
        self._step_seconds = step_seconds
        self._steps: Steps = {}

    def tally(self, key: str, now: float) -> Tally:
        if (start := self._start_of(now)) not in self._steps:
            self._steps = self.since(0, now) | {start: defaultdict(Tally)}
        return self._steps[start][key]

    def oldest(self, now: float) -> int:
        return self._start_of(now) - KEPT_SECONDS + self._step_seconds

    def since(self, time: float, now: float) -> Steps:
        first = max(self._start_of(time), self.oldest(now))
        return {start: step for start, step in self._steps.items() if start >= first}

    def _start_of(self, time: float) -> int:
        return int(time) // self._step_seconds * self._step_seconds
