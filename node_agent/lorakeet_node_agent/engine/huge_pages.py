"""Host memory in huge pages. Small ones slow direct reads, and kernels that stream them."""

import math
import mmap
from contextlib import suppress

import torch

_HUGE_PAGE = 2 * 1024**2


class HugePages:
    """Committed only as it is used."""

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        start = -torch.frombuffer(self._mapping, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
        with suppress(AttributeError, OSError):
            self._mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
        self.view = memoryview(self._mapping)[start : start + size]
        self.bytes = torch.frombuffer(self.view, dtype=torch.uint8)

    def give_back(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)


def zeros_together(shapes: list[tuple[int, ...]], dtype: torch.dtype) -> list[torch.Tensor]:
    counts = [math.prod(shape) for shape in shapes]
    size = sum(counts) * dtype.itemsize
    memory = HugePages(size).bytes if size >= _HUGE_PAGE else torch.zeros(size, dtype=torch.uint8)
    parts = memory.view(dtype).split(counts)
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
