"""Loads the model, chooses its kernels, and builds the model runner."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory, auto_max_seqs
from lorakeet_node_agent.engines.native.checkpoint import Checkpoint
from lorakeet_node_agent.engines.native.container_memory import (
    require_room_in_container,
    warn_if_over_limit,
)
from lorakeet_node_agent.engines.native.device import device_name
from lorakeet_node_agent.engines.native.kernels.base import REFERENCE
from lorakeet_node_agent.engines.native.kernels.select import choose_kernels, with_graphs
from lorakeet_node_agent.engines.native.kv_cache import block_bytes
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.memory_plan import allocate
from lorakeet_node_agent.engines.native.model_runner import ModelRunner
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.engines.threads import set_torch_threads
from lorakeet_node_agent.model.config import ModelConfig
from lorakeet_node_agent.model.out_of_memory import if_out_of_memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    runner: ModelRunner
    kernels: str
    max_model_len: int
    max_seqs: int
    adapter_memory: AdapterMemory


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
    if device.type == "cpu":
        require_room_in_container(_weight_bytes(checkpoint))
    with if_out_of_memory(_weights_do_not_fit(checkpoint, "ran out of memory")):
        model = Llama(config, checkpoint, kernels.projection)
    checkpoint.refuse_leftovers()
    with if_out_of_memory(too_little_memory(device)):
        memory = allocate(config, options, kernels, dtype, device)
    max_model_len = context_limit(config, options.max_model_len, memory.kv_bytes, bytes_per_block)
    is_fast_gpu = device.type == "cuda" and kernels is not REFERENCE
    max_seqs = options.max_seqs or auto_max_seqs(on_gpu=is_fast_gpu)
    name = kernels.name
    layers = kernels.layers(model, memory.blocks, memory.slots)
    if kernels.has_own_threads:
        set_torch_threads(1)  # Otherwise torch's threads would spin against the kernels' threads.
    if kernels.takes_graphs:
        with memory.pages_on_loan():
            most = min(max_seqs, memory.kv_bytes // bytes_per_block)
            if graphed := with_graphs(layers, most, max_model_len):
                layers = graphed
                name += "+graphs"
    adapters = memory.for_adapters(options)
    if device.type == "cpu":
        warn_if_over_limit(memory.kv_bytes, max(adapters.room.bytes, options.adapter_ram_bytes))
    log.info(
        "kernels: %s on %s; the KV cache holds %d tokens, and adapters may take %s%s",
        name,
        device_name(device),
        len(memory.blocks) * BLOCK_TOKENS,
        format_size(adapters.room.lora_bytes),
        " of it" if adapters.kv_token_bytes else "",
    )
    runner = ModelRunner(model, memory.blocks, memory.slots, layers, kernels.sample, kernels.score)
    return LoadedModel(runner, name, max_model_len, max_seqs, adapters)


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
        f"there is too little {device.type} memory: "
        "lower kv.device.size, adapters.deviceSize, slots or maxRank"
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
