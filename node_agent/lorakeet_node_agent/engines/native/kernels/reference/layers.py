"""The decoder layers in plain torch, over the flat rows of a mixed batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.kernels.reference.attention import Attention
from lorakeet_node_agent.engines.native.layers import row_positions, sampling_rows, slot_spans
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.lora import LoraSlots
from lorakeet_node_agent.engines.native.scheduler import Chunk
from lorakeet_node_agent.model.config import (
    ATTENTION_NORM,
    FUSED_PROJECTIONS,
    KEY_NORM,
    MLP_NORM,
    QUERY_NORM,
)
from lorakeet_node_agent.model.layout import layer_path


class ReferenceLayers:
    def __init__(self, model: Llama, blocks: Tensor, slots: LoraSlots) -> None:
        self._model = model
        self._slots = slots
        self._attention = Attention(model.config, blocks)

    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        model = self._model
        config = self._model.config
        runs = _plan_runs(self._slots, chunks)
        extras_spans = self._slots.extras_of(chunks)
        plan = self._attention.prepare(chunks)
        rotated_heads = config.heads + config.kv_heads

        def project(inputs: Tensor, index: int, fused: str) -> Tensor:
            outputs = model.layers[index][fused](inputs)
            _add_lora(outputs, inputs, self._slots, index, fused, runs)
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
        return hidden[upload(sampling_rows(chunks), model.device)]


@dataclass
class _SlotRun:
    """Neighbouring slots of equal ranks and row counts, which share one batched product."""

    ranks: dict[str, int]
    first_slot: int
    first_row: int
    rows_each: int
    slots: int = 1


def _plan_runs(slots: LoraSlots, chunks: Sequence[Chunk]) -> list[_SlotRun]:
    runs: list[_SlotRun] = []
    for slot, first_row, rows in slot_spans(chunks):
        run = _SlotRun(slots.ranks[slot], slot, first_row, rows)
        if runs and _continues(runs[-1], run):
            runs[-1].slots += 1
        else:
            runs.append(run)
    return runs


def _add_lora(
    outputs: Tensor, inputs: Tensor, slots: LoraSlots, layer: int, fused: str, runs: list[_SlotRun]
) -> None:
    modules = FUSED_PROJECTIONS[fused]
    widths = [slots.expand[module].shape[-1] for module in modules]
    for run in runs:
        if not any(ranks := [run.ranks[module] for module in modules]):
            continue
        own = slice(run.first_slot, run.first_slot + run.slots)
        rows = slice(run.first_row, run.first_row + run.slots * run.rows_each)
        shape = (run.slots, run.rows_each, -1)
        shrink = slots.shrink[fused][own, layer, : sum(ranks)]
        shrunk = torch.bmm(inputs[rows].view(shape), shrink.mT).split(ranks, -1)
        targets = outputs[rows].view(shape).split(widths, -1)
        for module, rank, part, target in zip(modules, ranks, shrunk, targets, strict=True):
            if rank:
                target.add_(torch.bmm(part, slots.expand[module][own, layer, :rank]))


def _continues(run: _SlotRun, after: _SlotRun) -> bool:
    return (
        (after.ranks, after.rows_each) == (run.ranks, run.rows_each)
        and after.first_slot == run.first_slot + run.slots
        and after.first_row == run.first_row + run.slots * run.rows_each
    )
