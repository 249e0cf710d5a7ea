"""Tells a failed allocation, after which the device is still sound, from other errors."""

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
    """Raise `replacement` in place of any out-of-memory error from the body."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise replacement from None
        raise
