"""This machine's float32 rate and memory bandwidth, each the best of several ways."""

import ctypes
import mmap
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from lorakeet_cli.host import usable_cores

SIDE = 2048
BUFFER_BYTES = 2 * 1024**3
TRIES = 3

Way = Callable[[], float]
"""Returns the operations that it did, or the bytes that it read."""


@dataclass(frozen=True)
class Limits:
    """Per second, by the way that reached it."""

    operations: dict[str, float]
    bytes: dict[str, float]

    def seconds(self, operations: float, bytes_read: float) -> float:
        return max(
            operations / max(self.operations.values()), bytes_read / max(self.bytes.values())
        )


class Gauge:
    def __init__(self) -> None:
        self._loops = _compile_loops()
        memory = mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        # Written, or every page would be the same page of zeros.
        self._buffer = torch.frombuffer(memory, dtype=torch.float32).fill_(1)

    def measure(self) -> Limits:
        return Limits(_rates(self._ways_to_multiply()), _rates(self._ways_to_read()))

    def _ways_to_multiply(self) -> dict[str, Way]:
        rows, weight = torch.rand(2, SIDE, SIDE)
        out = torch.empty(SIDE, SIDE)
        work = 2 * SIDE**3
        ways = {"torch.mm": _counted(work, torch.mm, rows, weight, out=out)}
        if torch.backends.mkldnn.is_available():
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, SIDE)
            linear = torch.ops.mkldnn._linear_pointwise
            ways["oneDNN, packed"] = _counted(work, linear, rows, packed, None, "none", [], "")
        # No product can pass this one, which reads nothing.
        in_registers = partial(_on_each_core, lambda _: self._loops.multiply_add(2 * 10**7, 0.5))
        return ways | {"C, in registers": in_registers}

    def _ways_to_read(self) -> dict[str, Way]:
        parts = self._buffer.chunk(usable_cores())

        def read(streams: int, core: int) -> float:
            return self._loops.read_streams(parts[core].data_ptr(), parts[core].nbytes, streams)

        return {"torch.sum": _counted(BUFFER_BYTES, self._buffer.sum)} | {
            f"C, streams: {streams}": partial(_on_each_core, partial(read, streams))
            for streams in (1, 2, 4, 8)
        }


def _compile_loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_suffix(".c")
        library = f"{folder}/limits.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        loops = ctypes.CDLL(library)
    loops.multiply_add.argtypes = [ctypes.c_size_t, ctypes.c_float]
    loops.read_streams.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
    loops.multiply_add.restype = loops.read_streams.restype = ctypes.c_double
    return loops


def _counted(work: float, function: Callable, *arguments, **options) -> Way:
    def way() -> float:
        function(*arguments, **options)
        return work

    return way


def _on_each_core(loop: Callable[[int], float]) -> float:
    cores = sorted(os.sched_getaffinity(0))

    def pinned(index: int) -> float:
        # New threads may share a core for longer than the loop takes.
        os.sched_setaffinity(0, {cores[index]})
        return loop(index)

    with ThreadPoolExecutor(usable_cores()) as threads:
        return sum(threads.map(pinned, range(usable_cores())))


def _rates(ways: dict[str, Way]) -> dict[str, float]:
    def rate(way: Way) -> float:
        started = time.perf_counter()
        return way() / (time.perf_counter() - started)

    return {name: max(rate(way) for _ in range(TRIES)) for name, way in ways.items()}
