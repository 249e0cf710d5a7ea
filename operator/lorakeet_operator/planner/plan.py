"""One pass of the planner: advance rollouts, place, switch, then build what is sent out."""

import functools
import gc
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lorakeet_core.errors import Failure
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.adapter import AdapterSpec, AdapterStatus, Source
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_operator.planner import rollout
from lorakeet_operator.planner.claims import Claim
from lorakeet_operator.planner.desired_state import DesiredStateBuilder
from lorakeet_operator.planner.history import update_history
from lorakeet_operator.planner.model import NOWHERE, Placement, Record, Snapshot, Tombstone, Track
from lorakeet_operator.planner.placement import place, with_leaving
from lorakeet_operator.planner.policy import NamespacePolicy, grant_aliases
from lorakeet_operator.planner.sizes import SizeReports
from lorakeet_operator.planner.status import StatusBuilder
from lorakeet_operator.planner.tombstones import next_tombstones, resume, tombstone_digests

# An adapter stays in demand this long, so one that keeps losing its slot is not announced anew.
DEMAND_SECONDS = 3600.0


@dataclass(frozen=True)
class Plan:
    """The result of one pass. The next pass starts from its records, demand and tombstones."""

    records: dict[str, Record]
    statuses: dict[str, AdapterStatus]
    desired: dict[AgentAddress, DesiredState]
    """Each live agent's desired state, which has no stamp yet."""
    demand: dict[str, float] = field(default_factory=dict)
    aliases: dict[str, list[str]] = field(default_factory=dict)
    tombstones: dict[str, Tombstone] = field(default_factory=dict)

    @property
    def records_with_deleted(self) -> dict[str, Record]:
        return {name: each.record for name, each in self.tombstones.items()} | self.records


def make_plan(snapshot: Snapshot, now: float) -> Plan:
    # A pass makes many objects and no cycles, so the garbage collector would only slow it.
    gc.disable()
    try:
        return _Pass(snapshot, now).plan()
    finally:
        gc.enable()


class _Pass:
    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._snapshot = snapshot
        self._now = now
        self._policies = functools.cache(functools.partial(NamespacePolicy, snapshot.settings))
        pools = snapshot.settings.pools
        self._agents: dict[str, dict[str, AgentState]] = {pool: {} for pool in pools}
        self._schedulable: dict[str, dict[str, AgentState]] = {pool: {} for pool in pools}
        self._failures: dict[tuple[str, str, str], dict[str, Failure]] = defaultdict(dict)
        for address, state in sorted(snapshot.agents.items(), key=lambda item: item[0].name):
            if address.pool not in pools:
                continue
            self._agents[address.pool][address.name] = state
            if not state.gauges.leaving:
                self._schedulable[address.pool][address.name] = state
            for held in state.holdings.values():
                if held.failure:
                    key = address.pool, held.id.name, held.id.digest
                    self._failures[key][address.name] = held.failure

    def plan(self) -> Plan:
        snapshot = self._snapshot
        sizes = SizeReports(self._agents)
        records = {name: sizes.apply(self._advance(name)) for name in sorted(snapshot.adapters)}
        placed = {pool: self._place(pool, records) for pool in self._agents}
        aliases, refused_aliases = grant_aliases(records, snapshot.settings.base_models)
        statuses = {}
        for name, record in records.items():
            placements = {pool: found[name] for pool, found in placed.items() if name in found}
            if placements != record.placements:
                record = replace(record, placements=placements)
            if record.has_rollout:
                record = self._switch(name, record)
            record = update_history(record, snapshot.settings.sources.history_limit, self._now)
            builder = StatusBuilder(name, record, self._agents, self._policy_of(name), snapshot)
            statuses[name] = builder.build(refused_aliases.get(name, []))
            if statuses[name].ready.holds and record.ready_generation != record.generation:
                record = replace(record, ready_generation=record.generation)
            records[name] = record
        desired: dict[AgentAddress, DesiredState] = {}
        demand = self._demand()
        tombstones = next_tombstones(snapshot, records, self._now)
        for pool, agents in self._agents.items():
            states = DesiredStateBuilder(pool, agents, snapshot, self._policy_of, demand)
            desired |= states.build(records, tombstone_digests(tombstones))
        return Plan(records, statuses, desired, demand, aliases, tombstones)

    def _demand(self) -> dict[str, float]:
        since = self._now - DEMAND_SECONDS
        demand = {name: at for name, at in self._snapshot.demand.items() if at > since}
        for state in self._snapshot.agents.values():
            demand |= {revision.name: self._now for revision in state.resident}
        return demand

    def _policy_of(self, name: str) -> NamespacePolicy:
        return self._policies(namespace_of(name))

    def _advance(self, name: str) -> Record:
        """Return an adapter's record, with its newest spec and what its resolver has reported."""
        desired = self._snapshot.adapters[name]
        known = self._snapshot.records.get(name)
        if self._snapshot.tombstones and (tombstone := self._snapshot.tombstones.get(name)):
            known = resume(tombstone.record, desired, known, self._now)
        record = rollout.apply_edit(name, desired, known, self._now)
        if (spec := record.spec) is None:
            return record
        stable = self._advance_track(name, record, record.stable, spec, spec.source)
        record = record.with_stable(stable)
        if spec.canary:
            canary = self._advance_track(name, record, record.canary, spec, spec.canary.source)
            record = record if canary is record.canary else replace(record, canary=canary)
        return rollout.sync_canary(record) if record.has_canary else record

    def _advance_track(
        self, name: str, record: Record, track: Track, spec: AdapterSpec, source: Source
    ) -> Track:
        track = rollout.sync_serving(track, spec, source)
        if (current := track.rollout) is None:
            return track
        policy = self._policy_of(name)
        if policy.source_denial(spec.pool, source.uri):
            return Track(track.serving, rollout.halt(current))
        if not track.candidate and (agents := self._schedulable[spec.pool]):
            holders = record.placements.get(spec.pool, NOWHERE).holders
            current = rollout.resolve(name, current, source, agents, holders)
        if revision := current.revision:
            refusal = policy.revision_denial(revision) or revision.tokenizer_refusal(spec)
            current = current if refusal == current.refusal else replace(current, refusal=refusal)
        return track if current == track.rollout else Track(track.serving, current)

    def _switch(self, name: str, record: Record) -> Record:
        """Make each candidate that is ready the serving revision of its track."""
        spec = record.spec
        if self._may_switch(name, record, record.stable, is_stable=True):
            stable = Track(record.candidate)
            if spec:
                stable = rollout.sync_serving(stable, spec, spec.source)
            record = record.with_stable(stable)
        if spec and spec.canary and self._may_switch(name, record, record.canary, is_stable=False):
            canary = rollout.sync_serving(Track(record.canary.candidate), spec, spec.canary.source)
            record = replace(record, canary=canary)
        return rollout.sync_canary(record) if record.has_canary else record

    def _may_switch(self, name: str, record: Record, track: Track, *, is_stable: bool) -> bool:
        if (candidate := track.candidate) is None or self._snapshot.save_failure:
            return False
        saved = self._snapshot.saved_candidates
        # Without it saved, the next leader would go back to the old revision or read the source.
        if saved is not None and candidate.digest not in saved.get(name, ()):
            return False
        pool = candidate.origin.pool
        history = []
        if is_stable and track.serving and track.serving.origin.pool != pool:
            history = [past.digest for past in record.history]
        engine = self._snapshot.settings.pools[pool].engine
        return rollout.is_placed(name, record, candidate, self._agents[pool], engine, history)

    def _place(self, pool: str, records: Mapping[str, Record]) -> dict[str, Placement]:
        infos = {name: state.info for name, state in self._schedulable[pool].items()}
        rooms = {name: info.room_for_pins for name, info in infos.items()}
        by_size = any(info.max_pinned and info.counts_sizes for info in infos.values())
        claims = [claim for item in records.items() if (claim := self._claim(pool, *item, by_size))]
        placed = place(claims, rooms, self._snapshot.sites)
        agents = self._agents[pool]
        for claim in claims:
            name = claim.name
            if claim.previous.agents != placed[name].holders:
                placed[name] = with_leaving(claim, placed[name], records[name], agents)
        return placed

    def _claim(self, pool: str, name: str, record: Record, by_size: bool) -> Claim | None:
        revisions = [revision for revision in record.revisions if revision.origin.pool == pool]
        if not revisions:
            return None
        if (previous := record.placements.get(pool)) is None:
            # The agent that read the source has the files already.
            resolver = record.rollout.resolver if record.rollout else None
            previous = Placement(holders=(resolver,) if resolver else ())
        if (spec := record.spec) is None:
            return Claim(name, 0, record.created, 1, False, previous)
        policy = self._policy_of(name)
        # A denied revision keeps its files, in case the denial is a mistake, but no slot.
        pinned = spec.pinned and any(
            revision.origin.pool == pool and not policy.revision_denial(revision)
            for revision in record.stable.revisions
        )
        failed = self._failures.get((pool, name, revisions[0].digest), {})
        if failed and not self._has_copy(pool, revisions[0].id(name)):
            # The fault is the adapter's, not the agents'. It takes no slot from one that works.
            pinned = False
            failed = {}
        elif not pinned and revisions[0] is not record.serving:
            # Otherwise files that vLLM refuses would move on, until every agent had tried them.
            failed = {a: f for a, f in failed.items() if f.code != "EngineRefused"}
        if (canary := record.canary.serving) and self._has_copy(pool, canary.id(name)):
            failed = self._failures.get((pool, name, canary.digest), {}) | failed
        footprint = self._pin_size(pool, name, record) if pinned else None
        return Claim(
            name,
            policy.priority(spec),
            record.created,
            spec.replicas,
            pinned,
            previous,
            policy.max_pins,
            is_moving=record.has_rollout or bool(previous.leaving),
            failed_on=failed,
            footprint=footprint or ONE_SLOT,
            awaits_size=by_size and footprint is None,
        )

    def _pin_size(self, pool: str, name: str, record: Record) -> Footprint | None:
        """Return the room for a pin. In a rollout, it is enough for either revision."""
        serving = record.serving
        size = serving.footprint if serving and serving.origin.pool == pool else None
        candidate = record.candidate
        if not candidate or not candidate.footprint or candidate.origin.pool != pool:
            return size
        if size is None:
            return candidate.footprint
        # Files that no agent has cannot take over, so they cost nobody a pin.
        is_coming = self._has_copy(pool, candidate.id(name))
        return Footprint.most([size, candidate.footprint]) if is_coming else size

    def _has_copy(self, pool: str, revision: RevisionId) -> bool:
        states = self._agents[pool].values()
        return any(state.holding(revision).level != "absent" for state in states)
