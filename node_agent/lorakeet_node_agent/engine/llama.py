"""The forward pass of Llama and its kin, over the flat rows of a mixed batch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from lorakeet_node_agent.engine.checkpoint import Checkpoint
from lorakeet_node_agent.engine.extras import Stretch, split_logits
from lorakeet_node_agent.engine.kv_cache import AttentionPlan, KvCache
from lorakeet_node_agent.engine.linear import Linear
from lorakeet_node_agent.engine.lora_slots import LoraSlots, SlotRun
from lorakeet_node_agent.engine.model_config import (
    ATTENTION_NORM,
    EMBEDDING,
    FINAL_NORM,
    FUSED_PROJECTIONS,
    HEAD,
    KEY_NORM,
    MLP_NORM,
    QUERY_NORM,
    ModelConfig,
    layer_path,
)


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    positions: Tensor
    attention: AttentionPlan
    adapters: list[SlotRun]
    extras: list[Stretch]
    logit_rows: Tensor
    logit_extras: list[Stretch]


class Llama:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint) -> None:
        self.config = config
        vocabulary = (config.vocab_size, config.hidden_size)
        self.embedding = checkpoint.take(f"{EMBEDDING}.weight", *vocabulary)
        self.layers = [_read_layer(config, checkpoint, index) for index in range(config.layers)]
        self._norms = {
            path: checkpoint.take(f"{path}.weight", size)
            for path, size in config.norm_sizes.items()
        }
        if config.tied_embeddings and f"{HEAD}.weight" not in checkpoint:
            self.head = Linear(self.embedding)
        else:
            self.head = Linear(checkpoint.take(f"{HEAD}.weight", *vocabulary))
        checkpoint.refuse_leftovers()
        exponents = torch.arange(0, config.head_size, 2).float() / config.head_size
        frequencies = 1.0 / config.rope.theta**exponents * torch.tensor(config.rope.multipliers)
        self._frequencies = frequencies.to(self.embedding.device)

    def forward(self, batch: Batch, cache: KvCache, slots: LoraSlots) -> list[Tensor]:
        """Logits of the rows that the batch names, in pieces, since adapters may add tokens."""
        config = self.config
        rotated_heads = config.heads + config.kv_heads

        def project(inputs: Tensor, index: int, fused: str) -> Tensor:
            outputs = self.layers[index][fused](inputs)
            slots.add_to(outputs, inputs, index, fused, batch.adapters)
            for extras, rows in batch.extras:
                extras.adjust(layer_path(index, fused), outputs[rows])
            return outputs

        def norm(inputs: Tensor, index: int, module: str) -> Tensor:
            return self._norm(inputs, layer_path(index, module), batch.extras)

        hidden = self._embed(batch)
        cos, signed_sin = self._rotation(batch.positions)
        for index in range(config.layers):
            qkv = project(norm(hidden, index, ATTENTION_NORM), index, "qkv")
            heads = qkv.view(len(qkv), -1, config.head_size)
            unrotated, values = heads[:, :rotated_heads], heads[:, rotated_heads:]
            if config.has_head_norms:
                queries, keys = unrotated[:, : config.heads], unrotated[:, config.heads :]
                normed = [norm(queries, index, QUERY_NORM), norm(keys, index, KEY_NORM)]
                unrotated = torch.cat(normed, 1)
            swapped = unrotated.roll(config.head_size // 2, -1)
            rotated = (unrotated * cos).addcmul_(swapped, signed_sin)
            queries, keys = rotated[:, : config.heads], rotated[:, config.heads :]
            attended = cache.attend(index, batch.attention, queries, keys, values)
            hidden += project(attended, index, "out")
            gate, up = project(norm(hidden, index, MLP_NORM), index, "gate_up").chunk(2, -1)
            hidden += project(silu(gate).mul_(up), index, "down")
        if not len(batch.logit_rows):
            return []
        last = self._norm(hidden[batch.logit_rows], FINAL_NORM, batch.logit_extras)
        return split_logits(self.head(last), last, batch.logit_extras)

    def _embed(self, batch: Batch) -> Tensor:
        if not batch.extras:
            return self.embedding[batch.tokens]
        hidden = self.embedding[batch.tokens.clamp(max=len(self.embedding) - 1)]
        for extras, rows in batch.extras:
            extras.embed(batch.tokens[rows], hidden[rows])
        return hidden

    def _norm(self, inputs: Tensor, path: str, stretches: list[Stretch]) -> Tensor:
        size, epsilon = [inputs.shape[-1]], self.config.norm_epsilon
        normed = rms_norm(inputs, size, self._norms[path], epsilon)
        for extras, rows in stretches:
            if path in extras.norms:
                normed[rows] = rms_norm(inputs[rows], size, extras.norms[path], epsilon)
        return normed

    def _rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None, None].float() * self._frequencies
        cos, sin = (
            (wave * self.config.rope.amplitude).to(self.embedding.dtype)
            for wave in (angles.cos(), angles.sin())
        )
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _read_layer(config: ModelConfig, checkpoint: Checkpoint, index: int) -> dict[str, Linear]:
    shapes, layer = config.projection_shapes, {}
    for fused, modules in FUSED_PROJECTIONS.items():
        paths = {layer_path(index, module): shapes[module] for module in modules}
        weights = [checkpoint.take(f"{path}.weight", *shape) for path, shape in paths.items()]
        bias = None
        if fused in config.biased:
            bias = torch.cat([checkpoint.take(f"{path}.bias", paths[path][0]) for path in paths])
        layer[fused] = Linear(torch.cat(weights), bias)
    return layer
