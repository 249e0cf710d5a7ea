"""The work between projections, each in one pass over a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet_node_agent.engine.gpu.sizes import padded, tiles_for

_GATE_TILE = 1024


def add_and_norm(
    hidden: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The sum, and its RMSNorm. The inputs stay as they are."""
    rows, width = hidden.shape
    summed = hidden if update is None else torch.empty_like(hidden)
    normed = torch.empty_like(hidden)
    _add_and_norm[(rows,)](
        hidden, update, weight, summed, normed, epsilon, width, padded(width), num_warps=8
    )
    return summed, normed


def silu_multiply(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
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
