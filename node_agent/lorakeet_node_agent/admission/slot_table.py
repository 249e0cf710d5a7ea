"""Which adapter is in which slot, and which one is evicted for the next."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_node_agent.admission.ticket import Ticket


@dataclass(eq=False)
class Slot:
    index: int
    revision: RevisionId | None = None
    loading: bool = False
    loaded_at: float = math.inf
    last_used: float = 0.0
    last_owner: str = ""
    extras_bytes: int = 0
    users: set[Ticket] = field(default_factory=set)

    @property
    def is_unused(self) -> bool:
        """Say whether no request has run on its adapter since it was loaded."""
        return not self.users and self.last_used == self.loaded_at


@dataclass(frozen=True)
class SlotLoad:
    slot: int
    revision: RevisionId
    reason: str


@dataclass
class Moves:
    """What one pass over the queue has decided, for the caller to carry out."""

    unloads: dict[int, RevisionId] = field(default_factory=dict)
    """The unloads are keyed by slot, and must be done before the loads."""
    loads: list[SlotLoad] = field(default_factory=list)
    admitted: list[tuple[Ticket, int | None]] = field(default_factory=list)
    paused: list[Ticket] = field(default_factory=list)
    """Each of these has lost its place in the batch, and keeps its slot until it leaves."""


@dataclass(frozen=True)
class ExtrasMemory:
    """The memory for trained embeddings and whatever else a slot holds besides LoRA matrices."""

    size: float = math.inf
    needed_by: Callable[[RevisionId], int] = lambda _: 0


class SlotTable:
    def __init__(self, count: int, idle_after: float, extras: ExtrasMemory) -> None:
        self.extras = extras
        self.priorities: Mapping[RevisionId, int] = {}
        self.pins: dict[RevisionId, None] = {}
        self.protected: dict[RevisionId, None] = {}
        """These are never evicted: the pins, then the warmed revisions that will take one over."""
        self.evictions = 0
        self._slots = [Slot(index) for index in range(count)]
        self._slot_of: dict[RevisionId, Slot] = {}
        self._idle_after = idle_after

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots)

    def __getitem__(self, index: int) -> Slot:
        return self._slots[index]

    def set_policy(
        self,
        priorities: Mapping[RevisionId, int],
        pins: Iterable[RevisionId],
        warmed: Iterable[RevisionId] = (),
    ) -> None:
        """Set what stays. A revision with no priority is retired, and leaves once it is unused.

        Warmed revisions keep their slots until they are pinned, but never the last unpinned slot.
        """
        self.priorities = priorities
        self.pins = self._within_pins_memory(pins)
        room = max(len(self._slots) - 1 - len(self.pins), 0)
        warmed = [revision for revision in warmed if revision not in self.pins][:room]
        self.protected = self._within_pins_memory([*self.pins, *warmed])

    def find(self, revision: RevisionId | None) -> Slot | None:
        return self._slot_of.get(revision) if revision else None

    def lacks_slot(self, ticket: Ticket) -> bool:
        return ticket.revision is not None and ticket.revision not in self._slot_of

    def is_resident(self, revision: RevisionId) -> bool:
        return revision in self._slot_of and not self._slot_of[revision].loading

    @property
    def spare_count(self) -> int:
        return sum(map(self._is_spare, self._slots))

    @property
    def unpinned(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.revision not in self.protected]

    @property
    def protected_indices(self) -> frozenset[int]:
        return frozenset(slot.index for slot in map(self.find, self.protected) if slot)

    @property
    def extras_bytes(self) -> int:
        return sum(slot.extras_bytes for slot in self._slots)

    @property
    def unpinned_extras_size(self) -> float:
        return self.extras.size - sum(map(self.extras.needed_by, self.protected))

    def could_ever_load(self, revision: RevisionId) -> bool:
        """Say whether the revision's extras fit beside the present pins."""
        needed = self.extras.needed_by(revision)
        return not needed or revision in self.protected or needed <= self.unpinned_extras_size

    def extras_shortfall(self, revision: RevisionId, claimed: Container[Slot]) -> float:
        """Return the bytes that its extras would lack even if every spare slot were emptied."""
        busy = (slot for slot in self._slots if slot in claimed or not self._is_spare(slot))
        held = sum(slot.extras_bytes for slot in busy)
        return max(held + self.extras.needed_by(revision) - self.extras.size, 0)

    def start_load(
        self, revision: RevisionId, claimed: Container[Slot], now: float, moves: Moves
    ) -> Slot | None:
        """Give the revision a slot, or return None if it must wait for one or for memory."""
        spare = [slot for slot in self._slots if self._is_spare(slot) and slot not in claimed]
        needed = self.extras.needed_by(revision)
        if not spare or (needed and self.extras_shortfall(revision, claimed)):
            return None
        spare.sort(key=lambda slot: self._eviction_order(slot, now))
        reason = "the slot was empty"
        for slot in spare:
            if slot.extras_bytes and self.extras_bytes + needed > self.extras.size:
                reason = f"it needs the memory of {self._evict(slot, moves).name}"
        slot = min(spare, key=lambda slot: self._eviction_order(slot, now))
        if slot.revision is not None:
            reason = f"{self._evict(slot, moves).name} had the lowest priority, then the oldest use"
        slot.revision = revision
        slot.loading = True
        slot.extras_bytes = needed
        self._slot_of[revision] = slot
        moves.loads.append(SlotLoad(slot.index, revision, reason))
        return slot

    def loaded(self, index: int, now: float) -> None:
        slot = self._slots[index]
        slot.loading = False
        slot.loaded_at = now
        slot.last_used = now

    def unload_retired(self, waiting: Iterable[Ticket], moves: Moves) -> None:
        for revision, slot in list(self._slot_of.items()):
            is_retired = revision not in self.priorities and self._is_spare(slot)
            if is_retired and all(ticket.revision != revision for ticket in waiting):
                moves.unloads[slot.index] = self.empty(slot)

    def unload_tried(self, slot: Slot, waiting: Iterable[Ticket], moves: Moves) -> None:
        """Empty a slot that only a trial has used, so that the next load evicts nothing."""
        is_wanted = any(ticket.revision == slot.revision for ticket in waiting)
        if slot.is_unused and self._is_spare(slot) and not is_wanted:
            moves.unloads[slot.index] = self.empty(slot)

    def empty(self, slot: Slot) -> RevisionId:
        revision = slot.revision
        assert revision is not None
        slot.revision = None
        slot.loading = False
        slot.loaded_at = math.inf
        slot.last_owner = ""
        slot.extras_bytes = 0
        del self._slot_of[revision]
        return revision

    def _evict(self, slot: Slot, moves: Moves) -> RevisionId:
        self.evictions += 1
        moves.unloads[slot.index] = self.empty(slot)
        return moves.unloads[slot.index]

    def _within_pins_memory(self, revisions: Iterable[RevisionId]) -> dict[RevisionId, None]:
        """Keep those that fit in half of the extras' memory. The rest is for unpinned adapters."""
        room = self.extras.size / 2
        fitting: dict[RevisionId, None] = {}
        for revision in revisions:
            if (needed := self.extras.needed_by(revision)) <= room:
                fitting[revision] = None
                room -= needed
        return fitting

    def _eviction_order(self, slot: Slot, now: float) -> tuple[bool, float, float]:
        if slot.revision is None:
            return False, 0, 0
        is_idle = now - slot.last_used >= self._idle_after
        priority = -math.inf if is_idle else self.priorities.get(slot.revision, -math.inf)
        return True, priority, slot.last_used

    def _is_spare(self, slot: Slot) -> bool:
        return not (slot.users or slot.loading or slot.revision in self.protected)
