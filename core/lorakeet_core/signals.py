"""A wake-up call for any number of tasks."""

import asyncio


class Signal:
    """Holds no state: a waiter checks its own condition, then waits for the next `notify`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()
