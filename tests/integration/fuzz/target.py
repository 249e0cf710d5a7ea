"""A fuzz target, and the limits on the time and memory that one input may cost."""

import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

FIXED_BYTES = 4 * 1024**2
BYTES_PER_BYTE = 2048
CPU_SECONDS = 1.0


@dataclass(frozen=True)
class Target:
    check: Callable[[bytes], object]
    """Returns something true if the parser accepted the input, as it must each seed."""
    seeds: Sequence[bytes]
    mutate: Callable[[bytes, Random], bytes] | None = None
    """Mutates a format that native code reads, where coverage cannot guide the fuzzer."""
    words: Sequence[str] = ()


@contextmanager
def bounded(data: bytes) -> Iterator[None]:
    tracemalloc.start()
    started = time.thread_time()
    try:
        yield
    finally:
        seconds = time.thread_time() - started
        (_, peak) = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak <= FIXED_BYTES + BYTES_PER_BYTE * len(data), f"it took {peak} bytes"
        assert seconds <= CPU_SECONDS, f"it took {seconds} s"
