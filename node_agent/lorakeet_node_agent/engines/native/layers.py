"""MERGED: write a docstring."""

# MERGED One way of running the model: plain torch, C++ or Triton.

from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

from torch import Tensor

from lorakeet_node_agent.engines.native.scheduler import Chunk


class Layers(Protocol):
    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        """Store the chunks' KV, and return the last row of each that samples, before the norm.

        `hidden` has the embeddings of the chunks' tokens, in order, and may be overwritten. The
        chunks of one token come first, and each kind is sorted by slot.
        """


def row_order(chunk: Chunk) -> tuple[bool, int]:
    """So that adapters apply to long runs of rows."""
    slot = chunk.sequence.request.slot
    return chunk.size > 1, -1 if slot is None else slot


def row_positions(chunks: Sequence[Chunk]) -> list[int]:
    return [position for chunk in chunks for position in range(chunk.start, chunk.end)]


def sampling_rows(chunks: Sequence[Chunk]) -> list[int]:
    ends = accumulate(chunk.size for chunk in chunks)
    return [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.samples]
