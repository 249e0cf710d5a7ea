"""How fast a level restores."""

import math

from lorakeet_node_agent.averages import MovingRate
from lorakeet_node_agent.kv.tasks import Task

# A level is not given up for a hiccup, and one that is given up is measured again after a while.
EVIDENCE_SECONDS, FRESH_SECONDS = 0.5, 60.0
_FADE = 0.97


class RestoreSpeed:
    def __init__(self) -> None:
        self._rate, self._seconds, self._at = MovingRate(_FADE), 0.0, -math.inf

    @property
    def seconds_per_block(self) -> float:
        """0 before the first restore."""
        return self._rate.value

    def proven_seconds_per_block(self, now: float) -> float:
        """0 if the evidence is slight or old."""
        is_proven = self._seconds >= EVIDENCE_SECONDS and now - self._at < FRESH_SECONDS
        return self._rate.value if is_proven else 0.0

    def record(self, task: Task, blocks: int) -> None:
        if task.submitted_at - self._at >= FRESH_SECONDS:
            self._rate, self._seconds = MovingRate(_FADE), 0.0
        # Reads overlap, so each is charged only the time since the one before it ended.
        seconds = max(task.finished_at - max(task.submitted_at, self._at), 0)
        self._rate.add(seconds, blocks)
        self._seconds += seconds
        self._at = max(self._at, task.finished_at)
