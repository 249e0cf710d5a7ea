"""How much work a request has left. Routers and agents count it in the same way."""

from collections.abc import Iterable
from dataclasses import dataclass

from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_core.protocol.state_stream import Load

# A reply that may stop by itself is always expected to run this much longer, at most:
# `max_tokens` is often the whole context.
TYPICAL_REPLY_TOKENS = 128


@dataclass(eq=False, slots=True)
class RequestProgress:
    """How far one request has come, from which its share of an agent's load follows."""

    prefill_tokens: int
    """The prompt tokens that no cache is expected to hold."""
    sampling: SamplingParams
    generated: int = 0

    @property
    def most_tokens_left(self) -> int:
        return self.sampling.max_tokens - self.generated

    @property
    def likely_tokens_left(self) -> int:
        left = self.sampling.max_tokens - self.generated
        if left > TYPICAL_REPLY_TOKENS and self.sampling.stop_tokens:
            return TYPICAL_REPLY_TOKENS
        return left


def total_load(requests: Iterable[RequestProgress], others: Iterable[Load] = ()) -> Load:
    count = 0
    prefill = 0
    decode = 0
    prompts = 0
    for request in requests:
        count += 1
        decode += request.likely_tokens_left
        if not request.generated:
            prefill += request.prefill_tokens
            prompts += 1
    for load in others:
        count += load.requests
        prefill += load.prefill_tokens
        decode += load.decode_tokens
        prompts += load.prompts
    return Load(count, prefill, decode, prompts)
