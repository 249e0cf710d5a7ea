"""Chooses the kernels. Any that cannot run, or that fail their self-check, give way to torch."""

import logging
from dataclasses import replace
from functools import partial

from lorakeet_node_agent.engines.native.checkpoint import Checkpoint
from lorakeet_node_agent.engines.native.device import capability_shortfall
from lorakeet_node_agent.engines.native.kernels.base import REFERENCE, Kernels, KernelsUnusable
from lorakeet_node_agent.engines.native.kernels.cpu.abi import ThreadPool
from lorakeet_node_agent.engines.native.kernels.cpu.build import load_library
from lorakeet_node_agent.engines.native.kernels.cpu.layers import (
    CompiledLayers,
    SharedSlots,
    WeightPacker,
    sample_on,
    score_on,
)
from lorakeet_node_agent.engines.native.kernels.self_check import (
    check_kernels,
    check_noise,
    check_sampler,
    check_scorer,
)
from lorakeet_node_agent.engines.native.layers import Layers
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.engines.native.sampler import Sampler, sample
from lorakeet_node_agent.model.config import ModelConfig

log = logging.getLogger(__name__)

# The widest CPU vector has this many floats.
_LANES = 16
# The Triton kernels multiply bfloat16 on tensor cores, which came with Ampere.
_KERNEL_CAPABILITY = (8, 0)


def choose_kernels(config: ModelConfig, checkpoint: Checkpoint, options: NativeOptions) -> Kernels:
    if options.kernels == REFERENCE.name:
        return REFERENCE
    choose = _for_gpu if checkpoint.device.type == "cuda" else _for_cpu
    try:
        return choose(config, checkpoint, options)
    except Exception as error:  # Compilers and drivers fail in many ways.
        log.warning("plain torch runs the model, which is several times slower: %s", _cause(error))
        return REFERENCE


def with_graphs(layers: Layers, max_seqs: int, max_model_len: int) -> Layers | None:
    """Return the layers with CUDA graphs for decoding, or None if the capture fails."""
    from lorakeet_node_agent.engines.native.kernels.triton.cuda_graphs import GraphedLayers
    from lorakeet_node_agent.engines.native.kernels.triton.layers import TritonLayers

    assert isinstance(layers, TritonLayers)
    try:
        return GraphedLayers(layers, max_seqs, max_model_len)
    except Exception as error:
        log.warning("decoding runs without CUDA graphs, which is slower: %s", _cause(error))
        return None


def _for_gpu(config: ModelConfig, checkpoint: Checkpoint, options: NativeOptions) -> Kernels:
    if shortfall := capability_shortfall(_KERNEL_CAPABILITY, checkpoint.device):
        raise KernelsUnusable(f"the kernels need {shortfall}")
    from lorakeet_node_agent.engines.native.kernels.triton.elementwise import add_noise
    from lorakeet_node_agent.engines.native.kernels.triton.layers import TritonLayers

    check_noise(add_noise, checkpoint.device)
    sampler = partial(sample, add_noise=add_noise)
    kernels = Kernels("triton", TritonLayers, sample=sampler, takes_graphs=True)
    check_kernels(kernels, config, options.max_rank, checkpoint.dtype, checkpoint.device)
    return kernels


def _for_cpu(config: ModelConfig, checkpoint: Checkpoint, options: NativeOptions) -> Kernels:
    for name in ("hidden_size", "intermediate_size", "head_size"):
        if (size := getattr(config, name)) % _LANES:
            raise KernelsUnusable(f"the model's {name} is {size}, not a multiple of {_LANES}")
    dtype = checkpoint.dtype
    matrix_dtype = checkpoint.exact_matrix_dtype
    pool = ThreadPool(load_library(config, matrix_dtype, dtype), options.threads)
    kernels = Kernels(
        "c++",
        layers=partial(CompiledLayers, pool),
        host_slots=SharedSlots,
        projection=WeightPacker(pool, dtype),
        matrix_dtype=matrix_dtype,
        sample=_sampler(pool),
        score=partial(score_on, pool),
        has_own_threads=True,
    )
    check_scorer(kernels.score)
    # The code is the same at any size, and the reference is slow at the real one.
    small = replace(config, hidden_size=80, intermediate_size=112)
    check_kernels(kernels, small, min(options.max_rank, 20), dtype, checkpoint.device)
    return kernels


def _sampler(pool: ThreadPool) -> Sampler:
    """Return the C++ sampler, or torch's if they differ: a later torch may draw otherwise."""
    compiled = partial(sample_on, pool)
    try:
        check_sampler(compiled)
    except KernelsUnusable as error:
        log.warning("plain torch samples, which is slower: %s", error)
        return sample
    return compiled


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, KernelsUnusable) else repr(error)
