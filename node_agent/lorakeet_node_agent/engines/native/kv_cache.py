"""The layout and the allocation of the KV blocks on the device."""

import math

import torch

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_node_agent.engines.native.host_memory import HugePages
from lorakeet_node_agent.model.config import ModelConfig

# This is part of the model identity. Raise it when the layout or the meaning of a block changes.
KV_FORMAT = 1


def block_shape(config: ModelConfig) -> tuple[int, ...]:
    """Return a block's shape. It is contiguous over all layers, so it moves in one copy."""
    return (config.layers, 2, BLOCK_TOKENS, config.kv_heads, config.head_size)


def block_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    return math.prod(block_shape(config)) * dtype.itemsize


def allocate_blocks(
    config: ModelConfig, count: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Allocate blocks without writing to them, so that a CPU commits memory only as it is used."""
    size = count * block_bytes(config, dtype)
    if device.type == "cpu":
        memory = HugePages(size).bytes
    else:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
    return memory.view(dtype).view(count, *block_shape(config))
