"""An agent's adapters: the pool's own admission and RAM cache, with loads that only take time."""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lorakeet_cli.simulator.clock import Clock
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_core.block_keys import RevisionId
from lorakeet_core.errors import SetupError
from lorakeet_core.quantities import format_size
from lorakeet_core.wire import DesiredState, Holding, Level
from lorakeet_node_agent.pace import LONG_REST
from lorakeet_node_agent.pool.admission import Admission
from lorakeet_node_agent.pool.fair_order import Ticket
from lorakeet_node_agent.pool.host_cache import HostCache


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
        pool, self._profile = scenario.pool, scenario.profile
        self.admission = Admission(pool.slots, pool.max_seqs, pool.idle_after)
        self._name, self._clock = name, clock
        self._on_admitted, self._on_change = on_admitted, on_change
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

    def take_changes(self) -> tuple[Holding, ...]:
        changed, self._changed = self._changed, {}
        pins = self.admission.slots.pins
        return tuple(
            Holding(r, level := self._level(r), level == "slot" and r in pins, r in self._warmed)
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

    def _level(self, revision: RevisionId) -> Level:
        if self.admission.slots.is_resident(revision):
            return "slot"
        if not self._is_stored(revision):
            return "absent"
        return "ram" if revision.digest in self._ram else "disk"
