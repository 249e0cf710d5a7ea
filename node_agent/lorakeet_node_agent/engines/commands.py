"""The queue through which other threads call a thread that owns an engine's state."""

import asyncio
import queue
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class CommandQueue:
    def __init__(self) -> None:
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    def put(self, command: Callable[[], object]) -> None:
        self._commands.put(command)

    def stop(self) -> None:
        self._commands.put(None)

    async def call(self, command: Callable[[], T]) -> T:
        """Queue a command, and return its result."""
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        self.put(lambda: result.set_result(command()))
        return await asyncio.wrap_future(result)

    async def until_done(self, command: Callable[[Callable[[], None]], None]) -> None:
        """Queue a command, and wait until it calls the function that it is given."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        self.put(lambda: command(lambda: done.set_result(None)))
        await asyncio.wrap_future(done)

    def run(self, timeout: float) -> bool:
        """Run all queued commands, waiting `timeout` for the first. Return False on a stop."""
        with suppress(queue.Empty):
            command = self._commands.get(timeout=timeout)
            while command is not None:
                command()
                command = self._commands.get_nowait()
            return False
        return True
