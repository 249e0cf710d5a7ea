"""Keeps two kinds of request out of each other's batches. They take turns in order of arrival."""

import asyncio
from collections import deque
from collections.abc import Hashable


class Phases:
    def __init__(self) -> None:
        self._kind: Hashable = None
        self._inside = 0
        self._waiting: deque[tuple[Hashable, asyncio.Future[None]]] = deque()

    async def enter(self, kind: Hashable) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((kind, turn))
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            self._inside -= not turn.cancelled()
            self._admit()
            raise

    def leave(self) -> None:
        self._inside -= 1
        self._admit()

    def _admit(self) -> None:
        if not self._inside:
            self._kind = next((kind for kind, turn in self._waiting if not turn.done()), None)
            # All that have waited go together, or kinds that alternate would each run alone.
            self._waiting = deque(sorted(self._waiting, key=lambda each: each[0] != self._kind))
        while self._waiting and (self._waiting[0][0] == self._kind or self._waiting[0][1].done()):
            if not (turn := self._waiting.popleft()[1]).done():
                self._inside += 1
                turn.set_result(None)
