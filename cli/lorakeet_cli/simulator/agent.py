"""One simulated agent: its adapters, its engine, and its state stream."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from lorakeet_cli.simulator.adapters import SimulatedAdapters
from lorakeet_cli.simulator.clock import Clock
from lorakeet_cli.simulator.engine import SimulatedEngine
from lorakeet_cli.simulator.job import MODEL_IDENTITY, TENANT, Job
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_core.catalog import AgentAddress
from lorakeet_core.load import Progress
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.wire import DEVICE, AgentInfo, DesiredState, Gauges, Resolution, StateUpdate
from lorakeet_node_agent.cache_policy import ranks_of
from lorakeet_node_agent.engine.interface import EngineRequest
from lorakeet_node_agent.pool.fair_order import Ticket
from lorakeet_node_agent.state_feed import keys_by_tier

# Admission looks at every waiting request at each event, so any more wait their turn outside.
MOST_WAITING = 64


class Listener(Protocol):
    def note_update(self, agent: AgentAddress, update: StateUpdate) -> None: ...

    def note_first_token(self, job: Job) -> None: ...

    def note_end(self, job: Job) -> None: ...


class SimulatedAgent:
    def __init__(self, name: str, clock: Clock, scenario: Scenario, listener: Listener) -> None:
        self.address = AgentAddress(name, DEFAULT_POOL)
        self._clock, self._scenario, self._listener = clock, scenario, listener
        self._sequence, self._is_update_due = itertools.count(), False
        self._resolutions: tuple[Resolution, ...] | None = None
        self._outside: deque[tuple[Job, EngineRequest]] = deque()
        self._waiting: dict[Ticket, tuple[Job, EngineRequest]] = {}
        self._running: dict[Job, Ticket] = {}
        self._engine = SimulatedEngine(clock, scenario, self._take_report)
        self._adapters = SimulatedAdapters(name, clock, scenario, self._admit, self._update_soon)

    def follow(self, desired: DesiredState, digest_of: Callable[[str], str]) -> None:
        if desired.resolve:
            self._resolutions = tuple(Resolution(o.id, digest_of(o.name)) for o in desired.resolve)
        self._adapters.follow(desired)
        self._engine.cascade.standing.ranks = ranks_of(desired)

    def submit(self, job: Job, request: EngineRequest) -> None:
        self._outside.append((job, request))
        self._let_in()

    def _let_in(self) -> None:
        while self._outside and len(self._waiting) < MOST_WAITING:
            job, request = self._outside.popleft()
            progress = Progress(len(request.prompt) - job.expected_hit_tokens, request.sampling)
            ticket = Ticket(job.revision, job.sent_at, progress, TENANT)
            self._waiting[ticket] = job, request
            self._engine.expect(request)
            self._adapters.lease(ticket)

    def _admit(self, ticket: Ticket) -> None:
        job, request = self._waiting.pop(ticket)
        self._running[job] = ticket
        self._engine.submit(request, job)

    def _take_report(self, begun: list[Job], ended: list[Job]) -> None:
        for job in begun:
            self._listener.note_first_token(job)
        if ended:
            for job, ticket in self._running.items():
                ticket.progress.generated = job.generated
            for job in ended:
                self._listener.note_end(job)
                self._adapters.leave(self._running.pop(job))
            self._let_in()
        self._update_soon()

    def _update_soon(self) -> None:
        if not self._is_update_due:
            self._is_update_due = True
            self._clock.after(0, self._send_update)

    def _send_update(self) -> None:
        cascade, profile, sequence = (
            self._engine.cascade,
            self._scenario.profile,
            next(self._sequence),
        )
        changes = {DEVICE: cascade.device.take_changes()} | cascade.take_landmarks()
        came, went = (keys_by_tier(changes, cached) for cached in (True, False))
        loads = {"fetch": profile.adapter_fetch, "read": profile.adapter_read}
        gauges = Gauges(
            spare_slots=self._adapters.admission.slots.spare_count,
            rates=replace(self._engine.rates, copy=profile.adapter_copy, **loads),
            tiers=cascade.stats(),
        )
        update = StateUpdate(
            self.address.name,
            sequence,
            gauges,
            info=None if sequence else self._info(),
            holdings=self._adapters.take_changes(),
            resolutions=self._resolutions,
            blocks=came.pop(DEVICE, ()),
            dropped_blocks=went.pop(DEVICE, ()),
            landmarks=came,
            dropped_landmarks=went,
        )
        self._resolutions, self._is_update_due = None, False
        self._listener.note_update(self.address, update)

    def _info(self) -> AgentInfo:
        pool, longest = self._scenario.pool, self._scenario.longest_request
        sizes = longest, pool.max_seqs, pool.slots, pool.pin_limit
        info = AgentInfo(0, MODEL_IDENTITY, "", 0, *sizes, self.address.name, True, True)
        return replace(info, runs_short_first=True)
