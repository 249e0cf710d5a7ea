"""Plays a trace through the real routing and planning code, over simulated agents."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from typing import Any

from lorakeet_cli.simulator.agent import SimulatedAgent
from lorakeet_cli.simulator.fakes import TENANT, Clock, SimulatedRequest
from lorakeet_cli.simulator.scenario import Scenario, coarsened
from lorakeet_cli.traffic.traces import Request, Trace
from lorakeet_cli.traffic.workloads import percentiles, percentiles_of_counts
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.protocol.adapter import AdapterSpec
from lorakeet_core.protocol.agent_state import AgentState, apply_update
from lorakeet_core.protocol.block_keys import RevisionId, block_keys
from lorakeet_core.protocol.catalog import AgentAddress, Routing
from lorakeet_core.protocol.common import TIERS
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.state_stream import StateUpdate
from lorakeet_core.quantities import format_size
from lorakeet_operator.planner.model import DesiredAdapter, Snapshot
from lorakeet_operator.planner.plan import Plan, make_plan
from lorakeet_router.fleet.fleet import TICK_SECONDS
from lorakeet_router.routing.pool import InFlight, PoolView, Work

# A real operator answers each change. A pass over every adapter is too slow to simulate so often.
PASS_SECONDS = 60.0
_MAX_FIRST_PASSES = 8


@dataclass
class Outcome:
    requests: int
    too_long: int = 0
    pins_without_slot: int = 0
    prompt_tokens: int = 0
    hit_tokens: Counter[str] = field(default_factory=Counter)
    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    """These are the mean gaps between tokens, one for each reply."""
    token_gaps: Counter[float] = field(default_factory=Counter)
    """This counts the tokens by how long each came after the one before."""

    def note_first_token(self, sent: SimulatedRequest, overhead: float) -> None:
        self.first_tokens.append(sent.first_token_at - sent.sent_at + overhead)
        self.prompt_tokens += sent.request.input_length
        self.hit_tokens.update(sent.hit_tokens)

    def note_end(self, sent: SimulatedRequest, now: float) -> None:
        if sent.generated > 1:
            self.gaps.append((now - sent.first_token_at) / (sent.generated - 1))

    def as_json(self) -> dict[str, Any]:
        tokens = self.prompt_tokens or 1
        return {
            "requests": self.requests,
            "tooLong": self.too_long,
            "pinsWithoutSlot": self.pins_without_slot,
            "hitRate": self.hit_tokens.total() / tokens,
            "hitRateByTier": {tier: self.hit_tokens[tier] / tokens for tier in TIERS},
            "ttft": percentiles(self.first_tokens),
            "tbt": percentiles_of_counts(self.token_gaps),
            "tpot": percentiles(self.gaps),
        }


class SimulatedOperator:
    def __init__(
        self,
        clock: Clock,
        scenario: Scenario,
        revisions: Mapping[str, RevisionId],
        agents: Mapping[str, SimulatedAgent],
        states: Mapping[AgentAddress, AgentState],
    ) -> None:
        self._clock = clock
        self._scenario = scenario
        self._agents = agents
        self._states = states
        self._adapters = {
            revision.name: _adapter(revision.name, adapter in scenario.pinned)
            for adapter, revision in revisions.items()
        }
        self._plan = Plan({}, {}, {})
        self._planned_at = 0.0
        self._used: set[str] = set()

    @property
    def pins_without_slot(self) -> int:
        placed = {revision for desired in self._plan.desired.values() for revision in desired.pin}
        return len(self._scenario.pinned) - len(placed)

    def place(self) -> None:
        """Make passes of the planner until every adapter is ready."""
        for _ in range(_MAX_FIRST_PASSES):
            self._clock.run()
            self._make_pass()
            unready = [s.ready for s in self._plan.statuses.values() if not s.ready.holds]
            if not unready:
                return self._clock.run()
        raise SetupError(f"with these settings, an adapter is not ready: {unready[0].message}")

    def note_request(self, revision: RevisionId) -> None:
        """Plan again if a pass is due and another adapter has come into demand."""
        if revision.name not in self._plan.demand:
            self._used.add(revision.name)
        if self._used and self._clock.now - self._planned_at >= PASS_SECONDS:
            self._make_pass()

    def _make_pass(self) -> None:
        now = self._clock.now
        last = self._plan
        settings = self._scenario.settings
        # A real operator would have seen each of these in a slot since the last pass.
        demand = last.demand | dict.fromkeys(self._used, now)
        self._used = set()
        snapshot = Snapshot(self._adapters, last.records, settings, self._states, demand=demand)
        self._plan = make_plan(snapshot, now)
        self._planned_at = now
        for address, desired in self._plan.desired.items():
            self._agents[address.name].follow(desired, _digest_of)


def _adapter(name: str, is_pinned: bool) -> DesiredAdapter:
    return DesiredAdapter(
        AdapterSpec.model_validate({"source": {"uri": f"hf://{name}"}, "pinned": is_pinned})
    )


def _digest_of(name: str) -> str:
    return f"sha256:{sha256(name.encode()).hexdigest()}"


def _revisions_of(trace: Trace) -> dict[str, RevisionId]:
    """Number the adapters, since a trace's names need not be valid in Kubernetes."""
    names = {adapter: f"{TENANT}/{number}" for number, adapter in enumerate(trace.adapters)}
    return {adapter: RevisionId(name, _digest_of(name)) for adapter, name in names.items()}


def _footprint_of(adapter: str, trace: Trace, scenario: Scenario) -> Footprint:
    """Return what an adapter takes, unless the agents would refuse it."""
    max_rank = scenario.pool.max_rank
    rank = trace.ranks.get(adapter) or min(scenario.profile.adapter_rank, max_rank)
    if rank > max_rank:
        raise SetupError(f"{quoted(adapter)} has rank {rank}, and maxRank is {max_rank}")
    size = scenario.profile.bytes_at(rank)
    if size > (room := scenario.memory.adapters.room.bytes):
        raise SetupError(
            f"{quoted(adapter)} takes {format_size(size)}, and an agent has {format_size(room)} "
            "for adapters: raise adapters.deviceSize"
        )
    return Footprint.of_adapter(size)


def simulate(
    trace: Trace, scenario: Scenario, go_on: Callable[[Outcome], bool] = lambda _: True
) -> Outcome:
    """Play the trace, but stop early if `go_on` returns False after a first token."""
    with coarsened(scenario.grain):
        return _Cluster(trace, scenario, go_on).run()


class _Cluster:
    def __init__(self, trace: Trace, scenario: Scenario, go_on: Callable[[Outcome], bool]) -> None:
        self._trace = trace
        self._scenario = scenario
        self._go_on = go_on
        self._clock = Clock()
        self._outcome = Outcome(len(trace.requests))
        self._view = PoolView("router", random.Random(scenario.seed))
        self._routing = Routing(**scenario.settings.routing.model_dump())
        self._states: dict[AgentAddress, AgentState] = {}
        self._in_flight: dict[SimulatedRequest, InFlight] = {}
        self._is_stopped = False
        self._ticked_at = 0.0
        self._revisions = _revisions_of(trace)
        self.footprints: Mapping[RevisionId, Footprint] = {
            revision: _footprint_of(adapter, trace, scenario)
            for adapter, revision in self._revisions.items()
        }
        self.gaps = self._outcome.token_gaps
        names = (f"agent-{number}" for number in range(scenario.agents))
        self._agents = {name: SimulatedAgent(name, self._clock, scenario, self) for name in names}
        self._operator = SimulatedOperator(
            self._clock, scenario, self._revisions, self._agents, self._states
        )

    def run(self) -> Outcome:
        self._operator.place()
        self._outcome.pins_without_slot = self._operator.pins_without_slot
        self._await_next(enumerate(self._trace.requests), self._clock.now)
        self._clock.run(until=lambda: self._is_stopped)
        if self._in_flight and not self._is_stopped:
            self._refuse_unloadable()
        return self._outcome

    def note_update(self, agent: AgentAddress, update: StateUpdate) -> None:
        self._clock.after(self._scenario.state_delay, partial(self._apply, agent, update))

    def note_first_token(self, sent: SimulatedRequest) -> None:
        sent.first_token_at = self._clock.now
        self._view.advance(self._in_flight[sent], 1)
        self._outcome.note_first_token(sent, self._scenario.profile.overhead)
        self._is_stopped |= not self._go_on(self._outcome)

    def note_end(self, sent: SimulatedRequest) -> None:
        self._view.release(self._in_flight.pop(sent), self._clock.now)
        self._outcome.note_end(sent, self._clock.now)

    def _refuse_unloadable(self) -> None:
        """Name an adapter whose requests were left waiting, which only its size can cause."""
        sent = max(self._in_flight, key=lambda each: each.adapter_bytes)
        assert self._scenario.pinned, "the simulation has left requests waiting"
        raise SetupError(
            f"{quoted(sent.request.adapter or '')} does not fit beside the pinned adapters: "
            "pin fewer, or raise adapters.deviceSize"
        )

    def _apply(self, agent: AgentAddress, update: StateUpdate) -> None:
        self._states[agent] = apply_update(self._states.get(agent), update)
        self._view.apply(agent, self._states[agent], update, self._clock.now)

    def _await_next(self, requests: Iterator[tuple[int, Request]], start: float) -> None:
        def arrive(number: int, request: Request) -> None:
            self._route(number, request)
            self._await_next(requests, start)

        if following := next(requests, None):
            self._clock.at(start + following[1].at, partial(arrive, *following))

    def _route(self, number: int, request: Request) -> None:
        if request.input_length + request.output_length > self._scenario.longest_request:
            self._outcome.too_long += 1
            return
        now = self._clock.now
        view = self._view
        if now - self._ticked_at >= TICK_SECONDS:
            self._ticked_at = now
            view.tick(now)
        if revision := self._revisions.get(request.adapter or ""):
            self._operator.note_request(revision)
        size = self.footprints[revision].bytes if revision else 0
        sent = SimulatedRequest(number, request, revision, size, now)
        engine_request = sent.engine_request(self._trace.block_tokens, self._scenario.grain)
        keys = block_keys(engine_request.root_key, engine_request.prompt, engine_request.activation)
        work = Work(
            revision, TENANT, len(engine_request.prompt), engine_request.sampling, lambda _: keys
        )
        in_flight = view.assign(work, view.open, self._routing, now)
        self._in_flight[sent] = in_flight
        sent.expected_hit_tokens = in_flight.hit_tokens
        self._agents[in_flight.agent.name].submit(sent, engine_request)
