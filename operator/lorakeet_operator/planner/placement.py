"""Which agents of one pool pin each adapter, and which keep its files."""

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lorakeet_core.errors import Failure
from lorakeet_operator.planner.model import Placement

# With two copies, losing an agent loses no revision, even if its source was overwritten.
MIN_HOLDERS = 2


@dataclass(frozen=True)
class Claim:
    name: str
    priority: int
    created: float
    replicas: int
    pinned: bool
    previous: Placement

    @property
    def rank(self) -> tuple[int, float, str]:
        """Lower wins: the higher priority, then the older adapter."""
        return -self.priority, self.created, self.name


def place(claims: Iterable[Claim], pin_limits: Mapping[str, int]) -> dict[str, Placement]:
    """`pin_limits` has each live agent. Nothing moves unless something must."""
    ranked = sorted(claims, key=lambda claim: claim.rank)
    pins = _Pins([claim for claim in ranked if claim.pinned], dict(sorted(pin_limits.items())))
    holders = _holders(ranked, pins.agents_of, sorted(pin_limits))
    return {
        claim.name: Placement(
            tuple(sorted(holders[claim.name])),
            tuple(sorted(pins.agents_of.get(claim.name, ()))),
            pins.shortfalls.get(claim.name),
        )
        for claim in ranked
    }


class _Pins:
    """Grants pins from the highest rank down."""

    def __init__(self, ranked: list[Claim], limits: Mapping[str, int]) -> None:
        self.agents_of: dict[str, list[str]] = {}
        self.shortfalls: dict[str, Failure] = {}
        self._limits = limits
        self._granted: dict[str, list[Claim]] = {agent: [] for agent in limits}
        # Those that hold a pin there now and whose turn is still to come, best first.
        self._incumbents: dict[str, list[Claim]] = {agent: [] for agent in limits}
        self._open = {agent: None for agent, limit in limits.items() if limit}
        self._weakest: Claim | None = None
        for claim in ranked:
            for agent in self._held_by(claim):
                self._incumbents[agent].append(claim)
        for claim in ranked:
            self._serve(claim)

    def _held_by(self, claim: Claim) -> list[str]:
        return [agent for agent in claim.previous.pins if agent in self._limits][: claim.replicas]

    def _serve(self, claim: Claim) -> None:
        mine = self.agents_of[claim.name] = []
        for agent in self._held_by(claim):
            self._incumbents[agent].pop(0)
            if agent in self._open:
                self._grant(claim, agent)
        while len(mine) < claim.replicas and self._open:
            if roomy := [agent for agent in self._open if agent not in mine]:
                self._grant(claim, min(roomy, key=lambda agent: self._crowding(agent, claim)))
            elif not self._make_way(claim):
                break
        if len(mine) < claim.replicas:
            self.shortfalls[claim.name] = self._shortfall(claim)
        if mine:
            self._weakest = claim

    def _crowding(self, agent: str, claim: Claim) -> tuple[object, ...]:
        """Prefer the emptiest agent; with all full, the one whose weakest pin is the weakest."""
        incumbents = self._incumbents[agent]
        room = self._limits[agent] - len(self._granted[agent])
        if len(incumbents) < room:
            return 0, len(incumbents) - room, agent not in claim.previous.holders
        victim = incumbents[room - 1]
        return 1, victim.priority, -victim.created

    def _make_way(self, claim: Claim) -> bool:
        """Room is left only where the claim is already. Move another pin there, to free a slot."""
        movable = [
            (other, full, roomy)
            for full, others in self._granted.items()
            if full not in self.agents_of[claim.name]
            for other in others
            for roomy in self._open
            if roomy not in self.agents_of[other.name]
        ]
        if not movable:
            return False
        other, full, roomy = max(movable, key=lambda move: move[0].rank)
        self._granted[full].remove(other)
        self.agents_of[other.name].remove(full)
        self._open[full] = None
        self._grant(other, roomy)
        return True

    def _grant(self, claim: Claim, agent: str) -> None:
        self._granted[agent].append(claim)
        self.agents_of[claim.name].append(agent)
        if len(self._granted[agent]) == self._limits[agent]:
            del self._open[agent]

    def _shortfall(self, claim: Claim) -> Failure:
        granted = f"{len(self.agents_of[claim.name])} of {claim.replicas} replicas are pinned"
        agents = sum(limit > 0 for limit in self._limits.values())
        if self._limits and not agents:
            return Failure("PinsDisabled", f"{granted}: the pool's maxPinned is 0")
        if len(self.agents_of[claim.name]) == agents or self._weakest is None:
            return Failure("TooFewAgents", f"{granted}: the pool has {agents} agent(s) up")
        return Failure(
            "Outranked",
            f"{granted}: adapters of higher priority than {claim.priority}, or equal and older, "
            f"hold the pin slots (the last is {self._weakest.name}, priority "
            f"{self._weakest.priority})",
        )


def _holders(
    claims: list[Claim], pins: Mapping[str, list[str]], agents: list[str]
) -> dict[str, list[str]]:
    def wanted(claim: Claim) -> int:
        return min(len(agents), max(claim.replicas, MIN_HOLDERS))

    counts = dict.fromkeys(agents, 0)
    holders = {}
    for claim in claims:
        staying = dict.fromkeys([*pins.get(claim.name, ()), *claim.previous.holders])
        holders[claim.name] = [agent for agent in staying if agent in counts][: wanted(claim)]
        for agent in holders[claim.name]:
            counts[agent] += 1
    emptiest = sorted((count, agent) for agent, count in counts.items())
    for claim in claims:
        mine, taken = holders[claim.name], []
        while len(mine) < wanted(claim):
            count, agent = heapq.heappop(emptiest)
            taken.append((count + (agent not in mine), agent))
            if agent not in mine:
                mine.append(agent)
        for entry in taken:
            heapq.heappush(emptiest, entry)
    return holders
