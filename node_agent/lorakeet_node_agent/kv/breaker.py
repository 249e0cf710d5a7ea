"""Sets something that fails aside, for longer each time."""

import logging
import math

from lorakeet_core.outage import Outage
from lorakeet_node_agent.kv.recency import Standing

FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 300.0

log = logging.getLogger(__name__)


class Breaker:
    def __init__(self, what: str, standing: Standing) -> None:
        self._outage, self._standing = Outage(log, what), standing
        self._until, self._pause = -math.inf, 0.0

    @property
    def is_open(self) -> bool:
        """Whether it is set aside now."""
        return self._standing.now < self._until

    def trip(self, error: Exception) -> None:
        if not self.is_open:
            self._pause = min(2 * self._pause or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
            self._until = self._standing.now + self._pause
        self._outage.begins(error)

    def succeed(self) -> None:
        if not self.is_open:
            self._pause = 0.0
            self._outage.ends()
