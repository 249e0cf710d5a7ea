"""Loads the model, then sizes and allocates the adapter slots and the KV cache around it."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.engines.native.checkpoint import Checkpoint
from lorakeet_node_agent.engines.native.device import device_name
from lorakeet_node_agent.engines.native.kernels.base import REFERENCE
from lorakeet_node_agent.engines.native.kernels.select import choose_kernels, with_graphs
from lorakeet_node_agent.engines.native.kv_cache import allocate_blocks, block_bytes
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.model_runner import ModelRunner
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.engines.threads import set_torch_threads
from lorakeet_node_agent.kv.options import DEFAULT_DEVICE_BYTES
from lorakeet_node_agent.model.config import ModelConfig
from lorakeet_node_agent.model.out_of_memory import if_out_of_memory

# Each block has metadata in host memory, and a tiny model would get millions.
_MAX_BLOCKS = 2**19
# This much of a GPU is kept for activations, logits, CUDA graphs and adapters' extras.
_RESERVE_SHARE = 0.1
_MIN_RESERVE_BYTES = 2 * 1024**3
# This fits DoRA and biases in every slot, even if no memory is left for caching adapters.
_MIN_EXTRAS_BYTES = 64 * 1024**2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    runner: ModelRunner
    kernels: str
    max_model_len: int
    extras_bytes: int


def load(
    folder: Path,
    config: ModelConfig,
    options: NativeOptions,
    dtype: torch.dtype,
    device: torch.device,
) -> LoadedModel:
    """Load the model and choose its kernels. Call it on the thread that will run the steps."""
    bytes_per_block = block_bytes(config, dtype)
    if options.kv_bytes is not None:  # A mistake is better named before a long load.
        context_limit(config, options.max_model_len, options.kv_bytes, bytes_per_block)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    checkpoint = Checkpoint(folder, dtype, device)
    _require_room_for_weights(checkpoint)
    kernels = choose_kernels(config, checkpoint, options)
    checkpoint.matrix_dtype = kernels.matrix_dtype or dtype
    with if_out_of_memory(_weights_do_not_fit(checkpoint, "ran out of memory")):
        model = Llama(config, checkpoint, kernels.projection)
    checkpoint.refuse_leftovers()
    with if_out_of_memory(too_little_memory(device)):
        slots = kernels.slots(config, options.slots, options.max_rank, dtype, device)
        size = kv_bytes(options, device, bytes_per_block, is_reference=kernels is REFERENCE)
        max_model_len = context_limit(config, options.max_model_len, size, bytes_per_block)
        blocks = allocate_blocks(config, size // bytes_per_block, dtype, device)
    name = kernels.name
    layers = kernels.layers(model, blocks, slots)
    if kernels.has_own_threads:
        set_torch_threads(1)  # Otherwise torch's threads would spin against the kernels' threads.
    if kernels.takes_graphs and (graphed := with_graphs(layers, options.max_seqs, max_model_len)):
        layers = graphed
        name += "+graphs"
    tokens = len(blocks) * BLOCK_TOKENS
    log.info("kernels: %s on %s; the KV cache holds %d tokens", name, device_name(device), tokens)
    runner = ModelRunner(model, blocks, slots, layers, kernels.sample)
    return LoadedModel(runner, name, max_model_len, extras_bytes(options, device))


def kv_bytes(
    options: NativeOptions, device: torch.device, block_bytes: int, *, is_reference: bool
) -> int:
    """Return the KV cache's size. Call it once the weights and the slots are allocated."""
    if options.kv_bytes is not None:
        return options.kv_bytes
    # The reference attention takes gigabytes over a long prompt, so it needs the memory.
    if device.type != "cuda" or is_reference:
        return DEFAULT_DEVICE_BYTES
    return min(spare_bytes(*_gpu_memory(options, device)), _MAX_BLOCKS * block_bytes)


def extras_bytes(options: NativeOptions, device: torch.device) -> int:
    """Return the memory for extras. Call it last: on a GPU it shares the reserve with steps."""
    if device.type != "cuda":
        return max(options.adapter_ram_bytes, _MIN_EXTRAS_BYTES)
    free, share, taken = _gpu_memory(options, device)
    return max(min(free, share - taken) - _reserve_bytes(share) // 2, _MIN_EXTRAS_BYTES)


def _gpu_memory(options: NativeOptions, device: torch.device) -> tuple[int, int, int]:
    """Return the GPU's free bytes, this agent's share of the total, and what it has taken."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    sharers = len(range(device.index, options.agents, torch.cuda.device_count()))
    return free, total // max(sharers, 1), torch.cuda.memory_reserved(device)


def _reserve_bytes(share: int) -> int:
    return max(int(share * _RESERVE_SHARE), _MIN_RESERVE_BYTES)


def spare_bytes(free: int, share: int, taken: int) -> int:
    """Return what the KV cache may take. Agents start at once, so free memory may be another's."""
    spare = min(free, share - taken) - _reserve_bytes(share)
    return max(spare, min(DEFAULT_DEVICE_BYTES, free // 2))


def context_limit(config: ModelConfig, wanted: int | None, size: int, block_bytes: int) -> int:
    """Return the longest sequence. It must fit the cache alone, or preemption could not help."""
    held = size // block_bytes * BLOCK_TOKENS
    model_limit = config.max_positions
    if wanted and wanted > model_limit:
        raise SetupError(f"maxModelLen is {wanted}, above the model's own {model_limit}")
    if held < (wanted or 1):
        raise SetupError(
            f"kv.device.size holds {held} tokens, fewer than one sequence of "
            f"{wanted or BLOCK_TOKENS}: {BLOCK_TOKENS} take {format_size(block_bytes)}"
        )
    return wanted or min(model_limit, held)


def too_little_memory(device: torch.device) -> SetupError:
    return SetupError(
        f"there is too little {device.type} memory: lower kv.device.size, slots or maxRank"
    )


def _require_room_for_weights(checkpoint: Checkpoint) -> None:
    """Refuse weights that a GPU cannot hold at once, and not after minutes of loading."""
    if checkpoint.device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(checkpoint.device)
        if _weight_bytes(checkpoint) > free:
            raise _weights_do_not_fit(checkpoint, f"has {format_size(free)} free")


def _weights_do_not_fit(checkpoint: Checkpoint, finding: str) -> SetupError:
    return SetupError(
        f"the model's weights take {format_size(_weight_bytes(checkpoint))}, and "
        f"{device_name(checkpoint.device)} {finding}: use a smaller model, or engine: vllm, "
        "which can quantise it or split it over several GPUs"
    )


def _weight_bytes(checkpoint: Checkpoint) -> int:
    return checkpoint.parameters * checkpoint.matrix_dtype.itemsize
