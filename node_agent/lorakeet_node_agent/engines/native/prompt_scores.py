"""Scores a prompt's own tokens, a few rows of logits at a time.

As in the sampler, nothing reads a result until the step has ended.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lorakeet_core.protocol.generate import Logprobs
from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.scheduler import Chunk, Sequence
from lorakeet_node_agent.engines.native.slots import Slots
from lorakeet_node_agent.engines.scores import read_scores

# A group of rows has at most this many logits. On a GPU, with their copies, they take 512 MiB.
_CPU_GROUP_LOGITS = 2**23
_GPU_GROUP_LOGITS = 2**25

Scorer = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
"""A function like `score`."""


def score(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Score one token in each row, and the `count` likeliest, as `read_scores` takes them."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    width = logits.shape[1]
    tokens = tokens[:, None]
    # An adapter may have more embeddings than logits.
    own = logprobs.gather(1, tokens.clamp(max=width - 1)) - torch.where(tokens < width, 0, math.inf)
    ranks = (logprobs > own).sum(1, keepdim=True, dtype=torch.int32) + 1
    top = logprobs.topk(count)
    return torch.cat([own, top.values], 1), torch.cat([ranks, top.indices], 1)


class PendingScores:
    """The scores of one step's prompts, on their way to the host."""

    def __init__(
        self, model: Llama, slots: Slots, scorer: Scorer, hidden: Tensor, chunks: list[Chunk]
    ) -> None:
        """`hidden` has the rows that the layers keep of these chunks."""
        self._parts: list[Chunk] = []
        self._results: list[tuple[Tensor, Tensor]] = []
        rows: list[int] = []
        tokens: list[int] = []
        row = 0
        for chunk in chunks:
            if positions := chunk.scored:
                self._parts.append(Chunk(chunk.sequence, positions.start, positions.stop))
                first = row + positions.start - chunk.start
                rows += range(first, first + len(positions))
                tokens += chunk.sequence.tokens[positions.start + 1 : positions.stop + 1]
            row += chunk.kept_rows
        if not rows:
            return
        count = max(_top_count(part.sequence) for part in self._parts)
        extras = (extras for extras, _ in slots.extras_of(self._parts))
        width = max([model.config.vocab_size, *(each.vocab_size for each in extras)])
        size = max((_CPU_GROUP_LOGITS if hidden.is_cpu else _GPU_GROUP_LOGITS) // width, 1)
        hidden = hidden[upload(rows, hidden.device)]
        targets = upload(tokens, hidden.device)
        done = 0
        parts = deque(self._parts)
        while group := _take(parts, size):
            own = hidden[done : done + size]
            for logits in model.logits(own, slots.extras_of(group)):
                wanted = targets[done : done + len(logits)]
                values, numbers = scorer(logits, wanted, min(count, logits.shape[1]))
                values = values.to("cpu", non_blocking=True)
                self._results.append((values, numbers.to("cpu", non_blocking=True)))
                done += len(logits)

    def read(self) -> Iterator[tuple[Sequence, list[Logprobs] | None]]:
        """Yield each prompt's new scores, or None if they are not finite. The step must be over."""
        parts = deque(self._parts)
        for values, numbers in self._results:
            row = 0
            for part in _take(parts, len(values)):
                own = slice(row, row + part.size)
                count = _top_count(part.sequence)
                yield part.sequence, read_scores(values.numpy()[own], numbers.numpy()[own], count)
                row = own.stop


def _top_count(sequence: Sequence) -> int:
    return sequence.request.sampling.prompt_logprobs or 0


def _take(chunks: deque[Chunk], rows: int) -> list[Chunk]:
    """Remove and return the first rows, or all that there are. It may cut a chunk in two."""
    taken = []
    while rows and chunks:
        chunk = chunks.popleft()
        if chunk.size > rows:
            chunks.appendleft(Chunk(chunk.sequence, chunk.start + rows, chunk.end))
            chunk = Chunk(chunk.sequence, chunk.start, chunk.start + rows)
        taken.append(chunk)
        rows -= chunk.size
    return taken
