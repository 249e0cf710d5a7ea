"""One simulated agent: its adapters, its engine, and its state stream."""
# MERGED An agent's adapters: the pool's own admission and RAM cache, with loads that only take time.

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from lorakeet_cli.simulator.engine import SimulatedEngine
from lorakeet_cli.simulator.fakes import MODEL_IDENTITY, TENANT, Clock, SimulatedRequest
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_core.errors import SetupError
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.common import DEVICE, AdapterLocation
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_core.protocol.load import Progress
from lorakeet_core.protocol.state_stream import (
    AgentInfo,
    Gauges,
    Resolution,
    RevisionState,
    StateUpdate,
)
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.adapters.loader import HostCache
from lorakeet_node_agent.adapters.throttle import LONG_REST
from lorakeet_node_agent.admission.queue import Admission
from lorakeet_node_agent.admission.ticket import Ticket
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.reconcile.kv_settings import ranks_of
from lorakeet_node_agent.reconcile.state_stream import keys_by_tier

# Admission looks at every waiting request at each event, so any more wait their turn outside.
MOST_WAITING = 64


class DiskTooSmall(SetupError):
    """For an agent's share of the adapters, which more agents would shrink."""


@dataclass(frozen=True)
class _Weights:
    nbytes: int
    extras_bytes: int = 0
    vocab_size: int = 0
    base_model: str | None = None


class SimulatedAdapters:
    def __init__(
        self,
        name: str,
        clock: Clock,
        scenario: Scenario,
        on_admitted: Callable[[Ticket], None],
        on_change: Callable[[], None],
    ) -> None:
        pool = scenario.pool
        self._profile = scenario.profile
        self.admission = Admission(pool.slots, pool.max_seqs, pool.idle_after)
        self._name = name
        self._clock = clock
        self._on_admitted = on_admitted
        self._on_change = on_change
        self._weights = _Weights(self._profile.adapter_bytes)
        self._ram = HostCache(scenario.adapter_ram_bytes)
        self._disk_copies = scenario.adapter_disk_bytes // self._weights.nbytes
        self._held: set[RevisionId] = set()
        self._spare: OrderedDict[RevisionId, None] = OrderedDict()
        """The other files in the store, the least recently used first."""
        self._by_digest: dict[str, RevisionId] = {}
        self._fetching: dict[RevisionId, list[Ticket]] = {}
        self._to_spread: deque[RevisionId] = deque()
        self._is_spreading = False
        self._warmed: set[RevisionId] = set()
        self._changed: dict[RevisionId, None] = {}

    def follow(self, desired: DesiredState) -> None:
        """Its own files are here at once, since they are placed before any traffic comes."""
        self._by_digest = {known.id.digest: known.id for known in desired.revisions}
        for known in desired.revisions:
            if self._name in known.holders and known.id not in self._held:
                self._held.add(known.id)
                self._remember(known.id, in_demand=False)
        if len(self._held) > self._disk_copies:
            needed = format_size(len(self._held) * self._weights.nbytes)
            raise DiskTooSmall(f"adapters.diskSize is too small: an agent's share is {needed}")
        self._warmed.update(desired.warm)
        self._changed |= dict.fromkeys((*desired.warm, *desired.pin))
        priorities = {known.id: known.priority for known in desired.revisions}
        self.admission.slots.set_policy(priorities, desired.pin)
        wanted = (known.id for known in desired.revisions if known.in_demand)
        self._to_spread = deque(each for each in wanted if not self._is_stored(each))
        if not self._is_spreading:
            self._spread()
        self._advance()

    def lease(self, ticket: Ticket) -> None:
        revision = ticket.revision
        if revision is None or self._level(revision) != "absent":
            self.admission.enqueue(ticket)
            self._advance()
            return
        if revision not in self._fetching:
            seconds = self._profile.adapter_fetch + self._profile.adapter_read
            self._clock.after(seconds, partial(self._fetched, revision))
        self._fetching.setdefault(revision, []).append(ticket)

    def leave(self, ticket: Ticket) -> None:
        self.admission.leave(ticket, self._clock.now)
        self._advance()

    def take_changes(self) -> tuple[RevisionState, ...]:
        changed = self._changed
        self._changed = {}
        pins = self.admission.slots.pins
        return tuple(
            RevisionState(
                r, level := self._level(r), level == "slot" and r in pins, r in self._warmed
            )
            for r in changed
        )

    def _advance(self) -> None:
        moves = self.admission.advance(self._clock.now)
        self._changed |= dict.fromkeys(moves.unloads.values())
        for load in moves.loads:
            seconds = self._profile.adapter_copy
            if self._ram.get(load.revision.digest) is None:
                seconds += self._profile.adapter_read
                self._remember(load.revision, in_demand=True)
            if load.revision in self._spare:
                self._spare.move_to_end(load.revision)
            self._clock.after(seconds, partial(self._loaded, load.slot, load.revision))
        for ticket, _ in moves.admitted:
            self._on_admitted(ticket)
        self._on_change()

    def _loaded(self, slot: int, revision: RevisionId) -> None:
        self.admission.slots.loaded(slot, self._clock.now)
        self._changed[revision] = None
        self._advance()

    def _fetched(self, revision: RevisionId) -> None:
        self._spare[revision] = None
        while len(self._held) + len(self._spare) > self._disk_copies:
            self._changed[self._spare.popitem(last=False)[0]] = None
        self._remember(revision, in_demand=True)
        for ticket in self._fetching.pop(revision):
            self.admission.enqueue(ticket)
        self._advance()

    def _spread(self, arrived: RevisionId | None = None) -> None:
        """One spare copy at a time, into free room, and at the pace of a busy agent."""
        has_room = len(self._held) + len(self._spare) < self._disk_copies
        if arrived and has_room and not self._is_stored(arrived):
            self._spare[arrived] = None
            self._remember(arrived, in_demand=False)
            self._on_change()
        self._is_spreading = has_room and bool(self._to_spread)
        if self._is_spreading:
            seconds = (self._profile.adapter_fetch + self._profile.adapter_read) * (1 + LONG_REST)
            self._clock.after(seconds, partial(self._spread, self._to_spread.popleft()))

    def _remember(self, revision: RevisionId, *, in_demand: bool) -> None:
        is_full = self._ram.bytes + self._weights.nbytes > self._ram.limit
        oldest = self._ram.digests()[:1] if is_full else []
        self._ram.put(revision.digest, self._weights, in_demand=in_demand)
        self._changed |= dict.fromkeys([revision, *(self._by_digest[each] for each in oldest)])

    def _is_stored(self, revision: RevisionId) -> bool:
        return revision in self._held or revision in self._spare

    def _level(self, revision: RevisionId) -> AdapterLocation:
        if self.admission.slots.is_resident(revision):
            return "slot"
        if not self._is_stored(revision):
            return "absent"
        return "ram" if revision.digest in self._ram else "disk"


class Listener(Protocol):
    def note_update(self, agent: AgentAddress, update: StateUpdate) -> None: ...

    def note_first_token(self, job: SimulatedRequest) -> None: ...

    def note_end(self, job: SimulatedRequest) -> None: ...


class SimulatedAgent:
    def __init__(self, name: str, clock: Clock, scenario: Scenario, listener: Listener) -> None:
        self.address = AgentAddress(name, DEFAULT_POOL)
        self._clock = clock
        self._scenario = scenario
        self._listener = listener
        self._sequence = itertools.count()
        self._is_update_due = False
        self._resolutions: tuple[Resolution, ...] | None = None
        self._outside: deque[tuple[SimulatedRequest, EngineRequest]] = deque()
        self._waiting: dict[Ticket, tuple[SimulatedRequest, EngineRequest]] = {}
        self._running: dict[SimulatedRequest, Ticket] = {}
        self._engine = SimulatedEngine(clock, scenario, self._take_report)
        self._adapters = SimulatedAdapters(name, clock, scenario, self._admit, self._update_soon)

    def follow(self, desired: DesiredState, digest_of: Callable[[str], str]) -> None:
        if desired.resolve:
            self._resolutions = tuple(Resolution(o.id, digest_of(o.name)) for o in desired.resolve)
        self._adapters.follow(desired)
        self._engine.kv_cache.standing.ranks = ranks_of(desired)

    def submit(self, job: SimulatedRequest, request: EngineRequest) -> None:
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

    def _take_report(self, begun: list[SimulatedRequest], ended: list[SimulatedRequest]) -> None:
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
        kv_cache = self._engine.kv_cache
        profile = self._scenario.profile
        sequence = next(self._sequence)
        changes = {DEVICE: kv_cache.device.take_changes()} | kv_cache.take_landmarks()
        came, went = (keys_by_tier(changes, cached) for cached in (True, False))
        loads = {"fetch": profile.adapter_fetch, "read": profile.adapter_read}
        gauges = Gauges(
            spare_slots=self._adapters.admission.slots.spare_count,
            rates=replace(self._engine.rates, copy=profile.adapter_copy, **loads),
            tiers=kv_cache.stats(),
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
        self._resolutions = None
        self._is_update_due = False
        self._listener.note_update(self.address, update)

    def _info(self) -> AgentInfo:
        pool = self._scenario.pool
        longest = self._scenario.longest_request
        sizes = longest, pool.max_seqs, pool.slots, pool.pin_limit
        info = AgentInfo(0, MODEL_IDENTITY, "", 0, *sizes, self.address.name, True, True)
        return replace(info, runs_short_first=True)
