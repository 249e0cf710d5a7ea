"""The sampler's Gumbel noise, for every row in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.kernels.triton.plan import tiles_for

_TILE = 2048


def add_noise(scores: Tensor, seeds: Sequence[int]) -> None:
    """Philox needs no state, so a token's noise depends only on its id and its row's seed."""
    rows, width = scores.shape
    with torch.cuda.device_of(scores):
        _add_noise[(rows, tiles_for(width, _TILE))](
            scores, upload(seeds, scores.device), width, _TILE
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
