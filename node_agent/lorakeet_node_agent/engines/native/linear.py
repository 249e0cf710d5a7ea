"""A linear layer, in the fastest form that torch has for the device."""

import torch
from torch import Tensor
from torch.nn.functional import linear


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.bias = bias
        self._weight = _packed(weight)

    def __call__(self, inputs: Tensor) -> Tensor:
        return _multiply(inputs, self._weight, self.bias)

    def with_weight(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return linear(inputs, weight)

    def dense_weight(self) -> Tensor:
        return self._weight.to_dense()

    def as_table(self, weight: Tensor) -> Tensor:
        return weight


def _multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not weight.is_mkldnn:
        return linear(inputs, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product


def _packed(weight: Tensor) -> Tensor:
    """BLAS repacks a weight for every product, which dominates a step with few rows."""
    if weight.device.type != "cpu" or weight.dtype != torch.float32:
        return weight
    try:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        _multiply(weight[:1], packed)
    except (AttributeError, RuntimeError):  # They are private, and some builds lack them.
        return weight
    return packed
