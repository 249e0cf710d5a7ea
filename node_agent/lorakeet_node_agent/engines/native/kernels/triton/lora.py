"""Adds every adapter's LoRA to a fused projection in two launches: shrink (A), then expand (B).

The grids depend only on the number of tiles and on `max_rank`. Each program looks up its slot's
ranks and pages on the device, so a captured graph serves whichever adapters the slots hold.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet_node_agent.engines.native.kernels.triton.plan import LORA_TILE_ROWS, tiles_for
from lorakeet_node_agent.engines.native.slots import PagedSlots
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
    def __init__(self, slots: PagedSlots, fused: str) -> None:
        modules = FUSED_PROJECTIONS[fused]
        shapes = slots.layout.config.projection_shapes
        input_width = shapes[modules[0]][1]
        self._rank_room = len(modules) * slots.max_rank
        self._pages = (slots.pages, slots.layout.page_size, slots.page_table)
        self._tables = (slots.page_table.shape[1], slots.row_table, MODULES.index(modules[0]))
        self._modules = len(modules)
        self._input_tile = _INPUT_TILE_BYTES // slots.pages.itemsize
        self._share = tiles_for(input_width, _MAX_SPLITS * self._input_tile) * self._input_tile
        self._splits = tiles_for(input_width, self._share)
        self._rank_programs = min(tiles_for(self._rank_room, _RANK_TILE), _MAX_RANK_PROGRAMS)
        # Absent modules have no width, so that all projections share one compiled kernel.
        self._widths = [shapes[module][0] for module in modules]
        self._widths += [0] * (_MAX_MODULES - len(modules))
        self._output_tiles = sum(tiles_for(width, _OUTPUT_TILE) for width in self._widths)

    def add(self, outputs: Tensor, inputs: Tensor, layer: int, tiles: Tensor) -> None:
        rows, input_width = inputs.shape
        tile_count = len(tiles) // 3
        parts = inputs.new_empty((rows, self._splits, self._rank_room), dtype=torch.float32)
        common = (parts, tiles, *self._pages, *self._tables, layer, self._rank_room, self._splits)
        constants = (len(MODULES), LORA_TILE_ROWS, _RANK_TILE)
        _shrink[(tile_count, self._splits, self._rank_programs)](
            inputs, input_width, self._share, self._modules, *common, *constants, self._input_tile
        )
        _expand[(self._output_tiles, tile_count)](
            outputs, *self._widths, *common, *constants, _OUTPUT_TILE, _MAX_SPLITS, num_stages=1
        )


_VARYING = ["most_pages", "first_module", "layer", "rank_room", "splits"]


@triton.jit(do_not_specialize=[*_VARYING, "modules"])
def _shrink(
    inputs: tl.tensor,
    width: tl.tensor,
    share: tl.tensor,
    modules: tl.tensor,
    parts: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    page_table: tl.tensor,
    most_pages: tl.tensor,
    row_table: tl.tensor,
    first_module: tl.tensor,
    layer: tl.tensor,
    rank_room: tl.tensor,
    splits: tl.tensor,
    MODULE_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    RANK_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    """Multiply by A. The modules' rows are taken one after another, as if of one matrix."""
    slot, rows, is_row, row_count = _read_tile(tiles + 3 * tl.program_id(0), TILE_ROWS)
    entries = row_table + 3 * (slot * MODULE_COUNT + first_module)
    counted = tl.where(row_count > 0, modules, 0)
    rank = _rank_of_first(entries, counted)
    split = tl.program_id(1)
    start = split * share
    end = tl.minimum(start + share, width)
    for first_rank in range(tl.program_id(2) * RANK_TILE, rank, tl.num_programs(2) * RANK_TILE):
        ranks = (first_rank + tl.arange(0, RANK_TILE))[None, :]
        is_rank = ranks < rank
        second = _rank_of_first(entries, tl.minimum(counted, 1))
        third = _rank_of_first(entries, tl.minimum(counted, 2))
        module = (ranks >= second).to(tl.int32) + (ranks >= third).to(tl.int32)
        entry = entries + 3 * module
        numbers = tl.load(entry + 1, is_rank, 0) + layer * tl.load(entry, is_rank, 0)
        numbers += ranks - _choose(module, 0, second, third)
        starts = _row_starts(page_table + slot * most_pages, page_size, numbers, width, is_rank)
        shrunk = tl.full((TILE_ROWS, RANK_TILE), 0.0, tl.float32)
        for done in range(0, end - start, INPUT_TILE):
            columns = start + done + tl.arange(0, INPUT_TILE)
            inside = columns < width
            x = tl.load(inputs + rows * width + columns[None, :], is_row & inside[None, :], 0.0)
            a = tl.load(pages + starts + columns[:, None], is_rank & inside[:, None], 0.0)
            shrunk = tl.dot(x, a, shrunk, input_precision="ieee")
        tl.store(parts + (rows * splits + split) * rank_room + ranks, shrunk, is_row & is_rank)


@triton.jit(do_not_specialize=_VARYING)
def _expand(
    outputs: tl.tensor,
    first_width: tl.tensor,
    second_width: tl.tensor,
    third_width: tl.tensor,
    parts: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    page_table: tl.tensor,
    most_pages: tl.tensor,
    row_table: tl.tensor,
    first_module: tl.tensor,
    layer: tl.tensor,
    rank_room: tl.tensor,
    splits: tl.tensor,
    MODULE_COUNT: tl.constexpr,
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
    width = _choose(module, first_width, second_width, third_width)
    first_column = _choose(module, 0, first_width, first_width + second_width)
    column_tile -= _choose(module, 0, second_tile, third_tile)

    slot, rows, is_row, row_count = _read_tile(tiles + 3 * tl.program_id(1), TILE_ROWS)
    entries = row_table + 3 * (slot * MODULE_COUNT + first_module)
    rank = tl.load(entries + 3 * module, row_count > 0, 0)
    if rank > 0:
        first_number = tl.load(entries + 3 * module + 2) + layer * rank
        columns = (column_tile * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE))[None, :]
        targets = outputs + rows * (first_width + second_width + third_width) + first_column
        is_target = is_row & (columns < width)
        summed = tl.load(targets + columns, is_target, 0.0).to(tl.float32)
        each = tl.arange(0, MAX_SPLITS)[:, None, None]
        own_parts = parts + (rows[None, :, :] * splits + each) * rank_room
        own_parts += _rank_of_first(entries, module)
        is_part = (each < splits) & is_row[None, :, :]
        own_pages = page_table + slot * most_pages
        for first_rank in range(0, rank, RANK_TILE):
            ranks = first_rank + tl.arange(0, RANK_TILE)
            is_rank = ranks < rank
            starts = _row_starts(own_pages, page_size, first_number + ranks, width, is_rank)
            b = tl.load(
                pages + starts[:, None] + columns, is_rank[:, None] & (columns < width), 0.0
            )
            shrunk = tl.load(
                own_parts + ranks[None, None, :], is_part & is_rank[None, None, :], 0.0
            )
            summed = tl.dot(tl.sum(shrunk, 0).to(b.dtype), b, summed, input_precision="ieee")
        tl.store(targets + columns, summed.to(outputs.dtype.element_ty), is_target)


@triton.jit
def _row_starts(
    own_pages: tl.tensor,
    page_size: tl.tensor,
    numbers: tl.tensor,
    width: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Return where an adapter's rows begin among all pages. `ModuleRows` says how they count."""
    rows_per_page = page_size // width
    page = tl.load(own_pages + numbers // rows_per_page, mask, 0).to(tl.int64)
    return page * page_size + numbers % rows_per_page * width


@triton.jit
def _read_tile(tile: tl.tensor, TILE_ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return a tile's slot, its rows as a column, which of them exist, and how many."""
    row_count = tl.load(tile + 2)
    each = tl.arange(0, TILE_ROWS)[:, None]
    rows = (tl.load(tile + 1) + each).to(tl.int64)
    return tl.load(tile).to(tl.int64), rows, each < row_count, row_count


@triton.jit
def _rank_of_first(entries: tl.tensor, modules: tl.tensor) -> tl.tensor:
    """Return the sum of the ranks of up to three modules, from their `ModuleRows`."""
    first = tl.load(entries, modules > 0, 0)
    return first + tl.load(entries + 3, modules > 1, 0) + tl.load(entries + 6, modules > 2, 0)


@triton.jit
def _choose(index: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(index == 0, first, tl.where(index == 1, second, third))
