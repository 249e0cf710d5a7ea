"""Waiting for a condition in an async test."""

import asyncio


async def until(check):
    """Wait until `check` returns a true value. `cluster.eventually` is the same for sync tests."""
    async with asyncio.timeout(120):
        while not check():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
