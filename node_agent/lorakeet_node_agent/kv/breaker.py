"""Sets something that fails aside, for longer each time."""

import logging
import math
from collections.abc import Callable

from lorakeet_core.outage import Outage

FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 300.0

log = logging.getLogger(__name__)


class Breaker:
    def __init__(self, what: str, now: Callable[[], float]) -> None:
        self._outage, self._now = Outage(log, what), now
        self._until, self._pause = -math.inf, 0.0

    @property
    def is_open(self) -> bool:
        """Whether it is set aside now."""
        return self._now() < self._until

    def trip(self, error: Exception) -> None:
        if not self.is_open:
            self._pause = min(2 * self._pause or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
            self._until = self._now() + self._pause
        self._outage.begins(error)

    def succeed(self) -> None:
        if not self.is_open:
            self._pause = 0.0
            self._outage.ends()
