"""Limits how much background work runs at once, without letting slow work hold up the rest."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from weakref import WeakValueDictionary

from lorakeet_core.names import namespace_of
from lorakeet_node_agent.pace import Pace

PATIENCE_SECONDS = 1.0
SLOW_PLACES = 32
# Far fewer than there are in all, so that a few tenants' hung sources leave places for the others.
NAMESPACE_PLACES = 7


class Turns:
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
