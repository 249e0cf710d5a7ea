"""Decides which agents of one pool pin each adapter, and which keep its files."""

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import replace

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_operator.planner.changes import changed_keys
from lorakeet_operator.planner.claims import Claim, Topology
from lorakeet_operator.planner.model import NOWHERE, Agents, Placement, Record, Site
from lorakeet_operator.planner.pins import PinScheduler

# With two copies, losing an agent loses no revision, even if its source was overwritten.
MIN_HOLDERS = 2
# Files move only to an agent that has well under its share, so that small changes move none, and
# stop short of the share, since new adapters go to the emptiest agent anyway.
SPARSE = 0.75
FILLED = 0.9


class Placer:
    """Places one pool's claims on its schedulable agents, which `pin_rooms` names.

    A claim mostly stays where it is, which depends on no other claim, so that part is remembered.
    """

    def __init__(self, pin_rooms: Mapping[str, Footprint], sites: Mapping[str, Site]) -> None:
        self.claims: dict[str, Claim] = {}
        self._rooms = dict(sorted(pin_rooms.items()))
        self._topology = Topology(self._rooms, sites)
        self._pinned: dict[str, Claim] = {}
        self._pins: dict[str, Placement] = {}
        """The pins of each pinned claim, and why it has no more."""
        self._staying: dict[str, tuple[str, ...]] = {}
        self._counts = dict.fromkeys(self._rooms, 0)
        """How many claims stay on each agent."""
        self._lacking: set[str] = set()
        self._moved: dict[str, list[str]] = {}
        """The holders of the claims that have others than those that stay."""

    def update(self, claims: Mapping[str, Claim | None]) -> set[str]:
        """Take these claims, where None withdraws one. Return whose placement may have changed."""
        changed = {name for name, claim in claims.items() if claim != self.claims.get(name)}
        if not changed:
            return changed
        had_pins = not self._pinned.keys().isdisjoint(changed)
        for name in changed:
            self.claims.pop(name, None)
            self._pinned.pop(name, None)
            if claim := claims[name]:
                self.claims[name] = claim
                if claim.pinned:
                    self._pinned[name] = claim
        if had_pins or not self._pinned.keys().isdisjoint(changed):
            changed |= self._schedule_pins()
        for name in changed:
            self._keep_holders(name)
        before = self._moved
        self._move_files()
        return changed | changed_keys(before, self._moved)

    def placement(self, name: str) -> Placement:
        holders = tuple(sorted(self._moved.get(name, self._staying[name])))
        own = self._pins.get(name, NOWHERE)
        return Placement(holders, tuple(sorted(own.pins)), own.shortfall, own.outranked_by)

    def _schedule_pins(self) -> set[str]:
        scheduler = PinScheduler(_ranked(self._pinned.values()), self._rooms, self._topology)
        before = self._pins
        self._pins = {
            name: Placement(
                (), tuple(agents), scheduler.shortfalls.get(name), scheduler.outranked_by.get(name)
            )
            for name, agents in scheduler.agents_of.items()
        }
        return changed_keys(before, self._pins)

    def _wanted(self, claim: Claim) -> int:
        return min(len(self._rooms), max(claim.replicas, MIN_HOLDERS))

    def _keep_holders(self, name: str) -> None:
        """Work out which agents keep a claim's files, whatever becomes of other claims' files."""
        for agent in self._staying.pop(name, ()):
            self._counts[agent] -= 1
        self._lacking.discard(name)
        if (claim := self.claims.get(name)) is None:
            return
        node = self._topology.node
        wanted = self._wanted(claim)
        pinned = self._pins.get(name, NOWHERE).pins
        staying = dict.fromkeys([*pinned, *claim.previous.holders])
        mine = [agent for agent in staying if agent in node][:wanted]
        if claim.failed_on:
            spare = len(node.keys() - mine - claim.failed_on.keys())
            for agent in [agent for agent in mine if agent in claim.failed_on][:spare]:
                mine.remove(agent)
        has_unpinned_copy = len(mine) == wanted > len(pinned)
        if has_unpinned_copy and _node_to_avoid(claim, mine, self._topology):
            mine.pop()  # It is placed again, on another node.
        self._staying[name] = tuple(mine)
        for agent in mine:
            self._counts[agent] += 1
        if len(mine) < wanted:
            self._lacking.add(name)

    def _move_files(self) -> None:
        self._moved = {}
        counts = self._counts.copy()
        emptiest = sorted((count, agent) for agent, count in counts.items())
        for claim in _ranked(self.claims[name] for name in self._lacking):
            mine = list(self._staying[claim.name])
            while len(mine) < self._wanted(claim):
                mine.append(_take_emptiest(emptiest, claim, mine, self._topology))
                counts[mine[-1]] += 1
            self._moved[claim.name] = mine
        self._rebalance(counts)

    def _rebalance(self, counts: dict[str, int]) -> None:
        """Give a new agent most of its share of files, from those that have more than theirs."""
        node = self._topology.node
        share = sum(counts.values()) // max(len(counts), 1)
        sparse = [agent for agent, count in counts.items() if count < SPARSE * share]
        for claim in reversed(_ranked(self.claims.values() if sparse else ())):
            if not sparse:
                return
            mine = list(self._moved.get(claim.name, self._staying[claim.name]))
            pinned = self._pins.get(claim.name, NOWHERE).pins
            for donor in [] if claim.is_moving else [a for a in mine if a not in pinned]:
                taken = {node[agent] for agent in mine if agent != donor}
                fitting = (
                    a for a in sparse if a not in (*mine, *claim.failed_on) and node[a] not in taken
                )
                if counts[donor] > share and (taker := next(fitting, None)):
                    mine[mine.index(donor)] = taker
                    self._moved[claim.name] = mine
                    counts[donor] -= 1
                    counts[taker] += 1
                    if counts[taker] >= FILLED * share:
                        sparse.remove(taker)


def _ranked(claims: Iterable[Claim]) -> list[Claim]:
    return sorted(claims, key=lambda claim: claim.rank)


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
