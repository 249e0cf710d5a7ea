"""How an agent stops: others take its pins and files, then it finishes requests and saves KV."""

import asyncio
import logging
import time
from collections.abc import Callable

from lorakeet_core.tasks import spawn
from lorakeet_node_agent.agent import Agent

POLL_SECONDS = 0.05
# For a request that a router sent before it heard, and for a last token to leave.
LINGER_SECONDS = 0.3

log = logging.getLogger(__name__)


async def drain(agent: Agent, seconds: float) -> None:
    """The handover may take half of the time."""
    start = time.monotonic()

    def is_released() -> bool:
        orders = agent.keeper.orders
        # With neither an operator nor a router left, all of Lorakeet is being removed.
        return bool(orders and orders.released) or not agent.feed.is_followed

    log.info("stopping: waiting for other agents to take the pins and files")
    agent.announce_leaving(closed=False)
    if not await _until(is_released, start + seconds / 2):
        log.warning("the operator has not confirmed the handover")
    agent.announce_leaving(closed=True)
    # Begun now, since a long reply may leave no time for it later.
    first_flush = spawn(agent.flush(start + seconds - time.monotonic()))
    await asyncio.sleep(LINGER_SECONDS)
    if not await _until(lambda: not agent.jobs.running + agent.jobs.waiting, start + seconds):
        log.warning("out of time, with %d requests running", agent.jobs.running)
    await first_flush
    last_flush = agent.flush(max(start + seconds - time.monotonic(), LINGER_SECONDS))
    await asyncio.gather(last_flush, asyncio.sleep(LINGER_SECONDS))


async def _until(condition: Callable[[], bool], deadline: float) -> bool:
    while not condition():
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(POLL_SECONDS)
    return True
