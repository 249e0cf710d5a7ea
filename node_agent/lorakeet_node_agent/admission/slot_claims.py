"""Which slot each waiting request gets or waits for, in one pass over the queue."""

from collections import Counter, defaultdict
from collections.abc import Container

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_node_agent.admission.pausing import Allocation, Preemption
from lorakeet_node_agent.admission.slot_table import Moves, Slot, SlotTable
from lorakeet_node_agent.admission.ticket import TIME_SLICE_SECONDS, Ticket
from lorakeet_node_agent.stats import Wait


class SlotClaims:
    def __init__(
        self, table: SlotTable, running: Container[Ticket], now: float, moves: Moves
    ) -> None:
        self._table = table
        self._running = running
        self._now = now
        self._moves = moves
        self._claimed: dict[Slot, set[Ticket]] = {}
        """No later request may evict these slots."""
        self._closed: set[tuple[Slot, str | None]] = set()
        """These slots are draining. No later request of that tenant (None is any) may join them."""
        self._reserved: dict[RevisionId, tuple[Slot, str]] = {}
        """These slots are for paused replies. Not even requests that waited for a load may join."""
        self._drained_all: set[str] = set()
        self._starved: set[RevisionId] = set()
        self._awaiting_memory: set[str] = set()
        """These tenants have a request that lacks memory, which their later ones may not take."""
        self._have_preempted: set[str] = set()
        self._without_spare: set[str] = set()
        """No slot can be emptied for these tenants in this pass."""
        self._unpausable: dict[Slot, set[str]] = defaultdict(set)
        """This maps each unpinned slot to the tenants whose replies on it cannot be paused."""
        self._unpinned = table.unpinned
        for slot in self._unpinned:
            for user in slot.users:
                self._note_user(slot, user)

    def find(self, revision: RevisionId, owner: str, *, is_overdue: bool) -> Slot | None:
        """Return its slot, perhaps starting a load. Failing that, drain one if it is overdue."""
        slot = self._table.find(revision)
        needs_memory = slot is None and self._table.extras.needed_by(revision) > 0
        is_behind_own = needs_memory and owner in self._awaiting_memory
        if slot is None and owner not in self._without_spare and not is_behind_own:
            taken = {*self._claimed, *self._warm_for_others(owner)}
            slot = self._table.start_load(revision, taken, self._now, self._moves)
            self._unpinned = self._table.unpinned
            if slot is None and not needs_memory:
                self._without_spare.add(owner)
        if slot is None and is_overdue and revision not in self._starved:
            self._starved.add(revision)
            if needs_memory and self._table.extras_shortfall(revision, self._claimed):
                self._awaiting_memory.add(owner)
                in_the_way = [each for each in self._unpinned if each.extras_bytes]
                self._closed.update(_drain_targets(in_the_way, owner))
            else:
                self._drain_one(self._unpinned, owner)
        return slot

    def take(self, ticket: Ticket, *, is_overdue: bool) -> Wait | None:
        """Claim the request's slot. Return what it waits for, or None if its adapter is ready."""
        if (revision := ticket.revision) is None:
            return None
        if not ticket.is_resumable and self._would_take_the_last(ticket, revision):
            if is_overdue and revision not in self._starved:
                self._starved.add(revision)
                self._drain_one(list(self._unpausable), ticket.owner)
            return "queue"
        slot = self.find(revision, ticket.owner, is_overdue=is_overdue)
        if slot is None and ticket.is_charged:
            self._reserve_for_paused(revision, ticket.owner)
        if slot is None or self._is_being_vacated(slot):
            return "slot_wait"
        is_reserved = (slot, ticket.owner) in self._reserved.values()
        if is_reserved and not (ticket.is_charged or ticket.has_made_room):
            return "slot_wait"
        if ticket not in self._claimed.get(slot, ()):
            # All requests that waited for a load may use it, or each would need its own load.
            is_closed = (slot, ticket.owner) in self._closed or (slot, None) in self._closed
            if is_closed and ticket.waiting_since > slot.loaded_at:
                return "slot_wait"
            self._claimed.setdefault(slot, set()).add(ticket)
            self._note_user(slot, ticket)
        return "adapter_load" if slot.loading else None

    def may_make_room(self, ticket: Ticket) -> bool:
        """Allow each tenant to preempt for one adapter a pass, to count its share correctly."""
        return self._table.lacks_slot(ticket) and ticket.owner not in self._have_preempted

    def make_room(self, ticket: Ticket) -> list[Ticket]:
        """Return the requests to pause so that its adapter gets a slot, and memory for extras."""
        table = self._table
        revision = ticket.revision
        assert revision is not None
        self._have_preempted.add(ticket.owner)
        if ticket.has_made_room and any(map(self._is_being_vacated, table.unpinned)):
            return []
        victims = self._choose_victims(ticket, revision)
        ticket.has_made_room = bool(victims)
        self._without_spare.discard(ticket.owner)
        # Those that were only waiting on a slot lose their claim to it.
        self._claimed = {slot: by for slot, by in self._claimed.items() if by.isdisjoint(victims)}
        return [victim for victim in victims if victim in self._running]

    def _choose_victims(self, ticket: Ticket, revision: RevisionId) -> list[Ticket]:
        table = self._table
        holders = {slot: slot.users or self._claimed.get(slot) for slot in table.unpinned}
        held = {slot: tickets for slot, tickets in holders.items() if tickets}
        if shortfall := table.extras_shortfall(revision, self._claimed):
            allocations = [Allocation(held[s], s.extras_bytes) for s in held if s.extras_bytes]
            need = table.extras.needed_by(revision)
            size = table.unpinned_extras_size
            preemption = Preemption(allocations, size, ticket, need, self._now)
            ticket.is_oversize |= preemption.is_oversize_slice
            return preemption.victims(shortfall)
        allocations = [Allocation(tickets, 1) for tickets in held.values()]
        return Preemption(allocations, len(holders), ticket, 1, self._now).victims(1)

    def _is_being_vacated(self, slot: Slot) -> bool:
        """Say whether all of the slot's users are paused, but the engine has yet to drop them."""
        is_paused = bool(slot.users) and not any(user in self._running for user in slot.users)
        return is_paused and slot.revision not in self._table.protected

    def _warm_for_others(self, owner: str) -> list[Slot]:
        """Return the idle slots that others have just used, if `owner` already has its share.

        It must leave those alone, or each of their requests would pay for a pause and a load.
        """
        since = self._now - TIME_SLICE_SECONDS
        warm = [s for s in self._unpinned if s.revision and not s.users and s.last_used > since]
        if not (warm := [slot for slot in warm if slot.last_owner not in ("", owner)]):
            return []
        held = Counter(slot.last_owner for slot in warm)
        for slot in self._unpinned:
            held.update({user.owner for user in slot.users})
        share = max(len(self._unpinned) / len({owner, *held}), 1)
        return [slot for slot in warm if held[slot.last_owner] <= share <= held[owner]]

    def _note_user(self, slot: Slot, ticket: Ticket) -> None:
        if not ticket.is_resumable and slot.revision not in self._table.protected:
            self._unpausable[slot].add(ticket.owner)

    def _would_take_the_last(self, ticket: Ticket, revision: RevisionId) -> bool:
        """Say whether a tenant's second or later unpausable reply would take the last slot."""
        unpausable = self._unpausable
        if revision in self._table.protected or self._table.find(revision) in unpausable:
            return False
        is_last = len(unpausable) >= len(self._unpinned) - 1
        return is_last and any(ticket.owner in owners for owners in unpausable.values())

    def _reserve_for_paused(self, revision: RevisionId, owner: str) -> None:
        """Put a paused reply ahead of its tenant's requests that have not begun."""
        if revision not in self._reserved:
            own = (s for s in self._unpinned if s.users and all(u.owner == owner for u in s.users))
            if slots := [slot for slot in own if (slot, owner) not in self._reserved.values()]:
                self._reserved[revision] = min(slots, key=self._time_to_drain), owner

    def _time_to_drain(self, slot: Slot) -> tuple[bool, int]:
        tokens = (ticket.progress.most_tokens_left for ticket in slot.users)
        return slot.loading or slot in self._claimed, max(tokens, default=0)

    def _drain_one(self, slots: list[Slot], owner: str) -> None:
        if owner in self._drained_all:
            return
        if left := [each for each in _drain_targets(slots, owner) if each not in self._closed]:
            self._closed.add(min(left, key=lambda target: self._time_to_drain(target[0])))
        else:
            self._drained_all.add(owner)


def _drain_targets(slots: list[Slot], owner: str) -> list[tuple[Slot, str | None]]:
    """List what to drain. A tenant with slots closes only those, and only to its own requests."""
    own = [slot for slot in slots if any(user.owner == owner for user in slot.users)]
    return [(slot, owner if own else None) for slot in own or slots]
