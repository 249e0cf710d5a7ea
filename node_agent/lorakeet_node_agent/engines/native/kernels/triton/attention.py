"""Paged attention in Triton, which reads keys and values in place through the block tables."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet_node_agent.engines.native.kernels.triton.plan import (
    PROMPT_TILE_ROWS,
    StepPlan,
    padded,
)

_NO_WINDOW = 2**30
# This bounds the shared memory of a program, whatever the head size and the precision.
_KEY_TILE_BYTES = 16 * 1024
# Contexts are split until decoding has about this many programs. Even a large batch gets a few
# splits, or one long sequence would hold up the rest.
_DECODE_PROGRAMS = 2048
_MIN_SPLITS = 4
_MAX_SPLITS = 32


def attend(
    queries: Tensor, blocks: Tensor, layer: int, window: int | None, plan: StepPlan
) -> Tensor:
    """Attend with `queries` of [rows, heads, head size], whose own KV is already stored."""
    _, layers, _, block_tokens, kv_heads, head_size = blocks.shape
    heads = queries.shape[1]
    padded_head = padded(head_size)
    attended = torch.empty_like(queries)
    context = (blocks, plan.positions, plan.table_starts, plan.block_tables)
    settings = (layer, layers, min(window or _NO_WINDOW, _NO_WINDOW))
    constants = {
        "SCALE": math.log2(math.e) / math.sqrt(head_size),
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "HEAD_SIZE": head_size,
        "PADDED_HEAD": padded_head,
        "BLOCK_TOKENS": block_tokens,
        "KEY_TILE": min(max(_KEY_TILE_BYTES // (padded_head * blocks.itemsize), 16), 64),
    }
    if rows := plan.decoding_rows:
        splits = min(max(_DECODE_PROGRAMS // (rows * kv_heads), _MIN_SPLITS), _MAX_SPLITS)
        parts = queries.new_empty((rows, heads, splits, head_size), dtype=torch.float32)
        log_sums = parts.new_empty((rows, heads, splits))
        padded_group = padded(heads // kv_heads)
        _attend_split[(rows, kv_heads, splits)](
            queries, parts, log_sums, *context, *settings, PADDED_GROUP=padded_group, **constants
        )
        _merge_splits[(rows * heads,)](
            parts, log_sums, attended, splits, head_size, padded_head, _MAX_SPLITS
        )
    if tiles := len(plan.prompt_tiles) // 2:
        _attend_prompt[(heads, tiles)](
            queries, attended, plan.prompt_tiles, *context, *settings, PROMPT_TILE_ROWS, **constants
        )
    return attended.flatten(1)


@triton.jit(do_not_specialize=["layer", "layers", "window"])
def _attend_prompt(
    queries: tl.tensor,
    attended: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    layer: tl.tensor,
    layers: tl.tensor,
    window: tl.tensor,
    TILE_ROWS: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """Attend for one head of one tile of a prompt's rows."""
    head = tl.program_id(0)
    first_row = tl.load(tiles + 2 * tl.program_id(1))
    row_count = tl.load(tiles + 2 * tl.program_id(1) + 1)
    first_position = tl.load(positions + first_row)
    rows = tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, PADDED_HEAD)[None, :]
    places = ((first_row + rows).to(tl.int64) * HEADS + head)[:, None] * HEAD_SIZE + dims
    inside = (rows < row_count)[:, None] & (dims < HEAD_SIZE)
    result, _ = _attend_span(
        tl.load(queries + places, inside, 0.0),
        first_position + rows,
        blocks + head // (HEADS // KV_HEADS) * HEAD_SIZE,
        block_tables + tl.load(table_starts + first_row),
        tl.maximum(first_position + 1 - window, 0),
        first_position + row_count,
        layer,
        layers,
        window,
        SCALE,
        KV_HEADS * HEAD_SIZE,
        HEAD_SIZE,
        BLOCK_TOKENS,
        KEY_TILE,
    )
    tl.store(attended + places, result.to(attended.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["layer", "layers", "window"])
def _attend_split(
    queries: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    layer: tl.tensor,
    layers: tl.tensor,
    window: tl.tensor,
    PADDED_GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """Attend for the query heads that share a KV head, over one split of a row's context."""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    position = tl.load(positions + row)
    oldest = tl.maximum(position + 1 - window, 0)
    share = tl.cdiv(position + 1 - oldest, splits * KEY_TILE) * KEY_TILE
    start = oldest + split * share
    members = tl.arange(0, PADDED_GROUP)
    is_member = members < HEADS // KV_HEADS
    heads = row * HEADS + kv_head * (HEADS // KV_HEADS) + members
    dims = tl.arange(0, PADDED_HEAD)[None, :]
    inside = is_member[:, None] & (dims < HEAD_SIZE)
    result, log_sum = _attend_span(
        tl.load(queries + heads[:, None] * HEAD_SIZE + dims, inside, 0.0),
        position + tl.full((PADDED_GROUP,), 0, tl.int32),
        blocks + kv_head * HEAD_SIZE,
        block_tables + tl.load(table_starts + row),
        start,
        tl.minimum(start + share, position + 1),
        layer,
        layers,
        window,
        SCALE,
        KV_HEADS * HEAD_SIZE,
        HEAD_SIZE,
        BLOCK_TOKENS,
        KEY_TILE,
    )
    places = heads * splits + split
    tl.store(parts + places[:, None] * HEAD_SIZE + dims, result, inside)
    tl.store(log_sums + places, log_sum, is_member)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    attended: tl.tensor,
    splits: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    each = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_HEAD)
    places = head * splits + each
    log_sum = tl.load(log_sums + places, each < splits, float("-inf"))
    inside = (each < splits)[:, None] & (dims < HEAD_SIZE)[None, :]
    results = tl.load(parts + places[:, None] * HEAD_SIZE + dims[None, :], inside, 0.0)
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    targets = attended + head * HEAD_SIZE + dims
    tl.store(targets, merged.to(attended.dtype.element_ty), dims < HEAD_SIZE)


@triton.jit
def _attend_span(
    queries: tl.tensor,
    query_positions: tl.tensor,
    head_in_blocks: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    layer: tl.tensor,
    layers: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    TOKEN_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return an online softmax's result, zeros for an empty span, and log2 of its denominator."""
    dims = tl.arange(0, queries.shape[1])[None, :]
    # This starts finite, so that a row with nothing to see in a tile never computes inf - inf.
    highest = tl.full((queries.shape[0],), -1e30, tl.float32)
    total = tl.full((queries.shape[0],), 0.0, tl.float32)
    result = tl.full((queries.shape[0], queries.shape[1]), 0.0, tl.float32)
    for first in range(start, end, KEY_TILE):
        key_positions = first + tl.arange(0, KEY_TILE)
        exists = key_positions < end
        block = tl.load(table + key_positions // BLOCK_TOKENS, exists, 0).to(tl.int64)
        tokens = (block * layers + layer) * (2 * BLOCK_TOKENS) + key_positions % BLOCK_TOKENS
        sources = head_in_blocks + tokens[:, None] * TOKEN_SIZE + dims
        # What lies past the end is never loaded: a weight of zero would not hide a NaN.
        inside = exists[:, None] & (dims < HEAD_SIZE)
        keys = tl.load(sources, inside, 0.0)
        values = tl.load(sources + BLOCK_TOKENS * TOKEN_SIZE, inside, 0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        ages = query_positions[:, None] - key_positions[None, :]
        scores = tl.where(exists[None, :] & (ages >= 0) & (ages < window), scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        total = total * decay + tl.sum(weights, 1)
        result *= decay[:, None]
        result = tl.dot(weights.to(values.dtype), values, result, input_precision="ieee")
        highest = new_highest
    total = tl.where(total == 0.0, 1.0, total)
    return result / total[:, None], highest + tl.log2(total)
