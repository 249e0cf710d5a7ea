"""MERGED: write a docstring."""

# MERGED Waiting for a GPU, whose default stream has the batch. A CPU's work is done when it returns.
# MERGED Small tensors that the host makes for a step.
# MERGED Tells a failed allocation from other errors. After one, the device is still sound.

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Only torch's CUDA allocator has an exception of its own. These are the words of its CPU
# allocator, of cuBLAS, and of the driver as torch and Triton pass them on.
_SIGNS = ("can't allocate memory", "ALLOC_FAILED", "out of memory")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


@contextmanager
def if_out_of_memory(replacement: Exception) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise replacement from None
        raise
