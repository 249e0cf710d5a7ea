"""Who runs, who waits and who is paused. It does no I/O and is told the time."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from lorakeet_core.names import namespace_of
from lorakeet_node_agent.admission.fair_order import AGEING_SECONDS, Shares, fair_order
from lorakeet_node_agent.admission.seating import Seating
from lorakeet_node_agent.admission.slot_claims import SlotClaims
from lorakeet_node_agent.admission.slot_table import ExtrasMemory, SlotMoves, SlotTable
from lorakeet_node_agent.admission.ticket import TURN_SECONDS, Ticket
from lorakeet_node_agent.stats import Wait

# How long a request lets later ones keep every slot busy, before one is drained for it.
PATIENCE_SECONDS = 0.5
_MEMORY_TOKENS_FOR_EACH_SEAT = 2048
_BACKLOG = 64


@dataclass
class Moves(SlotMoves):
    admitted: list[tuple[Ticket, int | None]] = field(default_factory=list)
    paused: list[Ticket] = field(default_factory=list)
    """Each has lost its seat, and keeps its slot until it leaves."""


class Admission:
    """The agent's only queue. Tell it what happened, then carry out the moves of `advance`."""

    def __init__(
        self,
        slots: int,
        seats: int,
        idle_after: float,
        kv_tokens: float = math.inf,
        extras: ExtrasMemory | None = None,
    ) -> None:
        self.slots = SlotTable(slots, idle_after, extras or ExtrasMemory())
        self.waiting: list[Ticket] = []
        self.running: dict[Ticket, None] = {}
        self.pauses = 0
        self.is_shared = False
        """Whether a second tenant has ever shown itself, by a request or by an adapter."""
        self.backlogged: set[str] = set()
        """Tenants with so many requests left waiting that one more need not be looked at soon."""
        self._first_owner: str | None = None
        self._seats = seats
        self._kv_tokens = kv_tokens
        self._shares = Shares(seats * _MEMORY_TOKENS_FOR_EACH_SEAT)

    @property
    def is_contended(self) -> bool:
        """Whether more than one tenant has requests here."""
        return len({ticket.owner for ticket in (*self.running, *self.waiting)}) > 1

    def note_tenant(self, owner: str) -> None:
        self._first_owner = owner if self._first_owner is None else self._first_owner
        self.is_shared |= owner != self._first_owner

    def enqueue(self, ticket: Ticket) -> None:
        self.note_tenant(ticket.owner)
        self.waiting.append(ticket)

    def requeue(self, ticket: Ticket, now: float) -> None:
        """A paused request, which has left meanwhile."""
        ticket.waiting_since = now
        self.enqueue(ticket)

    def leave(self, ticket: Ticket, now: float) -> None:
        if ticket in self.running:
            self._charge_output(ticket)
            del self.running[ticket]
        elif ticket in self.waiting:
            self.waiting.remove(ticket)
        slot = ticket.revision and self.slots.find(ticket.revision)
        if slot and ticket in slot.users:
            slot.users.remove(ticket)
            slot.last_used = now
            slot.last_owner = ticket.owner

    def load_failed(self, index: int) -> list[Ticket]:
        """Frees the slot, and returns the tickets that were waiting for it."""
        revision = self.slots.empty(self.slots[index])
        failed = [ticket for ticket in self.waiting if ticket.revision == revision]
        self.waiting = [ticket for ticket in self.waiting if ticket.revision != revision]
        return failed

    def advance(self, now: float) -> Moves:
        """Serve pins first, then requests in their fair order."""
        moves = Moves()
        self.slots.unload_retired(self.waiting, moves)
        for ticket in self.running:
            self._charge_output(ticket)
        is_contended = self.is_contended
        seating = Seating(
            self.running,
            self._seats,
            self._kv_tokens,
            now,
            is_contended=is_contended,
            is_shared=self.is_shared,
        )
        claims = SlotClaims(self.slots, self.running, now, moves)
        self._pause(seating.outgrown(), seating, now, moves)
        for kept in self.slots.kept:
            claims.find(kept, namespace_of(kept.name), is_overdue=True)
        self._claim_ahead(claims, now)
        seatless: Counter[str] = Counter()
        for ticket in self._in_order(now):
            # Adapters load ahead for the first of those that have no seat. The rest can wait.
            if seatless[ticket.owner] >= _BACKLOG:
                continue
            wait = self._admit(ticket, seating, claims, is_contended, now, moves)
            if ticket not in self.running and not seating.has_seat_for(ticket):
                seatless[ticket.owner] += 1
            if not ticket.progress.generated:
                ticket.timeline.turn_to(wait, now)
        self.waiting = [ticket for ticket in self.waiting if ticket not in self.running]
        counts = Counter(ticket.owner for ticket in self.waiting)
        self.backlogged = {owner for owner, count in counts.items() if count >= _BACKLOG}
        return moves

    def _claim_ahead(self, claims: SlotClaims, now: float) -> None:
        """The fair order changes from pass to pass, so alone it could load slots back and forth."""
        for ticket in self.waiting:
            if ticket.has_made_room:
                claims.take(ticket, is_overdue=True)
        unused = {s.revision for s in self.slots if s.is_unused}
        loaded_for = [t for t in self.waiting if t.revision in unused] if unused else []
        for ticket in loaded_for:
            if now - ticket.waiting_since >= TURN_SECONDS:
                claims.take(ticket, is_overdue=True)
        # Or lighter tenants could keep every slot busy, and leave the seats empty.
        aged = self._longest_waiting(now)
        if aged and aged.revision and (self.slots.find(aged.revision) or not loaded_for):
            claims.take(aged, is_overdue=True)

    def _in_order(self, now: float) -> Iterator[Ticket]:
        """First those that others were paused for, and one of each tenant that is due a turn."""
        first = dict.fromkeys(ticket for ticket in self.waiting if ticket.has_made_room)
        served = {ticket.owner for ticket in (*self.running, *first)}
        due = [
            t
            for t in self.waiting
            if t.owner not in served and now - t.waiting_since >= TURN_SECONDS
        ]
        for ticket in sorted(due, key=self._lacks_slot) if self.is_contended else ():
            if ticket.owner not in served:
                served.add(ticket.owner)
                first[ticket] = None
        yield from first
        others = (ticket for ticket in self.waiting if ticket not in first)
        yield from fair_order(others, self._shares, self._priority, now)

    def _admit(
        self,
        ticket: Ticket,
        seating: Seating,
        claims: SlotClaims,
        is_contended: bool,
        now: float,
        moves: Moves,
    ) -> Wait:
        """Returns what it waits for next."""
        is_overdue = now - ticket.waiting_since >= PATIENCE_SECONDS
        wait = claims.take(ticket, is_overdue=is_overdue)
        is_contesting = wait == "slot_wait" and is_contended and claims.may_make_room(ticket)
        if wait and not is_contesting:
            # With no seat, it would be waiting even if its adapter were ready.
            return wait if seating.has_seat_for(ticket) else "queue"
        if (victims := seating.victims_for(ticket)) is None:
            ticket.has_made_room = False
            return "queue"
        if wait:
            self._pause(claims.make_room(ticket), seating, now, moves)
            return claims.take(ticket, is_overdue=is_overdue) or wait
        self._pause(victims, seating, now, moves)
        if not ticket.is_charged:
            ticket.is_charged = True
            ticket.charged_output = ticket.progress.likely_tokens_left
            self._charge(ticket, ticket.tokens)
        if ticket.is_oversize:
            for other in self.waiting:
                if other.owner == ticket.owner and other is not ticket:
                    other.wait_behind(ticket, now)
        ticket.note_admitted(now)
        seating.seat(ticket)
        slot = ticket.revision and self.slots.find(ticket.revision)
        if slot:
            slot.users.add(ticket)
        moves.admitted.append((ticket, slot.index if slot else None))
        return "queue"

    def _pause(self, tickets: list[Ticket], seating: Seating, now: float, moves: Moves) -> None:
        for ticket in tickets:
            self._charge_output(ticket)
            ticket.note_paused(now)
            seating.unseat(ticket)
            if ticket in self.waiting:  # It was admitted a moment ago.
                self.waiting.remove(ticket)
            self.pauses += 1
            moves.paused.append(ticket)

    def _longest_waiting(self, now: float) -> Ticket | None:
        """Of those that need a slot, if it has aged."""
        needing = (ticket for ticket in self.waiting if ticket.revision)
        oldest = min(needing, key=lambda ticket: ticket.waiting_since, default=None)
        return oldest if oldest and now - oldest.waiting_since >= AGEING_SECONDS else None

    def _lacks_slot(self, ticket: Ticket) -> bool:
        return ticket.revision is not None and self.slots.find(ticket.revision) is None

    def _charge_output(self, ticket: Ticket) -> None:
        """What a reply has run beyond the estimate."""
        if (more := ticket.progress.generated - ticket.charged_output) > 0:
            ticket.charged_output += more
            self._charge(ticket, more)

    def _charge(self, ticket: Ticket, tokens: int) -> None:
        if ticket.tenant:
            self._shares.charge({ticket.tenant: tokens})

    def _priority(self, ticket: Ticket) -> int:
        return self.slots.priorities.get(ticket.revision, 0) if ticket.revision else 0
