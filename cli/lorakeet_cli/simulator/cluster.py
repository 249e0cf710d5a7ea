"""A router before simulated agents, and a trace played through them."""

import random
from collections.abc import Callable, Iterator
from functools import partial

from lorakeet_cli.simulator.agent import SimulatedAgent
from lorakeet_cli.simulator.clock import Clock
from lorakeet_cli.simulator.grain import coarsened
from lorakeet_cli.simulator.job import TENANT, Job
from lorakeet_cli.simulator.outcome import Outcome
from lorakeet_cli.simulator.planning import Planning
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_cli.traffic.trace import Request, Trace
from lorakeet_core.agent_state import AgentState, apply_update
from lorakeet_core.block_keys import block_keys
from lorakeet_core.catalog import AgentAddress, Routing
from lorakeet_core.wire import StateUpdate
from lorakeet_router.fleet import TICK_SECONDS
from lorakeet_router.routing.pool_view import Flight, PoolView, Work


def simulate(
    trace: Trace, scenario: Scenario, go_on: Callable[[Outcome], bool] = lambda _: True
) -> Outcome:
    """`go_on` is asked after each first token."""
    with coarsened(scenario.grain):
        return _Cluster(trace, scenario, go_on).run()


class _Cluster:
    def __init__(self, trace: Trace, scenario: Scenario, go_on: Callable[[Outcome], bool]) -> None:
        self._trace, self._scenario, self._go_on = trace, scenario, go_on
        self._clock, self._outcome = Clock(), Outcome(len(trace.requests))
        self._view = PoolView("router", random.Random(scenario.seed))
        self._routing = Routing(**scenario.settings.routing.model_dump())
        self._states: dict[AgentAddress, AgentState] = {}
        self._flights: dict[Job, Flight] = {}
        self._is_given_up, self._ticked_at = False, 0.0
        names = (f"agent-{number}" for number in range(scenario.agents))
        self._agents = {name: SimulatedAgent(name, self._clock, scenario, self) for name in names}
        self._planning = Planning(self._clock, scenario, trace.adapters, self._agents, self._states)

    def run(self) -> Outcome:
        self._planning.place()
        self._outcome.pins_without_slot = self._planning.pins_without_slot
        self._await_next(enumerate(self._trace.requests), self._clock.now)
        self._clock.run(until=lambda: self._is_given_up)
        assert self._is_given_up or not self._flights, "the simulation has left requests waiting"
        return self._outcome

    def note_update(self, agent: AgentAddress, update: StateUpdate) -> None:
        self._clock.after(self._scenario.state_delay, partial(self._apply, agent, update))

    def note_first_token(self, job: Job) -> None:
        job.first_token_at = self._clock.now
        self._view.advance(self._flights[job], 1)
        self._outcome.note_first_token(job, self._scenario.profile.overhead)
        self._is_given_up |= not self._go_on(self._outcome)

    def note_end(self, job: Job) -> None:
        self._view.land(self._flights.pop(job), self._clock.now)
        self._outcome.note_end(job, self._clock.now)

    def _apply(self, agent: AgentAddress, update: StateUpdate) -> None:
        state = self._states[agent] = apply_update(self._states.get(agent), update)
        self._view.apply(agent, state, update, self._clock.now)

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
        now, view = self._clock.now, self._view
        if now - self._ticked_at >= TICK_SECONDS:
            self._ticked_at = now
            view.tick(now)
        if revision := self._planning.revisions.get(request.adapter or ""):
            self._planning.note_request(revision)
        job = Job(number, request, revision, now)
        order = job.engine_request(self._trace.block_tokens, self._scenario.grain)
        keys = block_keys(order.root_key, order.prompt)
        work = Work(revision, TENANT, len(order.prompt), order.sampling, lambda _: keys)
        self._flights[job] = flight = view.send(work, view.open, self._routing, now)
        job.expected_hit_tokens = flight.hit_tokens
        self._agents[flight.agent.name].submit(job, order)
