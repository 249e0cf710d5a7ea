"""Stacks an adapter's LoRA matrices over the layers, from its tensors or straight from its file.

An adapter has hundreds of small matrices, and each call into torch hands the GIL to another thread
and waits to get it back. So neighbouring layers are moved together.
"""

import math
import os
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_128

from lorakeet_node_agent.engines.native.host_memory import carve, zeroed_bytes
from lorakeet_node_agent.model.config import ModelConfig
from lorakeet_node_agent.model.layout import layer_path
from lorakeet_node_agent.model.peft.adapter import Lora, PeftAdapter

# Layers pass through a buffer in groups of about this size, which bounds a read's extra memory.
_GROUP_BYTES = 16 * 1024**2
_ALIGNMENT = 64
_MOST_BUFFERS = 1024  # This is IOV_MAX, the limit of one preadv.
# This is about what Python takes for a `_Run`, without its offsets.
_RUN_BYTES = 400


class Stacks(NamedTuple):
    shrink: dict[str, Tensor]
    expand: dict[str, Tensor]


class _Run(NamedTuple):
    """One module's A or B in neighbouring layers, where it has one rank, type and scale."""

    module: str
    is_expand: bool
    layers: range
    rank: int
    width: int
    dtype: torch.dtype
    scale: float
    start: int
    """The index of its first number in the stacks' memory."""
    stack_rank: int
    offsets: Sequence[int]
    """Where each layer's matrix starts in the file, or -1 if it is not there in one piece."""

    @property
    def matrix_bytes(self) -> int:
        return self.rank * self.width * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return len(self.layers) * self.matrix_bytes

    def is_read_in_place(self, dtype: torch.dtype) -> bool:
        return not self.is_expand and self.dtype == dtype and self.rank == self.stack_rank

    def as_saved(self, buffer: memoryview) -> Tensor:
        shape = (self.width, self.rank) if self.is_expand else (self.rank, self.width)
        return torch.frombuffer(buffer, dtype=self.dtype).view(len(self.layers), *shape)

    def move(self, buffer: memoryview, numbers: Tensor) -> None:
        """Copy the saved matrices into their stack. B is scaled before it is ever rounded."""
        saved = self.as_saved(buffer)
        strides = (1, self.width) if self.is_expand else (self.width, 1)
        target = numbers.as_strided(
            saved.shape, (self.stack_rank * self.width, *strides), self.start
        )
        if self.scale == 1:
            target.copy_(saved)
        elif numbers.dtype in (torch.float32, self.dtype):
            target.copy_(saved).mul_(self.scale)
        else:
            target.copy_(saved.float().mul_(self.scale))


_Fill = Callable[[Sequence[_Run], Sequence[memoryview]], None]
"""A function that fills each run's buffer with the bytes that the file has."""


@dataclass(frozen=True)
class StackLayout:
    """Where each of an adapter's matrices is in its file, and where it goes in its stack."""

    dtype: torch.dtype
    modules: list[str]
    shapes: list[tuple[int, ...]]
    """The shapes of each module's A and B, in turn."""
    groups: list[list[_Run]]

    @classmethod
    def of(cls, adapter: PeftAdapter, model: ModelConfig, dtype: torch.dtype) -> "StackLayout":
        adapted: dict[str, dict[int, Lora]] = {}
        shapes: list[tuple[int, ...]] = []
        for module, (outputs, inputs) in model.projection_shapes.items():
            paths = enumerate(layer_path(layer, module) for layer in range(model.layers))
            if loras := {at: adapter.loras[path] for at, path in paths if path in adapter.loras}:
                adapted[module] = loras
                rank = max(lora.rank for lora in loras.values())
                shapes += [(model.layers, rank, inputs), (model.layers, rank, outputs)]
        size = sum(x.a.nbytes + x.b.nbytes for loras in adapted.values() for x in loras.values())
        step = max(_GROUP_BYTES * model.layers // max(size, 1), 1)
        halves = [(module, is_expand) for module in adapted for is_expand in (False, True)]
        starts = accumulate(map(math.prod, shapes), initial=0)
        groups: dict[int, list[_Run]] = {}
        for (module, is_expand), shape, start in zip(halves, shapes, starts, strict=False):
            for run in _runs(module, is_expand, adapted[module], shape, start, step, adapter):
                groups.setdefault(run.layers.start // step, []).append(run)
        return cls(dtype, list(adapted), shapes, list(groups.values()))

    @property
    def nbytes(self) -> int:
        """About how much memory this description takes."""
        return sum(_RUN_BYTES + 8 * len(run.offsets) for group in self.groups for run in group)

    @property
    def can_read(self) -> bool:
        return all(min(run.offsets) >= 0 for group in self.groups for run in group)

    def gather(self, loras: Mapping[str, Lora]) -> tuple[Stacks, bytes]:
        """Return the stacks, and a checksum of the saved bytes that they were made from."""

        def fill(runs: Sequence[_Run], buffers: Sequence[memoryview]) -> None:
            for run, buffer in zip(runs, buffers, strict=True):
                found = [loras[layer_path(layer, run.module)] for layer in run.layers]
                matrices = [lora.b if run.is_expand else lora.a for lora in found]
                torch.stack(matrices, out=run.as_saved(buffer))

        return self._build(fill)

    def read(self, path: Path) -> tuple[Stacks, bytes]:
        """Do as `gather`, with no look at the file's index. Raises OSError."""
        with path.open("rb", buffering=0) as file:
            return self._build(lambda runs, buffers: _scatter(file.fileno(), runs, buffers))

    def _build(self, fill: _Fill) -> tuple[Stacks, bytes]:
        itemsize = self.dtype.itemsize
        memory = zeroed_bytes(sum(map(math.prod, self.shapes)) * itemsize)
        numbers = memory.view(self.dtype)
        in_place = memory.numpy().data
        places = [list(accumulate(map(self._room_for, group), initial=0)) for group in self.groups]
        passing = zeroed_bytes(max((each[-1] for each in places), default=0)).numpy().data
        checksum = xxh3_128()
        for group, starts in zip(self.groups, places, strict=True):
            buffers = [
                in_place[run.start * itemsize :][: run.nbytes]
                if run.is_read_in_place(self.dtype)
                else passing[start : start + run.nbytes]
                for run, start in zip(group, starts, strict=False)
            ]
            fill(group, buffers)
            for run, buffer in zip(group, buffers, strict=True):
                checksum.update(buffer)
                if not run.is_read_in_place(self.dtype):
                    run.move(buffer, numbers)
        halves = carve(numbers, self.shapes)
        shrink = dict(zip(self.modules, halves[0::2], strict=True))
        expand = dict(zip(self.modules, halves[1::2], strict=True))
        return Stacks(shrink, expand), checksum.digest()

    def _room_for(self, run: _Run) -> int:
        return 0 if run.is_read_in_place(self.dtype) else run.nbytes + -run.nbytes % _ALIGNMENT


def _runs(
    module: str,
    is_expand: bool,
    loras: Mapping[int, Lora],
    shape: tuple[int, ...],
    start: int,
    step: int,
    adapter: PeftAdapter,
) -> Iterator[_Run]:
    """Yield the runs of one stack. None reaches over a multiple of `step` layers."""
    count, stack_rank, width = shape
    matrices = {layer: lora.b if is_expand else lora.a for layer, lora in loras.items()}

    def kind_of(layer: int) -> tuple[int, int, torch.dtype, float] | None:
        if (lora := loras.get(layer)) is None:
            return None
        return layer // step, lora.rank, matrices[layer].dtype, lora.scale if is_expand else 1

    for kind, alike in groupby(range(count), kind_of):
        if kind is not None:
            _, rank, dtype, scale = kind
            found = list(alike)
            layers = range(found[0], found[-1] + 1)
            first = start + layers.start * stack_rank * width
            offsets = array("q", (adapter.offsets.get(matrices[layer], -1) for layer in layers))
            yield _Run(
                module, is_expand, layers, rank, width, dtype, scale, first, stack_rank, offsets
            )


def _scatter(descriptor: int, runs: Sequence[_Run], buffers: Sequence[memoryview]) -> None:
    """Read the matrices in the file's order, with one call for those that lie end to end."""
    wanted: list[tuple[int, memoryview]] = []
    for run, buffer in zip(runs, buffers, strict=True):
        size = run.matrix_bytes
        parts = (buffer[at : at + size] for at in range(0, len(buffer), size))
        wanted += zip(run.offsets, parts, strict=True)
    reads: list[tuple[int, list[memoryview]]] = []
    end = -1
    for offset, part in sorted(wanted, key=lambda each: each[0]):
        if offset != end or len(reads[-1][1]) == _MOST_BUFFERS:
            reads.append((offset, []))
        reads[-1][1].append(part)
        end = offset + len(part)
    for offset, neighbours in reads:
        if os.preadv(descriptor, neighbours, offset) < sum(map(len, neighbours)):
            raise OSError("the file is cut short")
