"""What the plain path and each set of kernels provide: a step through the decoder's layers."""

# MERGED One way of running the model: plain torch, C++ or Triton.

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorakeet_node_agent.engines.native.kernels.reference.layers import PlainLayers
from lorakeet_node_agent.engines.native.layers import Layers
from lorakeet_node_agent.engines.native.linear import Linear
from lorakeet_node_agent.engines.native.llama import Llama, MakeProjection
from lorakeet_node_agent.engines.native.lora import LoraSlots, Slots
from lorakeet_node_agent.engines.native.sampler import Sampler, sample
from lorakeet_node_agent.model.config import ModelConfig

TORCH = "torch"
CPP = "c++"
TRITON = "triton"


class KernelsUnusable(Exception):
    """Its text says why the plain path must run instead."""


@dataclass(frozen=True)
class Kernels:
    name: str
    layers: Callable[[Llama, Tensor, Any], Layers]
    """From the model, the KV blocks, and what `slots` made."""
    slots: Callable[[ModelConfig, int, int, torch.dtype, torch.device], Slots] = LoraSlots
    projection: MakeProjection = Linear
    matrix_dtype: torch.dtype | None = None
    """If the base model's matrices are kept narrower than the arithmetic."""
    sample: Sampler = sample
    has_own_threads: bool = False
    takes_graphs: bool = False
    """Whether its decoding steps can be captured as CUDA graphs."""


PLAIN = Kernels(TORCH, PlainLayers)
