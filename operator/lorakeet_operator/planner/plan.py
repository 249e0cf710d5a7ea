"""One pass of the planner: advance rollouts, place, switch, then write orders and statuses."""

import functools
import gc
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lorakeet_core.errors import Failure
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.adapter import AdapterSpec, AdapterStatus, Source
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_operator.planner.claims import Claim
from lorakeet_operator.planner.desired_state import PoolOrders
from lorakeet_operator.planner.history import keep_history, next_shelf, resume, shelved_digests
from lorakeet_operator.planner.model import (
    NOWHERE,
    DesiredAdapter,
    Placement,
    Record,
    Shelved,
    Snapshot,
    Track,
    revision_id,
)
from lorakeet_operator.planner.placement import place, with_leavers
from lorakeet_operator.planner.policy import NamespacePolicy, grant_aliases
from lorakeet_operator.planner.rollout import (
    follow_canary,
    follow_resolution,
    follow_spec,
    halt_rollout,
    is_placed,
    take_wish,
    warmers,
)
from lorakeet_operator.planner.status import describe

# Long enough that an adapter which keeps losing its slot is not announced anew each time.
DEMAND_SECONDS = 3600.0


@dataclass(frozen=True)
class Plan:
    records: dict[str, Record]
    statuses: dict[str, AdapterStatus]
    desired: dict[AgentAddress, DesiredState]
    """Not yet stamped."""
    demand: dict[str, float] = field(default_factory=dict)
    aliases: dict[str, list[str]] = field(default_factory=dict)
    shelf: dict[str, Shelved] = field(default_factory=dict)

    @property
    def records_and_shelf(self) -> dict[str, Record]:
        return {name: shelved.record for name, shelved in self.shelf.items()} | self.records


def make_plan(snapshot: Snapshot, now: float) -> Plan:
    # A pass makes many objects and no cycles. Looking for some only slows it.
    gc.disable()
    try:
        return _Pass(snapshot, now).plan()
    finally:
        gc.enable()


class _Pass:
    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._snapshot = snapshot
        self._now = now
        self._rules = functools.cache(functools.partial(NamespacePolicy, snapshot.settings))
        by_name = sorted(snapshot.agents.items(), key=lambda item: item[0].name)
        self._members = {
            pool: {address: state for address, state in by_name if address.pool == pool}
            for pool in snapshot.settings.pools
        }
        self._agents = {
            pool: {address.name: state for address, state in members.items()}
            for pool, members in self._members.items()
        }
        self._staying = {
            pool: {name: state for name, state in agents.items() if not state.gauges.leaving}
            for pool, agents in self._agents.items()
        }
        self._failures: dict[tuple[str, str, str], dict[str, Failure]] = defaultdict(dict)
        for address, state in by_name:
            for held in state.holdings.values():
                if held.failure:
                    key = address.pool, held.id.name, held.id.digest
                    self._failures[key][address.name] = held.failure

    def plan(self) -> Plan:
        wishes = self._snapshot.wishes
        records = {name: self._advance(name, wishes[name]) for name in sorted(wishes)}
        placed = {pool: self._place(pool, records) for pool in self._agents}
        statuses = {}
        history_limit = self._snapshot.settings.sources.history_limit
        aliases, lost = grant_aliases(records, self._snapshot.settings.base_models)
        for name, record in records.items():
            placements = {pool: found[name] for pool, found in placed.items() if name in found}
            if placements != record.placements:
                record = replace(record, placements=placements)
            if record.rollout or record.canary.rollout:
                record = self._switch(name, record)
            record = keep_history(record, history_limit, self._now)
            rules = self._rules_of(name)
            status = describe(
                name,
                wishes[name],
                record,
                self._agents,
                rules,
                lost.get(name, []),
                self._snapshot.save_failure,
            )
            if status.ready.holds and record.ready_generation != record.generation:
                record = replace(record, ready_generation=record.generation)
            records[name] = record
            statuses[name] = status
        desired: dict[AgentAddress, DesiredState] = {}
        demand = self._demand()
        shelf = self._shelf(records)
        for pool, members in self._members.items():
            orders = PoolOrders(pool, members, self._snapshot, self._rules_of, demand)
            desired |= orders.write(records, shelved_digests(shelf))
        return Plan(records, statuses, desired, demand, aliases, shelf)

    def _shelf(self, records: Mapping[str, Record]) -> dict[str, Shelved]:
        snapshot = self._snapshot
        if snapshot.shelf is None:
            return {}
        return next_shelf(snapshot.shelf, snapshot.records, records, snapshot.wishes, self._now)

    def _demand(self) -> dict[str, float]:
        since = self._now - DEMAND_SECONDS
        states = self._snapshot.agents.values()
        demand = {name: at for name, at in self._snapshot.demand.items() if at > since}
        return demand | {
            revision.name: self._now for state in states for revision in state.resident
        }

    def _rules_of(self, name: str) -> NamespacePolicy:
        return self._rules(namespace_of(name))

    def _advance(self, name: str, wish: DesiredAdapter) -> Record:
        known = self._snapshot.records.get(name)
        if self._snapshot.shelf and (shelved := self._snapshot.shelf.get(name)):
            known = resume(shelved, wish, known, self._now)
        record = take_wish(name, wish, known, self._now)
        if (spec := record.spec) is None:
            return record
        record = record.with_stable(
            self._advance_track(name, record, record.stable, spec, spec.source)
        )
        if spec.canary:
            canary = self._advance_track(name, record, record.canary, spec, spec.canary.source)
            record = record if canary is record.canary else replace(record, canary=canary)
        return follow_canary(record) if record.has_canary else record

    def _advance_track(
        self, name: str, record: Record, track: Track, spec: AdapterSpec, source: Source
    ) -> Track:
        track = follow_spec(track, spec, source)
        if track.rollout is None:
            return track
        rules = self._rules_of(name)
        if rules.bar(spec.pool, source.uri):
            return halt_rollout(track)
        holders = record.placements.get(spec.pool, NOWHERE).holders
        return follow_resolution(
            name, track, spec, source, self._staying[spec.pool], holders, rules
        )

    def _switch(self, name: str, record: Record) -> Record:
        spec = record.spec
        if self._may_switch(name, record, record.stable, is_stable=True):
            stable = Track(record.candidate)
            record = record.with_stable(follow_spec(stable, spec, spec.source) if spec else stable)
        if spec and spec.canary and self._may_switch(name, record, record.canary, is_stable=False):
            canary = follow_spec(Track(record.canary.candidate), spec, spec.canary.source)
            record = replace(record, canary=canary)
        return follow_canary(record) if record.has_canary else record

    def _may_switch(self, name: str, record: Record, track: Track, *, is_stable: bool) -> bool:
        if (candidate := track.candidate) is None or self._snapshot.save_failure:
            return False
        saved = self._snapshot.saved_candidates
        pool = candidate.origin.pool
        # Else a next operator would go back to the old revision, or read the source again.
        if saved is not None and candidate.digest not in saved.get(name, ()):
            return False
        history = []
        if is_stable and track.serving and track.serving.origin.pool != pool:
            history = [past.digest for past in record.history]
        agents = self._agents[pool]
        engine = self._snapshot.settings.pools[pool].engine
        warming = warmers(name, record, candidate, agents, engine)
        return is_placed(name, candidate, record.placement(candidate), agents, history, warming)

    def _place(self, pool: str, records: Mapping[str, Record]) -> dict[str, Placement]:
        claims = [claim for item in records.items() if (claim := self._claim(pool, *item))]
        limits = {name: state.info.max_pinned for name, state in self._staying[pool].items()}
        placed = place(claims, limits, self._snapshot.sites)
        for claim in claims:
            name = claim.name
            previous = claim.previous
            if previous.agents != placed[name].holders:
                revisions = [revision_id(name, revision) for revision in records[name].revisions]
                placed[name] = with_leavers(
                    placed[name],
                    previous,
                    revisions,
                    records[name].kept_digests,
                    self._agents[pool],
                )
        return placed

    def _claim(self, pool: str, name: str, record: Record) -> Claim | None:
        revisions = [revision for revision in record.revisions if revision.origin.pool == pool]
        if not revisions:
            return None
        if (previous := record.placements.get(pool)) is None:
            # The agent that read the source has the files already.
            resolver = record.rollout and record.rollout.resolver
            previous = Placement(holders=(resolver,) if resolver else ())
        if (spec := record.spec) is None:
            return Claim(name, 0, record.created, 1, False, previous)
        rules = self._rules_of(name)
        # A barred revision keeps its files, in case the bar was a mistake, but no slot.
        pinned = spec.pinned and any(
            revision.origin.pool == pool and not rules.bar_revision(revision)
            for revision in record.stable.revisions
        )
        unfit = self._failures.get((pool, name, revisions[0].digest), {})
        if unfit and not self._has_copy(pool, revision_id(name, revisions[0])):
            # The fault is the adapter's, not the agents'. It takes no slot from one that works.
            pinned = False
            unfit = {}
        if (tried := record.canary.serving) and self._has_copy(pool, revision_id(name, tried)):
            unfit = self._failures.get((pool, name, tried.digest), {}) | unfit
        in_flux = bool(record.rollout or record.canary.rollout or previous.leaving)
        priority = rules.priority(spec)
        return Claim(
            name,
            priority,
            record.created,
            spec.replicas,
            pinned,
            previous,
            rules.max_pins,
            in_flux,
            unfit,
        )

    def _has_copy(self, pool: str, revision: RevisionId) -> bool:
        return any(
            state.holding(revision).level != "absent" for state in self._agents[pool].values()
        )
