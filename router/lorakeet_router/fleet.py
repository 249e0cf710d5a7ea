"""The router's view of the world: the catalog, and each agent's state."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.agent_state import AgentState
from lorakeet_core.agent_watch import AgentWatch
from lorakeet_core.block_keys import RevisionId
from lorakeet_core.catalog import AgentAddress, Catalog
from lorakeet_core.catalog_store import CatalogFeed
from lorakeet_core.errors import ModelNotFound, ModelNotReady, Unavailable, quoted
from lorakeet_core.signals import Signal
from lorakeet_router.dispatches import Dispatches
from lorakeet_router.sides import CANARY, STABLE, side_of

# Bounded, so that a request which crashes agents cannot take a whole pool down.
MAX_ATTEMPTS = 3
# With no agent of a pool up, requests wait this long for one to restart.
AGENT_WAIT_SECONDS = 30.0
# Long enough for the state stream to tell that an agent which failed a call is gone.
LOSS_NOTICE_SECONDS = 0.5
# When no other agent is left, one that has just started gets this many pauses to hear its orders.
MAX_WAITS_FOR_ORDERS = 6


@dataclass(frozen=True)
class Target:
    """What a model name means at one moment. A request keeps it to its last token."""

    pool: str
    revision: RevisionId | None
    own_tokenizer: bool = False
    """Whether to use the adapter's, if it has one."""
    needs_own_tokenizer: bool = False
    side: str = STABLE

    @property
    def owner(self) -> str:
        return self.revision.name.partition("/")[0] if self.revision else ""


class Fleet:
    def __init__(self, client: AgentClient, catalogs: CatalogFeed) -> None:
        self.catalog: Catalog | None = None
        self.changed = Signal()
        self.dispatches: dict[AgentAddress, Dispatches] = defaultdict(Dispatches)
        self._catalogs = catalogs
        self._watch = AgentWatch(client, self.changed.notify, serving=True)

    @property
    def live(self) -> dict[AgentAddress, AgentState]:
        return self._watch.live

    def agents_of(self, pool: str) -> dict[AgentAddress, AgentState]:
        """Those that take requests."""
        return {
            agent: state
            for agent, state in self.live.items()
            if agent.pool == pool and not state.gauges.closed
        }

    async def wait_for_agents(self, pool: str) -> dict[AgentAddress, AgentState]:
        """At least one."""
        if agents := self.agents_of(pool):
            return agents
        try:
            async with asyncio.timeout(AGENT_WAIT_SECONDS):
                while not (agents := self.agents_of(pool)):
                    await self.changed.wait()
        except TimeoutError:
            raise Unavailable(f"no agent of pool {pool} is up") from None
        return agents

    async def run(self) -> None:
        try:
            async for catalog in self._catalogs.watch():
                self.catalog = catalog
                self._watch.follow(catalog.agents)
                for agent in self.dispatches.keys() - set(catalog.agents):
                    del self.dispatches[agent]
                self.changed.notify()
        finally:
            self._watch.follow(())

    def not_ready_because(self) -> str | None:
        if self.catalog is None:
            return "the agents are starting"
        for agent in self.catalog.agents:
            if agent not in self.live:
                return f"{agent.name} is not up"
        for name, entry in self.catalog.adapters.items():
            if not entry.status.settled:
                return f"{name} is not ready: {entry.status.ready.message}"
        return None

    def current_catalog(self) -> Catalog:
        if self.catalog is None:
            raise Unavailable("Lorakeet is still starting")
        return self.catalog

    def resolve(
        self, model: str, tenant: str, opening: Iterable[tuple[str, str]], side: str | None
    ) -> Target:
        """`side` is the one asked for, if any. With no canary, the stable revision answers."""
        catalog = self.current_catalog()
        if model in catalog.base_models:
            return Target(catalog.base_models[model], None)
        name = model if "/" in model else f"{tenant}/{model}"
        if (entry := catalog.adapters.get(name)) is None:
            raise ModelNotFound(
                f"there is no model {quoted(model)}; /v1/models lists them", param="model"
            )
        if entry.status.revision is None:
            raise ModelNotReady(f"{name} is not ready: {entry.status.ready.message}", param="model")
        canary = entry.canary
        if canary and (side or side_of(name, tenant, opening, canary.percent)) == CANARY:
            revision, own = RevisionId(name, canary.revision), canary.tokenizer == "adapter"
            return Target(canary.pool, revision, own, canary.needs_own_tokenizer, CANARY)
        revision = RevisionId(name, entry.status.revision)
        return Target(entry.pool, revision, entry.tokenizer == "adapter", entry.needs_own_tokenizer)
