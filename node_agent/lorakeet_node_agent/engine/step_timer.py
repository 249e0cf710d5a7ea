"""Splits the time of steps into the rates that routers predict with."""

from collections.abc import Sequence

from lorakeet_core.wire import Rates
from lorakeet_node_agent.averages import MovingRate
from lorakeet_node_agent.engine.scheduler import Chunk


class StepTimer:
    def __init__(self) -> None:
        self._step = MovingRate()
        self._decode_token = MovingRate()
        self._prefill_token = MovingRate()

    def record(self, chunks: Sequence[Chunk], seconds: float) -> None:
        decoding = sum(chunk.size == 1 for chunk in chunks)
        if prefill := sum(chunk.size for chunk in chunks) - decoding:
            self._prefill_token.add(seconds * prefill / (prefill + decoding), prefill)
        elif decoding == 1:
            self._step.add(seconds)
        else:
            # However the noise falls, a batch costs no less than this share of its time.
            self._decode_token.add(max(seconds - self._step.value, seconds / 10), decoding - 1)

    @property
    def rates(self) -> Rates:
        return Rates(self._step.value, self._decode_token.value, self._prefill_token.value)
