"""The reconcile loop: snapshot, plan, then save, publish and send."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.agent_watch import AgentWatch
from lorakeet_core.catalog import AgentAddress, Catalog, CatalogEntry, Problem
from lorakeet_core.names import BASE_MODEL_PREFIX, DEFAULT_NAMESPACE, DEFAULT_POOL
from lorakeet_core.settings import Settings
from lorakeet_core.signals import Signal, wait_for_event
from lorakeet_core.wire import Stamp
from lorakeet_operator.couriers import Couriers
from lorakeet_operator.planner.model import Record, Site, Snapshot, Wish
from lorakeet_operator.planner.plan import Plan, make_plan

RESYNC_SECONDS = 10.0


class Reconciler:
    def __init__(
        self,
        settings: Settings,
        client: AgentClient,
        term: int,
        publish: Callable[[Catalog], Awaitable[object]],
        save: Callable[[Mapping[str, Record]], Awaitable[None]] | None = None,
    ) -> None:
        self.plan = Plan({}, {}, {})
        self.planned = Signal()
        self.planned_at = time.monotonic()
        self.catalog_stamp = Stamp(term, 0)
        """That of the catalog which has the plan's statuses."""
        self.couriers = Couriers(client)
        self._settings, self._publish, self._save = settings, publish, save
        self._stamp = Stamp(term, 0)
        self._published: Catalog | None = None
        self._wishes: Mapping[str, Wish] | None = None
        self._saved_candidates: Mapping[str, str] | None = None
        self._problems: tuple[Problem, ...] = ()
        self._agents: tuple[AgentAddress, ...] = ()
        self._sites: Mapping[str, Site] = {}
        self._routers_behind = False
        self._due = asyncio.Event()
        self._agents_changed = Signal()
        self._watch = AgentWatch(client, self._on_agent_report, serving=False)

    def restore(self, records: Mapping[str, Record]) -> None:
        """What the last operator knew. Call it before `set_wishes`."""
        self.plan = Plan(dict(records), {}, {})

    def set_wishes(
        self,
        wishes: Mapping[str, Wish],
        problems: Iterable[Problem] = (),
        saved_candidates: Mapping[str, str] | None = None,
    ) -> None:
        """Every Adapter there is. Nothing is planned before the first call."""
        self._wishes, self._problems = wishes, tuple(problems)
        self._saved_candidates = saved_candidates
        self._due.set()

    def set_agents(
        self, agents: Iterable[AgentAddress], sites: Mapping[str, Site] | None = None
    ) -> None:
        self._agents, self._sites = tuple(agents), sites or {}
        self._watch.follow(self._agents)
        self._due.set()

    def set_routers_behind(self, behind: bool) -> None:
        if behind != self._routers_behind:
            self._routers_behind = behind
            self._due.set()

    def is_up(self, agent: AgentAddress) -> bool:
        return agent in self._watch.live

    async def wait_for_agents(self) -> None:
        while not self._agents or not all(map(self.is_up, self._agents)):
            await self._agents_changed.wait()

    async def wait_until_up(self, agents: Sequence[AgentAddress]) -> None:
        while not all(map(self.is_up, agents)):
            await self._agents_changed.wait()

    async def run(self) -> None:
        try:
            while True:
                await wait_for_event(self._due, RESYNC_SECONDS)
                if self._wishes is not None:
                    started = time.monotonic()
                    await self._reconcile(self._wishes)
                    # Resting lets a burst of reports share a pass, and others share the loop.
                    await asyncio.sleep(min(2 * (time.monotonic() - started), 1.0))
        finally:
            self._watch.follow(())
            self.couriers.send({}, self._stamp)

    def _on_agent_report(self) -> None:
        self._due.set()
        self._agents_changed.notify()

    async def _reconcile(self, wishes: Mapping[str, Wish]) -> None:
        live = self._watch.live
        snapshot = Snapshot(
            wishes, self.plan.records, self._settings, live, self._sites, self._saved_candidates
        )
        plan = make_plan(snapshot, time.time())
        orders = {
            (agent, live[agent].epoch): replace(desired, keep_retired=self._routers_behind)
            for agent, desired in plan.desired.items()
        }
        catalog = self._catalog(plan)
        if self._save and plan.records != self.plan.records:
            await self._save(plan.records)
        stamp = replace(self._stamp, sequence=self._stamp.sequence + 1)
        if catalog != self._published:
            await self._publish(replace(catalog, stamp=stamp))
            self._published, self.catalog_stamp = catalog, stamp
        self.plan, self._stamp, self.planned_at = plan, stamp, time.monotonic()
        self.couriers.send(orders, stamp)
        self.planned.notify()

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
            status = plan.statuses[name]
            serving = record.serving
            whose = serving.tokenizer if serving else "base"
            needs_own = whose == "adapter" and bool(serving and serving.own_tokenizer)
            adapters[name] = CatalogEntry(
                pool, status.priority, record.created, status, whose, needs_own
            )
        shadowed = tuple(
            Problem(name, f"requests for the model {served!r} go to a base model, not to this")
            for served in base_models
            if (name := served if "/" in served else f"{DEFAULT_NAMESPACE}/{served}") in adapters
        )
        return Catalog(Stamp(), base_models, self._agents, adapters, self._problems + shadowed)
