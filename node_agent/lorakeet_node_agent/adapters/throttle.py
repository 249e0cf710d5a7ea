"""Starts background work when it delays requests least. It shares their cores and the GIL."""
# MERGED Limits how much background work runs at once, without letting slow work hold up the rest.

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from weakref import WeakValueDictionary

from lorakeet_core.names import namespace_of
from lorakeet_core.runtime.tasks import Signal

# With no request for this long, work runs at full speed.
QUIET_SECONDS = 10.0
# A longer piece is probably waiting for a server, so it holds up the next no further.
LONGEST_PIECE_SECONDS = 1.0
# Rests, as multiples of the last piece's time. The longer ends even if there is no lull.
SHORT_REST = 2
LONG_REST = 8

PATIENCE_SECONDS = 1.0
SLOW_PLACES = 32
# Far fewer than there are in all, so that a few tenants' hung sources leave places for the others.
NAMESPACE_PLACES = 7


class Pace:
    def __init__(self) -> None:
        self.is_on = False
        self._is_busy = False
        self._busy_at = -math.inf
        self._began = -math.inf
        self._took = 0.0
        self._running: object | None = None
        self._gate = asyncio.Lock()
        self._changed = Signal()

    def note_requests(self, count: int) -> None:
        if count or self._is_busy:
            self._is_busy = bool(count)
            self._busy_at = time.monotonic()
            self._changed.notify()

    @asynccontextmanager
    async def piece(self) -> AsyncIterator[None]:
        async with self._gate:
            if self.is_on and (self._is_busy or time.monotonic() < self._busy_at + QUIET_SECONDS):
                await self._rest()
            self._running = this = object()
            self._began = time.monotonic()
            self._took = LONGEST_PIECE_SECONDS
        try:
            yield
        finally:
            if self._running is this:
                self._running = None
                self._took = min(time.monotonic() - self._began, self._took)
                self._changed.notify()

    async def _rest(self) -> None:
        await self._wait(lambda: self._running is None, self._began + LONGEST_PIECE_SECONDS)
        ended = self._began + self._took
        await asyncio.sleep(max(ended + SHORT_REST * self._took - time.monotonic(), 0))
        await self._wait(lambda: not self._is_busy, ended + LONG_REST * self._took)

    async def _wait(self, is_over: Callable[[], bool], deadline: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(max(deadline - time.monotonic(), 0)):
                while not is_over():
                    await self._changed.wait()


class Throttle:
    """Work that outlasts our patience goes on in a slow lane, and gives up its turn."""

    def __init__(self, count: int, pace: Pace | None = None) -> None:
        self._piece = pace.piece if pace else nullcontext
        self._turns = asyncio.Semaphore(count)
        self._slow_lane = asyncio.Semaphore(SLOW_PLACES)
        self._namespaces: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def take(self, adapter: str) -> AsyncIterator[None]:
        held = self._turns

        async def step_aside() -> None:
            nonlocal held
            await asyncio.sleep(PATIENCE_SECONDS)
            await self._slow_lane.acquire()
            held = self._slow_lane
            self._turns.release()

        namespace = namespace_of(adapter)
        async with self._namespaces.setdefault(namespace, asyncio.Semaphore(NAMESPACE_PLACES)):
            await held.acquire()
            try:
                async with self._piece():
                    stepping = asyncio.create_task(step_aside())
                    try:
                        yield
                    finally:
                        stepping.cancel()
            finally:
                held.release()
