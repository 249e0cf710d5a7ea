"""One pass of the planner: advance rollouts, place, switch, then write orders and statuses."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lorakeet_core.adapter import AdapterStatus
from lorakeet_core.block_keys import RevisionId
from lorakeet_core.catalog import AgentAddress
from lorakeet_core.wire import DesiredState, KnownRevision, ResolveOrder
from lorakeet_operator.planner.model import Agents, Placement, Record, Snapshot, revision_id
from lorakeet_operator.planner.placement import Claim, place
from lorakeet_operator.planner.rollout import follow_resolution, switch_if_placed, take_wish
from lorakeet_operator.planner.status import describe


@dataclass(frozen=True)
class Plan:
    records: dict[str, Record]
    statuses: dict[str, AdapterStatus]
    desired: dict[AgentAddress, DesiredState]
    """Not yet stamped."""


def make_plan(snapshot: Snapshot, now: float) -> Plan:
    pools: dict[str, Agents] = {
        pool: {agent.name: state for agent, state in snapshot.agents.items() if agent.pool == pool}
        for pool in snapshot.pools
    }

    def agents_for(record: Record) -> Agents:
        return pools.get(record.spec.pool, {}) if record.spec else {}

    records = {}
    for name, wish in sorted(snapshot.wishes.items()):
        record = take_wish(name, wish, snapshot.records.get(name), now)
        records[name] = follow_resolution(name, record, agents_for(record))
    placed = {pool: _place_pool(pool, records, agents) for pool, agents in pools.items()}
    statuses = {}
    for name, record in records.items():
        placements = {pool: placed[pool][name] for pool in pools if name in placed[pool]}
        record = switch_if_placed(name, replace(record, placements=placements), agents_for(record))
        statuses[name] = describe(name, snapshot.wishes[name], record, pools)
        if statuses[name].ready.holds:
            record = replace(record, ready_generation=record.generation)
        records[name] = record
    desired: dict[AgentAddress, DesiredState] = {}
    for pool in pools:
        desired |= _orders(pool, records, [a for a in snapshot.agents if a.pool == pool])
    return Plan(records, statuses, desired)


def _place_pool(pool: str, records: Mapping[str, Record], agents: Agents) -> dict[str, Placement]:
    claims = []
    for name, record in records.items():
        if record.spec and any(revision.origin.pool == pool for revision in record.revisions):
            # The agent that read the source has the files already.
            resolver = (
                (record.rollout.resolver,) if record.rollout and record.rollout.resolver else ()
            )
            previous = record.placements.get(pool, Placement(holders=resolver))
            spec = record.spec
            claims.append(
                Claim(name, spec.priority, record.created, spec.replicas, spec.pinned, previous)
            )
    return place(claims, {name: state.info.max_pinned for name, state in agents.items()})


def _orders(
    pool: str, records: Mapping[str, Record], agents: list[AgentAddress]
) -> dict[AgentAddress, DesiredState]:
    known: dict[RevisionId, KnownRevision] = {}
    pin: dict[str, list[RevisionId]] = defaultdict(list)
    warm: dict[str, list[RevisionId]] = defaultdict(list)
    resolve: dict[str | None, list[ResolveOrder]] = defaultdict(list)
    for name, record in records.items():
        if record.spec is None:
            continue
        for revision in record.revisions:
            if revision.origin.pool != pool:
                continue
            key, placement = revision_id(name, revision), record.placement(revision)
            uri, priority = revision.origin.uri, record.spec.priority
            known[key] = KnownRevision(key, uri, priority, placement.holders)
            for agent in placement.pins:
                (pin if revision is record.serving else warm)[agent].append(key)
        # A refused order stays, so that the agent keeps watching the source, or keeps its files.
        if (rollout := record.rollout) and rollout.origin.pool == pool and not record.candidate:
            resolve[rollout.resolver].append(ResolveOrder(rollout.order, rollout.origin.uri))
    revisions = tuple(known.values())
    return {
        agent: DesiredState(
            revisions=revisions,
            pin=tuple(pin[agent.name]),
            warm=tuple(warm[agent.name]),
            resolve=tuple(resolve[agent.name]),
            peers={peer.name: peer.url for peer in agents if peer != agent},
        )
        for agent in agents
    }
