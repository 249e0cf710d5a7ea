"""Quicker starts."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """What modules make lives on, so collections only add to the start, and later to the exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
