"""Follows the catalog and each agent's state stream, and keeps the pools' views up to date."""

import asyncio
import random
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from lorakeet_core.catalog.store import CatalogFeed
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.client.watch import AgentWatch
from lorakeet_core.errors import Unavailable
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.catalog import AgentAddress, Catalog
from lorakeet_core.protocol.state_stream import StateUpdate
from lorakeet_core.runtime.batches import batches
from lorakeet_core.runtime.tasks import Notifier
from lorakeet_router.fleet.directory import ADAPTERS_AT_A_TIME, Directory
from lorakeet_router.routing.agent import AgentView
from lorakeet_router.routing.pool import PoolView

MAX_ATTEMPTS = 3
# Within this time, the state stream shows that an agent which failed a call is gone.
LOSS_NOTICE_SECONDS = 0.5
# If no other agent is left, a new one gets this many such pauses to receive its desired state.
MAX_SYNC_WAITS = 6
TICK_SECONDS = 0.25


class Fleet:
    def __init__(self, client: AgentClient, catalogs: CatalogFeed) -> None:
        self.router_id = secrets.token_hex(8)
        self.changed = Notifier()
        self.pools: dict[str, PoolView] = defaultdict(
            lambda: PoolView(self.router_id, random.Random())
        )
        self.observers: list[Callable[[AgentAddress, StateUpdate | None], None]] = []
        """These get each update of an agent's state stream, and None when it ends."""
        self.awaiting_agent: Counter[str] = Counter()
        """How many requests wait for each pool to have an agent, which autoscalers follow."""
        self._opened: dict[str, Notifier] = defaultdict(Notifier)
        self.on_catalog: Callable[[Catalog], None] = lambda _: None
        """This gets each catalog as it comes into force, and before it is acknowledged."""
        self._directory: Directory | None = None
        self._catalogs = catalogs
        self._watch = AgentWatch(client, self._apply_update, serving=True)

    @property
    def live(self) -> dict[AgentAddress, AgentState]:
        return self._watch.live

    @property
    def catalog(self) -> Catalog | None:
        return self._directory.catalog if self._directory else None

    @property
    def directory(self) -> Directory:
        if self._directory is None:
            raise Unavailable("Lorakeet is still starting")
        return self._directory

    async def wait_for_agents(self, name: str, seconds: float) -> list[AgentView]:
        """Return the agents of a pool that take requests, once there is at least one."""
        pool = self.pools[name]
        if not pool.open:
            self.awaiting_agent[name] += 1
            try:
                async with asyncio.timeout(seconds):
                    while not pool.open:
                        await self._opened[name].wait()
            except TimeoutError:
                message = f"no agent of pool {name} is up, and none came within maxWait"
                raise Unavailable(message) from None
            finally:
                self.awaiting_agent[name] -= 1
        return pool.open

    async def run(self) -> None:
        try:
            await asyncio.gather(self._follow_catalogs(), self._tick_pools())
        finally:
            self._watch.follow(())

    def not_ready_because(self) -> str | None:
        if self.catalog is None:
            return "the agents are starting"
        for agent in self.catalog.agents:
            if agent not in self.live:
                return f"{agent.name} is not up"
        if name := self.directory.first_unsettled:
            return f"{name} is not ready: {self.catalog.adapters[name].status.ready.message}"
        return None

    async def _follow_catalogs(self) -> None:
        async for catalog in self._catalogs.watch():
            former = list(self.catalog.adapters.values()) if self.catalog else []
            await asyncio.sleep(0)
            self._directory = Directory(catalog)
            self.on_catalog(catalog)
            self._watch.follow(catalog.agents)
            self.changed.notify()
            await asyncio.sleep(0)
            # Freeing thousands of entries all at once would hold up every stream.
            async for some in batches(range(len(former)), ADAPTERS_AT_A_TIME):
                del former[-len(some) :]

    async def _tick_pools(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for pool in list(self.pools.values()):
                pool.tick(time.monotonic())
                for _ in pool.sweep():
                    await asyncio.sleep(0)

    def _apply_update(self, agent: AgentAddress, update: StateUpdate | None) -> None:
        if update is None:
            self.pools[agent.pool].remove(agent.name)
        else:
            self.pools[agent.pool].apply(agent, self.live[agent], update, time.monotonic())
        if self.awaiting_agent[agent.pool] and self.pools[agent.pool].open:
            self._opened[agent.pool].notify()
        for observe in self.observers:
            observe(agent, update)
        self.changed.notify()
