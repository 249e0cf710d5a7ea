"""Adds every adapter's LoRA to a fused projection in two launches: shrink (A), then expand (B).

The grids depend only on the number of tiles and on `max_rank`. Each program looks up its slot's
ranks on the device, so a captured graph serves whichever adapters the slots hold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet_node_agent.engines.native.kernels.triton.plan import LORA_TILE_ROWS, tiles_for
from lorakeet_node_agent.engines.native.lora import LoraSlots
from lorakeet_node_agent.model.config import FUSED_PROJECTIONS, MODULES

# Shrink splits its inputs so that one row has enough programs. Expand sums the parts, in order.
_MAX_SPLITS = 8
_INPUT_TILE_BYTES = 512
_RANK_TILE = 16
# Higher ranks take turns, so that a high `max_rank` does not fill the grid with idle programs.
_MAX_RANK_PROGRAMS = 12
_OUTPUT_TILE = 256
_MAX_MODULES = 3


class FusedLora:
    def __init__(self, slots: LoraSlots, fused: str) -> None:
        modules = FUSED_PROJECTIONS[fused]
        self._shrink = slots.shrink[fused]
        _, self._layers, self._rank_room, input_width = self._shrink.shape
        self._max_rank = slots.max_rank
        self._ranks = (slots.rank_table, MODULES.index(modules[0]), len(modules))
        self._input_tile = _INPUT_TILE_BYTES // self._shrink.itemsize
        self._share = tiles_for(input_width, _MAX_SPLITS * self._input_tile) * self._input_tile
        self._splits = tiles_for(input_width, self._share)
        self._rank_programs = min(tiles_for(self._rank_room, _RANK_TILE), _MAX_RANK_PROGRAMS)
        # Absent modules have no width, so that all projections share one compiled kernel.
        expands = [slots.expand[module] for module in modules]
        absent = _MAX_MODULES - len(modules)
        self._expands = expands + expands[:1] * absent
        self._widths = [expand.shape[-1] for expand in expands] + [0] * absent
        self._output_tiles = sum(tiles_for(width, _OUTPUT_TILE) for width in self._widths)

    def add(self, outputs: Tensor, inputs: Tensor, layer: int, tiles: Tensor) -> None:
        rows, input_width = inputs.shape
        tile_count = len(tiles) // 3
        parts = inputs.new_empty((rows, self._splits, self._rank_room), dtype=torch.float32)
        common = (parts, tiles, *self._ranks, layer, self._layers, self._rank_room, self._splits)
        constants = (len(MODULES), LORA_TILE_ROWS, _RANK_TILE)
        _shrink[(tile_count, self._splits, self._rank_programs)](
            inputs, self._shrink, input_width, self._share, *common, *constants, self._input_tile
        )
        _expand[(self._output_tiles, tile_count)](
            outputs,
            *self._expands,
            *self._widths,
            self._max_rank,
            *common,
            *constants,
            _OUTPUT_TILE,
            _MAX_SPLITS,
            num_stages=1,
        )


_VARYING = ["first_module", "modules", "layer", "layers", "rank_room", "splits"]


@triton.jit(do_not_specialize=_VARYING)
def _shrink(
    inputs: tl.tensor,
    weights: tl.tensor,
    width: tl.tensor,
    share: tl.tensor,
    parts: tl.tensor,
    tiles: tl.tensor,
    rank_table: tl.tensor,
    first_module: tl.tensor,
    modules: tl.tensor,
    layer: tl.tensor,
    layers: tl.tensor,
    rank_room: tl.tensor,
    splits: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    RANK_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """Multiply by A. The modules' rows follow each other in a slot, so they are one matrix."""
    slot, rows, is_row, row_count = _read_tile(tiles + 3 * tl.program_id(0), TILE_ROWS)
    rank = _rank_of_first(rank_table + slot * TABLE_WIDTH + first_module, modules, row_count)
    split = tl.program_id(1)
    start = split * share
    end = tl.minimum(start + share, width)
    matrix = weights + (slot * layers + layer) * rank_room * width
    for first_rank in range(tl.program_id(2) * RANK_TILE, rank, tl.num_programs(2) * RANK_TILE):
        ranks = (first_rank + tl.arange(0, RANK_TILE))[None, :]
        shrunk = tl.full((TILE_ROWS, RANK_TILE), 0.0, tl.float32)
        for done in range(0, end - start, INPUT_TILE):
            columns = start + done + tl.arange(0, INPUT_TILE)
            inside = columns < width
            x = tl.load(inputs + rows * width + columns[None, :], is_row & inside[None, :], 0.0)
            sources = matrix + ranks.to(tl.int64) * width + columns[:, None]
            a = tl.load(sources, (ranks < rank) & inside[:, None], 0.0)
            shrunk = tl.dot(x, a, shrunk, input_precision="ieee")
        targets = parts + (rows * splits + split) * rank_room + ranks
        tl.store(targets, shrunk, is_row & (ranks < rank))


@triton.jit(do_not_specialize=[*_VARYING, "max_rank"])
def _expand(
    outputs: tl.tensor,
    first_weights: tl.tensor,
    second_weights: tl.tensor,
    third_weights: tl.tensor,
    first_width: tl.tensor,
    second_width: tl.tensor,
    third_width: tl.tensor,
    max_rank: tl.tensor,
    parts: tl.tensor,
    tiles: tl.tensor,
    rank_table: tl.tensor,
    first_module: tl.tensor,
    modules: tl.tensor,
    layer: tl.tensor,
    layers: tl.tensor,
    rank_room: tl.tensor,
    splits: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    RANK_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Multiply by B and add to the outputs. Each tile of columns lies within one module."""
    column_tile = tl.program_id(0)
    second_tile = tl.cdiv(first_width, OUTPUT_TILE)
    third_tile = second_tile + tl.cdiv(second_width, OUTPUT_TILE)
    module = (column_tile >= second_tile).to(tl.int32) + (column_tile >= third_tile).to(tl.int32)
    weights = first_weights
    if module == 1:
        weights = second_weights
    if module == 2:
        weights = third_weights
    width = _choose(module, first_width, second_width, third_width)
    first_column = _choose(module, 0, first_width, first_width + second_width)
    column_tile -= _choose(module, 0, second_tile, third_tile)

    slot, rows, is_row, row_count = _read_tile(tiles + 3 * tl.program_id(1), TILE_ROWS)
    own_ranks = rank_table + slot * TABLE_WIDTH + first_module
    ranks_before = _rank_of_first(own_ranks, module, row_count)
    rank = tl.load(own_ranks + module, row_count > 0, 0)
    if rank > 0:
        columns = (column_tile * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE))[None, :]
        targets = outputs + rows * (first_width + second_width + third_width) + first_column
        is_target = is_row & (columns < width)
        summed = tl.load(targets + columns, is_target, 0.0).to(tl.float32)
        matrix = weights + (slot * layers + layer) * max_rank * width
        each = tl.arange(0, MAX_SPLITS)[:, None, None]
        own_parts = parts + (rows[None, :, :] * splits + each) * rank_room + ranks_before
        is_part = (each < splits) & is_row[None, :, :]
        for first_rank in range(0, rank, RANK_TILE):
            ranks = first_rank + tl.arange(0, RANK_TILE)
            is_rank = ranks < rank
            sources = matrix + ranks[:, None].to(tl.int64) * width + columns
            b = tl.load(sources, is_rank[:, None] & (columns < width), 0.0)
            shrunk = tl.load(
                own_parts + ranks[None, None, :], is_part & is_rank[None, None, :], 0.0
            )
            summed = tl.dot(tl.sum(shrunk, 0).to(b.dtype), b, summed, input_precision="ieee")
        tl.store(targets + columns, summed.to(outputs.dtype.element_ty), is_target)


@triton.jit
def _read_tile(tile: tl.tensor, TILE_ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return a tile's slot, its rows as a column, which of them exist, and how many."""
    row_count = tl.load(tile + 2)
    each = tl.arange(0, TILE_ROWS)[:, None]
    rows = (tl.load(tile + 1) + each).to(tl.int64)
    return tl.load(tile).to(tl.int64), rows, each < row_count, row_count


@triton.jit
def _rank_of_first(ranks: tl.tensor, modules: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """Return the sum of the ranks of up to three modules, or 0 for a padding tile."""
    counted = tl.where(row_count > 0, modules, 0)
    first = tl.load(ranks, counted > 0, 0)
    return first + tl.load(ranks + 1, counted > 1, 0) + tl.load(ranks + 2, counted > 2, 0)


@triton.jit
def _choose(index: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(index == 0, first, tl.where(index == 1, second, third))
