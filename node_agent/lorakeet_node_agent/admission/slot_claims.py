"""Which slot each waiting request gets or waits for, in one pass over the queue."""

from collections import Counter, defaultdict
from collections.abc import Container

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_node_agent.admission.pausing import Contest, Hold
from lorakeet_node_agent.admission.slot_table import Slot, SlotMoves, SlotTable
from lorakeet_node_agent.admission.ticket import TURN_SECONDS, Ticket
from lorakeet_node_agent.stats import Wait


class SlotClaims:
    def __init__(
        self, table: SlotTable, running: Container[Ticket], now: float, moves: SlotMoves
    ) -> None:
        self._table = table
        self._running = running
        self._now = now
        self._moves = moves
        self._claimed: dict[Slot, set[Ticket]] = {}
        """No later request may evict these."""
        self._closed: set[tuple[Slot, str | None]] = set()
        """These are being drained, so no later request of that tenant, or of any, may join them."""
        self._reserved: dict[RevisionId, tuple[Slot, str]] = {}
        """For paused replies. Not even their tenant's requests that waited for a load may join."""
        self._drained_all: set[str] = set()
        self._starved: set[RevisionId] = set()
        self._saving_memory: set[str] = set()
        """Tenants with a request that lacks memory, which their later ones may not take."""
        self._have_contested: set[str] = set()
        self._without_spare: set[str] = set()
        """Tenants for which no slot can be emptied in this pass."""
        self._unpausable: dict[Slot, set[str]] = defaultdict(set)
        """By unpinned slot, the tenants whose replies on it cannot be paused."""
        self._unpinned = table.unpinned
        for slot in self._unpinned:
            for user in slot.users:
                self._note_user(slot, user)

    def find(self, revision: RevisionId, owner: str, *, is_overdue: bool) -> Slot | None:
        """Its slot, whose load may only just have begun. If it is overdue, one is drained."""
        slot = self._table.find(revision)
        needs_memory = slot is None and self._table.extras.needed_by(revision) > 0
        is_hopeless = owner in self._without_spare or (
            needs_memory and owner in self._saving_memory
        )
        if slot is None and not is_hopeless:
            taken = {*self._claimed, *self._warm_for_others(owner)}
            slot = self._table.start_load(revision, taken, self._now, self._moves)
            self._unpinned = self._table.unpinned
            if slot is None and not needs_memory:
                self._without_spare.add(owner)
        if slot is None and is_overdue and revision not in self._starved:
            self._starved.add(revision)
            if needs_memory and self._table.extras_shortfall(revision, self._claimed):
                self._saving_memory.add(owner)
                in_the_way = [each for each in self._unpinned if each.extras_bytes]
                self._closed.update(_closures(in_the_way, owner))
            else:
                self._drain_one(self._unpinned, owner)
        return slot

    def take(self, ticket: Ticket, *, is_overdue: bool) -> Wait | None:
        """What it waits for, or None if its adapter is ready."""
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
            # Those that waited for a load all ride on it, or each would need its own.
            is_closed = (slot, ticket.owner) in self._closed or (slot, None) in self._closed
            if is_closed and ticket.waiting_since > slot.loaded_at:
                return "slot_wait"
            self._claimed.setdefault(slot, set()).add(ticket)
            self._note_user(slot, ticket)
        return "adapter_load" if slot.loading else None

    def may_make_room(self, ticket: Ticket) -> bool:
        """For one adapter at a time of each tenant, so that its share is counted rightly."""
        lacks_slot = ticket.revision is not None and self._table.find(ticket.revision) is None
        return lacks_slot and ticket.owner not in self._have_contested

    def make_room(self, ticket: Ticket) -> list[Ticket]:
        """Those to pause so that its adapter gets a slot, and the memory for its extras."""
        table = self._table
        revision = ticket.revision
        assert revision is not None
        self._have_contested.add(ticket.owner)
        if ticket.has_made_room and any(map(self._is_being_vacated, table.unpinned)):
            return []
        victims = self._contest(ticket, revision)
        ticket.has_made_room = bool(victims)
        self._without_spare.discard(ticket.owner)
        # Those that were only waiting on a slot lose their claim to it.
        self._claimed = {slot: by for slot, by in self._claimed.items() if by.isdisjoint(victims)}
        return [victim for victim in victims if victim in self._running]

    def _contest(self, ticket: Ticket, revision: RevisionId) -> list[Ticket]:
        table = self._table
        holders = {slot: slot.users or self._claimed.get(slot) for slot in table.unpinned}
        held = {slot: tickets for slot, tickets in holders.items() if tickets}
        if shortfall := table.extras_shortfall(revision, self._claimed):
            holds = [Hold(held[slot], slot.extras_bytes) for slot in held if slot.extras_bytes]
            need = table.extras.needed_by(revision)
            contest = Contest(holds, table.unpinned_extras_size, ticket, need, self._now)
            ticket.is_oversize |= contest.is_oversize_turn
            return contest.victims(shortfall)
        holds = [Hold(tickets, 1) for tickets in held.values()]
        return Contest(holds, len(holders), ticket, 1, self._now).victims(1)

    def _is_being_vacated(self, slot: Slot) -> bool:
        """All of its users are paused, and the engine has yet to let go of them."""
        is_kept = slot.revision in self._table.kept
        return not is_kept and bool(slot.users) and not any(u in self._running for u in slot.users)

    def _warm_for_others(self, owner: str) -> list[Slot]:
        """A tenant that has its share leaves others the idle slots that they have just used.

        Or each of their requests would pay for a pause and a load.
        """
        since = self._now - TURN_SECONDS
        warm = [s for s in self._unpinned if s.revision and not s.users and s.last_used > since]
        if not (warm := [slot for slot in warm if slot.last_owner not in ("", owner)]):
            return []
        held = Counter(slot.last_owner for slot in warm)
        for slot in self._unpinned:
            held.update({user.owner for user in slot.users})
        share = max(len(self._unpinned) / len({owner, *held}), 1)
        return [slot for slot in warm if held[slot.last_owner] <= share <= held[owner]]

    def _note_user(self, slot: Slot, ticket: Ticket) -> None:
        if not ticket.is_resumable and slot.revision not in self._table.kept:
            self._unpausable[slot].add(ticket.owner)

    def _would_take_the_last(self, ticket: Ticket, revision: RevisionId) -> bool:
        """Replies that cannot be paused leave one slot, unless it is for a tenant's first."""
        fixed = self._unpausable
        if revision in self._table.kept or self._table.find(revision) in fixed:
            return False
        is_last = len(fixed) >= len(self._unpinned) - 1
        return is_last and any(ticket.owner in owners for owners in fixed.values())

    def _reserve_for_paused(self, revision: RevisionId, owner: str) -> None:
        """Half a reply goes before its tenant's requests that have not begun."""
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
        if left := [each for each in _closures(slots, owner) if each not in self._closed]:
            self._closed.add(min(left, key=lambda closure: self._time_to_drain(closure[0])))
        else:
            self._drained_all.add(owner)


def _closures(slots: list[Slot], owner: str) -> list[tuple[Slot, str | None]]:
    """A tenant that has slots closes only those, and only to itself: others may share them."""
    own = [slot for slot in slots if any(user.owner == owner for user in slot.users)]
    return [(slot, owner if own else None) for slot in own or slots]
