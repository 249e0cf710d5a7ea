"""The kernels that pass once over a row: RMSNorm, SiLU, RoPE with the KV write, Gumbel noise."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.kernels.triton.plan import StepPlan, padded, tiles_for

_GATE_TILE = 1024
_HEAD_TILE = 16
_NOISE_TILE = 2048


def add_and_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Return `hidden + update` and its RMSNorm, and leave the inputs unchanged."""
    rows, width = hidden.shape
    summed = hidden if update is None else torch.empty_like(hidden)
    normed = torch.empty_like(hidden)
    _add_and_norm[(rows,)](
        hidden, update, weight, summed, normed, epsilon, width, padded(width), num_warps=8
    )
    return summed, normed


def silu_multiply(gate_up: Tensor) -> Tensor:
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    gated = gate_up.new_empty((rows, width))
    _silu_multiply[(rows, tiles_for(width, _GATE_TILE))](gate_up, gated, width, _GATE_TILE)
    return gated


@triton.jit
def _add_and_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scales = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    row = tl.load(hidden + places, inside, 0.0).to(tl.float32)
    if update is not None:
        row += tl.load(update + places, inside, 0.0).to(tl.float32)
        rounded = row.to(summed.dtype.element_ty)
        tl.store(summed + places, rounded, inside)
        row = rounded.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row, 0) / WIDTH + epsilon)
    tl.store(normed + places, (row * scales).to(normed.dtype.element_ty), inside)


@triton.jit
def _silu_multiply(
    gate_up: tl.tensor, gated: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    product = gate / (1.0 + tl.exp(-gate)) * up
    tl.store(gated + row * WIDTH + columns, product.to(gated.dtype.element_ty), inside)


def rotate_and_store(
    qkv: Tensor,
    queries: Tensor,
    blocks: Tensor,
    layer: int,
    plan: StepPlan,
    rows: slice,
    rotation: tuple[Tensor, Tensor],
    head_norms: tuple[Tensor | None, Tensor | None],
    epsilon: float,
) -> None:
    """Norm and rotate `rows` into `queries` and the blocks. `qkv` is kept, for redoing rows."""
    _, layers, _, block_tokens, kv_heads, head_size = blocks.shape
    heads = queries.shape[1]
    _rotate_and_store[(rows.stop - rows.start, tiles_for(heads + 2 * kv_heads, _HEAD_TILE))](
        qkv,
        queries,
        blocks,
        plan.positions,
        plan.table_starts,
        plan.block_tables,
        *rotation,
        *head_norms,
        epsilon,
        rows.start,
        layer,
        layers,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=head_size // 2,
        PADDED_HALF=padded(head_size // 2),
        BLOCK_TOKENS=block_tokens,
        HEAD_TILE=_HEAD_TILE,
    )


@triton.jit(do_not_specialize=["first_row", "layer", "layers"])
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    first_row: tl.tensor,
    layer: tl.tensor,
    layers: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
) -> None:
    row = (first_row + tl.program_id(0)).to(tl.int64)
    position = tl.load(positions + row)
    is_real = position >= 0
    entry = tl.load(table_starts + row) + position // BLOCK_TOKENS
    block = tl.load(block_tables + entry, is_real, 0).to(tl.int64)

    # The heads are those of the queries, then of the keys, then of the values.
    heads = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None]
    pairs = tl.arange(0, PADDED_HALF)[None, :]
    is_pair = pairs < HALF
    inside = (heads < HEADS + 2 * KV_HEADS) & is_pair
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS
    sources = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * (2 * HALF) + pairs
    given_low = tl.load(sources, inside, 0.0)
    given_high = tl.load(sources + HALF, inside, 0.0)

    low = given_low.to(tl.float32)
    high = given_high.to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= scale * _either(is_query, query_norm + pairs, key_norm + pairs, is_pair)
        later = pairs + HALF
        high *= scale * _either(is_query, query_norm + later, key_norm + later, is_pair)
    cos = tl.load(cosines + row * HALF + pairs, is_pair, 0.0).to(tl.float32)
    sin = tl.load(sines + row * HALF + pairs, is_pair, 0.0).to(tl.float32)
    new_low = tl.where(is_value, given_low, (low * cos - high * sin).to(given_low.dtype))
    new_high = tl.where(is_value, given_high, (high * cos + low * sin).to(given_low.dtype))

    targets = queries + (row * HEADS + heads) * (2 * HALF) + pairs
    tl.store(targets, new_low, inside & is_query)
    tl.store(targets + HALF, new_high, inside & is_query)

    page = (block * layers + layer) * 2 + is_value.to(tl.int64)
    kv_head = heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    token = page * BLOCK_TOKENS + position % BLOCK_TOKENS
    cached = blocks + (token * KV_HEADS + kv_head) * (2 * HALF) + pairs
    is_stored = inside & (heads >= HEADS) & is_real
    tl.store(cached, new_low, is_stored)
    tl.store(cached + HALF, new_high, is_stored)


@triton.jit
def _either(is_first: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_first, tl.load(first, mask, 0.0), tl.load(second, mask, 0.0)).to(tl.float32)


def add_noise(scores: Tensor, seeds: Sequence[int]) -> None:
    """Add Gumbel noise. Philox is stateless, so it depends only on token id and row seed."""
    rows, width = scores.shape
    with torch.cuda.device_of(scores):
        _add_noise[(rows, tiles_for(width, _NOISE_TILE))](
            scores, upload(seeds, scores.device), width, _NOISE_TILE
        )


# An adapter may have any vocabulary, and no request should wait for the compiler.
@triton.jit(do_not_specialize=["width"])
def _add_noise(scores: tl.tensor, seeds: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = tokens < width
    places = scores + row * width + tokens
    uniform = tl.maximum(tl.rand(tl.load(seeds + row), tokens), 1e-20)
    # A GPU's fast logarithm may reach 0 just below 1, which would make the noise infinite.
    exponential = tl.maximum(-tl.log(uniform), 2.0**-24)
    tl.store(places, tl.load(places, inside) - tl.log(exponential), inside)
