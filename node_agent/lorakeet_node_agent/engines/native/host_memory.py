"""Allocates host memory in huge pages, and pins it in place so that a GPU copies it directly.

Small pages slow down direct reads, and kernels that stream weights. torch's own pinned memory is
rounded up to a power of two, and is never given back.
"""

import functools
import math
import mmap
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from queue import SimpleQueue

import torch
from torch import Tensor

_HUGE_PAGE = 2 * 1024**2

# Smaller allocations share their pages with others, and a page can be pinned only once.
_MIN_PIN_BYTES = 2 * 1024**2


class HugePages:
    """Anonymous memory in huge pages, which is committed only as it is used."""

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        start = -torch.frombuffer(self._mapping, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
        with suppress(AttributeError, OSError):
            self._mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
        self.view = memoryview(self._mapping)[start : start + size]
        self.bytes = torch.frombuffer(self.view, dtype=torch.uint8)

    def release(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)


def zeroed_bytes(size: int) -> Tensor:
    """Return zeroed memory, in huge pages if it is large enough."""
    return HugePages(size).bytes if size >= _HUGE_PAGE else torch.zeros(size, dtype=torch.uint8)


def carve(numbers: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """Return views of these shapes, which lie end to end and cover `numbers`."""
    parts = numbers.split_with_sizes([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def contiguous_zeros(shapes: list[tuple[int, ...]], dtype: torch.dtype) -> list[Tensor]:
    """Return zeroed tensors that share one allocation."""
    return carve(zeroed_bytes(sum(map(math.prod, shapes)) * dtype.itemsize).view(dtype), shapes)


def pin(memory: Tensor) -> bool:
    """Pin memory, and return whether the driver agreed. Unpinned memory only copies slower."""
    if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)) == 0:
        return True
    # The refusal stays pending and would fail this thread's next kernel, so give it one to fail.
    with suppress(RuntimeError):
        torch.ones(1, device="cuda")
    return False


def unpin(memory: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def pin_while_alive(owner: object, tensors: Iterable[Tensor]) -> None:
    """Pin the allocations behind `tensors`, until `owner` is collected."""
    for tensor in tensors:
        memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        if memory.nbytes >= _MIN_PIN_BYTES and not memory.is_pinned() and pin(memory):
            weakref.finalize(owner, _unpinning_queue().put, memory).atexit = False


@functools.cache
def _unpinning_queue() -> SimpleQueue[Tensor]:
    """Start a thread that unpins, since that may wait for the GPU and stall the event loop."""
    queue: SimpleQueue[Tensor] = SimpleQueue()
    device = torch.cuda.current_device()

    def unpin_forever() -> None:
        torch.cuda.set_device(device)
        while True:
            unpin(queue.get())

    threading.Thread(target=unpin_forever, name="unpin", daemon=True).start()
    return queue
