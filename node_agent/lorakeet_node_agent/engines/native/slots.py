"""The adapters that a batch can use, by slot number, and the pages of memory that hold them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from lorakeet_core.protocol.footprint import Footprint
from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.host_memory import pin_while_alive
from lorakeet_node_agent.engines.native.layers import slot_spans
from lorakeet_node_agent.engines.native.lora import Extras, ExtrasSpan, LoraWeights
from lorakeet_node_agent.engines.native.scheduler import Chunk
from lorakeet_node_agent.model.config import MODULES, ModelConfig


class Slots(ABC):
    def __init__(self) -> None:
        self.extras: dict[int, Extras] = {}
        self.sizes: dict[int, int] = {}

    @abstractmethod
    def footprint_of(self, weights: LoraWeights) -> Footprint: ...

    @abstractmethod
    def load(self, slot: int, weights: LoraWeights) -> None: ...

    def unload(self, slot: int) -> None:
        self.extras.pop(slot, None)
        self.sizes.pop(slot, None)

    def extras_of(self, chunks: Iterable[Chunk], *, one_row_each: bool = False) -> list[ExtrasSpan]:
        """Return where extras apply among the rows of the chunks' tokens, or of their logits."""
        if not self.extras:
            return []
        return [
            (extras, slice(first_row, first_row + rows))
            for slot, first_row, rows in slot_spans(chunks, one_row_each=one_row_each)
            if (extras := self.extras.get(slot))
        ]

    def bytes_read_by(self, chunks: Iterable[Chunk]) -> int:
        """Return the size of the distinct adapters of a step."""
        slots = {chunk.slot for chunk in chunks}
        return sum(self.sizes.get(slot, 0) for slot in slots if slot is not None)


class ModuleRows(NamedTuple):
    """Where a module's matrices are in an adapter's pages. Each has `rank` rows for each layer.

    Rows of one width are numbered as if all the pages held only such rows, none across two pages.
    """

    rank: int
    first_shrink: int
    first_expand: int


@dataclass(frozen=True)
class PageLayout:
    """Lays an adapter's matrices end to end in pages, which may lie anywhere on the device."""

    config: ModelConfig
    page_size: int
    """This counts numbers, not bytes."""

    @classmethod
    def around(cls, config: ModelConfig, block_size: int) -> "PageLayout":
        """Return a layout whose pages are the size of a KV block, if a row fits in that."""
        return cls(config, max(block_size, *chain(*config.projection_shapes.values())))

    def place(self, ranks: Mapping[str, int]) -> tuple[dict[str, ModuleRows], int]:
        """Return each module's rows, and how many pages they take."""
        placed = {}
        end = 0
        for module, (outputs, inputs) in self.config.projection_shapes.items():
            rows = self.config.layers * ranks[module]
            first_shrink, end = self._append(end, rows, inputs)
            first_expand, end = self._append(end, rows, outputs)
            placed[module] = ModuleRows(ranks[module], first_shrink, first_expand)
        return placed, -(-end // self.page_size)

    def most_pages(self, max_rank: int) -> int:
        return self.place(dict.fromkeys(MODULES, max_rank))[1]

    def pieces(self, first: int, rows: int, width: int) -> Iterator[tuple[int, slice]]:
        """Yield the index among the adapter's pages, and the part of that page, for some rows."""
        rows_per_page = self.page_size // width
        end = first + rows
        while first < end:
            index, start = divmod(first, rows_per_page)
            count = min(rows_per_page - start, end - first)
            yield index, slice(start * width, (start + count) * width)
            first += count

    def _append(self, end: int, rows: int, width: int) -> tuple[int, int]:
        """Place rows after the offset `end`. Return the first one's number, and the new end."""
        if not rows:
            return 0, end
        rows_per_page = self.page_size // width
        index, offset = divmod(end, self.page_size)
        first = index * rows_per_page + min(-(-offset // width), rows_per_page)
        index, last = divmod(first + rows - 1, rows_per_page)
        return first, index * self.page_size + (last + 1) * width


class PagedSlots(Slots):
    """Adapters in the pages of one allocation, whose address stays valid in captured CUDA graphs.

    Any free page will do, so there is no fragmentation. Extras are allocated as they are loaded,
    since few adapters have any.
    """

    def __init__(self, layout: PageLayout, count: int, max_rank: int, pages: Tensor) -> None:
        """`pages` has a row for each page. None of them is free until it is added to `free`."""
        super().__init__()
        self.layout = layout
        self.max_rank = max_rank
        self.pages = pages
        self.free: list[int] = []
        self.rows: dict[int, dict[str, ModuleRows]] = {}
        self._pages_of: dict[int, list[int]] = {}
        # Kernels read these copies of the last two.
        shape = (count, len(MODULES), len(ModuleRows._fields))
        self.row_table = pages.new_zeros(shape, dtype=torch.int32)
        self.page_table = pages.new_zeros((count, layout.most_pages(max_rank)), dtype=torch.int32)

    @property
    def page_bytes(self) -> int:
        return self.layout.page_size * self.pages.itemsize

    def pages_for(self, weights: LoraWeights) -> int:
        return self._place(weights)[1]

    def footprint_of(self, weights: LoraWeights) -> Footprint:
        return Footprint.of_adapter(self.pages_for(weights) * self.page_bytes, weights.extras_bytes)

    def load(self, slot: int, weights: LoraWeights) -> None:
        """Copy an adapter in. A GPU only queues the copies, so keep `weights` until they end."""
        self.unload(slot)
        device = self.pages.device
        rows, count = self._place(weights)
        if count > len(self.free):
            raise MemoryError(f"an adapter needs {count} pages, and {len(self.free)} are free")
        pages = [self.free.pop() for _ in range(count)]
        self._pages_of[slot] = pages
        self.rows[slot] = rows
        self.sizes[slot] = weights.nbytes
        if device.type == "cuda":
            # The weights stay pinned while cached, so that only the first load pays for pinning.
            pin_while_alive(weights, weights.tensors())
        sources: list[Tensor] = []
        targets: list[Tensor] = []
        for module, shrink in weights.shrink.items():
            _, first_shrink, first_expand = rows[module]
            for stack, first in ((shrink, first_shrink), (weights.expand[module], first_expand)):
                pieces = self._pieces(slot, first, stack.shape[0] * stack.shape[1], stack.shape[2])
                sources += stack.flatten().split([len(piece) for piece in pieces])
                targets += pieces
        if targets:
            torch._foreach_copy_(targets, sources, non_blocking=True)
        row_numbers = [number for module in MODULES for number in rows[module]]
        self.row_table[slot].view(-1).copy_(upload(row_numbers, device, torch.int32))
        self.page_table[slot, :count].copy_(upload(pages, device, torch.int32))
        if weights.extras:
            self.extras[slot] = weights.extras.to(device)

    def unload(self, slot: int) -> None:
        super().unload(slot)
        self.rows.pop(slot, None)
        self.free += self._pages_of.pop(slot, ())

    def take_free(self) -> list[int]:
        free = self.free
        self.free = []
        return free

    def matrices(self, slot: int, module: str, layer: int) -> tuple[Tensor, Tensor]:
        """Return LoRA A as [rank, inputs], and B as [rank, outputs]. The rank must not be 0."""
        rank, first_shrink, first_expand = self.rows[slot][module]
        outputs, inputs = self.layout.config.projection_shapes[module]

        def read(first: int, width: int) -> Tensor:
            pieces = self._pieces(slot, first + layer * rank, rank, width)
            return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(rank, width)

        return read(first_shrink, inputs), read(first_expand, outputs)

    def _place(self, weights: LoraWeights) -> tuple[dict[str, ModuleRows], int]:
        return self.layout.place({module: weights.rank_of(module) for module in MODULES})

    def _pieces(self, slot: int, first: int, rows: int, width: int) -> list[Tensor]:
        pages = self._pages_of[slot]
        pieces = self.layout.pieces(first, rows, width)
        return [self.pages[pages[index], part] for index, part in pieces]


def with_own_pages(
    layout: PageLayout,
    count: int,
    max_rank: int,
    page_count: int,
    dtype: torch.dtype,
    device: torch.device,
) -> PagedSlots:
    """Return slots whose pages are an allocation of their own, and all free."""
    pages = torch.empty((page_count, layout.page_size), dtype=dtype, device=device)
    slots = PagedSlots(layout, count, max_rank, pages)
    slots.free += reversed(range(page_count))
    return slots
