"""Holds back background work, which shares the cores and the GIL with requests."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from weakref import WeakValueDictionary

from lorakeet_core.names import namespace_of
from lorakeet_core.runtime.tasks import Notifier

# With no request for this long, work runs at full speed.
QUIET_SECONDS = 10.0
# A longer task is probably waiting for a server, so it holds up the next no further.
LONGEST_TASK_SECONDS = 1.0
# Rests are multiples of the last task's time. The long one ends even if requests are running.
SHORT_REST = 2
LONG_REST = 8

SLOW_AFTER_SECONDS = 1.0
SLOW_LANE_TASKS = 32
# This is far below the total, so that a few tenants' hung sources leave room for the others.
NAMESPACE_TASKS = 7


class Pacer:
    """Spaces out background tasks while there are requests, and starts them in gaps if it can."""

    def __init__(self) -> None:
        self.is_on = False
        self._is_busy = False
        self._busy_at = -math.inf
        self._began = -math.inf
        self._took = 0.0
        self._running: object | None = None
        self._lock = asyncio.Lock()
        self._changed = Notifier()

    def note_requests(self, count: int) -> None:
        if count or self._is_busy:
            self._is_busy = bool(count)
            self._busy_at = time.monotonic()
            self._changed.notify()

    @asynccontextmanager
    async def paced(self) -> AsyncIterator[None]:
        async with self._lock:
            if self.is_on and (self._is_busy or time.monotonic() < self._busy_at + QUIET_SECONDS):
                await self._rest()
            this = object()
            self._running = this
            self._began = time.monotonic()
            self._took = LONGEST_TASK_SECONDS
        try:
            yield
        finally:
            if self._running is this:
                self._running = None
                self._took = min(time.monotonic() - self._began, self._took)
                self._changed.notify()

    async def _rest(self) -> None:
        await self._wait(lambda: self._running is None, self._began + LONGEST_TASK_SECONDS)
        ended = self._began + self._took
        await asyncio.sleep(max(ended + SHORT_REST * self._took - time.monotonic(), 0))
        await self._wait(lambda: not self._is_busy, ended + LONG_REST * self._took)

    async def _wait(self, is_over: Callable[[], bool], deadline: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(max(deadline - time.monotonic(), 0)):
                while not is_over():
                    await self._changed.wait()


class Throttle:
    """Limits how many background tasks run at once. A slow one moves aside to a slow lane."""

    def __init__(self, count: int, pacer: Pacer | None = None) -> None:
        self._paced = pacer.paced if pacer else nullcontext
        self._fast_lane = asyncio.Semaphore(count)
        self._slow_lane = asyncio.Semaphore(SLOW_LANE_TASKS)
        self._namespaces: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def take(self, adapter: str) -> AsyncIterator[None]:
        held = self._fast_lane

        async def move_to_slow_lane() -> None:
            nonlocal held
            await asyncio.sleep(SLOW_AFTER_SECONDS)
            await self._slow_lane.acquire()
            held = self._slow_lane
            self._fast_lane.release()

        namespace = namespace_of(adapter)
        async with self._namespaces.setdefault(namespace, asyncio.Semaphore(NAMESPACE_TASKS)):
            await held.acquire()
            try:
                async with self._paced():
                    moving = asyncio.create_task(move_to_slow_lane())
                    try:
                        yield
                    finally:
                        moving.cancel()
            finally:
                held.release()
