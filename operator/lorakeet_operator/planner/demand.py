"""How many agents a pool's work would fill, which is the figure that autoscalers follow.

Each term is a total for the pool over what one agent can take. So it is the same whichever routers
sent the work, and however many agents it is spread over.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction

from lorakeet_core.config.settings import MAX_COUNT, PoolSettings
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.footprint import ONE_SLOT, UNLIMITED, Footprint
from lorakeet_core.protocol.state_stream import AgentInfo, Gauges

# An agent counts as full with this much prompt left to compute.
PREFILL_SECONDS = 2.0
# Until requests hold this share of an agent's KV, it is not KV that others wait for.
_KV_IS_SHORT = 0.5


@dataclass(frozen=True)
class Capacity:
    """What one agent of a pool can take."""

    seats: int
    adapters: Footprint
    pins: Footprint

    @classmethod
    def of_agents(cls, agents: Collection[AgentInfo]) -> "Capacity":
        """Return the least of each that any of the agents reports."""
        return cls(
            min(info.max_seqs for info in agents),
            Footprint.least(info.room_for_adapters for info in agents),
            Footprint.least(info.room_for_pins for info in agents),
        )

    @classmethod
    def of_settings(cls, pool: PoolSettings) -> "Capacity":
        """Return the most that the settings allow. A first agent will tell what `auto` comes to."""
        slots = pool.fixed_slots or MAX_COUNT
        size = pool.adapters.device_size or UNLIMITED
        pins = slots // 2 if pool.max_pinned is None else pool.max_pinned
        # A number of slots or pins may give the pins more than half of the memory.
        pin_size = size if pool.fixed_slots or pool.max_pinned else size // 2
        return cls(
            pool.fixed_max_seqs or MAX_COUNT,
            Footprint(size, size, size, slots),
            Footprint(pin_size, pin_size, pin_size, pins),
        )


@dataclass(frozen=True)
class Demand:
    """The agents needed for each resource. The field names are the values of the label `term`."""

    seats: float
    prefill: float
    kv: float
    slots: float
    """This is the room for adapters, whether slots or memory run out first."""
    pins: float
    """Pins are an exact need and not a load, so an autoscaler should add no headroom to them."""
    rollouts: float = 0.0
    """A new revision needs one agent to check it, and takes no request that could ask for one."""

    @property
    def agents(self) -> float:
        return max(self.seats, self.prefill, self.kv, self.slots, self.pins, self.rollouts)


def demand_of(
    capacity: Capacity,
    agents: Collection[Gauges],
    pins: Mapping[str, int],
    sizes: Mapping[str, Footprint],
) -> Demand:
    """Return a pool's demand, from its agents' load and the pins that `grantable` returns."""
    requests = sum(agent.running + agent.waiting for agent in agents)
    prefill = sum(
        load.prefill_tokens * agent.rates.prefill_token
        for agent in agents
        for load in agent.load.values()
    )
    # Each adapter counts once, since a busy one spreads over as many agents as there are.
    copies = {name: 1 for agent in agents for name in agent.in_use} | dict(pins)
    return Demand(
        seats=requests / capacity.seats,
        # No second agent can help with one long prompt.
        prefill=min(prefill / PREFILL_SECONDS, requests),
        kv=sum(map(_kv_wanted, agents)),
        slots=_agents_to_hold(copies, sizes, capacity.adapters),
        # An adapter's replicas are each on an agent of their own.
        pins=max([_agents_to_hold(pins, sizes, capacity.pins), *pins.values()]),
    )


def _agents_to_hold(
    copies: Mapping[str, int], sizes: Mapping[str, Footprint], room: Footprint
) -> float:
    """Count an adapter as 1/n of an agent that has room for n of it, since none can be split."""
    counts = Counter[int]()
    for name, count in copies.items():
        counts[max(sizes.get(name, ONE_SLOT).times_in(room), 1)] += count
    # A rounding error above a whole number would ask for one more agent.
    return float(sum(Fraction(count, fitting) for fitting, count in counts.items()))


def _kv_wanted(agent: Gauges) -> float:
    """Return how many times over an agent's requests would fill its device's KV cache."""
    device = agent.tiers.get(DEVICE)
    requests = agent.running + agent.waiting
    if not (device and device.size and requests):
        return 0.0
    held = min(device.held_bytes / device.size, 1.0)
    if held < _KV_IS_SHORT:
        return held
    # A request with a seat may still wait for KV in the engine, so only a first token counts.
    unstarted = max(sum(load.prompts for load in agent.load.values()), agent.waiting)
    return held * requests / max(requests - unstarted, 1)


def grantable(wanted: Mapping[str, int], caps: Mapping[str, int | None]) -> dict[str, int]:
    """Return as many of the wanted pins, which come best first, as each namespace's cap allows."""
    granted = {}
    used = Counter[str]()
    for name, replicas in wanted.items():
        namespace = namespace_of(name)
        cap = caps[namespace]
        count = replicas if cap is None else min(replicas, cap - used[namespace])
        if count:
            granted[name] = count
            used[namespace] += count
    return granted
