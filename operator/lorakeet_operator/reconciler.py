"""The reconcile loop: plan from the inputs, then save, publish the catalog and sync the agents."""

import asyncio
import gc
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from lorakeet_core.catalog.api_keys import KeySecret
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.client.watch import AgentWatch
from lorakeet_core.config.secrets import Secret
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import Failure, NotFound, SetupError, Unavailable, Unreachable, quoted
from lorakeet_core.names import DEFAULT_NAMESPACE, namespace_of
from lorakeet_core.protocol.catalog import Access, AgentAddress, Catalog, Problem
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.desired_state import OverrideRequest, OverrideResponse
from lorakeet_core.protocol.purges import PurgeReport, PurgeRequest
from lorakeet_core.protocol.state_stream import StateUpdate
from lorakeet_core.runtime.tasks import Notifier, spawn, wait_for_event
from lorakeet_core.storage.archive import Archive
from lorakeet_operator.agent_sync import AgentSync
from lorakeet_operator.archive_gc import ArchiveGC
from lorakeet_operator.overrides import OverrideManager, OverrideStore, PoolAgents
from lorakeet_operator.planner.catalog import CatalogEntries, make_access, make_catalog
from lorakeet_operator.planner.demand import Capacity
from lorakeet_operator.planner.desired_state import source_policy
from lorakeet_operator.planner.model import DesiredAdapter, Record, Site, Snapshot, Tombstone
from lorakeet_operator.planner.plan import Plan, Planner
from lorakeet_operator.purges import PurgeRecord, PurgeStore, SavedPurges
from lorakeet_operator.purging import Purging, without_purged

RESYNC_SECONDS = 10.0
SAVE_RETRY_SECONDS = 0.5
# Each adapter that is on its way will soon be reported on, so the next pass waits for more of them.
REST_SECONDS_EACH = 0.00025
LONGEST_REST_SECONDS = 0.25


@dataclass
class Inputs:
    """What Kubernetes or the YAML files say. Whoever changes it calls `Reconciler.enqueue`."""

    has_synced: bool = False
    """Whether `adapters` has every Adapter that there is. Nothing is planned until then."""
    adapters: dict[str, DesiredAdapter] = field(default_factory=dict)
    saved_candidates: dict[str, tuple[str, ...]] | None = None
    """The digests of the candidates in each Adapter's stored status. Files have no status."""
    problems: Sequence[Problem] = ()
    certificate_problems: list[Problem] = field(default_factory=list)
    secrets: dict[str, Secret] = field(default_factory=dict, repr=False)
    keys: dict[str, KeySecret] = field(default_factory=dict)
    may_hide_keys: bool = False
    """Whether some file, which may hold API keys, has never been readable."""
    reads_keys: bool = True
    """Whether the operator may read the Secrets of API keys at all."""
    agents: tuple[AgentAddress, ...] = ()
    sites: dict[str, Site] = field(default_factory=dict)
    start_failures: dict[str, str] = field(default_factory=dict)
    """For each pool that has an agent which cannot start, that agent's name and its cause."""
    operator_url: str = ""
    routers: dict[str, str] = field(default_factory=dict)
    routers_behind: bool = False
    """Whether some router may have an old catalog, and so may ask for a retired revision."""


@dataclass(frozen=True)
class OperatorState:
    """What one operator leaves to the next. Its fields are the format of operator.json."""

    records: dict[str, Record] = field(default_factory=dict)
    shelf: dict[str, Tombstone] = field(default_factory=dict)
    requires_keys: bool = False
    term: int = 0
    installation: str = ""
    """The id by which the archive knows its owner."""


class Reconciler:
    """Runs the planner whenever an input or an agent changes, and carries out its plan.

    Before setting `inputs.has_synced`, its owner calls `restore`, and refreshes `overrides` and
    `purges` so that agents get them with their first desired state. `save` is for an operator that
    has no Adapter objects to keep its state in, and raises Unreachable if it fails.
    """

    def __init__(
        self,
        settings: Settings,
        client: AgentClient,
        term: int,
        publish: Callable[[Catalog], Awaitable[object]],
        overrides: OverrideStore,
        save: Callable[[OperatorState], Awaitable[None]] | None = None,
        namespace: str = DEFAULT_NAMESPACE,
        purges: PurgeStore | None = None,
    ) -> None:
        self.settings = settings
        self.inputs = Inputs()
        self.plan = Plan({}, {}, {})
        self.planned = Notifier()
        self.planned_at = time.monotonic()
        self.published: Catalog | None = None
        self.catalog_stamp = Stamp(term, 0)
        """The stamp of the catalog that has the statuses of `plan`."""
        self.passes = 0
        self.pass_seconds = 0.0
        self.agent_watch = AgentWatch(client, self._on_agent_report, serving=False)
        self.agent_sync = AgentSync(client)
        self.overrides = OverrideManager(settings, overrides, self.enqueue)
        self.failing: dict[str, Callable[[], bool]] = {
            "keep_overrides": lambda: self.overrides.is_failing
        }
        """Says of each retried task whether it is failing just now. The owner may add more."""
        if save:
            self.failing["save_state"] = lambda: self._save_failure is not None
        self._planner = Planner()
        self._on_their_way = 0
        self._entries = CatalogEntries(with_history=bool(save))
        self._quiet: set[AgentAddress] = set()
        """The agents that have said nothing of adapters since the last plan."""
        self._is_unedited = False
        self._publish = publish
        self._save = save
        self._namespace = namespace
        self._stamp = Stamp(term, 0)
        self._saved = OperatorState()
        self._save_failure: Failure | None = None
        self._access = Access()
        self._keys_in_access: dict[str, KeySecret] | None = None
        self._key_problems: list[Problem] = []
        self._archive_gc = ArchiveGC(self._open_archive) if settings.sources.archive_uri else None
        self.purges = PurgeRecord(purges, self.enqueue)
        self.purging = Purging(self.purges, self._archive_gc)
        self._due = asyncio.Event()
        self._agents_changed = Notifier()
        self._capacities = {name: Capacity.of_settings(p) for name, p in settings.pools.items()}

    def restore(self, state: OperatorState) -> None:
        self.plan = Plan(state.records, {}, {}, tombstones=state.shelf)
        self._access = Access(requires_keys=state.requires_keys)
        self._saved = state

    def enqueue(self) -> None:
        """Ask for a pass. Any number of calls before it begins share that pass."""
        self._is_unedited = False
        self._due.set()

    def set_agents(self, agents: Iterable[AgentAddress]) -> None:
        """Set `inputs.agents`, and follow the state streams of exactly those."""
        self.inputs.agents = tuple(agents)
        self.agent_watch.follow(self.inputs.agents)
        self.enqueue()

    @property
    def rest_seconds(self) -> float:
        """How long it is worth waiting for more news, before acting on a change in a burst."""
        return min(REST_SECONDS_EACH * self._on_their_way, LONGEST_REST_SECONDS)

    def is_up(self, agent: AgentAddress) -> bool:
        return agent in self.agent_watch.live

    def capacity_of(self, pool: str) -> Capacity:
        """Return what an agent of the pool can take. With none up, the last answer stands."""
        live = self.agent_watch.live
        if infos := [state.info for agent, state in live.items() if agent.pool == pool]:
            self._capacities[pool] = Capacity.of_agents(infos)
        return self._capacities[pool]

    async def wait_for_all_agents(self) -> None:
        while not self.inputs.agents or not all(map(self.is_up, self.inputs.agents)):
            await self._agents_changed.wait()

    async def wait_until_up(self, agents: Sequence[AgentAddress]) -> None:
        while not all(map(self.is_up, agents)):
            await self._agents_changed.wait()

    async def change_overrides(self, request: OverrideRequest) -> OverrideResponse:
        """Save a change of overrides, and answer once a published catalog shows it."""
        if request.pool not in self.settings.pools:
            not_found = NotFound(f"there is no pool {quoted(request.pool)}")
            return OverrideResponse(failure=not_found.failure)
        try:
            if refusals := await self.overrides.change(request, self._agents_of(request.pool)):
                return OverrideResponse(refusals=refusals)
        except (SetupError, Unreachable) as error:
            return OverrideResponse(failure=Unavailable(f"it cannot be saved: {error}").failure)
        while self.published is None or self.published.tiers != self.overrides.tiers:
            await self.planned.wait()
        return OverrideResponse(self.catalog_stamp)

    async def purge(self, request: PurgeRequest) -> PurgeReport:
        """Begin a purge if asked to, and say who has confirmed the last. Raises RequestError."""
        if not self.inputs.has_synced:
            raise Unavailable("the operator is still starting")
        namespace = request.namespace
        names = {*self.inputs.adapters, *self.plan.records_with_deleted}
        adapters = sum(namespace_of(name) == namespace for name in names)
        if request.begins:
            with_keys = map(namespace_of, self.inputs.keys)
            known = {DEFAULT_NAMESPACE, *self.settings.tenants, *with_keys}
            try:
                await self.purges.begin(namespace, is_known=bool(adapters) or namespace in known)
            except (SetupError, Unreachable) as error:
                raise Unavailable(f"the purge cannot be saved: {error}") from None
        if (purge := self.purges.saved.purges.get(namespace)) is None:
            raise NotFound(f"no purge of namespace {namespace} is on record")
        agents = {agent: self.agent_watch.live.get(agent) for agent in self.inputs.agents}
        parties = tuple(self.purging.confirmations(namespace, self.settings.pools.keys(), agents))
        return PurgeReport(
            namespace,
            purge.id,
            purge.time,
            is_known=purge.is_known,
            is_automatic=purge.is_automatic,
            kept_adapters=adapters,
            parties=parties,
            requires_keys=self._access.requires_keys,
        )

    def callers(self) -> set[str] | None:
        """Return the namespaces that count as having a key, or None if keys may be hidden."""
        # A file with a fault may hold anyone's keys. Kubernetes has no such faults.
        has_bad_file = self.inputs.may_hide_keys or (self._save and self.inputs.problems)
        if self.published is None or has_bad_file:
            return None
        if not self._access.requires_keys:
            return {DEFAULT_NAMESPACE, *self.purges.saved.tenants}
        if not self.inputs.reads_keys:
            return None
        return {namespace_of(name) for name, entries in self.inputs.keys.items() if entries}

    async def run(self) -> None:
        # By default, planning for thousands of Adapters has the whole heap searched too often.
        gc.set_threshold(50_000)
        tasks = [spawn(self._resync_overrides()), spawn(self.purging.run(self.callers))]
        if self._archive_gc:
            tasks.append(spawn(self._archive_gc.run()))
        try:
            while True:
                period = SAVE_RETRY_SECONDS if self._save_failure else RESYNC_SECONDS
                await wait_for_event(self._due, period)
                if self.inputs.has_synced:
                    started = time.monotonic()
                    await self.reconcile()
                    seconds = time.monotonic() - started
                    self.passes += 1
                    self.pass_seconds += seconds
                    # The pause lets a burst of reports share a pass, and other tasks run.
                    await asyncio.sleep(max(min(2 * seconds, 1.0), self.rest_seconds))
        finally:
            for task in tasks:
                task.cancel()
            self.agent_watch.follow(())
            self.agent_sync.send({}, self._stamp)

    async def reconcile(self) -> None:
        """Make one pass, over the adapters for which something has changed."""
        if (keys := self.inputs.keys) != self._keys_in_access:
            self._access, self._key_problems = make_access(self.settings, keys, self._access)
            self._keys_in_access = dict(keys)
            self.purging.note_keys_changed()
        purges = self.purges.saved
        orders = self.purges.orders
        plan = self._make_plan(purges, save_failure=None)
        epochs = self._epochs()
        self._save_failure = await self._save_state(plan)
        if self._save_failure:
            # Agents, keys and deletions are still followed, but no revision may take over.
            plan = self._make_plan(purges, self._save_failure)
            epochs = self._epochs()
        catalog = replace(self._make_catalog(plan), purges=orders)
        stamp = replace(self._stamp, sequence=self._stamp.sequence + 1)
        if catalog != self.published:
            await self._publish(replace(catalog, stamp=stamp))
            self.published = catalog
            self.catalog_stamp = stamp
        is_same = plan.records is self.plan.records and plan.tombstones is self.plan.tombstones
        if self._archive_gc and not is_same:
            self._archive_gc.update(self.plan.records_with_deleted, plan.records_with_deleted)
        if plan.statuses is not self.plan.statuses:
            self._on_their_way = sum(not status.settled for status in plan.statuses.values())
        self.plan = plan
        self._stamp = stamp
        self.planned_at = time.monotonic()
        desired = self.purging.with_orders(plan.desired, orders)
        self.agent_sync.send({(a, epochs[a]): state for a, state in desired.items()}, stamp)
        self.purging.note_pass(purges, self.catalog_stamp, is_state_saved=not self._save_failure)
        self.planned.notify()

    def _epochs(self) -> dict[AgentAddress, str]:
        return {agent: state.epoch for agent, state in self.agent_watch.live.items()}

    def _make_plan(self, purges: SavedPurges, save_failure: Failure | None) -> Plan:
        live = self.agent_watch.live
        snapshot = Snapshot(
            adapters=self.inputs.adapters,
            records=self.plan.records,
            settings=self.settings,
            agents=live,
            sites=self.inputs.sites,
            saved_candidates=self.inputs.saved_candidates,
            secrets=self.inputs.secrets,
            namespace=self._namespace,
            demand=self.plan.demand,
            tombstones=without_purged(self.plan.tombstones, purges) if self._save else None,
            save_failure=save_failure,
            installation=self._saved.installation,
            overrides=self.overrides.for_agents if self.overrides.are_known else None,
            routers_behind=self.inputs.routers_behind,
            start_failures=self.inputs.start_failures,
            quiet=self._quiet,
            is_unedited=self._is_unedited,
        )
        self._is_unedited = True
        self._quiet = set(live)
        return self._planner.plan(snapshot, time.time())

    async def _save_state(self, plan: Plan) -> Failure | None:
        state = replace(
            self._saved,
            records=plan.records,
            shelf=plan.tombstones,
            requires_keys=self._access.requires_keys,
        )
        if self._save and state != self._saved:
            try:
                await self._save(state)
            except Unreachable as error:
                return Failure("NotSaved", f"no new revision serves until this is saved: {error}")
            self._saved = state
        return None

    def _make_catalog(self, plan: Plan) -> Catalog:
        inputs = self.inputs
        access = self._access
        key_problems = self._key_problems
        if inputs.may_hide_keys and not access.requires_keys:
            # This is not saved, since it ends when the files turn out to hold no keys.
            access, key_problems = make_access(self.settings, {}, Access(requires_keys=True))
        problems = [*inputs.problems, *inputs.certificate_problems, *key_problems]
        problems += self.overrides.problems
        for agent, reason in self.agent_watch.mismatched.items():
            problems.append(Problem(f"agent {agent.name}", reason))
        if self._save_failure:
            problems.append(Problem("the state folder", self._save_failure.message))
        if self._archive_gc and self._archive_gc.problem:
            problems.append(self._archive_gc.problem)
        catalog = make_catalog(
            self._entries.of(plan), self.settings, inputs.agents, problems, access
        )
        tiers = self.overrides.tiers
        return replace(catalog, tiers=tiers, operator=inputs.operator_url, routers=inputs.routers)

    async def _resync_overrides(self) -> None:
        while True:
            await asyncio.sleep(RESYNC_SECONDS)
            await self.overrides.refresh()
            await self.overrides.drop_needless({p: self._agents_of(p) for p in self.settings.pools})

    def _agents_of(self, pool: str) -> PoolAgents:
        live = self.agent_watch.live
        return [live.get(agent) for agent in self.inputs.agents if agent.pool == pool]

    def _on_agent_report(self, agent: AgentAddress, update: StateUpdate | None) -> None:
        if update is None or update.concerns_operator:
            self._quiet.discard(agent)
            self._due.set()
            self._agents_changed.notify()

    async def _open_archive(self) -> Archive:
        policy = source_policy(self.settings, self._namespace, self._saved.installation)
        return await Archive.open(policy, self.inputs.secrets)
