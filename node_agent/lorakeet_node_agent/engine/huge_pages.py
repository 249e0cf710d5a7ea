"""Host memory in huge pages. A direct read into small ones runs at half the speed."""

import mmap
from contextlib import suppress

import torch

_HUGE_PAGE = 2 * 1024**2


class HugePages:
    """Committed only as it is used."""

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(AttributeError, OSError):
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        start = -torch.frombuffer(self._mapping, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
        self.view = memoryview(self._mapping)[start : start + size]
        self.bytes = torch.frombuffer(self.view, dtype=torch.uint8)

    def give_back(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)
