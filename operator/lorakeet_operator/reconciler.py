"""The reconcile loop: snapshot, plan, then save, publish and send."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.agent_watch import AgentWatch
from lorakeet_core.catalog import AgentAddress, Catalog, CatalogEntry, Problem
from lorakeet_core.catalog_store import CatalogStore
from lorakeet_core.errors import RequestError
from lorakeet_core.names import BASE_MODEL_PREFIX, DEFAULT_NAMESPACE, DEFAULT_POOL
from lorakeet_core.settings import Settings
from lorakeet_core.signals import Signal
from lorakeet_core.tasks import TaskSet
from lorakeet_core.wire import DesiredState, Stamp
from lorakeet_operator.planner.model import Record, Snapshot, Wish
from lorakeet_operator.planner.plan import Plan, make_plan

RESYNC_SECONDS = 10.0
RESEND_SECONDS = 0.5

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        settings: Settings,
        client: AgentClient,
        catalogs: CatalogStore,
        term: int,
        records: Mapping[str, Record],
        save: Callable[[Mapping[str, Record]], Awaitable[None]],
    ) -> None:
        self._settings, self._client, self._catalogs, self._save = settings, client, catalogs, save
        self._stamp = Stamp(term, 0)
        self._plan = Plan(dict(records), {}, {})
        self._published: Catalog | None = None
        self._wishes: Mapping[str, Wish] | None = None
        self._problems: tuple[Problem, ...] = ()
        self._agents: tuple[AgentAddress, ...] = ()
        self._due = asyncio.Event()
        self._planned, self._agents_changed = Signal(), Signal()
        self._watch = AgentWatch(client, self._on_agent_report, serving=False)
        self._senders = TaskSet(self._send_orders)

    def set_wishes(self, wishes: Mapping[str, Wish], problems: Iterable[Problem] = ()) -> None:
        """Every Adapter there is. Nothing is planned before the first call."""
        self._wishes, self._problems = wishes, tuple(problems)
        self._due.set()

    def set_agents(self, agents: Iterable[AgentAddress]) -> None:
        self._agents = tuple(agents)
        self._watch.follow(self._agents)
        self._due.set()

    def is_up(self, agent: AgentAddress) -> bool:
        return agent in self._watch.live

    async def wait_for_agents(self) -> None:
        while not self._agents or not all(map(self.is_up, self._agents)):
            await self._agents_changed.wait()

    async def run(self) -> None:
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(RESYNC_SECONDS):
                        await self._due.wait()
                self._due.clear()
                if self._wishes is not None:
                    started = time.monotonic()
                    await self._reconcile(self._wishes)
                    # Resting lets a burst of reports share a pass, and others share the loop.
                    await asyncio.sleep(min(2 * (time.monotonic() - started), 1.0))
        finally:
            self._watch.follow(())
            self._senders.want(())

    def _on_agent_report(self) -> None:
        self._due.set()
        self._agents_changed.notify()

    async def _reconcile(self, wishes: Mapping[str, Wish]) -> None:
        live = self._watch.live
        snapshot = Snapshot(wishes, self._plan.records, tuple(self._settings.pools), live)
        plan = make_plan(snapshot, time.time())
        epochs = [(agent, state.epoch) for agent, state in live.items()]
        catalog = self._catalog(plan)
        if plan.records != self._plan.records:
            await self._save(plan.records)
        stamp = replace(self._stamp, sequence=self._stamp.sequence + 1)
        # Routers hear first, so that they stop asking for a revision before agents retire it.
        if catalog != self._published:
            await self._catalogs.publish(replace(catalog, stamp=stamp))
        self._plan, self._published, self._stamp = plan, catalog, stamp
        self._senders.want(epochs)
        self._planned.notify()

    async def _send_orders(self, process: tuple[AgentAddress, str]) -> None:
        """One sender for each run of each agent, so that a slow one delays no other."""
        agent, _ = process
        sent: DesiredState | None = None
        while True:
            while (desired := self._plan.desired[agent]) == sent:
                await self._planned.wait()
            try:
                await self._client.put_desired(agent.url, replace(desired, stamp=self._stamp))
                sent = desired
            except RequestError as error:
                level = logging.DEBUG if error.retryable else logging.WARNING
                log.log(level, "%s did not take its orders: %s", agent.name, error)
                sent = None
                await asyncio.sleep(RESEND_SECONDS)

    def _catalog(self, plan: Plan) -> Catalog:
        base_models = {
            name: pool
            for pool, settings in self._settings.pools.items()
            for name in (*settings.base_names, BASE_MODEL_PREFIX + pool)
        }
        adapters = {}
        for name, record in plan.records.items():
            wished_pool = record.spec.pool if record.spec else DEFAULT_POOL
            pool = record.serving.origin.pool if record.serving else wished_pool
            priority = record.spec.priority if record.spec else 0
            adapters[name] = CatalogEntry(pool, priority, record.created, plan.statuses[name])
        shadowed = tuple(
            Problem(name, f"requests for the model {served!r} go to a base model, not to this")
            for served in base_models
            if (name := served if "/" in served else f"{DEFAULT_NAMESPACE}/{served}") in adapters
        )
        return Catalog(Stamp(), base_models, self._agents, adapters, self._problems + shadowed)
