"""Tells the engine whose KV to keep longest, and whose to erase."""

import asyncio
import time

from lorakeet_core.block_keys import RevisionId
from lorakeet_core.wire import DesiredState
from lorakeet_node_agent.engine.interface import CachePolicy, Engine
from lorakeet_node_agent.keeper import Keeper
from lorakeet_node_agent.pool.adapter_pool import AdapterPool

# Added to a priority, it is above any other.
PIN_RANK = 10_000
# An operator that has just started may still be reading sources, and list too few revisions.
SETTLING_SECONDS = 60.0
UPDATE_SECONDS = 1.0


def ranks_of(orders: DesiredState) -> dict[RevisionId, int]:
    ranks = {revision.id: revision.priority for revision in orders.revisions if revision.priority}
    return ranks | {pin: ranks.get(pin, 0) + PIN_RANK for pin in orders.pin}


class CachePolicyFeed:
    def __init__(self, engine: Engine, pool: AdapterPool, keeper: Keeper) -> None:
        self._engine, self._pool, self._keeper = engine, pool, keeper
        self._policy = CachePolicy()
        self._settled_at: float | None = None
        self._seen: set[RevisionId] = set()
        self._is_stopping = False
        self._basis: object = None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(UPDATE_SECONDS)
            self._update()

    def prepare_to_stop(self) -> None:
        """A retired revision loses its grace, or its KV would lie on disk while no agent runs."""
        self._is_stopping = True
        self._update()

    def _update(self) -> None:
        if (orders := self._keeper.orders) is None:
            return
        self._settled_at = self._settled_at or time.monotonic() + SETTLING_SECONDS
        is_settled = time.monotonic() >= self._settled_at
        # Between two orders, revisions are only forgotten.
        basis = orders, len(self._pool.known), is_settled, self._is_stopping
        if basis == self._basis:
            return
        self._basis = basis
        ranks, listed = ranks_of(orders), (revision.id for revision in orders.revisions)
        known = frozenset(listed if self._is_stopping else self._pool.known)
        if is_settled:
            policy = CachePolicy(ranks, known)
        else:
            self._seen.update(self._pool.known)
            policy = CachePolicy(ranks, retired=frozenset(self._seen - known))
        if policy != self._policy:
            self._policy = policy
            self._engine.set_cache_policy(policy)
