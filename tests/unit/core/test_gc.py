"""When a router collects its young objects, and when all of them."""

import asyncio
import gc
import weakref
from contextlib import asynccontextmanager

from lorakeet_core.runtime import gc as collector
from support.waiting import until


class Cycle:
    def __init__(self):
        self.itself = self


@asynccontextmanager
async def collecting():
    task = asyncio.create_task(collector.collect_garbage())
    await asyncio.sleep(0)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def test_young_garbage_goes_soon_and_old_garbage_once_the_process_has_grown(monkeypatch):
    peak = 100
    monkeypatch.setattr(collector, "_peak_memory", lambda: peak)
    for name in ("YOUNG_SECONDS", "FULL_SECONDS", "FEW_OBJECTS"):
        monkeypatch.setattr(collector, name, 0)
    thresholds = gc.get_threshold()
    async with collecting():
        held = Cycle()
        old = weakref.ref(held)
        gc.collect(1)
        del held
        young = weakref.ref(Cycle())
        await until(lambda: young() is None)
        assert old() is not None
        peak = 110
        await until(lambda: old() is None)
    assert gc.get_threshold() == thresholds
