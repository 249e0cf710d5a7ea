"""The inputs of placement: what each adapter asks of a pool, and the pool's nodes and zones."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from operator import countOf

from lorakeet_core.errors import Failure
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_operator.planner.model import Placement, Site


def rank_of(name: str, priority: int, created: float) -> tuple[int, float, str]:
    """Return a sort key that puts the higher priority first, and then the older adapter."""
    return -priority, created, name


@dataclass(frozen=True)
class Claim:
    name: str
    priority: int
    created: float
    replicas: int
    pinned: bool
    previous: Placement
    max_pins: int | None = None
    """The limit on the pins of its whole namespace."""
    is_moving: bool = False
    """Whether its files are being copied, in which case it is not moved to rebalance the pool."""
    failed_on: Mapping[str, Failure] = field(default_factory=dict)
    """The agents that have failed to load it, though another has."""
    footprint: Footprint = ONE_SLOT
    """What each of its pins takes."""
    awaits_size: bool = False
    """Whether that is yet to be reported, so that it keeps the pins it has and gets no others."""

    @property
    def rank(self) -> tuple[int, float, str]:
        return rank_of(self.name, self.priority, self.created)

    @property
    def namespace(self) -> str:
        return namespace_of(self.name)


class Topology:
    """The node and zone of each agent. An agent whose site is unknown is a node of its own."""

    def __init__(self, agents: Iterable[str], sites: Mapping[str, Site]) -> None:
        self.node = {agent: sites[agent].node if agent in sites else agent for agent in agents}
        self.zone = {agent: sites[agent].zone if agent in sites else "" for agent in self.node}
        self.node_count = len(set(self.node.values()))
        self._zones = set(self.zone.values())

    def overlap(self, agent: str, others: Collection[str]) -> tuple[int, int]:
        """Return how many of the others share the agent's zone, and how many its node."""
        return (
            countOf(map(self.zone.get, others), self.zone[agent]),
            countOf(map(self.node.get, others), self.node[agent]),
        )

    def most_crowded(self, agents: list[str]) -> str:
        zones = Counter(map(self.zone.get, agents))
        nodes = Counter(map(self.node.get, agents))
        return max(agents, key=lambda agent: (zones[self.zone[agent]], nodes[self.node[agent]]))

    def least_overlapping(self, candidates: Iterable[str], others: Collection[str]) -> str | None:
        """Return the first candidate that overlaps least with the others and is not among them."""
        zones = Counter(map(self.zone.get, others))
        nodes = Counter(map(self.node.get, others))
        ideal = min(zones[zone] for zone in self._zones), 0
        taken = set(others)
        best = None
        least = (len(others) + 1, 0)
        for agent in candidates:
            overlap = zones[self.zone[agent]], nodes[self.node[agent]]
            if overlap < least and agent not in taken:
                best = agent
                least = overlap
                if overlap == ideal:
                    break
        return best
