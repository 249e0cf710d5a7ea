"""Packs a step's indices, so that they reach the device in one copy."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lorakeet_node_agent.engines.native.layers import kept_rows, slot_spans
from lorakeet_node_agent.engines.native.scheduler import Chunk, blocks_for

PROMPT_TILE_ROWS = 64
LORA_TILE_ROWS = 16
# Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
_ALIGNMENT = 4


@dataclass(frozen=True)
class StepPlan:
    """A step's indices on the device, as views of one int32 tensor."""

    decoding_rows: int
    """How many rows decode. They come before the prompts' rows."""
    positions: Tensor
    """Each row's position. Padding has -1, so it writes no KV and attends to nothing."""
    table_starts: Tensor
    """The index in `block_tables` at which each row's block table begins."""
    prompt_tiles: Tensor
    """Pairs of (first row, rows), each within one chunk."""
    lora_tiles: Tensor
    """Triples of (slot, first row, rows). Padding has no rows."""
    kept_rows: Tensor
    block_tables: Tensor


class PackedPlan:
    def __init__(self, chunks: Sequence[Chunk], padded_rows: int = 0) -> None:
        """Pack the indices. When decoding, `padded_rows` alone decides where each part begins."""
        positions: list[int] = []
        table_starts: list[int] = []
        prompt_tiles: list[int] = []
        block_tables = array("i")
        decoding_rows = 0
        for chunk in chunks:
            if (size := chunk.size) == 1:
                decoding_rows += 1
                positions.append(chunk.start)
                table_starts.append(len(block_tables))
            else:
                # The last tiles have the most to attend to, so they start first.
                for tile in reversed(_tiles(len(positions), size, PROMPT_TILE_ROWS)):
                    prompt_tiles += tile
                positions += range(chunk.start, chunk.end)
                table_starts += [len(block_tables)] * size
            block_tables += chunk.sequence.blocks[: blocks_for(chunk.end)]
        self._decoding_rows = padded_rows or decoding_rows
        self.numbers = array("i")
        self._parts = [
            self._append(positions, padded_rows, filler=-1),
            self._append(table_starts, padded_rows),
            self._append(prompt_tiles, 0),
            self._append(_lora_tiles(chunks), 3 * padded_rows),
            self._append(kept_rows(chunks), padded_rows),
            slice(len(self.numbers), None),
        ]
        self.numbers += block_tables

    def over(self, uploaded: Tensor) -> StepPlan:
        """Return the plan as views of `uploaded`, which must begin with `numbers`."""
        return StepPlan(self._decoding_rows, *(uploaded[part] for part in self._parts))

    def _append(self, numbers: list[int], padded_size: int, filler: int = 0) -> slice:
        start = len(self.numbers)
        size = max(len(numbers), padded_size)
        self.numbers.fromlist(numbers + [filler] * (size - len(numbers) + -size % _ALIGNMENT))
        return slice(start, start + size)


def _lora_tiles(chunks: Sequence[Chunk]) -> list[int]:
    numbers: list[int] = []
    for slot, first_row, rows in slot_spans(chunks):
        for tile in _tiles(first_row, rows, LORA_TILE_ROWS):
            numbers += (slot, *tile)
    return numbers


def _tiles(first_row: int, rows: int, tile_rows: int) -> list[tuple[int, int]]:
    return [(first_row + done, min(tile_rows, rows - done)) for done in range(0, rows, tile_rows)]


def tiles_for(size: int, tile: int) -> int:
    """Divide, rounding up. Triton's own `cdiv` costs microseconds a call on the host."""
    return -(-size // tile)


def padded(size: int) -> int:
    """Round a tile's side up to a power of two, and to the 16 that a matrix product needs."""
    return max(1 << (size - 1).bit_length(), 16)
