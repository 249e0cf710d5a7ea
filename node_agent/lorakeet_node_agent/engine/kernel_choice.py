"""Chooses what runs the layers. Kernels that cannot run, or that err, give way to plain torch."""

import logging
from dataclasses import replace
from functools import partial

from lorakeet_node_agent.engine.checkpoint import Checkpoint
from lorakeet_node_agent.engine.cpu.build import load_library
from lorakeet_node_agent.engine.cpu.layers import CompiledLayers
from lorakeet_node_agent.engine.cpu.packed import Packer
from lorakeet_node_agent.engine.cpu.sampler import sample_on
from lorakeet_node_agent.engine.cpu.slots import SharedSlots
from lorakeet_node_agent.engine.cpu.team import Team
from lorakeet_node_agent.engine.device import require_tensor_cores
from lorakeet_node_agent.engine.kernels import CPP, PLAIN, TRITON, Kernels, KernelsUnusable
from lorakeet_node_agent.engine.layers import Layers
from lorakeet_node_agent.engine.model_config import ModelConfig
from lorakeet_node_agent.engine.options import TorchOptions
from lorakeet_node_agent.engine.sampler import Sampler, sample
from lorakeet_node_agent.engine.self_check import check_kernels, check_noise, check_sampler

log = logging.getLogger(__name__)

# Of the widest vector.
_LANES = 16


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
    require_tensor_cores(checkpoint.device)
    from lorakeet_node_agent.engine.gpu.layers import TritonLayers
    from lorakeet_node_agent.engine.gpu.noise import add_noise

    check_noise(add_noise, checkpoint.device)
    sampler = partial(sample, add_noise=add_noise)
    kernels = Kernels(TRITON, TritonLayers, sample=sampler, takes_graphs=True)
    check_kernels(kernels, config, options.max_rank, checkpoint.dtype, checkpoint.device)
    return kernels


def _for_cpu(config: ModelConfig, checkpoint: Checkpoint, options: TorchOptions) -> Kernels:
    for name in ("hidden_size", "intermediate_size", "head_size"):
        if (size := getattr(config, name)) % _LANES:
            raise KernelsUnusable(f"the model's {name} is {size}, not a multiple of {_LANES}")
    dtype, matrix_dtype = checkpoint.dtype, checkpoint.exact_matrix_dtype
    team = Team(load_library(config, matrix_dtype, dtype), options.threads)
    kernels = Kernels(
        CPP,
        layers=partial(CompiledLayers, team),
        slots=lambda config, count, *_: SharedSlots(config, count),
        projection=Packer(team, dtype),
        matrix_dtype=matrix_dtype,
        sample=_sampler(team),
        has_own_threads=True,
    )
    # The code is the same at any size, and plain torch is slow at the real one.
    small = replace(config, hidden_size=80, intermediate_size=112)
    check_kernels(kernels, small, min(options.max_rank, 20), dtype, checkpoint.device)
    return kernels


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
