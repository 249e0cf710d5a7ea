"""Renders tenants' chat templates in a few worker processes."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from lorakeet_core.errors import BadRequest, LorakeetError, OverLimit
from lorakeet_core.runtime.tasks import KeyedSerialExecutor
from lorakeet_core.runtime.worker import Worker
from lorakeet_core.text.chat_template import Messages, Templates, Variables

WORKERS = 8
WORKERS_EACH = 2
CPU_SECONDS = 2.0
MEMORY_BYTES = 512 * 1024**2


class TemplateSandbox:
    """A template gets one worker at a time and a tenant two, so a slow one holds up no other."""

    def __init__(self) -> None:
        # The worker last used comes first, so that the others start only when they are needed.
        self._idle: asyncio.LifoQueue[Worker] = asyncio.LifoQueue()
        self._workers = [Worker(Templates, memory=MEMORY_BYTES) for _ in range(WORKERS)]
        for worker in self._workers:
            self._idle.put_nowait(worker)
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._per_template = KeyedSerialExecutor()

    async def render(
        self, owner: str, source: str, variables: Variables, messages: Messages, max_chars: int
    ) -> str:
        try:
            text: str = await self._call(owner, "render", source, variables, messages, max_chars)
        except OverLimit as error:
            raise BadRequest(
                f"on these messages, the model's chat template {error}", param="messages"
            ) from None
        return text

    async def prepare(self, owner: str, source: str) -> None:
        """Compile a template ahead of its first use, outside its owner's share of the workers."""
        with suppress(LorakeetError, ValueError):  # The first use will say what is wrong.
            await self._call(f"{owner}/loading", "prepare", source)

    async def find_fault(self, source: str, special_tokens: Mapping[str, str]) -> str | None:
        try:
            fault: str | None = await self._call("", "find_fault", source, special_tokens)
        except OverLimit as error:
            return f"loops or grows: on a short chat, it {error}"
        return fault

    def stop_if_idle(self) -> None:
        for worker in self._workers:
            worker.stop_if_idle()

    async def _call(self, owner: str, method: str, source: str, *arguments: object) -> Any:
        async def call() -> Any:
            async with self._shares.setdefault(owner, asyncio.Semaphore(WORKERS_EACH)):
                worker = await self._idle.get()
                try:
                    return await worker.call(method, source, *arguments, cpu_seconds=CPU_SECONDS)
                finally:
                    self._idle.put_nowait(worker)

        return await self._per_template.run((owner, source), call)
