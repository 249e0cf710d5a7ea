"""Compares each captured graph with the launches that it stands for, before it serves."""

from collections.abc import Callable

import torch
from torch import Tensor

from lorakeet_core.block_keys import BLOCK_TOKENS
from lorakeet_node_agent.engine.gpu.layers import TritonLayers
from lorakeet_node_agent.engine.kernels import KernelsUnusable
from lorakeet_node_agent.engine.lora_weights import LoraWeights
from lorakeet_node_agent.engine.random_model import RandomWeights, random_adapter
from lorakeet_node_agent.engine.scheduler import Chunk
from lorakeet_node_agent.engine.self_check import made_up_chunk, worst_error

# Of the difference's length, as a share of the eager result's. Both run the same kernels on the
# same shapes, so there is usually no difference at all.
_TOLERANCE = 0.02


def check_replays(
    layers: TritonLayers,
    replay: Callable[[Tensor, list[Chunk]], Tensor],
    graphs: list[tuple[int, bool]],
) -> None:
    """A graph is (rows, with LoRA). Overwrites the first blocks, and leaves slot 0 empty."""
    model, slots = layers.model, layers.slots
    generator = torch.Generator(model.device).manual_seed(0)

    def embed(rows: int) -> Tensor:
        size = model.config.vocab_size
        tokens = torch.randint(size, (rows,), generator=generator, device=model.device)
        return model.embed(tokens, [])

    # So that the first request does not wait for the prompts' kernel to compile.
    layers.run(embed(2), [made_up_chunk([0], None, 0, 2)])
    if slots.ranks:
        weights = RandomWeights(model.dtype, model.device, model.dtype)
        slots.load(0, random_adapter(model.config, weights, max_rank=1, slot=0))
    try:
        for rows, with_lora in graphs:
            layers.blocks[:rows].normal_(generator=generator)
            positions = [(row + 5) % BLOCK_TOKENS for row in range(rows)]
            slot = 0 if with_lora else None
            chunks = [made_up_chunk([row], slot, at, at + 1) for row, at in enumerate(positions)]
            hidden = embed(rows)
            replayed, expected = replay(hidden, chunks), layers.run(hidden, chunks)
            if not (error := worst_error(replayed, expected)) <= _TOLERANCE:
                raise KernelsUnusable(
                    f"the CUDA graph for a batch of {rows} {'with' if with_lora else 'without'} "
                    f"LoRA differs from its kernels by {error:.2%}"
                )
    finally:
        if slots.ranks:
            slots.load(0, LoraWeights({}, {}, None, model.config.vocab_size, None))
