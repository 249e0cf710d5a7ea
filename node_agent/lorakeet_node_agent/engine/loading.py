"""Puts the model, the adapter slots and the KV blocks on the device, with what runs them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from lorakeet_core.block_keys import BLOCK_TOKENS
from lorakeet_core.errors import SetupError
from lorakeet_node_agent.engine.checkpoint import Checkpoint
from lorakeet_node_agent.engine.kernel_choice import choose_kernels, with_graphs
from lorakeet_node_agent.engine.kernels import PLAIN
from lorakeet_node_agent.engine.kv_cache import allocate_blocks, block_bytes
from lorakeet_node_agent.engine.kv_size import context_limit, kv_bytes
from lorakeet_node_agent.engine.llama import Llama
from lorakeet_node_agent.engine.model_config import ModelConfig
from lorakeet_node_agent.engine.options import TorchOptions
from lorakeet_node_agent.engine.runner import Runner
from lorakeet_node_agent.engine.threads import size_team

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    kernels: str
    max_model_len: int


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
    kernels = choose_kernels(config, checkpoint, options)
    checkpoint.matrix_dtype = kernels.matrix_dtype or dtype
    model = Llama(config, checkpoint, kernels.projection)
    checkpoint.refuse_leftovers()
    with _within_memory(device):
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
    log.info("kernels: %s; the KV cache holds %d tokens", name, len(blocks) * BLOCK_TOKENS)
    return Loaded(Runner(model, blocks, slots, layers, kernels.sample), name, max_model_len)


@contextmanager
def _within_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, OverflowError):
        raise SetupError(
            f"there is too little {device.type} memory: lower kv.device.size, slots or maxRank"
        ) from None
