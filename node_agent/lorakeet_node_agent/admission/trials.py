"""When the next new revision may take a slot, to show that the engine can load it.

Thousands may be waiting. They go one at a time, so they all use the same slot. A load holds up
every reply and may evict a busy adapter, so beside requests they go in bursts, with rests between.
"""

import math

from lorakeet_node_agent.admission.ticket import Ticket

BURST_SECONDS = 2.0
# A rest is this many times as long as its burst.
REST_FACTOR = 3
# With no request for this long, trials take no rest.
QUIET_SECONDS = 10.0


class TrialQueue:
    def __init__(self) -> None:
        self.current: Ticket | None = None
        """This one is in the queue of requests."""
        self.pending: dict[Ticket, None] = {}
        self._load_began = math.inf
        self._burst_seconds = 0.0
        self._rest_ends = -math.inf
        self._busy_at = -math.inf

    def note_requests(self, now: float) -> None:
        self._busy_at = now

    def note_loading(self, now: float) -> None:
        self._load_began = min(self._load_began, now)

    def end_current(self, now: float) -> None:
        self._burst_seconds += max(now - self._load_began, 0)
        self._load_began = math.inf
        self.current = None
        if self._burst_seconds >= BURST_SECONDS:
            self._rest_ends = now + REST_FACTOR * self._burst_seconds
            self._burst_seconds = 0.0

    def start_next(self, now: float) -> Ticket | None:
        """Return the ticket that is to join the queue of requests now, if any is."""
        is_resting = now < min(self._rest_ends, self._busy_at + QUIET_SECONDS)
        if self.current or is_resting or not self.pending:
            return None
        self.current = next(iter(self.pending))
        del self.pending[self.current]
        self.current.waiting_since = now
        return self.current
