"""Splits the time of an engine's steps into the rates with which routers predict latency."""

from lorakeet_core.protocol.state_stream import Rates
from lorakeet_node_agent.stats import MovingRate


class StepTimer:
    def __init__(self) -> None:
        self._step = MovingRate()
        self._decode_token = MovingRate()
        self._prefill_token = MovingRate()

    def record(self, tokens: int, decoding: int, seconds: float, adapter_bytes: int = 0) -> None:
        """Record a step that ran `tokens` in all, of which `decoding` were decode tokens.

        `adapter_bytes` is the size of the distinct adapters in its batch.
        """
        if prefill := tokens - decoding:
            self._prefill_token.add(seconds * prefill / tokens, prefill)
        elif decoding == 1:
            self._step.add(seconds)
        else:
            # Whatever the noise, the extra sequences cost at least a tenth of the step.
            self._decode_token.add(max(seconds - self._step.value, seconds / 10), decoding - 1)

    @property
    def rates(self) -> Rates:
        return Rates(self._step.value, self._decode_token.value, self._prefill_token.value)
