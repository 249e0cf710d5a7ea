"""What a set of kernels provides to the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorakeet_node_agent.engines.native.kernels.reference.layers import ReferenceLayers
from lorakeet_node_agent.engines.native.layers import Layers
from lorakeet_node_agent.engines.native.linear import Linear, MakeProjection
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.prompt_scores import Scorer, score
from lorakeet_node_agent.engines.native.sampler import Sampler, sample
from lorakeet_node_agent.engines.native.slots import Slots
from lorakeet_node_agent.model.config import ModelConfig


class KernelsUnusable(Exception):
    """A set of kernels cannot run, or gives wrong results. The message says why."""


@dataclass(frozen=True)
class Kernels:
    name: str
    layers: Callable[[Llama, Tensor, Any], Layers]
    """Builds the layers from the model, the KV blocks, and the slots."""
    host_slots: Callable[[ModelConfig], Slots] | None = None
    """Builds slots that point at adapters in host RAM. Other kernels read `PagedSlots`."""
    projection: MakeProjection = Linear
    matrix_dtype: torch.dtype | None = None
    """The type of the base model's matrices, if they are stored narrower than the arithmetic."""
    sample: Sampler = sample
    score: Scorer = score
    has_own_threads: bool = False
    takes_graphs: bool = False
    """Whether decode steps can be captured as CUDA graphs."""


REFERENCE = Kernels("torch", ReferenceLayers)
