"""One simulated agent's adapters: on its disk, in its RAM and on its device."""

from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from lorakeet_cli.simulator.engine import SimulatedEngine
from lorakeet_cli.simulator.fakes import VOCAB_SIZE, Clock
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.common import AdapterLocation
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.state_stream import RevisionState
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.adapters.host_cache import HostCache
from lorakeet_node_agent.adapters.throttle import LONG_REST
from lorakeet_node_agent.admission.queue import Admission
from lorakeet_node_agent.admission.slot_table import SlotLoad
from lorakeet_node_agent.admission.ticket import Ticket

# Replies grow and requests become overdue with no event, so an agent makes a pass this often.
_PASS_SECONDS = 0.25


class DiskTooSmall(SetupError):
    """An agent's share of the adapters does not fit on its disk. More agents would shrink it."""


@dataclass(frozen=True)
class _Weights:
    nbytes: int
    footprint: Footprint
    invocation: tuple[int, ...] = ()
    vocab_size: int = VOCAB_SIZE
    base_model: str | None = None
    has_no_effect: bool = False


@dataclass(eq=False)
class SimulatedAdapters:
    """An agent's adapters: the real admission and RAM cache, with loads that only take time."""

    name: str
    clock: Clock
    scenario: Scenario
    engine: SimulatedEngine
    footprints: Mapping[RevisionId, Footprint]
    on_admitted: Callable[[Ticket, int | None], None]
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        pool = self.scenario.pool
        self._profile = self.scenario.profile
        memory = self.scenario.memory.adapters
        self.admission = Admission(
            memory,
            self.scenario.max_seqs,
            pool.idle_after,
            self.scenario.device_blocks * BLOCK_TOKENS,
            self.footprints.__getitem__,
            memory.pin_room(pool.max_pinned, counts_slots=bool(pool.fixed_slots)),
        )
        self._is_pass_due = False
        self._ram = HostCache(self.scenario.adapter_ram_bytes)
        self._disk_free = self.scenario.adapter_disk_bytes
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
                if known.id in self._spare:
                    del self._spare[known.id]
                else:
                    self._disk_free -= self.footprints[known.id].bytes
                self._held.add(known.id)
                self._cache_in_ram(known.id, in_demand=False)
        self._trim_disk()
        if self._disk_free < 0:
            needed = format_size(self.scenario.adapter_disk_bytes - self._disk_free)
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
            self.clock.after(self._fetch_seconds(revision), partial(self._fetched, revision))
        self._fetching.setdefault(revision, []).append(ticket)

    def leave(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            self.admission.leave(ticket, self.clock.now)
        self._advance()

    def take_changes(self) -> tuple[RevisionState, ...]:
        states = tuple(map(self._state_of, self._changed))
        self._changed = {}
        return states

    def _state_of(self, revision: RevisionId) -> RevisionState:
        location = self._location(revision)
        is_pinned = location == "slot" and revision in self.admission.slots.pins
        state = RevisionState(revision, location, is_pinned, revision in self._warmed)
        if location == "absent":
            return state
        # An agent that has read the files knows both, and the planner pins nothing until then.
        return replace(state, vocab_size=VOCAB_SIZE, footprint=self.footprints[revision])

    def _advance(self) -> None:
        moves = self.admission.advance(self.clock.now)
        self._changed |= dict.fromkeys(moves.unloads.values())
        copies = [self._prepare(load) for load in moves.loads]
        if not self.scenario.memory.is_shared:
            for copy in copies:
                copy()
        elif moves.loads or moves.unloads:
            self.engine.lend(self.admission.slots.used.bytes, copies)
        for ticket, slot in moves.admitted:
            self.on_admitted(ticket, slot)
        # With nothing running, only a load can end a wait, and that makes a pass of its own.
        if self.admission.running and self.admission.needs_timed_passes and not self._is_pass_due:
            self._is_pass_due = True
            self.clock.after(_PASS_SECONDS, self._pass_again)
        self.on_change()

    def _pass_again(self) -> None:
        self._is_pass_due = False
        self._advance()

    def _prepare(self, load: SlotLoad) -> Callable[[], None]:
        """Start to read the adapter if need be. Return what starts its copy, once it has room."""
        revision = load.revision
        read_at = self.clock.now
        if self._ram.get(revision.digest) is None:
            read_at += self._profile.adapter_read * self._scale(revision)
            self._cache_in_ram(revision, in_demand=True)
        if revision in self._spare:
            self._spare.move_to_end(revision)

        def copy() -> None:
            seconds = self._profile.adapter_copy * self._scale(revision)
            end = max(read_at, self.clock.now) + seconds
            self.clock.at(end, partial(self._loaded, load.slot, revision))

        return copy

    def _loaded(self, slot: int, revision: RevisionId) -> None:
        self.admission.slots.loaded(slot, self.clock.now)
        self._changed[revision] = None
        self._advance()

    def _fetched(self, revision: RevisionId) -> None:
        self._store(revision)
        self._cache_in_ram(revision, in_demand=True)
        for ticket in self._fetching.pop(revision):
            self.admission.enqueue(ticket)
        self._advance()

    def _prefetch(self, arrived: RevisionId | None = None) -> None:
        """Fetch one spare copy at a time, into free room, at the pace of a busy agent."""
        if arrived and self._fits_on_disk(arrived) and not self._is_stored(arrived):
            self._store(arrived)
            self._cache_in_ram(arrived, in_demand=False)
            self.on_change()
        self._is_prefetching = bool(self._to_prefetch) and self._fits_on_disk(self._to_prefetch[0])
        if self._is_prefetching:
            following = self._to_prefetch.popleft()
            seconds = self._fetch_seconds(following) * (1 + LONG_REST)
            self.clock.after(seconds, partial(self._prefetch, following))

    def _store(self, revision: RevisionId) -> None:
        if not self._is_stored(revision):
            self._spare[revision] = None
            self._disk_free -= self.footprints[revision].bytes
            self._trim_disk()

    def _trim_disk(self) -> None:
        while self._disk_free < 0 and self._spare:
            oldest, _ = self._spare.popitem(last=False)
            self._disk_free += self.footprints[oldest].bytes
            self._changed[oldest] = None

    def _fits_on_disk(self, revision: RevisionId) -> bool:
        return self.footprints[revision].bytes <= self._disk_free

    def _cache_in_ram(self, revision: RevisionId, *, in_demand: bool) -> None:
        footprint = self.footprints[revision]
        is_full = self._ram.bytes + footprint.bytes > self._ram.limit
        oldest_first = self._ram.digests() if is_full else []
        self._ram.put(revision.digest, _Weights(footprint.bytes, footprint), in_demand=in_demand)
        evicted = takewhile(lambda digest: digest not in self._ram, oldest_first)
        self._changed |= dict.fromkeys([revision, *(self._by_digest[each] for each in evicted)])

    def _fetch_seconds(self, revision: RevisionId) -> float:
        return (self._profile.adapter_fetch + self._profile.adapter_read) * self._scale(revision)

    def _scale(self, revision: RevisionId) -> float:
        """Compare its size with that of the adapter whose times the profile has."""
        return self.footprints[revision].bytes / self._profile.adapter_bytes

    def _is_stored(self, revision: RevisionId) -> bool:
        return revision in self._held or revision in self._spare

    def _location(self, revision: RevisionId) -> AdapterLocation:
        if self.admission.slots.is_resident(revision):
            return "slot"
        if not self._is_stored(revision):
            return "absent"
        return "ram" if revision.digest in self._ram else "disk"
