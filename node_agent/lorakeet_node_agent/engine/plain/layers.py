"""The layers of Llama and its kin, over the flat rows of a mixed batch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from lorakeet_node_agent.engine.layers import row_positions, sampling_rows
from lorakeet_node_agent.engine.llama import Llama
from lorakeet_node_agent.engine.lora_slots import LoraSlots
from lorakeet_node_agent.engine.model_config import (
    ATTENTION_NORM,
    KEY_NORM,
    MLP_NORM,
    QUERY_NORM,
    layer_path,
)
from lorakeet_node_agent.engine.plain.attention import Attention
from lorakeet_node_agent.engine.plain.lora import add_lora, plan_runs
from lorakeet_node_agent.engine.scheduler import Chunk
from lorakeet_node_agent.engine.uploads import upload


class PlainLayers:
    def __init__(self, model: Llama, blocks: Tensor, slots: LoraSlots) -> None:
        self._model, self._slots = model, slots
        self._attention = Attention(model.config, blocks)

    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        model, config = self._model, self._model.config
        segments = [(chunk.sequence.request.slot, chunk.size) for chunk in chunks]
        runs = plan_runs(self._slots, segments)
        changed = self._slots.extras_of(chunks)
        plan = self._attention.prepare(chunks)
        rotated_heads = config.heads + config.kv_heads

        def project(inputs: Tensor, index: int, fused: str) -> Tensor:
            outputs = model.layers[index][fused](inputs)
            add_lora(outputs, inputs, self._slots, index, fused, runs)
            for extras, rows in changed:
                extras.adjust(layer_path(index, fused), outputs[rows])
            return outputs

        def norm(inputs: Tensor, index: int, module: str) -> Tensor:
            return model.norm(inputs, layer_path(index, module), changed)

        cos, sin = model.rotation(upload(row_positions(chunks), model.device)[:, None])
        cos, signed_sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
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
            attended = self._attention.attend(index, plan, queries, keys, values)
            hidden += project(attended, index, "out")
            gate, up = project(norm(hidden, index, MLP_NORM), index, "gate_up").chunk(2, -1)
            hidden += project(silu(gate).mul_(up), index, "down")
        return hidden[upload(sampling_rows(chunks), model.device)]
