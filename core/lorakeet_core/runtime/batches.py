"""Splits long work on the event loop into short turns, so that streams keep flowing meanwhile."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import TypeVar

TURN_SECONDS = 0.001

T = TypeVar("T")


async def batches(items: Iterable[T], size: int) -> AsyncIterator[list[T]]:
    """Yield `size` items at a time, and let other tasks run when the caller has had its turn.

    Those tasks may change a collection, so `items` must be a copy or something that never changes.
    """
    remaining = iter(items)
    turn_ends = time.monotonic() + TURN_SECONDS
    while batch := list(islice(remaining, size)):
        yield batch
        if time.monotonic() >= turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + TURN_SECONDS
