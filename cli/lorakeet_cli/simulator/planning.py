"""The operator's planner, over simulated agents."""

from collections.abc import Mapping, Sequence
from hashlib import sha256

from lorakeet_cli.simulator.agent import SimulatedAgent
from lorakeet_cli.simulator.clock import Clock
from lorakeet_cli.simulator.job import TENANT
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_core.adapter import AdapterSpec
from lorakeet_core.agent_state import AgentState
from lorakeet_core.block_keys import RevisionId
from lorakeet_core.catalog import AgentAddress
from lorakeet_core.errors import SetupError
from lorakeet_operator.planner.model import Snapshot, Wish
from lorakeet_operator.planner.plan import Plan, make_plan

# A real operator answers each change. A pass over every adapter is too slow to simulate so often.
PASS_SECONDS = 60.0
_MOST_FIRST_PASSES = 8


class Planning:
    def __init__(
        self,
        clock: Clock,
        scenario: Scenario,
        adapters: Sequence[str],
        agents: Mapping[str, SimulatedAgent],
        states: Mapping[AgentAddress, AgentState],
    ) -> None:
        self._clock, self._scenario, self._agents, self._states = clock, scenario, agents, states
        # By number, since a trace's names need not be Kubernetes'.
        names = {adapter: f"{TENANT}/{number}" for number, adapter in enumerate(adapters)}
        self.revisions = {a: RevisionId(name, _digest_of(name)) for a, name in names.items()}
        self._wishes = {name: _wish(name, a in scenario.pinned) for a, name in names.items()}
        self._plan, self._planned_at = Plan({}, {}, {}), 0.0
        self._used: set[str] = set()

    @property
    def pins_without_slot(self) -> int:
        placed = {revision for desired in self._plan.desired.values() for revision in desired.pin}
        return len(self._scenario.pinned) - len(placed)

    def place(self) -> None:
        """Until every adapter is ready."""
        for _ in range(_MOST_FIRST_PASSES):
            self._clock.run()
            self._make_pass()
            if not (
                unready := [s.ready for s in self._plan.statuses.values() if not s.ready.holds]
            ):
                return self._clock.run()
        raise SetupError(f"with these settings, an adapter is not ready: {unready[0].message}")

    def note_request(self, revision: RevisionId) -> None:
        """A pass changes something only when another adapter has come into demand."""
        if revision.name not in self._plan.demand:
            self._used.add(revision.name)
        if self._used and self._clock.now - self._planned_at >= PASS_SECONDS:
            self._make_pass()

    def _make_pass(self) -> None:
        now, last, settings = self._clock.now, self._plan, self._scenario.settings
        # A real operator would have seen each of these in a slot since the last pass.
        demand, self._used = last.demand | dict.fromkeys(self._used, now), set()
        snapshot = Snapshot(self._wishes, last.records, settings, self._states, demand=demand)
        self._plan, self._planned_at = make_plan(snapshot, now), now
        for address, desired in self._plan.desired.items():
            self._agents[address.name].follow(desired, _digest_of)


def _wish(name: str, is_pinned: bool) -> Wish:
    return Wish(
        AdapterSpec.model_validate({"source": {"uri": f"hf://{name}"}, "pinned": is_pinned})
    )


def _digest_of(name: str) -> str:
    return f"sha256:{sha256(name.encode()).hexdigest()}"
