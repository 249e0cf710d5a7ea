"""The interface of a linear layer, and the fastest one that torch has for the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear


class RowLookup(Protocol):
    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


class Projection(ABC):
    """A linear layer, stored in the layout that one set of kernels needs."""

    bias: Tensor | None

    @abstractmethod
    def __call__(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def dense_weight(self) -> Tensor: ...

    def with_weight(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Multiply by another matrix, on the threads that this projection uses."""
        return linear(inputs, weight)

    def as_table(self, weight: Tensor) -> RowLookup:
        """Return a row lookup for this projection's own `weight`, sharing memory if it can."""
        return weight


MakeProjection = Callable[[Tensor, Tensor | None], Projection]


class Linear(Projection):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.bias = bias
        self._weight = _packed(weight)

    def __call__(self, inputs: Tensor) -> Tensor:
        return _multiply(inputs, self._weight, self.bias)

    def dense_weight(self) -> Tensor:
        return self._weight.to_dense()


def _multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not weight.is_mkldnn:
        return linear(inputs, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product


def _packed(weight: Tensor) -> Tensor:
    """Prepack a CPU weight. BLAS would repack it for each product, which dominates small steps."""
    if weight.device.type != "cpu" or weight.dtype != torch.float32:
        return weight
    try:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        _multiply(weight[:1], packed)
    except (AttributeError, RuntimeError):  # Some builds lack these private operators.
        return weight
    return packed
