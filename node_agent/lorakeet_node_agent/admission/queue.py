"""The agent's only queue, which applies the policy that this folder's `__init__` describes."""

import math
from collections import Counter
from collections.abc import Iterator

from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory
from lorakeet_node_agent.admission.batch import BatchCapacity
from lorakeet_node_agent.admission.fair_order import AGEING_SECONDS, TokenUsage, fair_order
from lorakeet_node_agent.admission.priorities import Priorities
from lorakeet_node_agent.admission.slot_claims import SlotClaims
from lorakeet_node_agent.admission.slot_table import FootprintOf, Moves, SlotTable
from lorakeet_node_agent.admission.ticket import TIME_SLICE_SECONDS, Ticket
from lorakeet_node_agent.admission.trials import TrialQueue
from lorakeet_node_agent.stats import Wait

# Later requests may keep every slot busy for this long, before one is drained for an earlier one.
DRAIN_AFTER_SECONDS = 0.5
_USAGE_WINDOW_TOKENS_PER_SEQ = 2048
_BACKLOG = 64


class Admission:
    """The queue. Callers tell it what has happened, then carry out the moves of `advance`."""

    def __init__(
        self,
        memory: AdapterMemory,
        max_seqs: int,
        idle_after: float,
        kv_tokens: float = math.inf,
        footprint_of: FootprintOf = lambda _: ONE_SLOT,
        pin_room: Footprint | None = None,
    ) -> None:
        """`kv_tokens` includes any memory that the KV cache shares with adapters."""
        pin_room = pin_room or memory.pin_room(memory.room.slots - 1, counts_slots=True)
        self.slots = SlotTable(memory, pin_room, idle_after, footprint_of)
        self.waiting: list[Ticket] = []
        self.running: dict[Ticket, None] = {}
        self.trials = TrialQueue()
        self.pauses = 0
        self.is_shared = False
        """Whether a second tenant has ever been seen, by a request or by an adapter."""
        self.backlogged: dict[str, int] = {}
        """These tenants have so many waiting that one more needs no pass, from this priority on."""
        self._has_priorities = False
        """Whether any request has ever had one. Until then, no pass looks at them."""
        self._priorities = Priorities()
        self._first_owner: str | None = None
        self._max_seqs = max_seqs
        self._kv_tokens = kv_tokens
        self._usage = TokenUsage(max_seqs * _USAGE_WINDOW_TOKENS_PER_SEQ)

    @property
    def is_contended(self) -> bool:
        """Say whether more than one tenant has requests here."""
        return len({t.owner for t in (*self.running, *self.waiting) if not t.is_trial}) > 1

    @property
    def needs_timed_passes(self) -> bool:
        """Say whether time alone can change a decision: slices end, and replies grow."""
        could_free_kv = self.slots.memory.kv_token_bytes and self.running and self.slots.spare
        has_work = self.waiting or self.trials.pending or could_free_kv
        return bool(has_work) or self._priorities.are_mixed or self.is_contended

    def note_tenant(self, owner: str) -> None:
        if self._first_owner is None:
            self._first_owner = owner
        self.is_shared |= owner != self._first_owner

    def enqueue(self, ticket: Ticket) -> None:
        self.note_tenant(ticket.owner)
        self._has_priorities |= ticket.priority != 0
        if ticket.priority < self.backlogged.get(ticket.owner, ticket.priority):
            del self.backlogged[ticket.owner]
        if ticket.is_trial:
            self.trials.pending[ticket] = None
        else:
            self.waiting.append(ticket)

    def requeue(self, ticket: Ticket, now: float) -> None:
        """Queue a paused request again, after `leave`."""
        ticket.waiting_since = now
        self.enqueue(ticket)

    def leave(self, ticket: Ticket, now: float) -> None:
        if ticket in self.running:
            self._charge_output(ticket)
            del self.running[ticket]
        elif ticket in self.waiting:
            self.waiting.remove(ticket)
        self.trials.pending.pop(ticket, None)
        if (slot := self.slots.find(ticket.revision)) and ticket in slot.users:
            self.slots.remove_user(slot, ticket, now)

    def load_failed(self, index: int) -> list[Ticket]:
        """Free the slot, and return the tickets that were waiting for it."""
        revision = self.slots.empty(self.slots[index])
        failed = [ticket for ticket in self.waiting if ticket.revision == revision]
        self.waiting = [ticket for ticket in self.waiting if ticket.revision != revision]
        return failed

    def advance(self, now: float) -> Moves:
        """Make one pass over the queue: serve pins first, then requests in their fair order."""
        moves = Moves()
        self.slots.unload_retired(self.waiting, moves)
        self._advance_trials(now, moves)
        for ticket in self.running:
            self._charge_output(ticket)
        kv_tokens = self._kv_for_requests()
        if self._has_priorities:
            self._priorities = Priorities((*self.running, *self.waiting))
        batch = BatchCapacity(
            self.running,
            self._max_seqs,
            kv_tokens,
            now,
            self.is_contended,
            self.is_shared,
            self._priorities,
        )
        claims = SlotClaims(self.slots, self.running, now, moves, is_shared=self.is_shared)
        self._pause(batch.overflow_victims(), batch, now, moves)
        for revision in self.slots.unloaded_pins:
            claims.find(revision, namespace_of(revision.name), is_overdue=True, goes_first=True)
        self._claim_ahead(claims, now)
        unplaced: Counter[str] = Counter()
        for ticket in self._in_order(now):
            # Adapters load ahead for the first requests that have no place. The rest can wait.
            if unplaced[ticket.owner] >= _BACKLOG:
                continue
            wait = self._admit(ticket, batch, claims, now, moves)
            if ticket not in self.running and not batch.has_place_for(ticket):
                unplaced[ticket.owner] += 1
            if not ticket.progress.generated:
                ticket.timeline.switch_to(wait, now)
        self.waiting = [ticket for ticket in self.waiting if ticket not in self.running]
        counts = Counter(ticket.owner for ticket in self.waiting)
        backlogged = (owner for owner, count in counts.items() if count >= _BACKLOG)
        self.backlogged = {owner: self._backlog_priority(owner) for owner in backlogged}
        self._give_memory_back(batch, now, moves)
        return moves

    def _backlog_priority(self, owner: str) -> int:
        """Return the priority from which a new request would be behind the tenant's backlog."""
        if not self._has_priorities:
            return 0
        return sorted(each.priority for each in self.waiting if each.owner == owner)[_BACKLOG - 1]

    def _foremost(self) -> list[Ticket]:
        """Return the waiting requests that no other waiting request outranks."""
        if not self._priorities.are_mixed:
            return self.waiting
        priorities = Priorities(self.waiting)
        return [ticket for ticket in self.waiting if not priorities.is_outranked(ticket)]

    def _kv_for_requests(self) -> float:
        """Return the KV that requests could have, if the adapters that none wants were evicted."""
        slots = self.slots
        if not slots.memory.kv_token_bytes:
            return self._kv_tokens
        wanted = {slot for ticket in self.waiting if (slot := slots.find(ticket.revision))}
        return self._kv_beside(slots.used.minus(slots.evictable(kept=wanted)))

    def _kv_beside(self, adapters: Footprint) -> float:
        token_bytes = self.slots.memory.kv_token_bytes
        return self._kv_tokens - (adapters.lora_bytes / token_bytes if token_bytes else 0)

    def _give_memory_back(self, batch: BatchCapacity, now: float, moves: Moves) -> None:
        """Unload spare adapters whose memory has a better use."""
        slots = self.slots
        excess = slots.used.bytes - slots.memory.idle_bytes
        if slots.memory.kv_token_bytes and slots.spare:
            slots.unload_idle(self.waiting, now, moves)
            excess = batch.kv_shortfall(self._kv_beside(slots.used)) * slots.memory.kv_token_bytes
        if excess > 0:
            slots.trim(excess, self.waiting, now, moves)

    def _advance_trials(self, now: float, moves: Moves) -> None:
        """End each trial whose adapter has loaded or failed, and queue the next in its place."""
        trials = self.trials
        if self.running or any(not ticket.is_trial for ticket in self.waiting):
            trials.note_requests(now)
        while True:
            if ticket := trials.start_next(now):
                self.waiting.append(ticket)
            if (ticket := trials.current) is None:
                return
            if ticket in self.waiting:
                if (slot := self.slots.find(ticket.revision)) is None or slot.loading:
                    return
                self.waiting.remove(ticket)
                moves.admitted.append((ticket, None))
                self.slots.unload_tried(slot, self.waiting, moves)
            trials.end_current(now)

    def _claim_ahead(self, claims: SlotClaims, now: float) -> None:
        """Claim some slots first, since the fair order alone could load them back and forth."""
        for ticket in self.waiting:
            if claims.has_turn(ticket):
                claims.take(ticket, is_overdue=True)
        foremost = self._foremost()
        loaded_for = [t for t in foremost if (s := self.slots.find(t.revision)) and s.is_unused]
        for ticket in loaded_for:
            if now - ticket.waiting_since >= TIME_SLICE_SECONDS:
                claims.take(ticket, is_overdue=True)
        # Otherwise lighter tenants could keep every slot busy, and leave the batch empty.
        aged = self._longest_waiting(foremost, now)
        if aged and aged.revision and (self.slots.find(aged.revision) or not loaded_for):
            claims.take(aged, is_overdue=True)

    def _in_order(self, now: float) -> Iterator[Ticket]:
        """Yield those that paused others, then one of each tenant due a slice, then the rest."""
        first = dict.fromkeys(ticket for ticket in self.waiting if ticket.has_made_room)
        served = {ticket.owner for ticket in (*self.running, *first)}
        if self.is_contended:
            unserved = (ticket for ticket in self._foremost() if ticket.owner not in served)
            due = [each for each in unserved if now - each.waiting_since >= TIME_SLICE_SECONDS]
            for ticket in sorted(due, key=self.slots.lacks_slot):
                if ticket.owner not in served:
                    served.add(ticket.owner)
                    first[ticket] = None
        yield from first
        others = (ticket for ticket in self.waiting if ticket not in first)
        yield from fair_order(others, self._usage, self._priority, now)

    def _admit(
        self, ticket: Ticket, batch: BatchCapacity, claims: SlotClaims, now: float, moves: Moves
    ) -> Wait:
        """Admit the request if it can run, and return what it waits for next."""
        is_overdue = now - ticket.waiting_since >= DRAIN_AFTER_SECONDS
        wait = claims.take(ticket, is_overdue=is_overdue)
        if ticket.is_trial:
            if wait == "adapter_load":
                self.trials.note_loading(now)
            return wait or "queue"
        outranks_any = self._priorities.outranks_any(ticket)
        has_rivals = batch.is_contended or outranks_any
        may_preempt = wait == "slot_wait" and has_rivals and claims.may_make_room(ticket)
        if wait and not may_preempt:
            # With no place in the batch, it would be waiting even if its adapter were ready.
            return wait if batch.has_place_for(ticket) else "queue"
        if (victims := batch.victims_for(ticket)) is None:
            ticket.has_made_room = False
            return "queue"
        if wait:
            victims = claims.make_room(ticket, outranks_any=outranks_any)
        if outranks_any:
            ticket.take_over_from(victims)
        self._pause(victims, batch, now, moves)
        if wait:
            return claims.take(ticket, is_overdue=is_overdue) or wait
        if not ticket.is_charged:
            ticket.is_charged = True
            ticket.charged_output = ticket.progress.likely_tokens_left
            self._charge(ticket, ticket.tokens)
        if ticket.is_oversize:
            for other in self.waiting:
                if other.owner == ticket.owner and other is not ticket:
                    other.wait_behind(ticket, now)
        ticket.note_admitted(now)
        batch.add(ticket)
        if slot := self.slots.find(ticket.revision):
            self.slots.add_user(slot, ticket)
        moves.admitted.append((ticket, slot.index if slot else None))
        return "queue"

    def _pause(self, tickets: list[Ticket], batch: BatchCapacity, now: float, moves: Moves) -> None:
        for ticket in tickets:
            self._charge_output(ticket)
            ticket.note_paused(now)
            batch.remove(ticket)
            if ticket in self.waiting:  # It was admitted a moment ago.
                self.waiting.remove(ticket)
            self.pauses += 1
            moves.paused.append(ticket)

    def _longest_waiting(self, tickets: list[Ticket], now: float) -> Ticket | None:
        """Return the oldest request that needs a slot, if it has waited `AGEING_SECONDS`."""
        needing = (ticket for ticket in tickets if ticket.revision)
        oldest = min(needing, key=lambda ticket: ticket.waiting_since, default=None)
        return oldest if oldest and now - oldest.waiting_since >= AGEING_SECONDS else None

    def _charge_output(self, ticket: Ticket) -> None:
        """Charge the tokens that a reply has run beyond its estimate."""
        if (more := ticket.progress.generated - ticket.charged_output) > 0:
            ticket.charged_output += more
            self._charge(ticket, more)

    def _charge(self, ticket: Ticket, tokens: int) -> None:
        if ticket.tenant:
            self._usage.charge({ticket.tenant: tokens})

    def _priority(self, ticket: Ticket) -> int:
        return self.slots.priorities.get(ticket.revision, 0) if ticket.revision else 0
