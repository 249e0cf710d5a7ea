"""DoRA's factor for a projection's output: its magnitude over the norm of its row of W + sBA.

A row's squared norm is |w|² + 2s b·(Aw) + s² b·(AAᵀb). The first term is the same for all adapters,
and the others need no matrix as large as W.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lorakeet_node_agent.engines.native.kernels.cpu.layers import PackedLinear
from lorakeet_node_agent.engines.native.linear import Projection
from lorakeet_node_agent.model.peft.adapter import Lora

# This bounds the float32 copy of base weights that is made on the device.
_PIECE_ELEMENTS = 2**24
# If the terms cancel to less than this share of their size, their sum has too few true digits.
_LEAST_SHARE = 0.05

_base_squares: WeakKeyDictionary[Projection, Tensor] = WeakKeyDictionary()


def dora_gains(projection: Projection, parts: Sequence[tuple[slice, Lora]], gains: Tensor) -> None:
    """Write the factors into `gains`. Each of `parts` is a module's outputs, and its LoRA."""
    if (base_squares := _base_squares.get(projection)) is None:
        pieces = _pieces(projection.dense_weight())
        base_squares = torch.cat([rows.float().square().sum(1) for rows in pieces]).cpu()
        _base_squares[projection] = base_squares
    weight = None if isinstance(projection, PackedLinear) else projection.dense_weight()
    for outputs, lora in parts:
        assert lora.magnitude is not None
        a = lora.a.float()
        b = lora.b.float() * lora.scale
        if isinstance(projection, PackedLinear):
            overlaps = projection.multiply_alone(a, outputs).T
        else:
            assert weight is not None
            inputs = a.to(weight.device).T
            overlaps = torch.cat([rows.float() @ inputs for rows in _pieces(weight[outputs])]).cpu()
        # The ranks may cancel each other too, so the size is that of each rank's update alone.
        gram = a @ a.T
        size = torch.addmv(base_squares[outputs], b.square(), gram.diagonal())
        squares = base_squares[outputs] + torch.addmm(overlaps, b, gram, beta=2).mul_(b).sum(1)
        if not (squares > _LEAST_SHARE * size).all():
            squares = _dense_squares(projection.dense_weight()[outputs], a, b)
        gains[outputs] = lora.magnitude.float() / squares.sqrt()


def _dense_squares(weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    a = a.to(weight.device)
    pieces = _pieces(weight)
    pairs = zip(pieces, b.to(weight.device).split(len(pieces[0])), strict=True)
    return torch.cat([torch.addmm(w.float(), own, a).square_().sum(1) for w, own in pairs]).cpu()


def _pieces(weight: Tensor) -> tuple[Tensor, ...]:
    return tuple(weight.split(max(_PIECE_ELEMENTS // weight.shape[1], 1)))
