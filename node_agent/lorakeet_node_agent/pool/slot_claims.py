"""Which slot each waiting request gets or waits for, in one pass over the queue."""

from collections.abc import Container

from lorakeet_core.block_keys import RevisionId
from lorakeet_node_agent.pool.fair_order import Ticket
from lorakeet_node_agent.pool.pausing import Contest, Hold
from lorakeet_node_agent.pool.slot_table import Slot, SlotMoves, SlotTable
from lorakeet_node_agent.timeline import Wait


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
        self._closed: set[Slot] = set()
        """These are being drained, so no later request may join their users."""
        self._starved: set[RevisionId] = set()
        self._saving_memory: set[str] = set()
        """Tenants with a request that lacks memory, which their later ones may not take."""
        self._have_contested: set[str] = set()

    def find(self, revision: RevisionId, owner: str, *, is_overdue: bool) -> Slot | None:
        """Its slot, whose load may only just have begun. If it is overdue, one is drained."""
        slot = self._table.find(revision)
        needs_memory = slot is None and self._table.extras.needed_by(revision) > 0
        if slot is None and not (needs_memory and owner in self._saving_memory):
            slot = self._table.start_load(revision, self._claimed, self._now, self._moves)
        if slot is None and is_overdue and revision not in self._starved:
            self._starved.add(revision)
            if needs_memory and self._table.extras_shortfall(revision, self._claimed):
                self._saving_memory.add(owner)
                in_the_way = [each for each in self._table.unpinned if each.extras_bytes]
                self._closed.update(_own_if_any(in_the_way, owner))
            else:
                self._drain_one(_own_if_any(self._table.unpinned, owner))
        return slot

    def take(self, ticket: Ticket, *, is_overdue: bool) -> Wait | None:
        """What it waits for, or None if its adapter is ready."""
        if (revision := ticket.revision) is None:
            return None
        if not ticket.is_resumable and (fixed := self._all_but_one_fixed(ticket, revision)):
            if is_overdue and revision not in self._starved:
                self._starved.add(revision)
                self._drain_one(_own_if_any(fixed, ticket.owner))
            return "queue"
        slot = self.find(revision, ticket.owner, is_overdue=is_overdue)
        if slot is None or self._is_being_vacated(slot):
            return "slot_wait"
        if ticket not in self._claimed.get(slot, ()):
            # Those that waited for a load all ride on it, or each would need its own.
            if slot in self._closed and ticket.waiting_since > slot.loaded_at:
                return "slot_wait"
            self._claimed.setdefault(slot, set()).add(ticket)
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

    def _all_but_one_fixed(self, ticket: Ticket, revision: RevisionId) -> list[Slot]:
        """The slots of replies that cannot be paused, if it would take the one that they leave."""
        unpinned = self._table.unpinned
        fixed = []
        owners = set()
        for slot in unpinned:
            tickets = (*slot.users, *self._claimed.get(slot, ()))
            if own := {each.owner for each in tickets if not each.is_resumable}:
                fixed.append(slot)
                owners |= own
        needs_another = revision not in self._table.kept and self._table.find(revision) not in fixed
        is_last = len(fixed) >= len(unpinned) - 1
        return fixed if needs_another and is_last and ticket.owner in owners else []

    def _drain_one(self, slots: list[Slot]) -> None:
        def wait(slot: Slot) -> tuple[bool, int]:
            tokens = (ticket.progress.most_tokens_left for ticket in slot.users)
            return slot.loading or slot in self._claimed, max(tokens, default=0)

        if soonest := min((s for s in slots if s not in self._closed), key=wait, default=None):
            self._closed.add(soonest)


def _own_if_any(slots: list[Slot], owner: str) -> list[Slot]:
    """A tenant that has slots drains those, so that its many adapters hold up nobody else."""
    return [slot for slot in slots if any(user.owner == owner for user in slot.users)] or slots
