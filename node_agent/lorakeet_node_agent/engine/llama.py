"""The Llama forward pass, over the flat rows of a mixed batch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from lorakeet_node_agent.engine.checkpoint import Checkpoint
from lorakeet_node_agent.engine.kv_cache import AttentionPlan, KvCache
from lorakeet_node_agent.engine.linear import Linear
from lorakeet_node_agent.engine.lora_slots import LoraSlots, SlotRun
from lorakeet_node_agent.engine.model_config import FUSED_PROJECTIONS, ModelConfig


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    positions: Tensor
    attention: AttentionPlan
    adapters: list[SlotRun]
    logit_rows: Tensor


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    mlp_norm: Tensor
    projections: dict[str, Linear]


class Llama:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint) -> None:
        self._config = config
        vocabulary = (config.vocab_size, config.hidden_size)
        self._embedding = checkpoint.take("model.embed_tokens.weight", *vocabulary)
        self._layers = [_read_layer(config, checkpoint, index) for index in range(config.layers)]
        self._final_norm = checkpoint.take("model.norm.weight", config.hidden_size)
        if config.tied_embeddings and "lm_head.weight" not in checkpoint:
            self._head = Linear(self._embedding)
        else:
            self._head = Linear(checkpoint.take("lm_head.weight", *vocabulary))
        checkpoint.refuse_leftovers()
        exponents = torch.arange(0, config.head_size, 2).float() / config.head_size
        self._frequencies = (1.0 / config.rope_theta**exponents).to(self._embedding.device)

    def forward(self, batch: Batch, cache: KvCache, slots: LoraSlots) -> Tensor:
        """Logits of the rows that the batch names."""
        config = self._config
        rotated_heads = config.heads + config.kv_heads

        def project(inputs: Tensor, index: int, fused: str) -> Tensor:
            outputs = self._layers[index].projections[fused](inputs)
            slots.add_to(outputs, inputs, index, fused, batch.adapters)
            return outputs

        hidden = self._embedding[batch.tokens]
        cos, signed_sin = self._rotation(batch.positions)
        for index, layer in enumerate(self._layers):
            qkv = project(self._norm(hidden, layer.attention_norm), index, "qkv")
            heads = qkv.view(len(qkv), -1, config.head_size)
            unrotated, values = heads[:, :rotated_heads], heads[:, rotated_heads:]
            swapped = unrotated.roll(config.head_size // 2, -1)
            rotated = (unrotated * cos).addcmul_(swapped, signed_sin)
            queries, keys = rotated[:, : config.heads], rotated[:, config.heads :]
            attended = cache.attend(index, batch.attention, queries, keys, values)
            hidden += project(attended, index, "out")
            gate, up = project(self._norm(hidden, layer.mlp_norm), index, "gate_up").chunk(2, -1)
            hidden += project(silu(gate).mul_(up), index, "down")
        if not len(batch.logit_rows):
            return hidden.new_empty((0, config.vocab_size))
        return self._head(self._norm(hidden[batch.logit_rows], self._final_norm))

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(hidden, list(weight.shape), weight, self._config.norm_epsilon)

    def _rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None, None].float() * self._frequencies
        cos, sin = angles.cos().to(self._embedding.dtype), angles.sin().to(self._embedding.dtype)
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _read_layer(config: ModelConfig, checkpoint: Checkpoint, index: int) -> _Layer:
    def take(module: str, *shape: int) -> Tensor:
        return checkpoint.take(f"model.layers.{index}.{module}.weight", *shape)

    shapes = config.projection_shapes
    return _Layer(
        take("input_layernorm", config.hidden_size),
        take("post_attention_layernorm", config.hidden_size),
        {
            fused: Linear(torch.cat([take(module, *shapes[module]) for module in modules]))
            for fused, modules in FUSED_PROJECTIONS.items()
        },
    )
