"""What a pass does for one adapter: advance its rollouts, claim places, switch and report."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.adapter import AdapterSpec, AdapterStatus, Source
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_operator.planner import rollout
from lorakeet_operator.planner.claims import Claim
from lorakeet_operator.planner.fleet import Fleet
from lorakeet_operator.planner.history import update_history
from lorakeet_operator.planner.model import NOWHERE, Placement, Record, Snapshot, Track
from lorakeet_operator.planner.orders import OrdersBuilder
from lorakeet_operator.planner.placement import Placer, with_leaving
from lorakeet_operator.planner.policy import NamespacePolicy
from lorakeet_operator.planner.status import StatusBuilder
from lorakeet_operator.planner.tombstones import resume


class Steps:
    """The steps of one pass. Whatever one reads, `Planner` must notice a change of it."""

    def __init__(
        self,
        snapshot: Snapshot,
        now: float,
        fleet: Fleet,
        policy_of: Callable[[str], NamespacePolicy],
    ) -> None:
        self._snapshot = snapshot
        self._now = now
        self._fleet = fleet
        self._policy_of = policy_of
        pools = snapshot.settings.pools
        self.agents: dict[str, dict[str, AgentState]] = {pool: {} for pool in pools}
        self.schedulable: dict[str, dict[str, AgentState]] = {pool: {} for pool in pools}
        self._sized_pools: set[str] = set()
        for address, state in sorted(snapshot.agents.items(), key=lambda item: item[0].name):
            if address.pool not in pools:
                continue
            self.agents[address.pool][address.name] = state
            if not state.gauges.leaving:
                self.schedulable[address.pool][address.name] = state
                if state.info.max_pinned and state.info.counts_sizes:
                    self._sized_pools.add(address.pool)

    def advance(self, name: str) -> Record:
        """Return an adapter's record, with its newest spec and what agents have found of it."""
        return self._fleet.sizes.apply(self._advance(name))

    def claim(self, pool: str, name: str, record: Record) -> Claim | None:
        revisions = [revision for revision in record.revisions if revision.origin.pool == pool]
        if not revisions:
            return None
        first = revisions[0].id(name)
        previous = record.placements.get(pool) or self._first_placement(pool, record, first)
        if (spec := record.spec) is None:
            return Claim(name, 0, record.created, 1, False, previous)
        policy = self._policy_of(name)
        # A denied revision keeps its files, in case the denial is a mistake, but no slot.
        pinned = record.wants_pins and any(
            revision.origin.pool == pool and not policy.revision_denial(revision)
            for revision in record.stable.revisions
        )
        failed = self._fleet.failures(pool, first)
        if failed and not self._fleet.has_copy(pool, first):
            # The fault is the adapter's, not the agents'. It takes no slot from one that works.
            pinned = False
            failed = {}
        elif not pinned and revisions[0] is not record.serving:
            # Otherwise files that vLLM refuses would move on, until every agent had tried them.
            failed = {a: f for a, f in failed.items() if f.code != "EngineRefused"}
        if (canary := record.canary.serving) and self._fleet.has_copy(pool, canary.id(name)):
            failed = self._fleet.failures(pool, canary.id(name)) | failed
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
            awaits_size=pool in self._sized_pools and footprint is None,
        )

    def finish(
        self, name: str, record: Record, placers: Mapping[str, Placer], refused: list[Failure]
    ) -> tuple[Record, AdapterStatus]:
        """Give an adapter its places, and switch what is ready. `refused` is of its aliases."""
        placements = {}
        for pool, placer in placers.items():
            if claim := placer.claims.get(name):
                placement = placer.placement(name)
                if claim.previous.agents != placement.holders:
                    placement = with_leaving(claim, placement, record, self.agents[pool])
                placements[pool] = placement
        if placements != record.placements:
            record = replace(record, placements=placements)
        if record.has_rollout:
            record = self._switch(name, record)
        record = update_history(record, self._snapshot.settings.sources.history_limit, self._now)
        builder = StatusBuilder(name, record, self.agents, self._policy_of(name), self._snapshot)
        status = builder.build(refused)
        if status.ready.holds and record.ready_generation != record.generation:
            record = replace(record, ready_generation=record.generation)
        return record, status

    def orders(self, pool: str, name: str, record: Record, is_in_demand: bool) -> OrdersBuilder:
        engine = self._snapshot.settings.pools[pool].engine
        policy = self._policy_of(name)
        saved = self._saved_candidates(name)
        agents = self.agents[pool]
        return OrdersBuilder(name, record, pool, engine, agents, policy, is_in_demand, saved)

    def _saved_candidates(self, name: str) -> tuple[str, ...] | None:
        saved = self._snapshot.saved_candidates
        return None if saved is None else saved.get(name, ())

    def _advance(self, name: str) -> Record:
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
        if not track.candidate and (agents := self.schedulable[spec.pool]):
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
        saved = self._saved_candidates(name)
        # Without it saved, the next leader would go back to the old revision or read the source.
        if saved is not None and candidate.digest not in saved:
            return False
        pool = candidate.origin.pool
        history = []
        if is_stable and track.serving and track.serving.origin.pool != pool:
            history = [past.digest for past in record.history]
        engine = self._snapshot.settings.pools[pool].engine
        return rollout.is_placed(name, record, candidate, self.agents[pool], engine, history)

    def _first_placement(self, pool: str, record: Record, revision: RevisionId) -> Placement:
        """Start where the files are: on the agent that read them, or where a last leader chose."""
        resolver = record.rollout.resolver if record.rollout else None
        holdings = sorted(self._fleet.holdings(pool, revision).items())
        stored = [agent for agent, held in holdings if held.level != "absent"]
        loaded = [agent for agent, held in holdings if held.pinned or held.warmed]
        holders = dict.fromkeys([resolver, *stored] if resolver else stored)
        return Placement(tuple(holders), tuple(loaded))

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
        is_coming = self._fleet.has_copy(pool, candidate.id(name))
        return Footprint.most([size, candidate.footprint]) if is_coming else size
