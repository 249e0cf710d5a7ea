"""Which adapter is in which slot, and which ones are evicted to make room for the next."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import Footprint, fitting
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory
from lorakeet_node_agent.admission.ticket import Ticket

FootprintOf = Callable[[RevisionId], Footprint]


@dataclass(eq=False)
class Slot:
    """One adapter's stay on the device, from the start of its load until it is evicted."""

    index: int
    revision: RevisionId
    footprint: Footprint
    priority: float
    """The priority of a retired revision is minus infinity."""
    is_protected: bool
    loading: bool = True
    loaded_at: float = math.inf
    last_used: float = 0.0
    last_owner: str = ""
    users: set[Ticket] = field(default_factory=set)

    @cached_property
    def namespace(self) -> str:
        return namespace_of(self.revision.name)

    @property
    def is_unused(self) -> bool:
        """Say whether no request has run on its adapter since it was loaded."""
        return not self.users and self.last_used == self.loaded_at


@dataclass(frozen=True)
class SlotLoad:
    slot: int
    revision: RevisionId
    evicted: tuple[RevisionId, ...]


@dataclass
class Moves:
    """What one pass over the queue has decided, for the caller to carry out."""

    unloads: dict[int, RevisionId] = field(default_factory=dict)
    """The unloads are keyed by slot, and must be done before the loads."""
    loads: list[SlotLoad] = field(default_factory=list)
    admitted: list[tuple[Ticket, int | None]] = field(default_factory=list)
    paused: list[Ticket] = field(default_factory=list)
    """Each of these has lost its place in the batch, and keeps its slot until it leaves."""


class SlotGroup:
    """A set of slots, in the order in which they joined, with their total footprint."""

    def __init__(self) -> None:
        self.footprint = Footprint()
        self._slots: dict[Slot, None] = {}

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, slot: object) -> bool:
        return slot in self._slots

    def among(self, slots: Set[Slot]) -> Set[Slot]:
        return self._slots.keys() & slots

    def set(self, slot: Slot, *, is_member: bool) -> None:
        if is_member and slot not in self._slots:
            self._slots[slot] = None
            self.footprint = self.footprint.plus(slot.footprint)
        elif not is_member and slot in self._slots:
            del self._slots[slot]
            self.footprint = self.footprint.minus(slot.footprint)


class SlotTable:
    """Thousands of adapters may be idle, so only an eviction or a new policy looks at them all."""

    def __init__(
        self,
        memory: AdapterMemory,
        pin_room: Footprint,
        idle_after: float,
        footprint_of: FootprintOf,
    ) -> None:
        self.memory = memory
        self.pin_room = pin_room
        self.footprint_of = footprint_of
        self.priorities: Mapping[RevisionId, int] = {}
        self.pins: dict[RevisionId, None] = {}
        self.protected: dict[RevisionId, None] = {}
        """These are never evicted: the pins, then the warmed revisions that will take one over."""
        self.unpinned_room = memory.room
        self.evictions = 0
        # Each slot is in one of these three.
        self.pinned = SlotGroup()
        self.busy = SlotGroup()
        self.spare = SlotGroup()
        self.used = Footprint()
        self._slots: dict[int, Slot] = {}
        self._slot_of: dict[RevisionId, Slot] = {}
        self._bytes_by_namespace: Counter[str] = Counter()
        self._retired: list[Slot] = []
        self._free_indices = list(range(memory.room.slots))
        self._idle_after = idle_after

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots.values())

    def __getitem__(self, index: int) -> Slot:
        return self._slots[index]

    def set_policy(
        self,
        priorities: Mapping[RevisionId, int],
        pins: Iterable[RevisionId],
        warmed: Iterable[RevisionId] = (),
    ) -> None:
        """Set what stays. A revision with no priority is retired, and leaves once it is unused.

        Warmed revisions keep their slots until they are pinned, but never the last unpinned room.
        """
        self.pins = self._fitting(pins, self.pin_room)
        protected = self._fitting([*self.pins, *warmed], self.memory.protected_room(self.pin_room))
        if priorities is self.priorities and list(protected) == list(self.protected):
            return
        changed: Iterable[Slot] = self
        if priorities is self.priorities:
            changed = filter(None, map(self.find, sorted(set(protected) ^ set(self.protected))))
        self.priorities = priorities
        self.protected = protected
        taken = Footprint.total(map(self.footprint_of, protected))
        self.unpinned_room = self.memory.room.minus(taken)
        for slot in changed:
            slot.priority = priorities.get(slot.revision, -math.inf)
            slot.is_protected = slot.revision in protected
            self._regroup(slot)
        self._retired = [slot for slot in self if slot.priority == -math.inf]

    def find(self, revision: RevisionId | None) -> Slot | None:
        return self._slot_of.get(revision) if revision else None

    def lacks_slot(self, ticket: Ticket) -> bool:
        return ticket.revision is not None and ticket.revision not in self._slot_of

    def is_resident(self, revision: RevisionId) -> bool:
        return (slot := self._slot_of.get(revision)) is not None and not slot.loading

    @property
    def unloaded_pins(self) -> list[RevisionId]:
        if len(self.pinned) == len(self.protected):
            return []
        return [revision for revision in self.protected if revision not in self._slot_of]

    @property
    def available(self) -> Footprint:
        """The room that is free, or that could be freed at once."""
        return self.memory.room.minus(self.used).plus(self.spare.footprint)

    def could_ever_load(self, revision: RevisionId) -> bool:
        """Say whether the revision fits beside the present pins."""
        return revision in self.protected or self.footprint_of(revision).fits_in(self.unpinned_room)

    def lacking(self, need: Footprint) -> Footprint:
        """Return what would have to be evicted to make this much room."""
        return self.used.plus(need).minus(self.memory.room)

    def shortfall(self, need: Footprint, kept: Set[Slot]) -> Footprint:
        """Return what would still be lacking if every spare slot but those kept were emptied."""
        return self.lacking(need).minus(self.evictable(kept))

    def evictable(self, kept: Set[Slot]) -> Footprint:
        """Return what the spare slots take, but for those kept."""
        held = Footprint.total(slot.footprint for slot in self.spare.among(kept))
        return self.spare.footprint.minus(held)

    def start_load(self, revision: RevisionId, kept: Set[Slot], now: float, moves: Moves) -> Slot:
        """Give the revision a slot, evicting as need be. It must have no `shortfall`."""
        need = self.footprint_of(revision)
        evicted = []
        spare = chain(self._over_shares(kept, now), self._in_eviction_order(kept, now))
        while any(lacking := self.lacking(need)):
            if (slot := next(spare)).footprint.overlaps(lacking):
                evicted.append(self._evict(slot, moves))
        priority = self.priorities.get(revision, -math.inf)
        index = heapq.heappop(self._free_indices)
        slot = Slot(index, revision, need, priority, revision in self.protected)
        self._slots[index] = slot
        self._slot_of[revision] = slot
        self.used = self.used.plus(need)
        self._bytes_by_namespace[slot.namespace] += need.bytes
        self._regroup(slot)
        if priority == -math.inf:
            self._retired.append(slot)
        moves.loads.append(SlotLoad(index, revision, tuple(evicted)))
        return slot

    def loaded(self, index: int, now: float) -> None:
        slot = self._slots[index]
        slot.loading = False
        slot.loaded_at = now
        slot.last_used = now
        self._regroup(slot)

    def add_user(self, slot: Slot, ticket: Ticket) -> None:
        slot.users.add(ticket)
        self._regroup(slot)

    def remove_user(self, slot: Slot, ticket: Ticket, now: float) -> None:
        slot.users.remove(ticket)
        slot.last_used = now
        slot.last_owner = ticket.owner
        self._regroup(slot)

    def unload_retired(self, waiting: Iterable[Ticket], moves: Moves) -> None:
        if spare := [slot for slot in self._retired if slot in self.spare]:
            wanted = {ticket.revision for ticket in waiting}
            for slot in spare:
                if slot.revision not in wanted:
                    moves.unloads[slot.index] = self.empty(slot)

    def unload_tried(self, slot: Slot, waiting: Iterable[Ticket], moves: Moves) -> None:
        """Empty a slot that only a trial has used, so that the next load evicts nothing."""
        is_wanted = any(ticket.revision == slot.revision for ticket in waiting)
        if slot.is_unused and slot in self.spare and not is_wanted:
            moves.unloads[slot.index] = self.empty(slot)

    def unload_idle(self, waiting: Iterable[Ticket], now: float, moves: Moves) -> None:
        """Empty the slots that nobody has used for a long time."""
        idle = []
        for slot in self.spare:
            if now - slot.last_used < self._idle_after:
                break
            idle.append(slot)
        wanted = {ticket.revision for ticket in waiting} if idle else ()
        for slot in idle:
            if slot.revision not in wanted:
                moves.unloads[slot.index] = self.empty(slot)

    def trim(self, excess: float, waiting: Iterable[Ticket], now: float, moves: Moves) -> None:
        """Evict spare adapters until this many bytes are freed, or none is left."""
        limit = self.used.bytes - excess
        spare = self._over_shares({self.find(ticket.revision) for ticket in waiting}, now)
        while self.used.bytes > limit and (slot := next(spare, None)):
            self._evict(slot, moves)

    def empty(self, slot: Slot) -> RevisionId:
        del self._slots[slot.index], self._slot_of[slot.revision]
        heapq.heappush(self._free_indices, slot.index)
        self.used = self.used.minus(slot.footprint)
        self._bytes_by_namespace[slot.namespace] -= slot.footprint.bytes
        if not self._bytes_by_namespace[slot.namespace]:
            del self._bytes_by_namespace[slot.namespace]
        for group in (self.pinned, self.busy, self.spare):
            group.set(slot, is_member=False)
        if slot.priority == -math.inf:
            self._retired.remove(slot)
        return slot.revision

    def _over_shares(self, kept: Set[Slot | None], now: float) -> Iterator[Slot]:
        """Yield in eviction order, but pass over a tenant within its share of `idle_bytes`.

        There the slots are the cache in RAM, so no lower cache would keep that tenant's adapters.
        """
        held = self._bytes_by_namespace
        if self.memory.idle_bytes < math.inf and len(held) > 1:
            share = self.memory.idle_bytes / len(held)
            idle_since = now - self._idle_after
            within = (slot for slot in self.spare if held[slot.namespace] <= share)
            kept = {*kept, *(slot for slot in within if slot.last_used > idle_since)}
        yield from self._in_eviction_order(kept, now)

    def _in_eviction_order(self, kept: Container[Slot | None], now: float) -> Iterator[Slot]:
        """Yield spare slots: idle ones, then by priority, and within each the oldest use first."""
        idle_since = now - self._idle_after
        heap = [
            (
                slot.priority if slot.last_used > idle_since else -math.inf,
                slot.last_used,
                slot.index,
            )
            for slot in self.spare
            if slot not in kept
        ]
        heapq.heapify(heap)
        while heap:
            yield self._slots[heapq.heappop(heap)[-1]]

    def _evict(self, slot: Slot, moves: Moves) -> RevisionId:
        self.evictions += 1
        moves.unloads[slot.index] = self.empty(slot)
        return slot.revision

    def _regroup(self, slot: Slot) -> None:
        is_busy = bool(slot.users) or slot.loading
        self.pinned.set(slot, is_member=slot.is_protected)
        self.busy.set(slot, is_member=is_busy and not slot.is_protected)
        self.spare.set(slot, is_member=not is_busy and not slot.is_protected)

    def _fitting(self, revisions: Iterable[RevisionId], room: Footprint) -> dict[RevisionId, None]:
        distinct = dict.fromkeys(revisions)
        # Each read of an adapter comes here, and summing hundreds of pins is far quicker.
        if Footprint.total(map(self.footprint_of, distinct)).fits_in(room):
            return distinct
        return dict.fromkeys(fitting(distinct, room, self.footprint_of))
