"""Splits the time of an engine's steps into the rates with which routers predict latency."""

from lorakeet_core.protocol.state_stream import Rates
from lorakeet_node_agent.engines.adapter_reads import AdapterReads, DecodeStep
from lorakeet_node_agent.stats import MovingRate


class StepTimer:
    def __init__(self) -> None:
        self._step = MovingRate()
        self._decode_token = MovingRate()
        self._prefill_token = MovingRate()
        self._reads = AdapterReads()

    def record(
        self,
        tokens: int,
        decoding: int,
        seconds: float,
        adapter_bytes: int = 0,
        context: int | None = None,
    ) -> None:
        """Record a step that ran `tokens` in all, of which `decoding` were decode tokens.

        `adapter_bytes` is the size of the distinct adapters in its batch, and `context` the number
        of tokens that its sequences attend to. Without that, long contexts would pass for adapters,
        so their read is not measured.
        """
        if prefill := tokens - decoding:
            self._prefill_token.add(seconds * prefill / tokens, prefill)
            return
        if context is not None:
            self._reads.add(DecodeStep(decoding, context, adapter_bytes, seconds))
        if decoding == 1:
            self._step.add(seconds)
        else:
            # Whatever the noise, the extra sequences cost at least a tenth of the step.
            self._decode_token.add(max(seconds - self._step.value, seconds / 10), decoding - 1)

    @property
    def rates(self) -> Rates:
        return Rates(
            step=self._step.value,
            decode_token=self._decode_token.value,
            prefill_token=self._prefill_token.value,
            adapter_byte=self._reads.seconds_per_byte,
        )
