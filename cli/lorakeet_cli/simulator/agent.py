"""One simulated agent: its adapters, its engine, and its state stream."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from lorakeet_cli.simulator.engine import SimulatedEngine
from lorakeet_cli.simulator.fakes import TENANT, Clock, SimulatedRequest
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_cli.simulator.tier_io import MODEL_IDENTITY
from lorakeet_core.errors import SetupError
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.common import DEVICE, AdapterLocation
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_core.protocol.load import RequestProgress
from lorakeet_core.protocol.state_stream import (
    AgentInfo,
    Gauges,
    Resolution,
    RevisionState,
    StateUpdate,
)
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.adapters.host_cache import HostCache
from lorakeet_node_agent.adapters.throttle import LONG_REST
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory
from lorakeet_node_agent.admission.queue import Admission
from lorakeet_node_agent.admission.ticket import Ticket
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.reconcile.kv_settings import ranks_of
from lorakeet_node_agent.reconcile.state_stream import keys_by_tier

# Admission looks at every waiting request at each event, so any more are held back from it.
MAX_WAITING = 64


class DiskTooSmall(SetupError):
    """An agent's share of the adapters does not fit on its disk. More agents would shrink it."""


@dataclass(frozen=True)
class _Weights:
    nbytes: int
    footprint: Footprint = ONE_SLOT
    invocation: tuple[int, ...] = ()
    vocab_size: int = 0
    base_model: str | None = None


@dataclass(eq=False)
class SimulatedAdapters:
    """An agent's adapters: the real admission and RAM cache, with loads that only take time."""

    name: str
    clock: Clock
    scenario: Scenario
    on_admitted: Callable[[Ticket], None]
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        pool = self.scenario.pool
        self._profile = self.scenario.profile
        self.admission = Admission(
            AdapterMemory.of_slots(pool.fixed_slots or 8),
            pool.fixed_max_seqs or 32,
            pool.idle_after,
        )
        self._weights = _Weights(self._profile.adapter_bytes)
        self._ram = HostCache(self.scenario.adapter_ram_bytes)
        self._disk_copies = self.scenario.adapter_disk_bytes // self._weights.nbytes
        self._held: set[RevisionId] = set()
        self._spare: OrderedDict[RevisionId, None] = OrderedDict()
        """These are the store's other files, the least recently used first."""
        self._by_digest: dict[str, RevisionId] = {}
        self._fetching: dict[RevisionId, list[Ticket]] = {}
        self._to_prefetch: deque[RevisionId] = deque()
        self._is_prefetching = False
        self._warmed: set[RevisionId] = set()
        self._changed: dict[RevisionId, None] = {}

    def follow(self, desired: DesiredState) -> None:
        """Take a desired state. The agent's own files arrive at once, before any traffic."""
        self._by_digest = {known.id.digest: known.id for known in desired.revisions}
        for known in desired.revisions:
            if self.name in known.holders and known.id not in self._held:
                self._held.add(known.id)
                self._cache_in_ram(known.id, in_demand=False)
        if len(self._held) > self._disk_copies:
            needed = format_size(len(self._held) * self._weights.nbytes)
            raise DiskTooSmall(f"adapters.diskSize is too small: an agent's share is {needed}")
        self._warmed.update(desired.warm)
        self._changed |= dict.fromkeys((*desired.warm, *desired.pin))
        priorities = {known.id: known.priority for known in desired.revisions}
        self.admission.slots.set_policy(priorities, desired.pin)
        wanted = (known.id for known in desired.revisions if known.in_demand)
        self._to_prefetch = deque(each for each in wanted if not self._is_stored(each))
        if not self._is_prefetching:
            self._prefetch()
        self._advance()

    def lease(self, ticket: Ticket) -> None:
        revision = ticket.revision
        if revision is None or self._location(revision) != "absent":
            self.admission.enqueue(ticket)
            self._advance()
            return
        if revision not in self._fetching:
            seconds = self._profile.adapter_fetch + self._profile.adapter_read
            self.clock.after(seconds, partial(self._fetched, revision))
        self._fetching.setdefault(revision, []).append(ticket)

    def leave(self, ticket: Ticket) -> None:
        self.admission.leave(ticket, self.clock.now)
        self._advance()

    def take_changes(self) -> tuple[RevisionState, ...]:
        states = []
        for revision in self._changed:
            location = self._location(revision)
            is_pinned = location == "slot" and revision in self.admission.slots.pins
            states.append(RevisionState(revision, location, is_pinned, revision in self._warmed))
        self._changed = {}
        return tuple(states)

    def _advance(self) -> None:
        moves = self.admission.advance(self.clock.now)
        self._changed |= dict.fromkeys(moves.unloads.values())
        for load in moves.loads:
            seconds = self._profile.adapter_copy
            if self._ram.get(load.revision.digest) is None:
                seconds += self._profile.adapter_read
                self._cache_in_ram(load.revision, in_demand=True)
            if load.revision in self._spare:
                self._spare.move_to_end(load.revision)
            self.clock.after(seconds, partial(self._loaded, load.slot, load.revision))
        for ticket, _ in moves.admitted:
            self.on_admitted(ticket)
        self.on_change()

    def _loaded(self, slot: int, revision: RevisionId) -> None:
        self.admission.slots.loaded(slot, self.clock.now)
        self._changed[revision] = None
        self._advance()

    def _fetched(self, revision: RevisionId) -> None:
        self._spare[revision] = None
        while len(self._held) + len(self._spare) > self._disk_copies:
            self._changed[self._spare.popitem(last=False)[0]] = None
        self._cache_in_ram(revision, in_demand=True)
        for ticket in self._fetching.pop(revision):
            self.admission.enqueue(ticket)
        self._advance()

    def _prefetch(self, arrived: RevisionId | None = None) -> None:
        """Fetch one spare copy at a time, into free room, at the pace of a busy agent."""
        has_room = len(self._held) + len(self._spare) < self._disk_copies
        if arrived and has_room and not self._is_stored(arrived):
            self._spare[arrived] = None
            self._cache_in_ram(arrived, in_demand=False)
            self.on_change()
        self._is_prefetching = has_room and bool(self._to_prefetch)
        if self._is_prefetching:
            seconds = (self._profile.adapter_fetch + self._profile.adapter_read) * (1 + LONG_REST)
            self.clock.after(seconds, partial(self._prefetch, self._to_prefetch.popleft()))

    def _cache_in_ram(self, revision: RevisionId, *, in_demand: bool) -> None:
        is_full = self._ram.bytes + self._weights.nbytes > self._ram.limit
        oldest = self._ram.digests()[:1] if is_full else []
        self._ram.put(revision.digest, self._weights, in_demand=in_demand)
        self._changed |= dict.fromkeys([revision, *(self._by_digest[each] for each in oldest)])

    def _is_stored(self, revision: RevisionId) -> bool:
        return revision in self._held or revision in self._spare

    def _location(self, revision: RevisionId) -> AdapterLocation:
        if self.admission.slots.is_resident(revision):
            return "slot"
        if not self._is_stored(revision):
            return "absent"
        return "ram" if revision.digest in self._ram else "disk"


class Listener(Protocol):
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
        self._overflow: deque[tuple[SimulatedRequest, EngineRequest]] = deque()
        self._waiting: dict[Ticket, tuple[SimulatedRequest, EngineRequest]] = {}
        self._running: dict[SimulatedRequest, Ticket] = {}
        self._engine = SimulatedEngine(clock, scenario, self._take_report)
        self._adapters = SimulatedAdapters(name, clock, scenario, self._admit, self._update_soon)

    def follow(self, desired: DesiredState, digest_of: Callable[[str], str]) -> None:
        if desired.resolve:
            self._resolutions = tuple(Resolution(o.id, digest_of(o.name)) for o in desired.resolve)
        self._adapters.follow(desired)
        self._engine.kv_cache.store.policy.ranks = ranks_of(desired)

    def submit(self, request: SimulatedRequest, engine_request: EngineRequest) -> None:
        self._overflow.append((request, engine_request))
        self._enqueue_overflow()

    def _enqueue_overflow(self) -> None:
        while self._overflow and len(self._waiting) < MAX_WAITING:
            request, engine_request = self._overflow.popleft()
            progress = RequestProgress(
                len(engine_request.prompt) - request.expected_hit_tokens, engine_request.sampling
            )
            ticket = Ticket(request.revision, request.sent_at, progress, TENANT)
            self._waiting[ticket] = request, engine_request
            self._engine.expect(engine_request)
            self._adapters.lease(ticket)

    def _admit(self, ticket: Ticket) -> None:
        request, engine_request = self._waiting.pop(ticket)
        self._running[request] = ticket
        self._engine.submit(engine_request, request)

    def _take_report(self, begun: list[SimulatedRequest], ended: list[SimulatedRequest]) -> None:
        for request in begun:
            self._listener.note_first_token(request)
        if ended:
            for request, ticket in self._running.items():
                ticket.progress.generated = request.generated
            for request in ended:
                self._listener.note_end(request)
                self._adapters.leave(self._running.pop(request))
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
        gauges = Gauges(
            spare_slots=self._adapters.admission.slots.available.slots,
            rates=replace(self._engine.rates, copy=profile.adapter_copy, **loads),
            tiers=kv_cache.store.stats(),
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
        pool = self._scenario.pool
        longest = self._scenario.longest_request
        slots = pool.fixed_slots or 8
        sizes = (
            longest,
            pool.fixed_max_seqs or 32,
            slots,
            slots // 2 if pool.max_pinned is None else pool.max_pinned,
        )
        return AgentInfo(0, MODEL_IDENTITY, "", 0, *sizes, self.address.name, runs_short_first=True)
