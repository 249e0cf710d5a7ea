"""The interface that each set of kernels implements, and the order of a batch's rows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Protocol

from torch import Tensor

from lorakeet_node_agent.engines.native.scheduler import Chunk


class Layers(Protocol):
    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        """Run the layers, store the KV, and return each chunk's `kept_rows`, not yet normed.

        `hidden` has the embeddings of the chunks' tokens, and may be overwritten. The chunks are
        sorted by `row_order`.
        """


def row_order(chunk: Chunk) -> tuple[bool, int]:
    """Sort one-token chunks first, then by slot, so that adapters apply to long runs of rows."""
    return chunk.size > 1, -1 if chunk.slot is None else chunk.slot


def slot_spans(chunks: Iterable[Chunk], *, one_row_each: bool = False) -> Iterator[tuple[int, ...]]:
    """Yield (slot, first row, rows) for each run of neighbouring chunks that use one adapter."""
    row = 0
    for slot, neighbours in groupby(chunks, key=lambda chunk: chunk.slot):
        rows = sum([1 if one_row_each else chunk.size for chunk in neighbours])
        if slot is not None:
            yield slot, row, rows
        row += rows


def row_positions(chunks: Sequence[Chunk]) -> list[int]:
    return [position for chunk in chunks for position in range(chunk.start, chunk.end)]


def kept_rows(chunks: Sequence[Chunk]) -> list[int]:
    rows: list[int] = []
    end = 0
    for chunk in chunks:
        end += chunk.size
        rows += range(end - chunk.kept_rows, end)
    return rows


def sampling_rows(chunks: Sequence[Chunk], *, among_kept: bool = False) -> list[int]:
    ends = accumulate(chunk.kept_rows if among_kept else chunk.size for chunk in chunks)
    return [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.samples]
