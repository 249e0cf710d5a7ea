"""Who runs, and which adapter is in which slot. It does no I/O and is told the time."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lorakeet_core.block_keys import RevisionId
from lorakeet_node_agent.pool.fair_order import AGEING_SECONDS, Ticket, fair_order
from lorakeet_node_agent.shares import Shares
from lorakeet_node_agent.timeline import Wait

# How long a request lets later ones keep every slot busy, before one is drained for it.
PATIENCE_SECONDS = 0.5
# A tenant that has had far more than the others leaves one seat in this many free for them.
_SEATS_FOR_EACH_KEPT = 8
_MEMORY_TOKENS_FOR_EACH_SEAT = 2048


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
        self.evictions = 0
        self._kept: dict[RevisionId, None] = {}
        """The pins, then those that are about to take one."""
        self._slot_of: dict[RevisionId, Slot] = {}
        self._priorities: Mapping[RevisionId, int] = {}
        self._seats = seats
        self._kept_seats = min(-(-seats // _SEATS_FOR_EACH_KEPT), seats - 1)
        self._shares = Shares(seats * _MEMORY_TOKENS_FOR_EACH_SEAT)
        self._idle_after = idle_after

    def set_policy(
        self,
        priorities: Mapping[RevisionId, int],
        pins: Iterable[RevisionId],
        heirs: Iterable[RevisionId] = (),
    ) -> None:
        """A revision that has no priority is retired: it leaves its slot once nobody needs it.

        Heirs to a pin keep their slots until the switch, but never the last one that others have.
        """
        self._priorities = priorities
        self.pins = dict.fromkeys(pins)
        room = max(len(self.slots) - 1 - len(self.pins), 0)
        self._kept = self.pins | dict.fromkeys([r for r in heirs if r not in self.pins][:room])

    def enqueue(self, ticket: Ticket) -> None:
        self.waiting.append(ticket)

    def leave(self, ticket: Ticket, now: float) -> None:
        if ticket in self.running:
            self._charge_output(ticket)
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
        """Serve pins first, then requests in their fair order."""
        moves = Moves()
        self._unload_retired(moves)
        for ticket in self.running:
            self._charge_output(ticket)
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

        for kept in self._kept:
            slot_for(kept, overdue=True)
        # Or lighter tenants could keep every slot busy, and leave the seats empty.
        if (aged := self._longest_waiting(now)) and not self._has_fresh_slot(but=aged):
            claimed.update(filter(None, [slot_for(aged, overdue=True)]))
        for ticket in fair_order(self.waiting, self._shares, self._priority, now):
            slot = None
            wait: Wait | None = None
            if ticket.revision is not None:
                slot = slot_for(ticket.revision, now - ticket.arrived >= PATIENCE_SECONDS)
                # Those that waited for a load all ride on it, or each would need its own.
                if slot is None or (slot in closed and ticket.arrived > slot.loaded_at):
                    wait = "slot_wait"
                else:
                    claimed.add(slot)
                    wait = "adapter_load" if slot.loading else None
            # With no seat, it would be waiting even if its adapter were ready.
            if not self._has_seat(ticket.tenant):
                wait = "queue"
            ticket.timeline.turn_to(wait or "queue", now)
            if wait is None:
                self.running.add(ticket)
                ticket.charged_output = ticket.progress.likely_tokens_left
                self._charge(ticket, ticket.tokens)
                if slot:
                    slot.users.add(ticket)
                moves.admitted.append((ticket, slot.index if slot else None))
        self.waiting = [ticket for ticket in self.waiting if ticket not in self.running]
        return moves

    def _longest_waiting(self, now: float) -> RevisionId | None:
        """Its revision, if it has aged."""
        needing = (ticket for ticket in self.waiting if ticket.revision)
        oldest = min(needing, key=lambda ticket: ticket.arrived, default=None)
        return oldest.revision if oldest and now - oldest.arrived >= AGEING_SECONDS else None

    def _has_fresh_slot(self, but: RevisionId) -> bool:
        """One loaded for a request that has yet to start. Taking it could go back and forth."""
        if but in self._slot_of:
            return False
        fresh = {s.revision for s in self.slots if not s.users and s.last_used == s.loaded_at}
        return any(ticket.revision in fresh for ticket in self.waiting if ticket.revision)

    def _charge_output(self, ticket: Ticket) -> None:
        """What a reply has run beyond the estimate."""
        if (more := ticket.progress.generated - ticket.charged_output) > 0:
            ticket.charged_output += more
            self._charge(ticket, more)

    def _charge(self, ticket: Ticket, tokens: int) -> None:
        if ticket.tenant:
            self._shares.charge(ticket.tenant, tokens)

    def _priority(self, ticket: Ticket) -> int:
        return self._priorities.get(ticket.revision, 0) if ticket.revision else 0

    def _has_seat(self, tenant: str) -> bool:
        free = self._seats - len(self.running)
        return free > self._kept_seats or (free > 0 and not self._shares.is_heavy(tenant))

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
            self.evictions += 1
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

        open_slots = (s for s in self.slots if s.revision not in self._kept and s not in closed)
        return min(open_slots, key=wait, default=None)

    def _is_spare(self, slot: Slot) -> bool:
        return not (slot.users or slot.loading or slot.revision in self._kept)

    def _empty(self, slot: Slot) -> RevisionId:
        assert slot.revision is not None
        revision, slot.revision, slot.loading, slot.loaded_at = slot.revision, None, False, math.inf
        del self._slot_of[revision]
        return revision
