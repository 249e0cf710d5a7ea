"""Grants one pool's pins from the highest rank down, spread over zones and nodes."""

from collections import Counter
from collections.abc import Mapping
from itertools import takewhile

from lorakeet_core.errors import Failure
from lorakeet_operator.planner.claims import Claim, Topology


class PinScheduler:
    """Schedules on construction. The results are `agents_of`, `shortfalls` and `outranked_by`."""

    def __init__(self, ranked: list[Claim], limits: Mapping[str, int], topology: Topology) -> None:
        self.agents_of: dict[str, list[str]] = {}
        self.shortfalls: dict[str, Failure] = {}
        self.outranked_by: dict[str, str] = {}
        self._limits = limits
        self._topology = topology
        self._capable = sum(limit > 0 for limit in limits.values())
        self._granted: dict[str, list[Claim]] = {agent: [] for agent in limits}
        # These claims hold a pin on the agent now and are yet to be scheduled, best first.
        self._incumbents: dict[str, list[Claim]] = {agent: [] for agent in limits}
        # Each agent that has a pin left to grant has a score here. The lowest is preferred.
        self._open: dict[str, tuple[float, ...]] = {}
        self._winners: dict[str, Claim] = {}
        self._namespace_pins: Counter[str] = Counter()
        for claim in ranked:
            for agent in self._held_by(claim):
                self._incumbents[agent].append(claim)
        for agent in limits:
            self._rescore(agent)
        for claim in ranked:
            self._schedule(claim)
        self._rebalance()

    def _held_by(self, claim: Claim) -> list[str]:
        held = [a for a in claim.previous.pins if a in self._limits and a not in claim.failed_on]
        while len(held) > claim.replicas:
            held.remove(self._topology.most_crowded(held[::-1]))
        return held

    def _schedule(self, claim: Claim) -> None:
        agents = self.agents_of.setdefault(claim.name, [])
        allowed = claim.replicas
        if claim.max_pins is not None:
            allowed = min(allowed, claim.max_pins - self._namespace_pins[claim.namespace])
        for agent in self._held_by(claim):
            self._incumbents[agent].pop(0)
            if agent in self._open and len(agents) < allowed:
                self._grant(claim, agent)
            else:
                self._rescore(agent)
        while len(agents) < allowed and self._open:
            if (
                chosen := self._topology.least_overlapping(self._open_to(claim), agents)
            ) is not None:
                self._grant(claim, chosen)
            elif not self._make_room(claim):
                break
        self._spread(claim)
        self._namespace_pins[claim.namespace] += len(agents)
        if len(agents) < claim.replicas:
            self.shortfalls[claim.name] = self._shortfall(claim, is_capped=len(agents) == allowed)
        if agents:
            self._winners[claim.name] = claim

    def _rescore(self, agent: str) -> None:
        """Score an agent. The emptiest is best, then the one whose weakest pin ranks lowest."""
        incumbents = self._incumbents[agent]
        room = self._limits[agent] - len(self._granted[agent])
        if room <= 0:
            self._open.pop(agent, None)
        elif len(incumbents) < room:
            self._open[agent] = 0, len(incumbents) - room
        else:
            victim = incumbents[room - 1]
            self._open[agent] = 1, victim.priority, -victim.created

    def _open_to(self, claim: Claim) -> list[str]:
        """Return the agents that could pin a claim, best first. One with its files wins a tie."""
        with_files = [agent for agent in claim.previous.holders if agent in self._open]
        agents = sorted([*with_files, *self._open], key=self._open.__getitem__)
        return (
            [agent for agent in agents if agent not in claim.failed_on]
            if claim.failed_on
            else agents
        )

    def _spread(self, claim: Claim) -> None:
        """Move apart the replicas that had to share a zone or a node, if there is free room now."""
        agents = self.agents_of[claim.name]
        while len(agents) > 1:
            crowded = self._topology.most_crowded(agents)
            others = [agent for agent in agents if agent != crowded]
            overlap = self._topology.overlap(crowded, others)
            if overlap == (0, 0):
                return
            free = takewhile(lambda agent: self._open[agent][0] == 0, self._open_to(claim))
            better = self._topology.least_overlapping(free, others)
            if better is None or self._topology.overlap(better, others) >= overlap:
                return
            self._move(claim, crowded, better)

    def _make_room(self, claim: Claim) -> bool:
        """Free a slot by moving another pin to an agent that has room but has this claim too."""
        agents = self.agents_of[claim.name]
        overlap = self._topology.overlap
        elsewhere = (agent for agent in self._granted if agent not in (*agents, *claim.failed_on))
        holders = claim.previous.holders
        for full in sorted(elsewhere, key=lambda a: (overlap(a, agents), a not in holders)):
            moves = []
            for other in self._granted[full]:
                rest = [agent for agent in self.agents_of[other.name] if agent != full]
                if roomy := self._topology.least_overlapping(self._open_to(other), rest):
                    moves.append((overlap(roomy, rest) <= overlap(full, rest), other, roomy))
            if moves:
                _, other, roomy = max(moves, key=lambda move: (move[0], move[1].rank))
                self._move(other, full, roomy)
                return True
        return False

    def _rebalance(self) -> None:
        """Even out the pins, or a rolling upgrade would leave its last agent with none."""
        # These (zone, donor) pairs have no legal move. Unequal zones have many such pairs.
        stuck: set[tuple[str, str]] = set()
        while sum(
            self._move_one_pin_to(agent, stuck) for agent in sorted(self._open, key=self._load)
        ):
            pass

    def _move_one_pin_to(self, agent: str, stuck: set[tuple[str, str]]) -> bool:
        zone = self._topology.zone[agent]
        for donor in sorted(self._granted, key=self._load, reverse=True):
            if self._load(donor) - self._load(agent) < 2:
                break
            if (zone, donor) in stuck:
                continue
            for claim in sorted(self._granted[donor], key=lambda c: c.rank, reverse=True):
                others = self.agents_of[claim.name].copy()
                others.remove(donor)
                there, here = (self._topology.overlap(place, others) for place in (agent, donor))
                if there <= here and agent not in others and agent not in claim.failed_on:
                    self._move(claim, donor, agent)
                    return True
            stuck.add((zone, donor))
        return False

    def _load(self, agent: str) -> int:
        return len(self._granted[agent])

    def _move(self, claim: Claim, source: str, target: str) -> None:
        self._granted[source].remove(claim)
        self.agents_of[claim.name].remove(source)
        self._rescore(source)
        self._grant(claim, target)

    def _grant(self, claim: Claim, agent: str) -> None:
        self._granted[agent].append(claim)
        self.agents_of[claim.name].append(agent)
        self._rescore(agent)

    def _shortfall(self, claim: Claim, *, is_capped: bool) -> Failure:
        count = len(self.agents_of[claim.name])
        granted = f"{count} of {claim.replicas} replicas are pinned"
        if is_capped:
            return Failure(
                "NamespaceCap",
                f"{granted}: namespace {claim.namespace} may hold {claim.max_pins} pin(s) in this "
                "pool, which go to its highest priorities",
            )
        if self._limits and not self._capable:
            return Failure("PinsDisabled", f"{granted}: the pool's maxPinned is 0")
        if failed_on := sorted(agent for agent in claim.failed_on if agent in self._open):
            cause = claim.failed_on[failed_on[0]].message
            return Failure("PinFailed", f"{granted}: on {failed_on[0]}, {cause}")
        if count == self._capable or not self._winners:
            return Failure("TooFewAgents", f"{granted}: the pool has {self._capable} agent(s) up")
        winner = self._winner_over(claim)
        self.outranked_by[claim.name] = winner.name
        return Failure(
            "Outranked",
            f"{granted}: it lost to {winner.name}, priority {winner.priority}. Adapters of higher "
            f"priority than {claim.priority}, or equal and older, hold all the pin slots",
        )

    def _winner_over(self, claim: Claim) -> Claim:
        """Return the claim that took its pin, or the one named before, or the weakest winner."""
        for agent in self._held_by(claim):
            if agent not in self.agents_of[claim.name]:
                for other in reversed(self._granted[agent]):
                    if agent not in other.previous.pins:
                        return other
        named = self._winners.get(claim.previous.outranked_by or "")
        return named or next(reversed(self._winners.values()))
