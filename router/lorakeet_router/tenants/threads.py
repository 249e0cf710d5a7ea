"""Threads for long prompts. Each tenant has its own, so that one cannot keep another waiting."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

THREADS_EACH = 2

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_threads = ThreadPoolExecutor(256, "prompt")
_shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()


async def off_loop(tenant: str, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    share = _shares.setdefault(tenant, asyncio.Semaphore(THREADS_EACH))
    await share.acquire()
    running = asyncio.wrap_future(_threads.submit(work, *arguments))
    # Work whose caller has left still takes up its thread.
    running.add_done_callback(lambda _: share.release())
    return await asyncio.shield(running)
