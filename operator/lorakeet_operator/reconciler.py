"""The reconcile loop: snapshot, plan, then save, publish and send."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lorakeet_core.catalog.api_keys import KeySecret
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.client.watch import AgentWatch
from lorakeet_core.config.secrets import Secrets
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import Failure, NotFound, SetupError, Unavailable, Unreachable, quoted
from lorakeet_core.names import DEFAULT_NAMESPACE
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.catalog import Access, AgentAddress, Catalog, Problem
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.desired_state import DesiredState, OverrideRequest, OverrideResponse
from lorakeet_core.protocol.state_stream import StateUpdate
from lorakeet_core.runtime.tasks import Signal, spawn, wait_for_event
from lorakeet_core.storage.archive import Archive
from lorakeet_operator.agent_sync import AgentSync, Process
from lorakeet_operator.archive_gc import ArchiveGC
from lorakeet_operator.overrides import Agents, OverrideManager, OverrideStore
from lorakeet_operator.planner.catalog import make_catalog
from lorakeet_operator.planner.desired_state import source_policy
from lorakeet_operator.planner.model import (
    DesiredAdapter,
    Record,
    SavedCandidates,
    Shelved,
    Site,
    Snapshot,
)
from lorakeet_operator.planner.plan import Plan, make_plan
from lorakeet_operator.planner.policy import make_access

RESYNC_SECONDS = 10.0
SAVE_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Memory:
    """What one operator leaves to the next."""

    records: dict[str, Record] = field(default_factory=dict)
    shelf: dict[str, Shelved] = field(default_factory=dict)
    requires_keys: bool = False


class Reconciler:
    def __init__(
        self,
        settings: Settings,
        client: AgentClient,
        term: int,
        publish: Callable[[Catalog], Awaitable[object]],
        overrides: OverrideStore,
        save: Callable[[Memory], Awaitable[None]] | None = None,
        home: str = DEFAULT_NAMESPACE,
    ) -> None:
        """With `save`, which raises Unreachable, there are no Adapter objects to keep a status."""
        self.installation = ""
        """The id by which the archive knows its owner. Set it before `set_wishes`."""
        self.plan = Plan({}, {}, {})
        self.planned = Signal()
        self.planned_at = time.monotonic()
        self.catalog_stamp = Stamp(term, 0)
        """That of the catalog which has the plan's statuses."""
        self.passes = 0
        self.pass_seconds = 0.0
        self.agent_sync = AgentSync(client)
        self.settings = settings
        self._publish = publish
        self._save = save
        self._stamp = Stamp(term, 0)
        self.published: Catalog | None = None
        self._wishes: Mapping[str, DesiredAdapter] | None = None
        self._saved_candidates: SavedCandidates | None = None
        self._saved: Memory | None = None
        self._save_failure: Failure | None = None
        self._secrets: Secrets = {}
        self._new_keys: Mapping[str, KeySecret] | None = {}
        self._may_be_more_keys = False
        self._access = Access()
        self._key_problems: list[Problem] = []
        self._home = home
        self._archive_gc = ArchiveGC(self._open_archive) if settings.sources.archive_uri else None
        self._problems: tuple[Problem, ...] = ()
        self._agents: tuple[AgentAddress, ...] = ()
        self._sites: Mapping[str, Site] = {}
        self.routers_behind = False
        self._due = asyncio.Event()
        self._agents_changed = Signal()
        self._watch = AgentWatch(client, self._on_agent_report, serving=False)
        self._url = ""
        self._routers: dict[str, str] = {}
        self.overrides = OverrideManager(settings, overrides)
        """Refresh it before `set_wishes`, so that new agents get them with their first orders."""
        self.overrides.on_change = self._due.set
        self.failing: dict[str, Callable[[], bool]] = {
            "keep_overrides": lambda: self.overrides.is_failing
        }
        """Whether each task that is retried fails just now. Its owner may add more."""
        if save:
            self.failing["save_state"] = lambda: self._save_failure is not None

    @property
    def live(self) -> Mapping[AgentAddress, AgentState]:
        return self._watch.live

    def restore(self, memory: Memory) -> None:
        """Call it before `set_wishes`."""
        self.plan = Plan(memory.records, {}, {}, shelf=memory.shelf)
        self._access = Access(requires_keys=memory.requires_keys)
        self._saved = memory

    def set_wishes(
        self,
        wishes: Mapping[str, DesiredAdapter],
        problems: Iterable[Problem] = (),
        saved_candidates: SavedCandidates | None = None,
    ) -> None:
        """Every Adapter there is. Nothing is planned before the first call."""
        self._wishes = wishes
        self._problems = tuple(problems)
        self._saved_candidates = saved_candidates
        self._due.set()

    def set_secrets(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._due.set()

    def set_keys(self, secrets: Mapping[str, KeySecret], *, may_be_more: bool = False) -> None:
        self._new_keys = secrets
        self._may_be_more_keys = may_be_more
        self._due.set()

    def set_agents(
        self, agents: Iterable[AgentAddress], sites: Mapping[str, Site] | None = None
    ) -> None:
        self._agents = tuple(agents)
        self._sites = sites or {}
        self._watch.follow(self._agents)
        self._due.set()

    def set_routers_behind(self, behind: bool) -> None:
        if behind != self.routers_behind:
            self.routers_behind = behind
            self._due.set()

    def set_addresses(self, own: str, routers: Mapping[str, str]) -> None:
        self._url = own
        self._routers = dict(routers)
        self._due.set()

    async def change_overrides(self, order: OverrideRequest) -> OverrideResponse:
        if order.pool not in self.settings.pools:
            return OverrideResponse(
                failure=NotFound(f"there is no pool {quoted(order.pool)}").failure
            )
        try:
            if refusals := await self.overrides.change(order, self._agents_of(order.pool)):
                return OverrideResponse(refusals=refusals)
        except (SetupError, Unreachable) as error:
            return OverrideResponse(failure=Unavailable(f"it cannot be saved: {error}").failure)
        while self.published is None or self.published.tiers != self.overrides.tiers:
            await self.planned.wait()
        return OverrideResponse(self.catalog_stamp)

    def is_up(self, agent: AgentAddress) -> bool:
        return agent in self._watch.live

    async def wait_for_agents(self) -> None:
        while not self._agents or not all(map(self.is_up, self._agents)):
            await self._agents_changed.wait()

    async def wait_until_up(self, agents: Sequence[AgentAddress]) -> None:
        while not all(map(self.is_up, agents)):
            await self._agents_changed.wait()

    async def run(self) -> None:
        chores = [spawn(self._tidy_overrides())]
        if self._archive_gc:
            chores.append(spawn(self._archive_gc.run()))
        try:
            while True:
                await wait_for_event(
                    self._due, SAVE_RETRY_SECONDS if self._save_failure else RESYNC_SECONDS
                )
                if self._wishes is not None:
                    started = time.monotonic()
                    await self._reconcile(self._wishes)
                    seconds = time.monotonic() - started
                    self.passes = self.passes + 1
                    self.pass_seconds = self.pass_seconds + seconds
                    # Resting lets a burst of reports share a pass, and others share the loop.
                    await asyncio.sleep(min(2 * seconds, 1.0))
        finally:
            for chore in chores:
                chore.cancel()
            self._watch.follow(())
            self.agent_sync.send({}, self._stamp)

    async def _tidy_overrides(self) -> None:
        while True:
            await asyncio.sleep(RESYNC_SECONDS)
            await self.overrides.refresh()
            await self.overrides.drop_needless({p: self._agents_of(p) for p in self.settings.pools})

    def _agents_of(self, pool: str) -> Agents:
        return [self._watch.live.get(agent) for agent in self._agents if agent.pool == pool]

    def _on_agent_report(self, _: AgentAddress, update: StateUpdate | None) -> None:
        if update is None or update.concerns_operator:
            self._due.set()
            self._agents_changed.notify()

    async def _reconcile(self, wishes: Mapping[str, DesiredAdapter]) -> None:
        if (keys := self._new_keys) is not None:
            self._access, self._key_problems = make_access(self.settings, keys, self._access)
            self._new_keys = None
        plan, orders = self._make_plan(wishes, save_failure=None)
        self._save_failure = await self._remember(plan)
        if self._save_failure:
            # Agents, keys and deletions are still followed, but no revision may take over.
            plan, orders = self._make_plan(wishes, self._save_failure)
        catalog = self._make_catalog(plan)
        stamp = replace(self._stamp, sequence=self._stamp.sequence + 1)
        if catalog != self.published:
            await self._publish(replace(catalog, stamp=stamp))
            self.published = catalog
            self.catalog_stamp = stamp
        if self._archive_gc:
            self._archive_gc.note(self.plan.records_and_shelf, plan.records_and_shelf)
        self.plan = plan
        self._stamp = stamp
        self.planned_at = time.monotonic()
        self.agent_sync.send(orders, stamp)
        self.planned.notify()

    def _make_plan(
        self, wishes: Mapping[str, DesiredAdapter], save_failure: Failure | None
    ) -> tuple[Plan, dict[Process, DesiredState]]:
        live = self._watch.live
        snapshot = Snapshot(
            wishes,
            self.plan.records,
            self.settings,
            live,
            self._sites,
            self._saved_candidates,
            self._secrets,
            self._home,
            self.plan.demand,
            self.plan.shelf if self._save else None,
            save_failure,
            self.installation,
        )
        plan = make_plan(snapshot, time.time())
        return plan, {
            (agent, live[agent].epoch): replace(
                desired,
                keep_retired=self.routers_behind,
                overrides=self.overrides.for_agents[agent.pool],
                overrides_unknown=not self.overrides.are_known,
            )
            for agent, desired in plan.desired.items()
        }

    async def _remember(self, plan: Plan) -> Failure | None:
        memory = Memory(plan.records, plan.shelf, self._access.requires_keys)
        if self._save and memory != self._saved:
            try:
                await self._save(memory)
            except Unreachable as error:
                return Failure("NotSaved", f"no new revision serves until this is saved: {error}")
            self._saved = memory
        return None

    def _make_catalog(self, plan: Plan) -> Catalog:
        access = self._access
        key_problems = self._key_problems
        if self._may_be_more_keys and not access.requires_keys:
            # This is not remembered, since it ends when the files turn out to hold none.
            access, key_problems = make_access(self.settings, {}, Access(requires_keys=True))
        problems = [*self._problems, *key_problems, *self.overrides.problems]
        for agent, reason in self._watch.mismatched.items():
            problems.append(Problem(f"agent {agent.name}", reason))
        if self._save_failure:
            problems.append(Problem("the state folder", self._save_failure.message))
        if self._archive_gc and self._archive_gc.problem:
            problems.append(self._archive_gc.problem)
        catalog = make_catalog(
            plan,
            self.settings,
            self._agents,
            tuple(problems),
            access,
            with_history=bool(self._save),
        )
        return replace(
            catalog, tiers=self.overrides.tiers, operator=self._url, routers=self._routers
        )

    async def _open_archive(self) -> Archive:
        policy = source_policy(self.settings, self._home, self.installation)
        return await Archive.open(policy, self._secrets)
