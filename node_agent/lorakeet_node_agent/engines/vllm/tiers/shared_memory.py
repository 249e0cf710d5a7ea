"""The host memory of the tiers, which vLLM's ranks map too.

It is one sparse file with no name, so the kernel frees it however the processes end.
"""

import mmap
import os
import threading
from collections import defaultdict
from dataclasses import dataclass


class SharedMemory:
    def __init__(self) -> None:
        # Only what is used takes memory, so the file has room for any size that is set later.
        size = 2 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self._file = open(os.memfd_create("lorakeet-kv"), "r+b", buffering=0)  # noqa: PTH123, SIM115
        self._file.truncate(size)
        self._mapping = mmap.mmap(self.descriptor, size)
        self.view = memoryview(self._mapping)
        self._end = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        """The offsets of the ranges that were given back, by their size."""
        self._lock = threading.Lock()

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    def take(self, size: int) -> int:
        """Return the offset of an unused range."""
        with self._lock:
            if self._free[size]:
                return self._free[size].pop()
            self._end += size
            return self._end - size

    def commit(self, offset: int, size: int) -> None:
        """Allocate a range's pages. They count against the container that first asks for them."""
        os.posix_fallocate(self.descriptor, offset, size)

    def give_back(self, offset: int, size: int) -> None:
        self._mapping.madvise(mmap.MADV_REMOVE, offset, size)
        with self._lock:
            self._free[size].append(offset)

    def clear(self) -> None:
        """Give back every range. Nothing may use one any more."""
        self._mapping.madvise(mmap.MADV_REMOVE)
        self._end = 0
        self._free.clear()

    def close(self) -> None:
        self._file.close()


@dataclass(eq=False)
class SharedSlab:
    memory: SharedMemory
    blocks: int
    stride: int

    def __post_init__(self) -> None:
        self._size = -(-self.blocks * self.stride // mmap.PAGESIZE) * mmap.PAGESIZE
        self._start = self.memory.take(self._size)

    def offset(self, index: int) -> int:
        return self._start + index * self.stride

    def view(self, index: int) -> memoryview:
        return self.memory.view[self.offset(index) : self.offset(index + 1)]

    def close(self) -> None:
        self.memory.give_back(self._start, self._size)
