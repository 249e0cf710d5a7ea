"""The weights of a Llama-family model, with the embedding and the head around its layers."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from lorakeet_node_agent.engines.native.linear import Linear, MakeProjection, Projection
from lorakeet_node_agent.engines.native.lora import ExtrasSpan, split_logits
from lorakeet_node_agent.model.config import (
    EMBEDDING,
    FINAL_NORM,
    FUSED_PROJECTIONS,
    HEAD,
    ModelConfig,
)
from lorakeet_node_agent.model.layout import layer_path


class Weights(Protocol):
    """A source of a model's tensors. Matrices may be narrower than `dtype`, if that is exact."""

    dtype: torch.dtype
    device: torch.device

    def __contains__(self, key: str) -> bool: ...

    def take(self, key: str, *shape: int) -> Tensor: ...


class Llama:
    def __init__(
        self, config: ModelConfig, weights: Weights, projection: MakeProjection = Linear
    ) -> None:
        self.config = config
        self.dtype = weights.dtype
        self.device = weights.device
        vocabulary = (config.vocab_size, config.hidden_size)
        embedding = weights.take(f"{EMBEDDING}.weight", *vocabulary)
        if config.tied_embeddings and f"{HEAD}.weight" not in weights:
            self.head = projection(embedding, None)
            self._embedding = self.head.as_table(embedding)
        else:
            self.head = projection(weights.take(f"{HEAD}.weight", *vocabulary), None)
            self._embedding = embedding
        del embedding
        self.layers = [_read_layer(config, weights, i, projection) for i in range(config.layers)]
        self.norms = {
            path: weights.take(f"{path}.weight", size) for path, size in config.norm_sizes.items()
        }
        exponents = torch.arange(0, config.head_size, 2).float() / config.head_size
        frequencies = 1.0 / config.rope.theta**exponents * torch.tensor(config.rope.multipliers)
        self._frequencies = frequencies.to(self.device)

    def embed(self, tokens: Tensor, extras_spans: list[ExtrasSpan]) -> Tensor:
        known = tokens.clamp(max=self.config.vocab_size - 1) if extras_spans else tokens
        hidden = self._embedding[known].to(self.dtype)
        for extras, rows in extras_spans:
            extras.embed(tokens[rows], hidden[rows])
        return hidden

    def logits(self, hidden: Tensor, extras_spans: list[ExtrasSpan]) -> list[Tensor]:
        """Return the rows' logits in pieces, since adapters may have other vocabulary sizes."""
        normed = self.norm(hidden, FINAL_NORM, extras_spans)
        return split_logits(self.head(normed), normed, extras_spans, self.head.with_weight)

    def norm(self, inputs: Tensor, path: str, extras_spans: list[ExtrasSpan]) -> Tensor:
        size = [inputs.shape[-1]]
        epsilon = self.config.norm_epsilon
        normed = rms_norm(inputs, size, self.norms[path], epsilon)
        for extras, rows in extras_spans:
            if path in extras.norms:
                normed[rows] = rms_norm(inputs[rows], size, extras.norms[path], epsilon)
        return normed

    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return RoPE's cosines and sines, whose last dimension is half a head."""
        angles = positions[..., None] * self._frequencies
        amplitude = self.config.rope.amplitude
        return (angles.cos() * amplitude).to(self.dtype), (angles.sin() * amplitude).to(self.dtype)


def _read_layer(
    config: ModelConfig, source: Weights, index: int, projection: MakeProjection
) -> dict[str, Projection]:
    shapes = config.projection_shapes
    layer = {}
    for fused, modules in FUSED_PROJECTIONS.items():
        paths = {layer_path(index, module): shapes[module] for module in modules}
        weight = torch.cat([source.take(f"{path}.weight", *shape) for path, shape in paths.items()])
        bias = None
        if fused in config.biased:
            bias = torch.cat([source.take(f"{path}.bias", paths[path][0]) for path in paths])
        layer[fused] = projection(weight, bias)
    return layer
