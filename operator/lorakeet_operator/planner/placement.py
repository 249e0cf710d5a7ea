"""Decides which agents of one pool pin each adapter, and which keep its files."""

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import replace

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_operator.planner.claims import Claim, Topology
from lorakeet_operator.planner.model import Agents, Placement, Record, Site
from lorakeet_operator.planner.pins import PinScheduler

# With two copies, losing an agent loses no revision, even if its source was overwritten.
MIN_HOLDERS = 2
# Files move only to an agent that has well under its share, so that small changes move none, and
# stop short of the share, since new adapters go to the emptiest agent anyway.
SPARSE = 0.75
FILLED = 0.9


def place(
    claims: Iterable[Claim], pin_rooms: Mapping[str, Footprint], sites: Mapping[str, Site]
) -> dict[str, Placement]:
    """Return each claim's placement on the schedulable agents, which `pin_rooms` names."""
    ranked = sorted(claims, key=lambda claim: claim.rank)
    rooms = dict(sorted(pin_rooms.items()))
    topology = Topology(rooms, sites)
    pins = PinScheduler([claim for claim in ranked if claim.pinned], rooms, topology)
    holders = _choose_holders(ranked, pins.agents_of, topology)
    return {
        claim.name: Placement(
            tuple(sorted(holders[claim.name])),
            tuple(sorted(pins.agents_of.get(claim.name, ()))),
            pins.shortfalls.get(claim.name),
            pins.outranked_by.get(claim.name),
        )
        for claim in ranked
    }


def _choose_holders(
    claims: list[Claim], pins: Mapping[str, list[str]], topology: Topology
) -> dict[str, list[str]]:
    node = topology.node
    counts = dict.fromkeys(node, 0)
    holders = {}
    lacking = []
    for claim in claims:
        wanted = min(len(node), max(claim.replicas, MIN_HOLDERS))
        pinned = pins.get(claim.name, [])
        staying = dict.fromkeys([*pinned, *claim.previous.holders])
        mine = [agent for agent in staying if agent in node][:wanted]
        holders[claim.name] = mine
        if claim.failed_on:
            spare = len(node.keys() - mine - claim.failed_on.keys())
            for agent in [agent for agent in mine if agent in claim.failed_on][:spare]:
                mine.remove(agent)
        has_unpinned_copy = len(mine) == wanted > len(pinned)
        if has_unpinned_copy and _node_to_avoid(claim, mine, topology):
            mine.pop()  # It is placed again below, on another node.
        for agent in mine:
            counts[agent] += 1
        lacking += [claim] * (wanted - len(mine))
    emptiest = sorted((count, agent) for agent, count in counts.items())
    for claim in lacking:
        agent = _take_emptiest(emptiest, claim, holders[claim.name], topology)
        holders[claim.name].append(agent)
        counts[agent] += 1
    _rebalance(claims, holders, pins, counts, node)
    return holders


def _node_to_avoid(claim: Claim, mine: list[str], topology: Topology) -> str | None:
    """Return the node that has every copy, if another node could take one."""
    node = topology.node
    if not mine or node[mine[0]] != node[mine[-1]] or topology.node_count == 1:
        return None
    shared = node[mine[0]]
    is_only = all(node[agent] == shared for agent in mine)
    elsewhere = (agent for agent in node if node[agent] != shared and agent not in claim.failed_on)
    return shared if is_only and any(elsewhere) else None


def _take_emptiest(
    emptiest: list[tuple[int, str]], claim: Claim, mine: list[str], topology: Topology
) -> str:
    avoided = _node_to_avoid(claim, mine, topology)
    barred = set(mine)
    # With no other agent left, one that has failed tries again.
    if claim.failed_on and topology.node.keys() - barred - claim.failed_on.keys():
        barred.update(claim.failed_on)
    passed = []
    while (agent := emptiest[0][1]) in barred or topology.node[agent] == avoided:
        passed.append(heapq.heappop(emptiest))
    heapq.heapreplace(emptiest, (emptiest[0][0] + 1, agent))
    for entry in passed:
        heapq.heappush(emptiest, entry)
    return agent


def _rebalance(
    claims: list[Claim],
    holders: Mapping[str, list[str]],
    pins: Mapping[str, list[str]],
    counts: dict[str, int],
    node: Mapping[str, str],
) -> None:
    """Give a new agent most of its share of files, from the agents that have more than theirs."""
    share = sum(counts.values()) // max(len(counts), 1)
    sparse = [agent for agent, count in counts.items() if count < SPARSE * share]
    for claim in reversed(claims):
        if not sparse:
            return
        mine = holders[claim.name]
        pinned = pins.get(claim.name, ())
        for donor in [] if claim.is_moving else [agent for agent in mine if agent not in pinned]:
            taken = {node[agent] for agent in mine if agent != donor}
            fitting = (
                a for a in sparse if a not in (*mine, *claim.failed_on) and node[a] not in taken
            )
            if counts[donor] > share and (taker := next(fitting, None)):
                mine[mine.index(donor)] = taker
                counts[donor] -= 1
                counts[taker] += 1
                if counts[taker] >= FILLED * share:
                    sparse.remove(taker)


def with_leaving(claim: Claim, target: Placement, record: Record, agents: Agents) -> Placement:
    """Add to a new placement the former holders, for as long as the new ones have not caught up."""

    def has_history_to_give(agent: str) -> bool:
        own = (digest for digest in record.kept_digests if agents[agent].copies.get(digest))
        return not all(d in agents[holder].copies for d in own for holder in target.holders)

    def is_needed(agent: str, revision: RevisionId) -> bool:
        if agents[agent].holding(revision).level == "absent":
            return False
        levels = [agents[holder].holding(revision).level for holder in target.holders]
        return not levels or "absent" in levels or agent in handover_pins(former, revision, agents)

    gone = [a for a in claim.previous.agents if a in agents and a not in target.holders]
    if not gone:
        return target
    former = replace(target, leaving=tuple(gone))
    revisions = [revision.id(claim.name) for revision in record.revisions]
    needed = (a for a in gone if any(is_needed(a, r) for r in revisions) or has_history_to_give(a))
    return replace(target, leaving=tuple(sorted(needed)))


def handover_pins(placement: Placement, revision: RevisionId, agents: Agents) -> list[str]:
    """Return the agents that keep a former pin, since a new one is still loading."""
    if all(agents[agent].holding(revision).pinned for agent in placement.pins):
        return []
    others = (agent for agent in placement.agents if agent not in placement.pins)
    return [agent for agent in others if agents[agent].holding(revision).pinned]
