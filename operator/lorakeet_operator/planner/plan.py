"""One pass of the planner: advance rollouts, place, switch, then build what is sent out.

A plan follows from the snapshot and the time alone. The planner remembers its last pass only to
skip the adapters for which nothing has changed, so with nothing remembered it plans them all.
"""

import functools
import gc
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import filterfalse

from lorakeet_core.errors import Failure
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.adapter import AdapterStatus
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_operator.planner.changes import Dependents, changed_keys, updated
from lorakeet_operator.planner.desired_state import DesiredStates
from lorakeet_operator.planner.fleet import Fleet
from lorakeet_operator.planner.model import DesiredAdapter, Record, Snapshot, Tombstone
from lorakeet_operator.planner.placement import Placer
from lorakeet_operator.planner.policy import NamespacePolicy, grant_aliases
from lorakeet_operator.planner.steps import Steps
from lorakeet_operator.planner.tombstones import next_tombstones, tombstone_digests

# An adapter stays in demand this long, so one that keeps losing its slot is not announced anew.
DEMAND_SECONDS = 3600.0


@dataclass(frozen=True)
class Plan:
    """The result of one pass. The next pass starts from its records, demand and tombstones.

    It is never changed. What the next plan has in common with it is mostly the same objects.
    """

    records: dict[str, Record]
    statuses: dict[str, AdapterStatus]
    desired: dict[AgentAddress, DesiredState]
    """Each live agent's desired state, which has no stamp yet."""
    demand: dict[str, float] = field(default_factory=dict)
    aliases: dict[str, list[str]] = field(default_factory=dict)
    tombstones: dict[str, Tombstone] = field(default_factory=dict)

    def changed_since(self, old: "Plan") -> set[str]:
        """Return the adapters that are new or gone, or have another record or status."""
        return changed_keys(old.records, self.records) | changed_keys(old.statuses, self.statuses)

    @property
    def records_with_deleted(self) -> dict[str, Record]:
        return {name: each.record for name, each in self.tombstones.items()} | self.records


class Planner:
    def __init__(self) -> None:
        self._basis: object = None
        self._memory: _Memory | None = None

    def plan(self, snapshot: Snapshot, now: float) -> Plan:
        basis = _basis_of(snapshot)
        memory = self._memory if basis == self._basis else None
        self._memory = None  # A pass that fails leaves nothing half remembered.
        # A pass makes many objects and no cycles, so the garbage collector would only slow it.
        gc.disable()
        try:
            memory = memory or _Memory(snapshot)
            plan = memory.plan(snapshot, now)
        finally:
            gc.enable()
        self._basis = basis
        self._memory = memory
        return plan


def make_plan(snapshot: Snapshot, now: float) -> Plan:
    """Plan with nothing remembered."""
    return Planner().plan(snapshot, now)


def _basis_of(snapshot: Snapshot) -> object:
    """Return what every adapter's plan depends on. When that changes, all is forgotten."""
    up = {agent.pool for agent in snapshot.agents}
    return (
        snapshot.settings,
        [(agent, s.epoch, s.info, s.gauges.leaving) for agent, s in snapshot.agents.items()],
        dict(snapshot.sites),
        snapshot.namespace,
        snapshot.installation,
        snapshot.save_failure,
        snapshot.saved_candidates is None,
        {pool: cause for pool, cause in snapshot.start_failures.items() if pool not in up},
    )


class _Memory:
    """The inputs and results of the last pass, and the pass that brings them up to date."""

    def __init__(self, snapshot: Snapshot) -> None:
        settings = snapshot.settings
        self._policies = functools.lru_cache(1024)(functools.partial(NamespacePolicy, settings))
        self._fleet = Fleet(settings.pools, snapshot.agents)
        self._placers: dict[str, Placer] = {}
        self._states = {pool: DesiredStates(pool, snapshot) for pool in settings.pools}
        self._last = Plan({}, {}, {})
        self._adapters: Mapping[str, DesiredAdapter] = {}
        self._saved_candidates: Mapping[str, tuple[str, ...]] = {}
        self._advanced: dict[str, Record] = {}
        """Each record as it was before it was placed."""
        self._unsettled: set[str] = set()
        """The adapters whose record the last pass changed. The next may take them further."""
        self._dependents = Dependents()
        self._refused_aliases: dict[str, list[Failure]] = {}
        self._deleted_digests: tuple[str, ...] = ()

    def plan(self, snapshot: Snapshot, now: float) -> Plan:
        last = self._last
        steps = Steps(snapshot, now, self._fleet, lambda name: self._policies(namespace_of(name)))
        names = self._changed_adapters(snapshot)
        gone = {name for name in names if name not in snapshot.adapters}
        aliases = last.aliases
        if self._advance(steps, names, gone):
            aliases, refused = grant_aliases(self._advanced, snapshot.settings.base_models)
            names |= changed_keys(self._refused_aliases, refused)
            self._refused_aliases = refused
        names |= self._place(steps, snapshot, names)
        records, statuses = self._finish(steps, snapshot, names)
        tombstones = self._tombstones(snapshot, records, gone, now)
        demand, crossing = self._demand(snapshot.demand, now)
        desired: dict[AgentAddress, DesiredState] = {}
        for pool, states in self._states.items():
            orders = {
                name: steps.orders(pool, name, records[name], name in demand)
                for name in names | crossing
                if name in records
            }
            changes = dict.fromkeys(gone) | orders
            desired |= states.update(snapshot, steps.agents[pool], changes, self._deleted_digests)
        self._last = Plan(records, statuses, desired, demand, aliases, tombstones)
        return self._last

    def _changed_adapters(self, snapshot: Snapshot) -> set[str]:
        """Return the adapters for which any input of their own differs from the last pass's."""
        is_first = not self._placers
        news = self._fleet.update(snapshot.agents, () if is_first else snapshot.quiet)
        return self._unsettled.union(
            () if snapshot.is_unedited and not is_first else self._edited_adapters(snapshot),
            news.names,
            self._dependents.of(news.keys),
            changed_keys(self._last.records, snapshot.records),
            changed_keys(self._last.tombstones, snapshot.tombstones or {}),
        )

    def _edited_adapters(self, snapshot: Snapshot) -> set[str]:
        if edited := changed_keys(self._adapters, snapshot.adapters):
            self._adapters = dict(snapshot.adapters)
        if saved := changed_keys(self._saved_candidates, snapshot.saved_candidates or {}):
            self._saved_candidates = dict(snapshot.saved_candidates or {})
        return edited | saved

    def _advance(self, steps: Steps, names: set[str], gone: set[str]) -> bool:
        """Advance these adapters, and return whether that may change who gets which alias."""
        concerns_aliases = False
        for name in names:
            before = self._advanced.get(name)
            if name in gone:
                self._advanced.pop(name, None)
            else:
                self._advanced[name] = steps.advance(name)
            concerns_aliases |= _alias_claim(before) != _alias_claim(self._advanced.get(name))
        return concerns_aliases

    def _place(self, steps: Steps, snapshot: Snapshot, names: set[str]) -> set[str]:
        """Place these adapters, and return all whose placement may have changed."""
        records = {name: self._advanced.get(name) for name in names}
        moved: set[str] = set()
        for pool, agents in steps.schedulable.items():
            if pool not in self._placers:
                rooms = {name: state.info.room_for_pins for name, state in agents.items()}
                self._placers[pool] = Placer(rooms, snapshot.sites)
            claims = {n: steps.claim(pool, n, r) if r else None for n, r in records.items()}
            moved |= self._placers[pool].update(claims)
        return moved

    def _finish(
        self, steps: Steps, snapshot: Snapshot, names: set[str]
    ) -> tuple[dict[str, Record], dict[str, AdapterStatus]]:
        records: dict[str, Record | None] = dict.fromkeys(names)
        statuses: dict[str, AdapterStatus | None] = dict.fromkeys(names)
        self._unsettled = set()
        for name in names:
            keys: set[str] = set()
            if advanced := self._advanced.get(name):
                refused = self._refused_aliases.get(name, [])
                record, statuses[name] = steps.finish(name, advanced, self._placers, refused)
                records[name] = record
                keys.update(_keys_of(record), () if advanced is record else _keys_of(advanced))
            self._dependents.note(name, keys)
            before = snapshot.records.get(name)
            if records[name] is not before and records[name] != before:
                self._unsettled.add(name)
        return updated(self._last.records, records), updated(self._last.statuses, statuses)

    def _tombstones(
        self, snapshot: Snapshot, records: Mapping[str, Record], gone: set[str], now: float
    ) -> dict[str, Tombstone]:
        tombstones = next_tombstones(snapshot, records, gone, now)
        self._unsettled |= changed_keys(snapshot.tombstones or {}, tombstones)
        if tombstones == self._last.tombstones:
            return self._last.tombstones
        self._deleted_digests = tombstone_digests(tombstones)
        return tombstones

    def _demand(self, before: Mapping[str, float], now: float) -> tuple[dict[str, float], set[str]]:
        """Return when each adapter in demand last had a slot, and which may have come or gone."""
        demand = dict(before)
        demand.update(dict.fromkeys(self._fleet.resident, now))
        crossing = changed_keys(self._last.demand, before)
        crossing.update(filterfalse(before.__contains__, self._fleet.resident))
        since = now - DEMAND_SECONDS
        if min(demand.values(), default=math.inf) <= since:
            for name in [name for name, at in demand.items() if at <= since]:
                del demand[name]
                crossing.add(name)
        return demand, crossing


def _alias_claim(record: Record | None) -> object:
    # An adapter with no alias counts too, since its name is not free to be another's alias.
    return record and (record.created, record.spec.aliases if record.spec else [])


def _keys_of(record: Record) -> Iterator[str]:
    """Yield the digests and resolve requests of which agents' reports matter to an adapter."""
    yield from record.kept_digests
    yield from (revision.digest for revision in record.revisions)
    for rollout in record.rollouts:
        yield from (rollout.order, rollout.fallback_order)
