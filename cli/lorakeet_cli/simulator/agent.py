"""One simulated agent, which joins its adapters to its engine and sends its state."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from lorakeet_cli.simulator.adapters import SimulatedAdapters
from lorakeet_cli.simulator.engine import SimulatedEngine
from lorakeet_cli.simulator.fakes import TENANT, VOCAB_SIZE, Clock, SimulatedRequest
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_cli.simulator.tier_io import MODEL_IDENTITY
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.load import RequestProgress
from lorakeet_core.protocol.state_stream import AgentInfo, Gauges, Resolution, StateUpdate
from lorakeet_node_agent.admission.ticket import Ticket
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.scheduler import blocks_for
from lorakeet_node_agent.reconcile.kv_settings import ranks_of
from lorakeet_node_agent.reconcile.state_stream import keys_by_tier

# Admission looks at every waiting request at each event, so any beyond this many batches are
# held back from it. Only an agent that is far overloaded has so many.
_WAITING_BATCHES = 2
_MIN_WAITING = 64


@dataclass(eq=False)
class _Ticket(Ticket):
    """A ticket whose prompt and KV are in simulated tokens, and whose reply is in real ones."""

    sent: SimulatedRequest = field(kw_only=True)
    engine_request: EngineRequest = field(kw_only=True)
    grain: int = field(kw_only=True)

    @property
    def kv_tokens(self) -> int:
        return blocks_for(len(self.prompt) + self.sent.generated // self.grain + 1) * BLOCK_TOKENS


class Listener(Protocol):
    footprints: Mapping[RevisionId, Footprint]
    gaps: Counter[float]

    def note_update(self, agent: AgentAddress, update: StateUpdate) -> None: ...

    def note_first_token(self, request: SimulatedRequest) -> None: ...

    def note_end(self, request: SimulatedRequest) -> None: ...


class SimulatedAgent:
    def __init__(self, name: str, clock: Clock, scenario: Scenario, listener: Listener) -> None:
        self.address = AgentAddress(name, DEFAULT_POOL)
        self._clock = clock
        self._scenario = scenario
        self._listener = listener
        self._sequence = itertools.count()
        self._is_update_due = False
        self._resolutions: tuple[Resolution, ...] | None = None
        self._overflow: deque[_Ticket] = deque()
        self._waiting = 0
        self._max_waiting = max(_WAITING_BATCHES * scenario.max_seqs, _MIN_WAITING)
        self._running: dict[SimulatedRequest, Ticket] = {}
        self._engine = SimulatedEngine(clock, scenario, listener.gaps, self._take_report)
        self._adapters = SimulatedAdapters(
            name, clock, scenario, self._engine, listener.footprints, self._admit, self._update_soon
        )

    def follow(self, desired: DesiredState, digest_of: Callable[[str], str]) -> None:
        if desired.resolve:
            self._resolutions = tuple(Resolution(o.id, digest_of(o.name)) for o in desired.resolve)
        self._adapters.follow(desired)
        self._engine.kv_cache.store.policy.ranks = ranks_of(desired)

    def submit(self, request: SimulatedRequest, engine_request: EngineRequest) -> None:
        prompt = engine_request.prompt
        ticket = _Ticket(
            request.revision,
            request.sent_at,
            RequestProgress(len(prompt) - request.expected_hit_tokens, engine_request.sampling),
            TENANT,
            prompt=prompt,
            root_key=engine_request.root_key,
            activation=engine_request.activation,
            sent=request,
            engine_request=engine_request,
            grain=self._scenario.grain,
        )
        self._overflow.append(ticket)
        self._enqueue_overflow()

    def _enqueue_overflow(self) -> None:
        while self._overflow and self._waiting < self._max_waiting:
            ticket = self._overflow.popleft()
            self._waiting += 1
            self._engine.expect(ticket.engine_request)
            self._adapters.lease(ticket)

    def _admit(self, ticket: Ticket, slot: int | None) -> None:
        assert isinstance(ticket, _Ticket)
        self._waiting -= 1
        self._running[ticket.sent] = ticket
        self._engine.submit(replace(ticket.engine_request, slot=slot), ticket.sent)

    def _take_report(self, begun: list[SimulatedRequest], ended: list[SimulatedRequest]) -> None:
        for request in begun:
            self._listener.note_first_token(request)
        if ended:
            for request, ticket in self._running.items():
                ticket.progress.generated = request.generated
            for request in ended:
                self._listener.note_end(request)
            self._adapters.leave([self._running.pop(request) for request in ended])
        self._enqueue_overflow()
        self._update_soon()

    def _update_soon(self) -> None:
        if not self._is_update_due:
            self._is_update_due = True
            self._clock.after(0, self._send_update)

    def _send_update(self) -> None:
        kv_cache = self._engine.kv_cache
        profile = self._scenario.profile
        sequence = next(self._sequence)
        changes = {DEVICE: kv_cache.device.take_changes()} | kv_cache.store.take_landmarks()
        added = keys_by_tier(changes, cached=True)
        dropped = keys_by_tier(changes, cached=False)
        loads = {"fetch": profile.adapter_fetch, "read": profile.adapter_read}
        available = self._adapters.admission.slots.available
        gauges = Gauges(
            spare_slots=available.slots,
            spare_bytes=available.bytes,
            rates=replace(self._engine.rates, copy=profile.adapter_copy, **loads),
            tiers={DEVICE: self._engine.device_stats} | kv_cache.store.stats(),
        )
        update = StateUpdate(
            self.address.name,
            sequence,
            gauges,
            info=None if sequence else self._info(),
            holdings=self._adapters.take_changes(),
            resolutions=self._resolutions,
            blocks=added.pop(DEVICE, ()),
            dropped_blocks=dropped.pop(DEVICE, ()),
            landmarks=added,
            dropped_landmarks=dropped,
        )
        self._resolutions = None
        self._is_update_due = False
        self._listener.note_update(self.address, update)

    def _info(self) -> AgentInfo:
        slots = self._adapters.admission.slots
        return AgentInfo(
            pid=0,
            model_identity=MODEL_IDENTITY,
            tokenizer="",
            vocab_size=VOCAB_SIZE,
            max_model_len=self._scenario.longest_request,
            max_seqs=self._scenario.max_seqs,
            slots=slots.memory.room.slots,
            max_pinned=slots.pin_room.slots,
            name=self.address.name,
            runs_short_first=True,
            adapter_room=slots.memory.room,
            pin_room=slots.pin_room,
        )
