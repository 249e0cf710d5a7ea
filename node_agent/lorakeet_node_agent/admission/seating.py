"""Seats in the batch and room in the device's KV, for one pass over the queue."""
# MERGED How much of the device's KV the running requests take, worked out from their tokens.
# MERGED vLLM does not say who holds its blocks, so the agent keeps these books for both engines.

import math
from collections import Counter
from collections.abc import Collection

from lorakeet_node_agent.admission.fair_order import AGEING_SECONDS
from lorakeet_node_agent.admission.pausing import Contest, Hold, outgrown
from lorakeet_node_agent.admission.ticket import PIECE_TOKENS, Ticket

# Replies that cannot be paused leave this part of the seats and of the KV to others.
_KEPT_PART = 1 / 8
# An admission leaves this part of the KV for replies to grow into, or the next pass would undo it.
_GROWTH_PART = 1 / 32


class KvLedger:
    """A prefix that several requests have counts once."""

    def __init__(self, running: Collection[Ticket]) -> None:
        self.tokens = 0
        self._tickets: set[Ticket] = set()
        self._sharers: Counter[bytes] = Counter()
        for ticket in running:
            self.add(ticket)

    def need_of(self, ticket: Ticket) -> int:
        shared = sum(piece in self._sharers for piece in ticket.prompt_pieces)
        return ticket.kv_tokens - shared * PIECE_TOKENS

    def add(self, ticket: Ticket) -> None:
        self.tokens += self.need_of(ticket)
        self._tickets.add(ticket)
        self._sharers.update(ticket.prompt_pieces)

    def holds(self) -> list[Hold]:
        """Each request bears an equal part of what it shares."""
        holds = []
        for ticket in self._tickets:
            others_part = sum(1 - 1 / self._sharers[piece] for piece in ticket.prompt_pieces)
            holds.append(Hold([ticket], ticket.kv_tokens - int(others_part * PIECE_TOKENS)))
        return holds


class Seating:
    def __init__(
        self,
        running: dict[Ticket, None],
        seats: int,
        kv_tokens: float,
        now: float,
        *,
        is_contended: bool,
        is_shared: bool,
    ) -> None:
        self._running = running
        self._seats = seats
        self._kept_seats = min(math.ceil(seats * _KEPT_PART), seats - 1)
        self._all_kv_tokens = kv_tokens
        # A tenant that is alone leaves the sharing of KV to its engine.
        self._kv_tokens = kv_tokens if is_contended else math.inf
        self._is_shared = is_shared
        self._now = now
        self._undivided_kv = sum(ticket.kv_tokens for ticket in running)
        self._ledger: KvLedger | None = None
        self._seat_victims: dict[str, list[Ticket]] = {}
        self._out_of_kv: set[str] = set()
        self._closed_to: set[str] = set()
        self._no_more_unpausable: set[str] = set()
        self._is_draining = False

    def seat(self, ticket: Ticket) -> None:
        self._running[ticket] = None
        self._seat_victims.clear()
        self._undivided_kv += ticket.kv_tokens
        if self._ledger:
            self._ledger.add(ticket)

    def unseat(self, ticket: Ticket) -> None:
        del self._running[ticket]
        self._seat_victims.clear()
        self._undivided_kv -= ticket.kv_tokens
        self._ledger = None

    def outgrown(self) -> list[Ticket]:
        if self._undivided_kv <= self._kv_tokens:
            return []
        return outgrown(self._books().holds(), self._kv_tokens, self._now)

    def has_seat_for(self, ticket: Ticket) -> bool:
        """One that is free, or that another would give up."""
        return self._victims_for_seat(ticket) is not None

    def victims_for(self, ticket: Ticket) -> list[Ticket] | None:
        """Those to pause so that it can run, which is mostly nobody. None if it must wait."""
        if (for_seat := self._victims_for_seat(ticket)) is None:
            return None
        if not (ticket.is_resumable or self._leaves_room(ticket)):
            self._no_more_unpausable.add(ticket.owner)
            return None
        for_kv = self._victims_for_kv(ticket)
        # Whoever is paused for its KV leaves a seat too.
        return for_seat if for_kv == [] else for_kv

    def _victims_for_seat(self, ticket: Ticket) -> list[Ticket] | None:
        owner = ticket.owner
        if self._is_draining or owner in self._closed_to:
            return None
        if len(self._running) < self._seats:
            return []
        if owner not in self._seat_victims:
            holds = [Hold([each], 1) for each in self._running]
            self._seat_victims[owner] = Contest(holds, self._seats, ticket, 1, self._now).victims(1)
        return self._seat_victims[owner] or None

    def _victims_for_kv(self, ticket: Ticket) -> list[Ticket] | None:
        room = self._kv_tokens * (1 - _GROWTH_PART)
        if not self._running or self._undivided_kv + ticket.kv_tokens <= room:
            return []
        books = self._books()
        need = books.need_of(ticket)
        if (shortfall := min(books.tokens + need - room, books.tokens)) <= 0:
            return []
        if ticket.owner not in self._out_of_kv:
            contest = Contest(books.holds(), room, ticket, need, self._now)
            ticket.is_oversize |= contest.is_oversize_turn
            if victims := contest.victims(shortfall):
                return victims
            can_all_pause = all(each.is_resumable for each in self._running)
            if contest.is_within_share and not can_all_pause:
                return []  # The engine has a queue of its own, and may find room sooner.
            self._out_of_kv.add(ticket.owner)
            # Short requests never last a turn, so room is made by letting no more of them in.
            self._is_draining = contest.is_turn_due and can_all_pause
        if self._now - ticket.waiting_since >= AGEING_SECONDS:
            # Or its tenant's smaller ones could pass it for ever.
            self._closed_to.add(ticket.owner)
        return None

    def _leaves_room(self, ticket: Ticket) -> bool:
        """Nothing can be taken back from such replies, so only a tenant's first may use it all."""
        if ticket.owner in self._no_more_unpausable:
            return False
        fixed = [each for each in self._running if not each.is_resumable]
        if all(each.owner != ticket.owner for each in fixed):
            return True
        return len(fixed) < self._seats - self._kept_seats and self._leaves_kv([*fixed, ticket])

    def _leaves_kv(self, tickets: list[Ticket]) -> bool:
        room = self._all_kv_tokens * (1 - _KEPT_PART)
        # Counting each at its longest costs throughput, so it waits until there is a need.
        if self._is_shared:
            room -= sum(each.progress.most_tokens_left for each in tickets)
        return sum(each.kv_tokens for each in tickets) <= room or KvLedger(tickets).tokens <= room

    def _books(self) -> KvLedger:
        """Finding shared prefixes takes time, so it is left until the plain sum is too large."""
        self._ledger = self._ledger or KvLedger(self._running)
        return self._ledger
