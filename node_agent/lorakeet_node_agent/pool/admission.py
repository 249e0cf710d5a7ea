"""Who runs, and which adapter is in which slot. It does no I/O and is told the time."""

import bisect
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lorakeet_core.block_keys import RevisionId
from lorakeet_core.load import Progress

# How long a request lets later ones keep every slot busy, before one is drained for it.
PATIENCE_SECONDS = 0.5


@dataclass(eq=False)
class Ticket:
    revision: RevisionId | None
    """None for the base model, which needs no slot."""
    arrived: float
    progress: Progress


@dataclass(eq=False)
class Slot:
    index: int
    revision: RevisionId | None = None
    loading: bool = False
    loaded_at: float = math.inf
    last_used: float = 0.0
    users: set[Ticket] = field(default_factory=set)


@dataclass(frozen=True)
class SlotLoad:
    slot: int
    revision: RevisionId
    reason: str


@dataclass
class Moves:
    admitted: list[tuple[Ticket, int | None]] = field(default_factory=list)
    loads: list[SlotLoad] = field(default_factory=list)
    unloads: list[RevisionId] = field(default_factory=list)


class Admission:
    """The agent's only queue. Tell it what happened, then carry out the moves of `advance`."""

    def __init__(self, slots: int, seats: int, idle_after: float) -> None:
        self.slots = [Slot(index) for index in range(slots)]
        self.waiting: list[Ticket] = []
        self.running: set[Ticket] = set()
        self.pins: dict[RevisionId, None] = {}
        self._slot_of: dict[RevisionId, Slot] = {}
        self._priorities: Mapping[RevisionId, int] = {}
        self._seats = seats
        self._idle_after = idle_after

    def set_policy(self, priorities: Mapping[RevisionId, int], pins: Iterable[RevisionId]) -> None:
        """A revision that has no priority is retired: it leaves its slot once nobody needs it."""
        self._priorities = priorities
        self.pins = dict.fromkeys(pins)

    def enqueue(self, ticket: Ticket) -> None:
        bisect.insort(self.waiting, ticket, key=lambda queued: queued.arrived)

    def leave(self, ticket: Ticket, now: float) -> None:
        if ticket in self.running:
            self.running.remove(ticket)
            if ticket.revision is not None:
                slot = self._slot_of[ticket.revision]
                slot.users.remove(ticket)
                slot.last_used = now
        elif ticket in self.waiting:
            self.waiting.remove(ticket)

    def loaded(self, index: int, now: float) -> None:
        slot = self.slots[index]
        slot.loading, slot.loaded_at, slot.last_used = False, now, now

    def load_failed(self, index: int) -> list[Ticket]:
        """Frees the slot, and returns the tickets that were waiting for it."""
        revision = self._empty(self.slots[index])
        failed = [ticket for ticket in self.waiting if ticket.revision == revision]
        self.waiting = [ticket for ticket in self.waiting if ticket.revision != revision]
        return failed

    def is_resident(self, revision: RevisionId) -> bool:
        return revision in self._slot_of and not self._slot_of[revision].loading

    @property
    def spare_slots(self) -> int:
        return sum(map(self._is_spare, self.slots))

    def advance(self, now: float) -> Moves:
        """Serve pins first, then requests in order of arrival."""
        moves = Moves()
        self._unload_retired(moves)
        claimed: set[Slot] = set()
        starved: set[RevisionId] = set()
        closed: set[Slot] = set()

        def slot_for(revision: RevisionId, overdue: bool) -> Slot | None:
            slot = self._slot_of.get(revision) or self._start_load(revision, claimed, now, moves)
            if slot is None and overdue and revision not in starved:
                starved.add(revision)
                if draining := self._soonest_free(claimed, closed):
                    closed.add(draining)
            return slot

        for pin in self.pins:
            slot_for(pin, overdue=True)
        for ticket in self.waiting:
            slot = None
            if ticket.revision is not None:
                slot = slot_for(ticket.revision, now - ticket.arrived >= PATIENCE_SECONDS)
                # Those that waited for a load all ride on it, or each would need its own.
                if slot is None or (slot in closed and ticket.arrived > slot.loaded_at):
                    continue
                claimed.add(slot)
            if len(self.running) < self._seats and not (slot and slot.loading):
                self.running.add(ticket)
                if slot:
                    slot.users.add(ticket)
                moves.admitted.append((ticket, slot.index if slot else None))
        self.waiting = [ticket for ticket in self.waiting if ticket not in self.running]
        return moves

    def _unload_retired(self, moves: Moves) -> None:
        for revision, slot in list(self._slot_of.items()):
            retired = revision not in self._priorities and self._is_spare(slot)
            if retired and all(ticket.revision != revision for ticket in self.waiting):
                moves.unloads.append(self._empty(slot))

    def _start_load(
        self, revision: RevisionId, claimed: set[Slot], now: float, moves: Moves
    ) -> Slot | None:
        spare = [slot for slot in self.slots if self._is_spare(slot) and slot not in claimed]
        if not spare:
            return None
        slot = min(spare, key=lambda slot: self._eviction_order(slot, now))
        reason = "the slot was empty"
        if slot.revision is not None:
            reason = f"{slot.revision.name} had the lowest priority, then the oldest use"
            moves.unloads.append(self._empty(slot))
        slot.revision, slot.loading = revision, True
        self._slot_of[revision] = slot
        moves.loads.append(SlotLoad(slot.index, revision, reason))
        return slot

    def _eviction_order(self, slot: Slot, now: float) -> tuple[bool, float, float]:
        if slot.revision is None:
            return False, 0, 0
        is_idle = now - slot.last_used >= self._idle_after
        priority = -math.inf if is_idle else self._priorities.get(slot.revision, -math.inf)
        return True, priority, slot.last_used

    def _soonest_free(self, claimed: set[Slot], closed: set[Slot]) -> Slot | None:
        def wait(slot: Slot) -> tuple[bool, int]:
            tokens = (ticket.progress.most_tokens_left for ticket in slot.users)
            return slot.loading or slot in claimed, max(tokens, default=0)

        open_slots = (s for s in self.slots if s.revision not in self.pins and s not in closed)
        return min(open_slots, key=wait, default=None)

    def _is_spare(self, slot: Slot) -> bool:
        return not (slot.users or slot.loading or slot.revision in self.pins)

    def _empty(self, slot: Slot) -> RevisionId:
        assert slot.revision is not None
        revision, slot.revision, slot.loading, slot.loaded_at = slot.revision, None, False, math.inf
        del self._slot_of[revision]
        return revision
