"""Chooses whose replies are paused when a tenant lacks places in the batch, slots or memory.

A tenant within its equal share takes at once from those over theirs. That cannot help when there
are more tenants than slots, or when one request is larger than a share. So a tenant that holds
none, and has waited, takes a time slice from those that have used theirs.
"""

from collections import Counter
from collections.abc import Collection

from lorakeet_node_agent.admission.ticket import Ticket


class Allocation:
    """The amount of a resource that comes free if all of these requests are paused."""

    def __init__(self, tickets: Collection[Ticket], amount: int) -> None:
        self.tickets = tickets
        self.amount = amount
        self.owners = {ticket.owner for ticket in tickets}

    @property
    def since(self) -> float:
        return min(ticket.admitted_at for ticket in self.tickets)

    @property
    def priority(self) -> int:
        return min(ticket.priority for ticket in self.tickets)

    def or_less_urgent(self, others: list["Allocation"]) -> "Allocation":
        """Return what its tenant would rather lose. Priorities never choose between tenants."""
        if len(self.owners) > 1:
            return self
        own = (each for each in others if each.owners == self.owners)
        return max([self, *sorted(own, key=lambda each: -each.since)], key=lambda e: e.priority)

    def can_pause(self, now: float) -> bool:
        return all(ticket.can_pause(now) for ticket in self.tickets)


class Holdings:
    """Who holds one resource. Every waiting tenant looks at it, so it is counted once."""

    def __init__(self, allocations: list[Allocation]) -> None:
        self.allocations = allocations
        self.by_owner: Counter[str] = Counter()
        for each in allocations:
            for owner in each.owners:
                self.by_owner[owner] += each.amount


class Preemption:
    """Decides what one waiting request may take of one resource from those who hold it."""

    def __init__(
        self, holdings: Holdings, capacity: float, waiter: Ticket, need: float, now: float
    ) -> None:
        self._holdings = holdings
        self._owner = waiter.owner
        self._now = now
        # Places in the batch and slots come whole, so no share is less than one.
        self._share = max(capacity / len({waiter.owner, *holdings.by_owner}), 1)
        own = holdings.by_owner[waiter.owner]
        self.is_within_share = own + need <= self._share
        has_waited = waiter.is_due_a_slice(now, is_within_share=self.is_within_share)
        self.is_slice_due = not own and has_waited
        self.is_oversize_slice = self.is_slice_due and not self.is_within_share

    def victims(self, shortfall: float) -> list[Ticket]:
        """Return the requests to pause, or none if they would not make up the whole shortfall."""
        held = self._holdings.by_owner.copy()
        is_any_over = max(held.values(), default=0) > self._share
        if not (self.is_slice_due or (self.is_within_share and is_any_over)):
            return []
        of_others = (each for each in self._holdings.allocations if self._owner not in each.owners)
        left = [each for each in of_others if each.can_pause(self._now)]
        chosen: list[Ticket] = []
        while shortfall > 0:
            if (victim := self._next_victim(left, held)) is None:
                return []
            left.remove(victim)
            held.subtract(dict.fromkeys(victim.owners, victim.amount))
            shortfall -= victim.amount
            chosen += victim.tickets
        return chosen

    def _next_victim(self, allocations: list[Allocation], held: Counter[str]) -> Allocation | None:
        def weight(each: Allocation) -> float:
            return min(held[owner] for owner in each.owners)

        over_share = {owner for owner, amount in held.items() if amount > self._share}
        if over := [each for each in allocations if each.owners <= over_share]:
            victim = max(over, key=lambda each: (weight(each), -len(each.tickets), each.since))
            return victim.or_less_urgent(over)
        if not self.is_slice_due:
            return None
        served = [a for a in allocations if any(t.has_used_slice(self._now) for t in a.tickets)]
        return min(served, key=lambda each: each.since).or_less_urgent(served) if served else None


def overflow_victims(allocations: list[Allocation], capacity: float, now: float) -> list[Ticket]:
    """Replies grow, so return the largest holders' least urgent and newest, until the rest fit."""
    held = Holdings(allocations).by_owner
    excess = sum(each.amount for each in allocations) - capacity
    left = [each for each in allocations if each.can_pause(now)]
    chosen: list[Ticket] = []
    while excess > 0 and (owners := [owner for owner in held if held[owner] >= 1]):
        largest = max(owners, key=held.__getitem__)
        own = [each for each in left if largest in each.owners]
        if len(owners) == 1:
            # A tenant that is alone keeps all of its most urgent: its engine lets those wait.
            first = min(each.priority for each in allocations if largest in each.owners)
            own = [each for each in own if each.priority > first]
        if not own:
            break
        victim = max(own, key=lambda each: (each.priority, each.since))
        left.remove(victim)
        held[largest] -= victim.amount
        excess -= victim.amount
        chosen += victim.tickets
    return chosen
