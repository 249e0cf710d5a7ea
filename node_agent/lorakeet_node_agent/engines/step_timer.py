"""MERGED: write a docstring."""

# MERGED Splits the time of steps into the rates that routers predict with.
# MERGED Splits each sequence's time in the engine, up to its first token, by what it waited for.

from lorakeet_core.protocol.state_stream import Rates
from lorakeet_node_agent.stats import MovingRate


class StepTimer:
    def __init__(self) -> None:
        self._step = MovingRate()
        self._decode_token = MovingRate()
        self._prefill_token = MovingRate()

    def record(self, tokens: int, decoding: int, seconds: float) -> None:
        """A step of so many tokens, of which `decoding` are each a sequence's only one."""
        if prefill := tokens - decoding:
            self._prefill_token.add(seconds * prefill / (prefill + decoding), prefill)
        elif decoding == 1:
            self._step.add(seconds)
        else:
            # However the noise falls, a batch costs no less than this share of its time.
            self._decode_token.add(max(seconds - self._step.value, seconds / 10), decoding - 1)

    @property
    def rates(self) -> Rates:
        return Rates(self._step.value, self._decode_token.value, self._prefill_token.value)
