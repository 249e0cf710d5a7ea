"""Adapter weights on the device, and their share of a projection's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from lorakeet_node_agent.engine.model_config import FUSED_PROJECTIONS, ModelConfig


@dataclass(frozen=True)
class LoraWeights:
    """An adapter in host RAM. A layer that it leaves alone is zeros."""

    rank: int
    shrink: dict[str, Tensor]
    """A of each adapted module, as [layers, rank, inputs]."""
    expand: dict[str, Tensor]
    """B, transposed and scaled, as [layers, rank, outputs]."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.shrink.values(), *self.expand.values()))


@dataclass(frozen=True)
class _Form:
    rank: int = 0
    modules: frozenset[str] = frozenset()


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
        self._forms = [_Form()] * count

    def load(self, slot: int, weights: LoraWeights) -> None:
        rank = weights.rank
        for fused, modules in FUSED_PROJECTIONS.items():
            adapted = [module for module in modules if module in weights.shrink]
            for index, module in enumerate(adapted):
                rows = slice(index * rank, (index + 1) * rank)
                self.shrink[fused][slot, :, rows].copy_(weights.shrink[module])
                self.expand[module][slot, :, :rank].copy_(weights.expand[module])
        self._forms[slot] = _Form(rank, frozenset(weights.shrink))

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
        modules = FUSED_PROJECTIONS[fused]
        for run in runs:
            rank, adapted = run.form.rank, run.form.modules
            if not (width := rank * len(adapted.intersection(modules))):
                continue
            slots = slice(run.first_slot, run.first_slot + run.slots)
            rows = slice(run.first_row, run.first_row + run.slots * run.rows_each)
            shape = (run.slots, run.rows_each, -1)
            shrunk = torch.bmm(
                inputs[rows].view(shape), self.shrink[fused][slots, layer, :width].mT
            )
            target = outputs[rows].view(shape)
            column = used = 0
            for module in modules:
                expand = self.expand[module]
                end = column + expand.shape[-1]
                if module in adapted:
                    part = shrunk[..., used : used + rank]
                    target[..., column:end].add_(torch.bmm(part, expand[slots, layer, :rank]))
                    used += rank
                column = end


def _continues(run: SlotRun, after: SlotRun) -> bool:
    return (
        (after.form, after.rows_each) == (run.form, run.rows_each)
        and after.first_slot == run.first_slot + run.slots
        and after.first_row == run.first_row + run.slots * run.rows_each
    )
