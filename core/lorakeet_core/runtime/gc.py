"""Tunes the garbage collector: for a quicker start, and for short pauses in a large process."""

import asyncio
import gc
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Python starts a collection by the objects made less those freed, which says little of how many
# are young. So a timer collects them too.
YOUNG_SECONDS = 0.25
YOUNG_OBJECTS = 5000
FEW_OBJECTS = 3000
# A full collection visits every object, which takes 0.1 s with 10,000 adapters. So it waits for
# a sign of old garbage: that the process has grown since the last one.
FULL_SECONDS = 60.0
FULL_GROWTH = 1.02
LONGEST_FULL_SECONDS = 1800.0
_NEVER = 2**31 - 1


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the collector: what imports make lives on, so collections only slow start and exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


async def collect_garbage() -> None:
    """Collect young objects often, and all of them seldom, until this is cancelled."""
    thresholds = gc.get_threshold()
    gc.set_threshold(YOUNG_OBJECTS, 0, _NEVER)
    collected_at = time.monotonic()
    peak = _peak_memory()
    try:
        while True:
            await asyncio.sleep(YOUNG_SECONDS)
            waited = time.monotonic() - collected_at
            has_grown = waited >= FULL_SECONDS and _peak_memory() > FULL_GROWTH * peak
            if has_grown or waited >= LONGEST_FULL_SECONDS:
                gc.collect()
                collected_at = time.monotonic()
                peak = _peak_memory()
            elif gc.isenabled() and len(gc.get_objects(generation=0)) > FEW_OBJECTS:
                gc.collect(1)
    finally:
        gc.set_threshold(*thresholds)


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
