"""How much memory the KV blocks and adapters' extras get, and the longest sequence that fits."""

import torch

from lorakeet_core.block_keys import BLOCK_TOKENS
from lorakeet_core.errors import SetupError
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.engine.model_config import ModelConfig
from lorakeet_node_agent.engine.options import TorchOptions
from lorakeet_node_agent.kv.options import DEFAULT_DEVICE_BYTES

# Each has its books in host memory, and a tiny model would get millions.
_MOST_BLOCKS = 2**19
# For activations, logits, graphs and adapters' extras.
_SPARE_SHARE, _LEAST_SPARE_BYTES = 0.1, 2 * 1024**3
# Enough for DoRA and biases in every slot, even where no memory is left for adapters to wait in.
_LEAST_EXTRAS_BYTES = 64 * 1024**2


def kv_bytes(
    options: TorchOptions, device: torch.device, block_bytes: int, *, is_plain: bool
) -> int:
    """Once the weights and the slots are there."""
    if options.kv_bytes is not None:
        return options.kv_bytes
    if device.type != "cuda" or is_plain:  # Its attention takes gigabytes over a long prompt.
        return DEFAULT_DEVICE_BYTES
    return min(spare_bytes(*_gpu_memory(options, device)), _MOST_BLOCKS * block_bytes)


def extras_bytes(options: TorchOptions, device: torch.device) -> int:
    """Once the KV blocks and the graphs are there too. Steps need the other half of the spare."""
    if device.type != "cuda":
        return max(options.adapter_ram_bytes, _LEAST_EXTRAS_BYTES)
    free, share, taken = _gpu_memory(options, device)
    return max(min(free, share - taken) - _set_aside(share) // 2, _LEAST_EXTRAS_BYTES)


def _gpu_memory(options: TorchOptions, device: torch.device) -> tuple[int, int, int]:
    """What is free, this agent's share of the whole, and what it has taken."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    sharers = len(range(device.index, options.agents, torch.cuda.device_count()))
    return free, total // max(sharers, 1), torch.cuda.memory_reserved(device)


def _set_aside(share: int) -> int:
    return max(int(share * _SPARE_SHARE), _LEAST_SPARE_BYTES)


def spare_bytes(free: int, share: int, taken: int) -> int:
    """Agents on one GPU start at once, so what is free may be another's `share`."""
    spare = min(free, share - taken) - _set_aside(share)
    return max(spare, min(DEFAULT_DEVICE_BYTES, free // 2))


def context_limit(config: ModelConfig, wanted: int | None, size: int, block_bytes: int) -> int:
    """A sequence must fit the cache alone, or preempting others could not make room for it."""
    held, model_limit = size // block_bytes * BLOCK_TOKENS, config.max_positions
    if wanted and wanted > model_limit:
        raise SetupError(f"maxModelLen is {wanted}, above the model's own {model_limit}")
    if held < (wanted or 1):
        raise SetupError(
            f"kv.device.size holds {held} tokens, fewer than one sequence of "
            f"{wanted or BLOCK_TOKENS}: {BLOCK_TOKENS} take {format_size(block_bytes)}"
        )
    return wanted or min(model_limit, held)
