"""MERGED: write a docstring."""

# MERGED Notices an engine that hangs. The agent's heartbeats would go on, and hide that from routers.

from lorakeet_core.protocol.common import HEARTBEAT_SECONDS
from lorakeet_core.protocol.state_stream import Rates

PATIENCE_SECONDS = 30.0
# Far more than any step holds, since a token late in a long prompt is slower than the mean.
_STEP_TOKENS = 16_384


class Watchdog:
    """It counts beats, so that time in which the whole process was suspended does not count."""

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
        return self.silent_seconds > PATIENCE_SECONDS + _STEP_TOKENS * self._rates.prefill_token
