"""Adapter weights on the device, and their share of a projection's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from lorakeet_node_agent.engine.extras import Extras
from lorakeet_node_agent.engine.lora_weights import LoraWeights
from lorakeet_node_agent.engine.model_config import FUSED_PROJECTIONS, ModelConfig


@dataclass(frozen=True)
class _Part:
    """One module of a fused projection."""

    module: str
    ranks: slice
    columns: slice


_Form = dict[str, list[_Part]]
"""The adapted modules of each fused projection."""


@dataclass
class SlotRun:
    """Neighbouring slots of one form, each with the same number of neighbouring rows."""

    form: _Form
    first_slot: int
    first_row: int
    rows_each: int
    slots: int = 1


class LoraSlots:
    """Allocated once, so a slot's address never changes and a captured graph stays valid.

    An adapter fills only the leading rows of its slot, and nothing reads the rest: it pays for
    its own rank and modules, not for `max_rank`.
    """

    def __init__(
        self,
        config: ModelConfig,
        count: int,
        max_rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        def allocate(rows: int, width: int) -> Tensor:
            return torch.empty((count, config.layers, rows, width), dtype=dtype, device=device)

        shapes = config.projection_shapes
        self.shrink = {
            fused: allocate(len(modules) * max_rank, shapes[modules[0]][1])
            for fused, modules in FUSED_PROJECTIONS.items()
        }
        self.expand = {module: allocate(max_rank, shape[0]) for module, shape in shapes.items()}
        self.extras: list[Extras | None] = [None] * count
        """These take their memory when they are loaded, since few adapters have any."""
        self._forms: list[_Form] = [{}] * count
        self._device = device

    def load(self, slot: int, weights: LoraWeights) -> None:
        form: _Form = {fused: [] for fused in FUSED_PROJECTIONS}
        for fused, modules in FUSED_PROJECTIONS.items():
            ranks = columns = slice(0, 0)
            for module in modules:
                columns = slice(columns.stop, columns.stop + self.expand[module].shape[-1])
                if module in weights.shrink:
                    rank = weights.shrink[module].shape[1]
                    ranks = slice(ranks.stop, ranks.stop + rank)
                    self.shrink[fused][slot, :, ranks].copy_(weights.shrink[module])
                    self.expand[module][slot, :, :rank].copy_(weights.expand[module])
                    form[fused].append(_Part(module, ranks, columns))
        self._forms[slot] = form
        self.extras[slot] = None  # The old ones make room first.
        self.extras[slot] = weights.extras and weights.extras.to(self._device)

    def prepare(self, segments: Sequence[tuple[int | None, int]]) -> list[SlotRun]:
        """Plan a step from the (slot, number of rows) of each stretch of its rows."""
        runs: list[SlotRun] = []
        row = 0
        for slot, stretch in groupby(segments, key=lambda segment: segment[0]):
            rows = sum(size for _, size in stretch)
            if slot is not None:
                run = SlotRun(self._forms[slot], slot, row, rows)
                if runs and _continues(runs[-1], run):
                    runs[-1].slots += 1
                else:
                    runs.append(run)
            row += rows
        return runs

    def add_to(
        self, outputs: Tensor, inputs: Tensor, layer: int, fused: str, runs: list[SlotRun]
    ) -> None:
        for run in runs:
            if not (parts := run.form[fused]):
                continue
            slots = slice(run.first_slot, run.first_slot + run.slots)
            rows = slice(run.first_row, run.first_row + run.slots * run.rows_each)
            shape = (run.slots, run.rows_each, -1)
            shrink = self.shrink[fused][slots, layer, : parts[-1].ranks.stop]
            shrunk = torch.bmm(inputs[rows].view(shape), shrink.mT)
            target = outputs[rows].view(shape)
            for part in parts:
                own = shrunk[..., part.ranks]
                expand = self.expand[part.module][slots, layer, : own.shape[-1]]
                target[..., part.columns].add_(torch.bmm(own, expand))


def _continues(run: SlotRun, after: SlotRun) -> bool:
    return (
        (after.form, after.rows_each) == (run.form, run.rows_each)
        and after.first_slot == run.first_slot + run.slots
        and after.first_row == run.first_row + run.slots * run.rows_each
    )
