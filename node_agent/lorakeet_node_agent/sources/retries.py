"""Tries a call again when a server fails in a way that may pass."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from lorakeet_core.errors import SourceFault

ATTEMPTS = 4
FIRST_PAUSE_SECONDS = 0.5
# A server that asks for a longer pause is reported, and not waited for.
MAX_PAUSE_SECONDS = 30.0

T = TypeVar("T")


async def with_retries(call: Callable[[], Awaitable[T]]) -> T:
    for failures in range(ATTEMPTS - 1):
        try:
            return await call()
        except SourceFault as fault:
            if fault.retry_after > MAX_PAUSE_SECONDS:
                raise
            pause = FIRST_PAUSE_SECONDS * 2**failures * random.uniform(0.75, 1.25)
            await asyncio.sleep(max(pause, fault.retry_after))
    return await call()
