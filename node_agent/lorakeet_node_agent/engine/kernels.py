"""Chooses what runs the layers. Kernels that cannot run, or that err, give way to plain torch."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import torch

from lorakeet_node_agent.engine.checkpoint import Checkpoint
from lorakeet_node_agent.engine.cpu.build import load_library
from lorakeet_node_agent.engine.cpu.layers import CompiledLayers
from lorakeet_node_agent.engine.cpu.packed import Packer
from lorakeet_node_agent.engine.cpu.sampler import sample_on
from lorakeet_node_agent.engine.cpu.slots import SharedSlots
from lorakeet_node_agent.engine.cpu.team import Team
from lorakeet_node_agent.engine.layers import Layers
from lorakeet_node_agent.engine.llama import MakeProjection
from lorakeet_node_agent.engine.lora_slots import LoraSlots
from lorakeet_node_agent.engine.model_config import ModelConfig
from lorakeet_node_agent.engine.options import TorchOptions
from lorakeet_node_agent.engine.plain.layers import PlainLayers
from lorakeet_node_agent.engine.plain.linear import Linear
from lorakeet_node_agent.engine.sampler import Sampler, sample
from lorakeet_node_agent.engine.self_check import (
    KernelsUnusable,
    MakeLayers,
    MakeSlots,
    check_kernels,
    check_sampler,
)

log = logging.getLogger(__name__)

# Of the widest vector.
_LANES = 16


@dataclass(frozen=True)
class Kernels:
    name: str
    layers: MakeLayers
    projection: MakeProjection = Linear
    matrix_dtype: torch.dtype | None = None
    slots: MakeSlots = LoraSlots
    sample: Sampler = sample


PLAIN = Kernels("torch", PlainLayers)


def choose_kernels(config: ModelConfig, checkpoint: Checkpoint, options: TorchOptions) -> Kernels:
    if options.kernels == PLAIN.name:
        return PLAIN
    choose = _for_gpu if checkpoint.device.type == "cuda" else _for_cpu
    try:
        return choose(config, checkpoint, options)
    except Exception as error:  # Compilers and drivers fail in many ways.
        log.warning("plain torch runs the model, which is several times slower: %s", _cause(error))
        return PLAIN


def with_graphs(layers: Layers, max_seqs: int, max_model_len: int) -> Layers:
    """Or as they are, if they cannot be captured."""
    from lorakeet_node_agent.engine.gpu.graphs import GraphedLayers
    from lorakeet_node_agent.engine.gpu.layers import TritonLayers

    assert isinstance(layers, TritonLayers)
    try:
        return GraphedLayers(layers, max_seqs, max_model_len)
    except Exception as error:
        log.warning("decoding runs without CUDA graphs, which is slower: %s", _cause(error))
        return layers


def _for_gpu(config: ModelConfig, checkpoint: Checkpoint, options: TorchOptions) -> Kernels:
    from lorakeet_node_agent.engine.gpu.layers import TritonLayers

    check_kernels(config, options.max_rank, checkpoint.dtype, checkpoint.device, TritonLayers)
    return Kernels("triton", TritonLayers)


def _for_cpu(config: ModelConfig, checkpoint: Checkpoint, options: TorchOptions) -> Kernels:
    for name in ("hidden_size", "intermediate_size", "head_size"):
        if (size := getattr(config, name)) % _LANES:
            raise KernelsUnusable(f"the model's {name} is {size}, not a multiple of {_LANES}")
    dtype, matrix_dtype = checkpoint.dtype, checkpoint.exact_matrix_dtype
    team = Team(load_library(config, matrix_dtype, dtype), options.threads)
    layers = partial(CompiledLayers, team)
    # The code is the same at any size, and plain torch is slow at the real one.
    small = replace(config, hidden_size=80, intermediate_size=112)
    rank, device = min(options.max_rank, 20), checkpoint.device
    check_kernels(
        small, rank, dtype, device, layers, Packer(team, dtype), matrix_dtype, SharedSlots
    )
    return Kernels("c++", layers, Packer(team, dtype), matrix_dtype, SharedSlots, _sampler(team))


def _sampler(team: Team) -> Sampler:
    """Checked apart, since a later torch may draw other numbers from a seed."""
    try:
        check_sampler(compiled := partial(sample_on, team))
    except KernelsUnusable as error:
        log.warning("plain torch samples, which is slower: %s", error)
        return sample
    return compiled


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, KernelsUnusable) else repr(error)
