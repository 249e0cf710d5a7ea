"""The planner alone, on simulated agents that do at once whatever they are told."""

import time
from collections import defaultdict

from lorakeet_core.config.settings import Settings
from lorakeet_core.protocol.adapter import AdapterSpec
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.state_stream import AgentInfo, Resolution, RevisionState
from lorakeet_operator.planner.model import DesiredAdapter, Record, Site, Snapshot
from lorakeet_operator.planner.plan import Plan, make_plan

ADAPTERS = 10_000
AGENTS = 200
MAX_PINNED = 16
NAMESPACES = 100
ROUNDS = 5
ZONES = "abbcc"  # Zones of unequal size are the harder case.
WIDE = 4
WIDE_REPLICAS = 150
SETTINGS = Settings.model_validate(
    {
        "pools": {"default": {"model": "any"}},
        "sources": {"allowedPrefixes": ["file:///adapters/{namespace}/"]},
        "tenants": {"*": {"maxPins": 200, "maxPriority": 90}},
    }
)


class Simulation:
    def __init__(self) -> None:
        self.adapters = dict(map(_adapter, range(ADAPTERS)))
        self.records: dict[str, Record] = {}
        self.agents: dict[AgentAddress, AgentState] = {}
        self.sites: dict[str, Site] = {}
        for _ in range(AGENTS):
            self.add_agent()

    def add_agent(self) -> None:
        number = len(self.agents)
        name = f"agent-{number}"
        node = number // 4
        info = AgentInfo(1, "model", "tokenizer", 1, 2, 1, 2 * MAX_PINNED, MAX_PINNED)
        self.agents[AgentAddress(name, "default", f"http://{name}")] = AgentState(info)
        self.sites[name] = Site(f"node-{node}", ZONES[node % len(ZONES)])

    def step(self) -> float:
        """Plan once, and return the seconds that the pass took."""
        start = time.perf_counter()
        plan = make_plan(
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
                r: RevisionState(r, "disk", r in pins, r in warm) for r in held[agent.name]
            }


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
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        world = Simulation()
        seconds["The slowest pass, all new at once"].append(max(world.step() for _ in range(5)))
        assert all(status.ready.holds for status in world.statuses.values())
        seconds["A pass with nothing to change"].append(world.step())
        before = {field: world.places(field) for field in ("pins", "holders")}
        world.add_agent()
        seconds["The slowest pass after adding an agent"].append(
            max(world.step() for _ in range(5))
        )
    print(f"Planning {ADAPTERS} Adapters on {AGENTS} simulated agents. Adding an agent:")
    for field, old in before.items():
        new = world.places(field)
        share = len(new) / (AGENTS + 1)
        print(
            f"  {field}: {len(new - old)} placed, {len(old - new)} left; its share is {share:.1f}"
        )
    return seconds
