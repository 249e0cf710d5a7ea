"""The fastest plain read of some files: O_DIRECT, into reused buffers, with nothing checked."""

import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

MIB = 1024**2
# (threads, bytes in a read)
WAYS = [(1, 32 * MIB), (4, 8 * MIB), (8, 4 * MIB), (8, 16 * MIB)]


class RawReader:
    def __init__(self):
        self._own = threading.local()
        self._ways = [(ThreadPoolExecutor(threads), size) for threads, size in WAYS]

    def seconds(self, files):
        """Return the time of the fastest of several ways to read the files."""
        return min(self._time(files, *way) for way in self._ways)

    def _time(self, files, threads, size):
        reads = [(file, at, size) for file in files for at in range(0, file.stat().st_size, size)]
        started = time.perf_counter()
        list(threads.map(self._read, *zip(*reads, strict=True)))
        return time.perf_counter() - started

    def _read(self, path, offset, size):
        if not hasattr(self._own, "buffer"):
            self._own.buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            self._own.buffer.madvise(mmap.MADV_HUGEPAGE)
        file = os.open(path, os.O_RDONLY | os.O_DIRECT)
        try:
            os.preadv(file, [self._own.buffer], offset)
        finally:
            os.close(file)
