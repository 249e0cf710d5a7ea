"""How many agents a pool's work would fill, which is the figure that autoscalers follow.

Each term is a total for the pool over what one agent can take. So it is the same whichever routers
sent the work, and however many agents it is spread over.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.state_stream import Gauges

# An agent counts as full with this much prompt left to compute.
PREFILL_SECONDS = 2.0


@dataclass(frozen=True)
class Demand:
    """The agents needed for each resource. The field names are the values of the label `term`."""

    seats: float
    prefill: float
    slots: float
    pins: float
    """Pins are an exact need and not a load, so an autoscaler should add no headroom to them."""

    @property
    def agents(self) -> float:
        return max(self.seats, self.prefill, self.slots, self.pins)


def demand_of(pool: PoolSettings, agents: Collection[Gauges], pins: Mapping[str, int]) -> Demand:
    """Return a pool's demand, from its agents' load and the pins that `grantable` returns."""
    requests = sum(agent.running + agent.waiting for agent in agents)
    prefill = sum(
        load.prefill_tokens * agent.rates.prefill_token
        for agent in agents
        for load in agent.load.values()
    )
    slots = pool.fixed_slots or 8
    pin_limit = slots // 2 if pool.max_pinned is None else pool.max_pinned
    pins = pins if pin_limit else {}
    # Each adapter counts once, since a busy one spreads over as many agents as there are.
    unpinned = {name for agent in agents for name in agent.in_use} - pins.keys()
    return Demand(
        seats=requests / (pool.fixed_max_seqs or 32),
        # No second agent can help with one long prompt.
        prefill=min(prefill / PREFILL_SECONDS, requests),
        slots=(sum(pins.values()) + len(unpinned)) / slots,
        # An adapter's replicas are each on an agent of their own.
        pins=max(sum(pins.values()) / pin_limit, *pins.values()) if pins else 0,
    )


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
