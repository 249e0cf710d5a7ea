"""Puts the model, the adapter slots and the KV blocks on the device, with what runs them."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from lorakeet_core.block_keys import BLOCK_TOKENS
from lorakeet_core.errors import SetupError
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.engine.checkpoint import Checkpoint
from lorakeet_node_agent.engine.device import device_name
from lorakeet_node_agent.engine.kernel_choice import choose_kernels, with_graphs
from lorakeet_node_agent.engine.kernels import PLAIN
from lorakeet_node_agent.engine.kv_cache import allocate_blocks, block_bytes
from lorakeet_node_agent.engine.kv_size import context_limit, extras_bytes, kv_bytes
from lorakeet_node_agent.engine.llama import Llama
from lorakeet_node_agent.engine.model_config import ModelConfig
from lorakeet_node_agent.engine.options import TorchOptions
from lorakeet_node_agent.engine.out_of_memory import if_out_of_memory
from lorakeet_node_agent.engine.runner import Runner
from lorakeet_node_agent.engine.threads import size_team

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    kernels: str
    max_model_len: int
    extras_bytes: int


def load(
    folder: Path,
    config: ModelConfig,
    options: TorchOptions,
    dtype: torch.dtype,
    device: torch.device,
) -> Loaded:
    """On the thread that will run the steps."""
    each = block_bytes(config, dtype)
    if options.kv_bytes is not None:  # A mistake is better named before a long load.
        context_limit(config, options.max_model_len, options.kv_bytes, each)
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
        size = kv_bytes(options, device, each, is_plain=kernels is PLAIN)
        max_model_len = context_limit(config, options.max_model_len, size, each)
        blocks = allocate_blocks(config, size // each, dtype, device)
    name, layers = kernels.name, kernels.layers(model, blocks, slots)
    if kernels.has_own_threads:
        size_team(1)  # Or torch's would spin against them.
    if kernels.takes_graphs:
        eager, layers = layers, with_graphs(layers, options.max_seqs, max_model_len)
        name += "+graphs" * (layers is not eager)
    tokens = len(blocks) * BLOCK_TOKENS
    log.info("kernels: %s on %s; the KV cache holds %d tokens", name, device_name(device), tokens)
    runner = Runner(model, blocks, slots, layers, kernels.sample)
    return Loaded(runner, name, max_model_len, extras_bytes(options, device))


def too_little_memory(device: torch.device) -> SetupError:
    return SetupError(
        f"there is too little {device.type} memory: lower kv.device.size, slots or maxRank"
    )


def _require_room_for_weights(checkpoint: Checkpoint) -> None:
    """A GPU can say so at once, and not after minutes of loading."""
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
