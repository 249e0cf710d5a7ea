"""A small model with adapters, the same each time, on which to compare kernels."""

from itertools import product

import torch
from torch import Tensor

from lorakeet_node_agent.engine.extras import Extras
from lorakeet_node_agent.engine.kernels import Kernels
from lorakeet_node_agent.engine.kv_cache import allocate_blocks
from lorakeet_node_agent.engine.llama import Llama
from lorakeet_node_agent.engine.lora_weights import LoraWeights
from lorakeet_node_agent.engine.model_config import FUSED_PROJECTIONS, HEAD, ModelConfig, layer_path
from lorakeet_node_agent.engine.runner import Runner


class RandomWeights:
    """The same on every call. Its values are exact in both `dtype` and `matrix_dtype`."""

    def __init__(self, dtype: torch.dtype, device: torch.device, matrix_dtype: torch.dtype) -> None:
        self.dtype, self.device, self._matrix_dtype = dtype, device, matrix_dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, key: str) -> bool:
        return False

    def take(self, key: str, *shape: int) -> Tensor:
        if len(shape) == 1:
            return (self.values(*shape) / 4 + ("norm" in key)).to(self.dtype)
        scale = 2.0 ** -(shape[1].bit_length() // 2)
        return (self.values(*shape) * scale).to(self._matrix_dtype)

    def values(self, *shape: int) -> Tensor:
        steps = torch.randint(-112, 113, shape, generator=self._generator, device=self.device)
        return steps.to(self.dtype) / 64


def random_runner(
    kernels: Kernels,
    config: ModelConfig,
    max_rank: int,
    dtype: torch.dtype,
    device: torch.device,
    block_count: int,
) -> Runner:
    """With the same model and three adapters, whatever the kernels."""
    weights = RandomWeights(dtype, device, kernels.matrix_dtype or dtype)
    model = Llama(config, weights, kernels.projection)
    slots = kernels.slots(config, 3, max_rank, dtype, device)
    for slot in range(3):
        slots.load(slot, random_adapter(config, weights, max_rank, slot))
    blocks = allocate_blocks(config, block_count, dtype, device)
    return Runner(model, blocks, slots, kernels.layers(model, blocks, slots))


def random_adapter(
    config: ModelConfig, weights: RandomWeights, max_rank: int, slot: int
) -> LoraWeights:
    """Slot 0 has the highest rank everywhere. Slot 1 has uneven ranks, and 2 extras too."""
    shrink, expand = {}, {}
    for index, (module, (outputs, inputs)) in enumerate(config.projection_shapes.items()):
        if rank := min((3, 0, 17, 8, 0, 1, 5)[index], max_rank) if slot else max_rank:
            shrink[module] = weights.values(config.layers, rank, inputs) / inputs**0.5
            expand[module] = weights.values(config.layers, rank, outputs) / (2 * rank**0.5)
    extras = _random_extras(config, weights) if slot == 2 else None
    return LoraWeights(shrink, expand, extras, config.vocab_size, None)


def _random_extras(config: ModelConfig, weights: RandomWeights) -> Extras:
    extras = Extras(config.vocab_size)
    for layer, fused in product(range(config.layers), FUSED_PROJECTIONS):
        width = config.fused_outputs(fused)
        for group in (extras.gains, extras.offsets):
            group[layer_path(layer, fused)] = weights.values(width) / 8
    extras.norms.update(
        {path: weights.take(path, size) for path, size in config.norm_sizes.items()}
    )
    ids = extras.token_ids[HEAD] = torch.arange(0, config.vocab_size, 3, device=weights.device)
    extras.token_rows[HEAD] = weights.take(HEAD, len(ids), config.hidden_size).to(weights.dtype)
    return extras
