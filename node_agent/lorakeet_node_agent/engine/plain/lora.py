"""Adapters' share of a projection's output, with one batched product for like neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from lorakeet_node_agent.engine.lora_slots import LoraSlots
from lorakeet_node_agent.engine.model_config import FUSED_PROJECTIONS


@dataclass
class SlotRun:
    """Neighbouring slots of the same ranks, each with the same number of neighbouring rows."""

    ranks: dict[str, int]
    first_slot: int
    first_row: int
    rows_each: int
    slots: int = 1


def plan_runs(slots: LoraSlots, segments: Sequence[tuple[int | None, int]]) -> list[SlotRun]:
    """From the slot and the number of rows of each sequence in turn."""
    runs: list[SlotRun] = []
    row = 0
    for slot, stretch in groupby(segments, key=lambda segment: segment[0]):
        rows = sum(size for _, size in stretch)
        if slot is not None:
            run = SlotRun(slots.ranks[slot], slot, row, rows)
            if runs and _continues(runs[-1], run):
                runs[-1].slots += 1
            else:
                runs.append(run)
        row += rows
    return runs


def add_lora(
    outputs: Tensor, inputs: Tensor, slots: LoraSlots, layer: int, fused: str, runs: list[SlotRun]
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


def _continues(run: SlotRun, after: SlotRun) -> bool:
    return (
        (after.ranks, after.rows_each) == (run.ranks, run.rows_each)
        and after.first_slot == run.first_slot + run.slots
        and after.first_row == run.first_row + run.slots * run.rows_each
    )
