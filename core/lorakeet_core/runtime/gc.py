"""Pauses the garbage collector during imports, for a quicker start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the collector: what imports make lives on, so collections only slow start and exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
