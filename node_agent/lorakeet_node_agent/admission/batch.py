"""Whether a request fits in the batch. KV is counted here, as vLLM does not say who holds it."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from lorakeet_node_agent.admission.fair_order import AGEING_SECONDS
from lorakeet_node_agent.admission.pausing import Allocation, Holdings, Preemption, overflow_victims
from lorakeet_node_agent.admission.priorities import Priorities, own_victims
from lorakeet_node_agent.admission.ticket import PREFIX_CHUNK_TOKENS, Ticket

# Replies that cannot be paused leave this part of the batch and of the KV to others.
_RESERVED_PART = 1 / 8
# An admission leaves this part of the KV for replies to grow into, or the next pass would undo it.
_GROWTH_PART = 1 / 32


class KvUsage:
    """The KV that some requests take, worked out from their tokens. A common prefix counts once."""

    def __init__(self, running: Collection[Ticket]) -> None:
        self.tokens = 0
        self._tickets: set[Ticket] = set()
        self._sharers: Counter[bytes] = Counter()
        self._holdings: Holdings | None = None
        for ticket in running:
            self.add(ticket)

    def need_of(self, ticket: Ticket) -> int:
        shared = sum(key in self._sharers for key in ticket.prefix_keys)
        return ticket.kv_tokens - shared * PREFIX_CHUNK_TOKENS

    def add(self, ticket: Ticket) -> None:
        self.tokens += self.need_of(ticket)
        self._tickets.add(ticket)
        self._holdings = None
        self._sharers.update(ticket.prefix_keys)

    def holdings(self) -> Holdings:
        self._holdings = self._holdings or Holdings(list(map(self._allocation, self._tickets)))
        return self._holdings

    def _allocation(self, ticket: Ticket) -> Allocation:
        """Return a request's KV, with an equal part of any prefix that it shares."""
        others_part = sum(1 - 1 / self._sharers[key] for key in ticket.prefix_keys)
        return Allocation([ticket], ticket.kv_tokens - int(others_part * PREFIX_CHUNK_TOKENS))


@dataclass
class BatchCapacity:
    """The places in the batch and the room in the device's KV, for one pass over the queue."""

    running: dict[Ticket, None]
    max_seqs: int
    kv_tokens: float
    now: float
    is_contended: bool
    is_shared: bool
    priorities: Priorities

    def __post_init__(self) -> None:
        self._reserved_places = min(math.ceil(self.max_seqs * _RESERVED_PART), self.max_seqs - 1)
        # A tenant that is alone, with one priority, leaves the sharing of KV to its engine.
        shares_kv = self.is_contended or self.priorities.are_mixed
        self._kv_limit = self.kv_tokens if shares_kv else math.inf
        self._summed_kv = sum(ticket.kv_tokens for ticket in self.running)
        self._kv_usage: KvUsage | None = None
        self._place_victims: dict[tuple[str, int], list[Ticket]] = {}
        self._places: Holdings | None = None
        self._out_of_kv: set[str] = set()
        self._closed_to: set[str] = set()
        self._awaiting_kv: dict[str, Ticket] = {}
        """Each tenant's less urgent requests may not take the KV that this one waits for."""
        self._no_more_unpausable: set[str] = set()
        self._is_draining = False

    def add(self, ticket: Ticket) -> None:
        self.running[ticket] = None
        self._place_victims.clear()
        self._places = None
        self._summed_kv += ticket.kv_tokens
        if self._kv_usage:
            self._kv_usage.add(ticket)

    def remove(self, ticket: Ticket) -> None:
        del self.running[ticket]
        self._place_victims.clear()
        self._places = None
        self._summed_kv -= ticket.kv_tokens
        self._kv_usage = None

    def overflow_victims(self) -> list[Ticket]:
        if self._summed_kv <= self._kv_limit:
            return []
        return overflow_victims(self._count_kv().holdings().allocations, self._kv_limit, self.now)

    def kv_shortfall(self, kv_tokens: float) -> float:
        """Return how many tokens a cache of this size would lack, with room for replies to grow."""
        room = kv_tokens - self.kv_tokens * _GROWTH_PART
        return self._count_kv().tokens - room if self._summed_kv > room else 0

    def has_place_for(self, ticket: Ticket) -> bool:
        """Say whether a place in the batch is free, or another request would give one up."""
        return self._victims_for_place(ticket) is not None

    def victims_for(self, ticket: Ticket) -> list[Ticket] | None:
        """Return the requests to pause so that it can run (often none), or None if it must wait."""
        if (for_place := self._victims_for_place(ticket)) is None:
            return None
        if not (ticket.is_resumable or self._leaves_room(ticket)):
            self._no_more_unpausable.add(ticket.owner)
            return None
        for_kv = self._victims_for_kv(ticket)
        # Whoever is paused for its KV leaves a place in the batch too.
        return for_place if for_kv == [] else for_kv

    def _victims_for_place(self, ticket: Ticket) -> list[Ticket] | None:
        owner = ticket.owner
        if self._is_draining or owner in self._closed_to:
            return None
        if owner in self._awaiting_kv and self._awaiting_kv[owner].outranks(ticket):
            return None
        if len(self.running) < self.max_seqs:
            return []
        kind = owner, ticket.priority
        if kind not in self._place_victims:
            self._places = self._places or Holdings([Allocation([t], 1) for t in self.running])
            preemption = Preemption(self._places, self.max_seqs, ticket, 1, self.now)
            victims = preemption.victims(1) or self._own_victims(self._places, ticket, 1)
            self._place_victims[kind] = victims
        return self._place_victims[kind] or None

    def _own_victims(self, holdings: Holdings, ticket: Ticket, shortfall: float) -> list[Ticket]:
        if not self.priorities.outranks_any(ticket):
            return []
        return own_victims(holdings.allocations, ticket, shortfall, self.now)

    def _victims_for_kv(self, ticket: Ticket) -> list[Ticket] | None:
        room = self._kv_limit * (1 - _GROWTH_PART)
        if not self.running or self._summed_kv + ticket.kv_tokens <= room:
            return []
        usage = self._count_kv()
        need = usage.need_of(ticket)
        if (shortfall := min(usage.tokens + need - room, usage.tokens)) <= 0:
            return []
        if ticket.owner not in self._out_of_kv:
            preemption = Preemption(usage.holdings(), room, ticket, need, self.now)
            ticket.is_oversize |= preemption.is_oversize_slice
            victims = preemption.victims(shortfall)
            if victims := victims or self._own_victims(usage.holdings(), ticket, shortfall):
                return victims
            can_all_pause = all(each.is_resumable for each in self.running)
            if preemption.is_within_share and not can_all_pause:
                return []  # The engine has a queue of its own, and may find room sooner.
            self._out_of_kv.add(ticket.owner)
            self._awaiting_kv[ticket.owner] = ticket
            # Short requests never use up a time slice, so room is made by admitting no more.
            self._is_draining = preemption.is_slice_due and can_all_pause
        if self.now - ticket.waiting_since >= AGEING_SECONDS:
            # Otherwise its tenant's smaller requests could pass it for ever.
            self._closed_to.add(ticket.owner)
        return None

    def _leaves_room(self, ticket: Ticket) -> bool:
        """Say whether an unpausable reply may start. Only a tenant's first may use the reserve."""
        if ticket.owner in self._no_more_unpausable:
            return False
        unpausable = [each for each in self.running if not each.is_resumable]
        if all(each.owner != ticket.owner for each in unpausable):
            return True
        leaves_places = len(unpausable) < self.max_seqs - self._reserved_places
        return leaves_places and self._leaves_kv([*unpausable, ticket])

    def _leaves_kv(self, tickets: list[Ticket]) -> bool:
        room = self.kv_tokens * (1 - _RESERVED_PART)
        # Counting each reply at its longest costs throughput, so it is done only among tenants.
        if self.is_shared:
            room -= sum(each.progress.most_tokens_left for each in tickets)
        return sum(each.kv_tokens for each in tickets) <= room or KvUsage(tickets).tokens <= room

    def _count_kv(self) -> KvUsage:
        """Find the common prefixes. That takes time, so callers try the plain sum first."""
        self._kv_usage = self._kv_usage or KvUsage(self.running)
        return self._kv_usage
