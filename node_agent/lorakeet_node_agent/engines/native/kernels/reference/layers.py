"""The decoder layers in plain torch, over the flat rows of a mixed batch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.kernels.reference.attention import Attention
from lorakeet_node_agent.engines.native.layers import kept_rows, row_positions, slot_spans
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.scheduler import Chunk
from lorakeet_node_agent.engines.native.slots import PagedSlots
from lorakeet_node_agent.model.config import (
    ATTENTION_NORM,
    FUSED_PROJECTIONS,
    KEY_NORM,
    MLP_NORM,
    QUERY_NORM,
)
from lorakeet_node_agent.model.layout import layer_path


class ReferenceLayers:
    def __init__(self, model: Llama, blocks: Tensor, slots: PagedSlots) -> None:
        self._model = model
        self._slots = slots
        self._attention = Attention(model.config, blocks)

    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        model = self._model
        config = self._model.config
        spans = list(slot_spans(chunks))
        extras_spans = self._slots.extras_of(chunks)
        plan = self._attention.prepare(chunks)
        rotated_heads = config.heads + config.kv_heads

        def project(inputs: Tensor, index: int, fused: str) -> Tensor:
            outputs = model.layers[index][fused](inputs)
            _add_lora(outputs, inputs, self._slots, index, fused, spans)
            for extras, rows in extras_spans:
                extras.adjust(layer_path(index, fused), outputs[rows])
            return outputs

        def norm(inputs: Tensor, index: int, module: str) -> Tensor:
            return model.norm(inputs, layer_path(index, module), extras_spans)

        cos, sin = model.rotation(upload(row_positions(chunks), model.device)[:, None])
        cos = torch.cat([cos, cos], -1)
        signed_sin = torch.cat([-sin, sin], -1)
        for index in range(config.layers):
            qkv = project(norm(hidden, index, ATTENTION_NORM), index, "qkv")
            heads = qkv.view(len(qkv), -1, config.head_size)
            unrotated = heads[:, :rotated_heads]
            values = heads[:, rotated_heads:]
            if config.has_head_norms:
                queries = unrotated[:, : config.heads]
                keys = unrotated[:, config.heads :]
                normed = [norm(queries, index, QUERY_NORM), norm(keys, index, KEY_NORM)]
                unrotated = torch.cat(normed, 1)
            swapped = unrotated.roll(config.head_size // 2, -1)
            rotated = (unrotated * cos).addcmul_(swapped, signed_sin)
            queries = rotated[:, : config.heads]
            keys = rotated[:, config.heads :]
            attended = self._attention.attend(index, plan, queries, keys, values)
            hidden += project(attended, index, "out")
            gate, up = project(norm(hidden, index, MLP_NORM), index, "gate_up").chunk(2, -1)
            hidden += project(silu(gate).mul_(up), index, "down")
        return hidden[upload(kept_rows(chunks), model.device)]


def _add_lora(
    outputs: Tensor,
    inputs: Tensor,
    slots: PagedSlots,
    layer: int,
    fused: str,
    spans: list[tuple[int, ...]],
) -> None:
    modules = FUSED_PROJECTIONS[fused]
    widths = [slots.layout.config.projection_shapes[module][0] for module in modules]
    for slot, first_row, row_count in spans:
        rows = slice(first_row, first_row + row_count)
        for module, target in zip(modules, outputs[rows].split(widths, -1), strict=True):
            if slots.rows[slot][module].rank:
                shrink, expand = slots.matrices(slot, module, layer)
                target.addmm_(inputs[rows] @ shrink.T, expand)
