"""Detects a hung engine, which the agent's own heartbeats would hide from routers."""

from lorakeet_core.protocol.common import HEARTBEAT_SECONDS
from lorakeet_core.protocol.state_stream import Rates

HANG_SECONDS = 30.0
# This is far more than a step holds, since tokens late in a long prompt are slower than the mean.
_STEP_TOKENS = 16_384


class Watchdog:
    """Counts silence in heartbeats, so that a suspended process does not look like a hang."""

    def __init__(self) -> None:
        self.silent_seconds = 0.0
        self._rates: Rates | None = None

    def note_report(self, rates: Rates) -> None:
        self.silent_seconds = 0.0
        self._rates = rates

    def note_beat(self) -> None:
        self.silent_seconds += HEARTBEAT_SECONDS

    @property
    def has_hung(self) -> bool:
        if self._rates is None:
            return False
        return self.silent_seconds > HANG_SECONDS + _STEP_TOKENS * self._rates.prefill_token
