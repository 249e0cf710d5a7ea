"""The planner alone, on simulated agents that do at once whatever they are told."""

import time
import zlib
from collections import defaultdict
from dataclasses import replace

from lorakeet_core.config.settings import Settings
from lorakeet_core.protocol.adapter import AdapterSpec
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_core.protocol.state_stream import AgentInfo, Resolution, RevisionState
from lorakeet_operator.planner.model import DesiredAdapter, Record, Site, Snapshot
from lorakeet_operator.planner.plan import Plan, Planner

ADAPTERS = 10_000
AGENTS = 200
MAX_PINNED = 16
NAMESPACES = 100
ROUNDS = 5
ZONES = "abbcc"  # Zones of unequal size are the harder case.
WIDE = 4
WIDE_REPLICAS = 150
# By size, fewer agents have room for hundreds of pins each, of ranks 4 to 64.
SIZED_AGENTS = 16
RANK_BYTES = 5 * 2**20
PIN_ROOM = Footprint(*[4000 * RANK_BYTES] * 3, 2048)
SETTINGS = Settings.model_validate(
    {
        "pools": {"default": {"model": "any"}},
        "sources": {"allowedPrefixes": ["file:///adapters/{namespace}/"]},
        "tenants": {"*": {"maxPins": 200, "maxPriority": 90}},
    }
)


class Simulation:
    def __init__(self, *, by_size: bool) -> None:
        self.by_size = by_size
        self.planner = Planner()
        self.adapters = dict(map(_adapter, range(ADAPTERS)))
        self.records: dict[str, Record] = {}
        self.agents: dict[AgentAddress, AgentState] = {}
        self.sites: dict[str, Site] = {}
        for _ in range(SIZED_AGENTS if by_size else AGENTS):
            self.add_agent()

    def add_agent(self) -> None:
        number = len(self.agents)
        name = f"agent-{number}"
        node = number // 4
        info = AgentInfo(1, "model", "tokenizer", 1, 2, 1, 2 * MAX_PINNED, MAX_PINNED)
        if self.by_size:
            info = replace(info, adapter_room=PIN_ROOM.plus(PIN_ROOM), pin_room=PIN_ROOM)
        self.agents[AgentAddress(name, "default", f"http://{name}")] = AgentState(info)
        self.sites[name] = Site(f"node-{node}", ZONES[node % len(ZONES)])

    def step(self) -> float:
        """Plan once, and return the seconds that the pass took."""
        start = time.perf_counter()
        plan = self.planner.plan(
            Snapshot(self.adapters, self.records, SETTINGS, self.agents, self.sites), 0
        )
        seconds = time.perf_counter() - start
        self.records = plan.records
        self.statuses = plan.statuses
        self._sync_agents(plan)
        return seconds

    def places(self, field: str) -> set[tuple[str, str]]:
        placements = ((name, record.placements["default"]) for name, record in self.records.items())
        return {(name, agent) for name, place in placements for agent in getattr(place, field)}

    def _sync_agents(self, plan: Plan) -> None:
        held = defaultdict(list)
        for known in next(iter(plan.desired.values())).revisions:
            for holder in known.holders:
                held[holder].append(known.id)
        for agent, desired in plan.desired.items():
            state = self.agents[agent]
            pins = set(desired.pin)
            warm = set(desired.warm)
            state.resolutions = {o.id: Resolution(o.id, o.uri) for o in desired.resolve}
            state.holdings = {
                r: RevisionState(
                    r, "disk", r in pins, r in warm, vocab_size=1, footprint=self._size(r.name)
                )
                for r in held[agent.name]
            }

    def _size(self, name: str) -> Footprint:
        rank = (4, 8, 8, 8, 16, 16, 32, 64)[zlib.crc32(name.encode()) % 8]
        return Footprint.of_adapter(rank * RANK_BYTES) if self.by_size else ONE_SLOT


def _adapter(number: int) -> tuple[str, DesiredAdapter]:
    """Three in ten are pinned, with 1 to 3 replicas: twice the pins that there is room for."""
    name = f"team-{number % NAMESPACES}/adapter-{number}"
    spec = {
        "source": {"uri": f"file:///adapters/{name}"},
        "pinned": number // NAMESPACES % 10 < 3,
        "replicas": 1 + number % 3,
        "priority": number % 97,
    }
    if number < WIDE:
        spec |= {"replicas": WIDE_REPLICAS, "priority": 100}
    return name, DesiredAdapter(AdapterSpec.model_validate(spec), created=number + 1)


def measure_planning() -> dict[str, list[float]]:
    by_size = {f"{label}, by size": times for label, times in _measure(by_size=True).items()}
    return _measure(by_size=False) | by_size


def _measure(*, by_size: bool) -> dict[str, list[float]]:
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        world = Simulation(by_size=by_size)
        seconds["The slowest pass, all new at once"].append(max(world.step() for _ in range(6)))
        assert all(status.ready.holds for status in world.statuses.values())
        seconds["A pass with nothing to change"].append(world.step())
        world.planner = Planner()
        seconds["The same with nothing remembered"].append(world.step())
        before = {field: world.places(field) for field in ("pins", "holders")}
        world.add_agent()
        seconds["The slowest pass after adding an agent"].append(
            max(world.step() for _ in range(5))
        )
    agents = len(world.agents)
    print(f"Planning {ADAPTERS} Adapters on {agents - 1} simulated agents. Adding an agent:")
    for field, old in before.items():
        new = world.places(field)
        share = len(new) / agents
        print(
            f"  {field}: {len(new - old)} placed, {len(old - new)} left; its share is {share:.1f}"
        )
    return seconds
