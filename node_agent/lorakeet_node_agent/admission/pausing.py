"""Whose replies are paused when a tenant lacks seats, slots or memory. It is told the time.

A tenant within its equal share takes at once from those over theirs. That cannot help when there
are more tenants than slots, or when one request is larger than a share. So a tenant that holds
none, and has waited, takes a turn from those that have had one.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from lorakeet_node_agent.admission.ticket import Ticket


@dataclass(frozen=True, eq=False)
class Hold:
    """What comes free if all of these requests are paused."""

    tickets: Collection[Ticket]
    amount: int

    @property
    def owners(self) -> set[str]:
        return {ticket.owner for ticket in self.tickets}

    @property
    def since(self) -> float:
        return min(ticket.admitted_at for ticket in self.tickets)

    def can_pause(self, now: float) -> bool:
        return all(ticket.can_pause(now) for ticket in self.tickets)


class Contest:
    """For one resource, between those who hold it and a request that waits."""

    def __init__(
        self, holds: list[Hold], capacity: float, waiter: Ticket, need: float, now: float
    ) -> None:
        self._holds = holds
        self._waiter = waiter
        self._now = now
        self._held = _held_by_owner(holds)
        # Seats and slots come whole, so no share is less than one.
        self._share = max(capacity / len({waiter.owner, *self._held}), 1)
        own = self._held[waiter.owner]
        self.is_within_share = own + need <= self._share
        self.is_turn_due = not own and waiter.is_due_a_turn(
            now, is_within_share=self.is_within_share
        )

    @property
    def is_oversize_turn(self) -> bool:
        return self.is_turn_due and not self.is_within_share

    def victims(self, shortfall: float) -> list[Ticket]:
        """Empty unless pausing them would make up all of the shortfall."""
        held = self._held.copy()
        left = [hold for hold in self._holds if self._waiter.owner not in hold.owners]
        left = [hold for hold in left if hold.can_pause(self._now)]
        chosen: list[Ticket] = []
        while shortfall > 0:
            if (hold := self._next_to_give_way(left, held)) is None:
                return []
            left.remove(hold)
            held.subtract(dict.fromkeys(hold.owners, hold.amount))
            shortfall -= hold.amount
            chosen += hold.tickets
        return chosen

    def _next_to_give_way(self, holds: list[Hold], held: Counter[str]) -> Hold | None:
        def weight(hold: Hold) -> float:
            return min(held[owner] for owner in hold.owners)

        over = [hold for hold in holds if weight(hold) > self._share]
        if over and (self.is_within_share or self.is_turn_due):
            return max(over, key=lambda hold: (weight(hold), -len(hold.tickets), hold.since))
        served = [hold for hold in holds if any(t.has_had_turn(self._now) for t in hold.tickets)]
        if served and self.is_turn_due:
            return min(served, key=lambda hold: hold.since)
        return None


def outgrown(holds: list[Hold], capacity: float, now: float) -> list[Ticket]:
    """Replies grow. These are the newest of the largest holders, until the rest fit again."""
    held = _held_by_owner(holds)
    excess = sum(hold.amount for hold in holds) - capacity
    left = [hold for hold in holds if hold.can_pause(now)]
    chosen: list[Ticket] = []
    # A tenant that is alone may keep more than fits: its engine lets those wait.
    while excess > 0 and len(owners := [owner for owner in held if held[owner] >= 1]) > 1:
        largest = max(owners, key=held.__getitem__)
        own = [hold for hold in left if largest in hold.owners]
        if not own:
            break
        left.remove(hold := max(own, key=lambda hold: hold.since))
        held[largest] -= hold.amount
        excess -= hold.amount
        chosen += hold.tickets
    return chosen


def _held_by_owner(holds: list[Hold]) -> Counter[str]:
    held: Counter[str] = Counter()
    for hold in holds:
        held.update(dict.fromkeys(hold.owners, hold.amount))
    return held
