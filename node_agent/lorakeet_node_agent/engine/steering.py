"""Biases, penalties and masks before a token is drawn, and log-probabilities after.

As in the sampler, nothing here reads a result, so a sequence's counts are kept on the device.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorakeet_core.wire import Logprobs, Steering
from lorakeet_node_agent.engine.sampler import Sampler
from lorakeet_node_agent.engine.scheduler import Chunk, Sequence
from lorakeet_node_agent.engine.uploads import upload

# Finite, so that a reply whose grammar allows nothing more can still end.
_LAST_RESORT = -1e30


class Scores:
    """One token's log-probabilities, on their way to the host."""

    def __init__(self, logprobs: Tensor, token: Tensor, count: int) -> None:
        values, tokens = logprobs.topk(min(count, len(logprobs)))
        self._values = torch.cat([logprobs[token], values]).to("cpu", non_blocking=True)
        self._tokens = tokens.to("cpu", non_blocking=True)

    def read(self) -> Logprobs:
        """Once the step has ended."""
        chosen, *top = self._values.tolist()
        return Logprobs(chosen, tuple(zip(self._tokens.tolist(), top, strict=True)))


@dataclass
class Notes:
    """What a step yields besides tokens."""

    late: set[Sequence] = field(default_factory=set)
    """Their masks had not come, so their tokens are void."""
    scores: dict[Sequence, Scores] = field(default_factory=dict)


def steer(sample: Sampler, logits: Tensor, chunks: list[Chunk], notes: Notes) -> Tensor:
    """A token for each chunk. It may overwrite `logits`."""
    steered = []
    for row, chunk in enumerate(chunks):
        sequence, request = chunk.sequence, chunk.sequence.request
        if not (steering := request.sampling.steering):
            continue
        if request.masks and request.masks.empty():
            notes.late.add(sequence)
            continue
        logits = logits.float()
        own = logits[row]
        steerer = sequence.steerer = sequence.steerer or Steerer(sequence, steering, own)
        logprobs = None if steering.logprobs is None else own.log_softmax(-1)
        steerer.adjust(own, chunk.end, request.masks.get() if request.masks else None)
        steered.append((row, sequence, steerer, logprobs, steering.logprobs or 0))
    tokens = sample(logits, [(chunk.sequence.request.sampling, chunk.end) for chunk in chunks])
    for row, sequence, steerer, logprobs, count in steered:
        token = tokens[row : row + 1].clamp(min=0)
        steerer.count(token)
        if logprobs is not None:
            notes.scores[sequence] = Scores(logprobs, token, count)
    return tokens


class Steerer:
    """In vLLM's order: bias, repetition, frequency and presence, masks, then `min_p`."""

    def __init__(self, sequence: Sequence, steering: Steering, like: Tensor) -> None:
        self._steering, self._how = steering, sequence.request.sampling
        self._width, self._device = len(like), like.device
        prompt = sequence.request.prompt
        reply_start = len(prompt) - steering.continued
        self._may_end_at = reply_start + steering.min_tokens
        self._stop_tokens = self._ids(self._how.stop_tokens)
        self._biased = self._ids(token for token, _ in steering.logit_bias)
        biases = [bias for token, bias in steering.logit_bias if token < self._width]
        self._biases = upload(biases, self._device, torch.float32)
        self._divisors: Tensor | None = None
        self._counts: Tensor | None = None
        if steering.repetition_penalty != 1:
            self._divisors = torch.ones_like(like)
            self._divisors.index_fill_(0, self._ids(set(prompt)), steering.repetition_penalty)
        if steering.presence_penalty or steering.frequency_penalty:
            self._counts = torch.zeros_like(like)
        self.count(self._ids(prompt[reply_start:]))

    def adjust(self, logits: Tensor, position: int, mask: bytes | None) -> None:
        steering = self._steering
        if steering.logit_bias:
            logits.index_add_(0, self._biased, self._biases)
        if (divisors := self._divisors) is not None:
            # Positive ones are divided and the rest multiplied. `where` takes six times as long.
            worse = torch.minimum if steering.repetition_penalty > 1 else torch.maximum
            worse(logits / divisors, logits * divisors, out=logits)
        if (counts := self._counts) is not None:
            logits.sub_(counts, alpha=steering.frequency_penalty)
            logits.sub_(counts.sign(), alpha=steering.presence_penalty)
        if position < self._may_end_at:
            logits.index_fill_(0, self._stop_tokens, _LAST_RESORT)
        if mask is not None:
            _apply_mask(mask, logits)
        if steering.min_p and not self._how.is_greedy:
            lowest = logits.max() + self._how.temperature * math.log(steering.min_p)
            logits.masked_fill_(logits < lowest, -math.inf)

    def count(self, tokens: Tensor) -> None:
        if self._divisors is not None:
            self._divisors.index_fill_(0, tokens, self._steering.repetition_penalty)
        if self._counts is not None:
            self._counts.index_add_(0, tokens, torch.ones_like(tokens, dtype=torch.float32))

    def _ids(self, tokens: Iterable[int]) -> Tensor:
        """An adapter may have more embeddings than logits."""
        return upload([token for token in tokens if 0 <= token < self._width], self._device)


def _apply_mask(mask: bytes, logits: Tensor) -> None:
    """Tokens beyond its end are forbidden too."""
    packed = torch.frombuffer(bytearray(mask), dtype=torch.uint8)
    if logits.is_cuda:
        packed = packed.pin_memory().to(logits.device, non_blocking=True)
    offsets = _offsets_by_byte(logits.device).index_select(0, packed.int()).flatten()[: len(logits)]
    logits[: len(offsets)] += offsets
    logits[len(offsets) :] = -math.inf


@functools.cache
def _offsets_by_byte(device: torch.device) -> Tensor:
    rows = [[0.0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)]
    return torch.tensor(rows, dtype=torch.float32, device=device)
