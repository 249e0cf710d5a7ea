"""Which slot each waiting request gets or waits for, in one pass over the queue."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import cached_property
from itertools import chain

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_node_agent.admission.pausing import Allocation, Holdings, Preemption
from lorakeet_node_agent.admission.priorities import own_victims
from lorakeet_node_agent.admission.slot_draining import SlotDraining
from lorakeet_node_agent.admission.slot_table import Moves, Slot, SlotTable
from lorakeet_node_agent.admission.ticket import TIME_SLICE_SECONDS, Ticket
from lorakeet_node_agent.stats import Wait


class SlotClaims:
    def __init__(
        self,
        table: SlotTable,
        running: Collection[Ticket],
        now: float,
        moves: Moves,
        *,
        is_shared: bool,
    ) -> None:
        self._table = table
        self._running = running
        self._now = now
        self._moves = moves
        self._is_shared = is_shared
        self._claimed: dict[Slot, set[Ticket]] = {}
        """No later request may evict these slots."""
        self._draining = SlotDraining(table, lambda slot: slot in self._claimed)
        self._holdings: dict[int, Holdings] = {}
        """Who holds each resource, by its index in a footprint. A new claim outdates it."""
        self._starved: set[RevisionId] = set()
        self._awaited: dict[str | None, Footprint] = defaultdict(Footprint)
        """Memory comes free in pieces, which a tenant's later loads (None is any) may not take."""
        self._have_preempted: set[str] = set()
        self._swapping: set[str] = set()
        """These tenants have emptied a slot for a more urgent request, and it counts as theirs."""
        self._refused: dict[str, Footprint] = {}
        """No room can be made in this pass for a tenant's adapter that is at least this large."""

    def find(
        self, revision: RevisionId, owner: str, *, is_overdue: bool, goes_first: bool = False
    ) -> Slot | None:
        """Return its slot, perhaps starting a load. Failing that, drain some if it is overdue.

        If it `goes_first`, no other tenant's load may take the memory that comes free for it.
        """
        table = self._table
        if slot := table.find(revision):
            return slot
        need = table.footprint_of(revision)
        is_starving = is_overdue and revision not in self._starved
        if need.overlaps(self._awaited[owner]) or need.overlaps(self._awaited[None]):
            shortfall = need
        elif not is_starving and owner in self._refused and self._refused[owner].fits_in(need):
            return None
        else:
            if not any(shortfall := table.shortfall(need, self._claimed.keys())):
                kept = self._claimed.keys() | self._warm_for_others(owner, need)
                if not any(shortfall := table.shortfall(need, kept)):
                    return table.start_load(revision, kept, self._now, self._moves)
            self._refused[owner] = need
            if is_starving:
                self._await_memory(None if goes_first else owner, shortfall)
        if is_starving:
            self._starved.add(revision)
            self._draining.drain(owner, shortfall)
        return None

    def take(self, ticket: Ticket, *, is_overdue: bool) -> Wait | None:
        """Claim the request's slot. Return what it waits for, or None if its adapter is ready."""
        if (revision := ticket.revision) is None:
            return None
        if not ticket.is_resumable and self._would_take_the_last(ticket, revision):
            if is_overdue and revision not in self._starved:
                self._starved.add(revision)
                self._draining.drain_one_of(self._unpausable, ticket.owner)
            return "queue"
        goes_first = self.has_turn(ticket) or revision in self._table.protected
        if ticket.has_made_room and ticket.replaces_since < math.inf:
            self._swapping.add(ticket.owner)
        slot = self.find(revision, ticket.owner, is_overdue=is_overdue, goes_first=goes_first)
        if slot is None and ticket.is_charged:
            self._draining.reserve_for_paused(revision, ticket.owner)
        if slot is None or self._is_being_vacated(slot):
            return "slot_wait"
        is_reserved = self._draining.is_reserved(slot, ticket.owner)
        if is_reserved and not (ticket.is_charged or ticket.has_made_room):
            return "slot_wait"
        if ticket not in self._claimed.get(slot, ()):
            # All requests that waited for a load may use it, or each would need its own load.
            is_closed = self._draining.is_closed(slot, ticket.owner)
            if is_closed and ticket.waiting_since > slot.loaded_at:
                return "slot_wait"
            self._claimed.setdefault(slot, set()).add(ticket)
            self._holdings.clear()
            if not (ticket.is_resumable or slot.is_protected):
                self._unpausable[slot].add(ticket.owner)
        return "adapter_load" if slot.loading else None

    def has_turn(self, ticket: Ticket) -> bool:
        """Say whether others were paused for it, or its tenant is due a time slice for it."""
        return ticket.has_made_room or self._awaits_slice(ticket)

    def may_make_room(self, ticket: Ticket) -> bool:
        """Allow each tenant to preempt for one adapter a pass, to count its share correctly."""
        return self._table.lacks_slot(ticket) and ticket.owner not in self._have_preempted

    def make_room(self, ticket: Ticket, *, outranks_any: bool) -> list[Ticket]:
        """Return the requests to pause so that its adapter gets a slot and memory."""
        revision = ticket.revision
        assert revision is not None
        self._have_preempted.add(ticket.owner)
        if ticket.has_made_room and any(map(self._is_being_vacated, self._table.busy)):
            return []
        victims = self._choose_victims(ticket, revision)
        if outranks_any and not victims:
            victims = self._choose_own_victims(ticket, revision)
        ticket.has_made_room = bool(victims)
        self._refused.pop(ticket.owner, None)
        if victims:
            # Those that were only waiting on a slot lose their claim to it.
            self._claimed = {s: by for s, by in self._claimed.items() if by.isdisjoint(victims)}
            self._holdings.clear()
        for victim in victims:
            # Otherwise a large adapter could lose its slot each time that it had been loaded.
            if victim.owner not in self._served:
                victim.is_oversize |= victim.is_due_a_slice(self._now, is_within_share=False)
        return [victim for victim in victims if victim in self._running]

    @cached_property
    def _served(self) -> set[str]:
        return {ticket.owner for ticket in self._running}

    def _awaits_slice(self, ticket: Ticket) -> bool:
        return ticket.is_oversize and ticket.owner not in self._served

    @cached_property
    def _unpausable(self) -> dict[Slot, set[str]]:
        """Map each unpinned slot to the tenants whose replies on it cannot be paused."""
        owners = defaultdict(set)
        for slot in self._table.busy:
            for user in slot.users:
                if not user.is_resumable:
                    owners[slot].add(user.owner)
        return owners

    def _choose_victims(self, ticket: Ticket, revision: RevisionId) -> list[Ticket]:
        table = self._table
        need = table.footprint_of(revision)
        if not any(shortfall := table.shortfall(need, self._claimed.keys())):
            return []
        scarce = self._scarcest(shortfall)
        capacity = table.unpinned_room[scarce]
        preemption = Preemption(
            self._holdings_of(scarce), capacity, ticket, need[scarce], self._now
        )
        ticket.is_oversize |= preemption.is_oversize_slice
        return preemption.victims(shortfall[scarce])

    def _choose_own_victims(self, ticket: Ticket, revision: RevisionId) -> list[Ticket]:
        need = self._table.footprint_of(revision)
        kept = self._claimed.keys() | self._warm_for_others(ticket.owner, need)
        if not any(shortfall := self._table.shortfall(need, kept)):
            return []
        scarce = self._scarcest(shortfall)
        allocations = self._holdings_of(scarce).allocations
        return own_victims(allocations, ticket, shortfall[scarce], self._now)

    def _holdings_of(self, resource: int) -> Holdings:
        """Return who holds a resource, by using an unpinned slot or by a claim that may be lost."""
        if resource not in self._holdings:
            slots = chain(self._table.busy, filter(self._table.spare.__contains__, self._claimed))
            allocations = [
                Allocation(tickets, slot.footprint[resource])
                for slot in slots
                if slot.footprint[resource] and (tickets := slot.users or self._claimed.get(slot))
                if not any(map(self._awaits_slice, tickets))
            ]
            self._holdings[resource] = Holdings(allocations)
        return self._holdings[resource]

    def _scarcest(self, lacking: Footprint) -> int:
        """Return the index of the resource of which the largest part is lacking."""
        room = self._table.memory.room
        # Slots come last and win a tie, since a share of them is never less than a whole adapter.
        indices = reversed(range(len(room)))
        return max(indices, key=lambda index: lacking[index] / max(room[index], 1))

    def _is_being_vacated(self, slot: Slot) -> bool:
        """Say whether all of the slot's users are paused, but the engine has yet to drop them."""
        is_paused = bool(slot.users) and not any(user in self._running for user in slot.users)
        return is_paused and not slot.is_protected

    def _warm_for_others(self, owner: str, need: Footprint) -> list[Slot]:
        """Return the spare slots that others have just used, if `owner` already has its share.

        It must leave those alone, or each of their requests would pay for a pause and a load.
        """
        table = self._table
        if not (self._is_shared and any(lacking := table.lacking(need))):
            return []
        since = self._now - TIME_SLICE_SECONDS
        warm = [s for s in table.spare if s.last_used > since and s.last_owner not in ("", owner)]
        scarce = self._scarcest(lacking)
        held: Counter[str] = Counter()
        for slot in warm:
            held[slot.last_owner] += slot.footprint[scarce]
        for slot in table.busy if warm else ():
            for tenant in {user.owner for user in slot.users}:
                held[tenant] += slot.footprint[scarce]
        share = max(table.unpinned_room[scarce] / len({owner, *held}), 1)
        has_share = share <= held[owner] or owner in self._swapping
        return [slot for slot in warm if has_share and held[slot.last_owner] <= share]

    def _would_take_the_last(self, ticket: Ticket, revision: RevisionId) -> bool:
        """Say whether a tenant's second or later unpausable reply would take the last slot."""
        table = self._table
        unpausable = self._unpausable
        if revision in table.protected or table.find(revision) in unpausable:
            return False
        is_last = len(unpausable) >= table.memory.room.slots - len(table.pinned) - 1
        return is_last and any(ticket.owner in owners for owners in unpausable.values())

    def _await_memory(self, owner: str | None, shortfall: Footprint) -> None:
        """Keep what memory is spare now, or comes free, from the tenant's later requests."""
        # What frees a part frees the whole too, so plain adapters need not wait behind extras.
        whole = max(shortfall.bytes - shortfall.lora_bytes - shortfall.extras_bytes, 0)
        memory = shortfall._replace(bytes=whole, slots=0)
        self._awaited[owner] = self._awaited[owner].plus(memory)
        counted_on = (slot for slot in self._table.spare if slot.footprint.overlaps(memory))
        self._draining.close((slot for slot in counted_on if slot not in self._claimed), owner)
