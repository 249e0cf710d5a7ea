"""Lets a tenant's request take the place of its own less urgent ones, and of nobody else's."""

from collections.abc import Iterable

from lorakeet_node_agent.admission.pausing import Allocation
from lorakeet_node_agent.admission.ticket import Ticket


class Priorities:
    """The range of each tenant's priorities. A lower number is more urgent."""

    def __init__(self, tickets: Iterable[Ticket] = ()) -> None:
        self._first: dict[str, int] = {}
        self._last: dict[str, int] = {}
        for ticket in tickets:
            tenant = ticket.tenant
            self._first[tenant] = min(ticket.priority, self._first.get(tenant, ticket.priority))
            self._last[tenant] = max(ticket.priority, self._last.get(tenant, ticket.priority))
        self.are_mixed = self._first != self._last
        """Whether any tenant has requests of several priorities."""

    def outranks_any(self, ticket: Ticket) -> bool:
        return self.are_mixed and ticket.priority < self._last.get(ticket.tenant, ticket.priority)

    def is_outranked(self, ticket: Ticket) -> bool:
        return self.are_mixed and ticket.priority > self._first.get(ticket.tenant, ticket.priority)


def own_victims(
    allocations: Iterable[Allocation], waiter: Ticket, shortfall: float, now: float
) -> list[Ticket]:
    """Return the requests that yield to it, or none if they would not make up the shortfall."""
    own = (each for each in allocations if all(map(waiter.outranks, each.tickets)))
    chosen: list[Ticket] = []
    for victim in sorted(own, key=lambda each: (each.priority, each.since), reverse=True):
        if shortfall > 0 and victim.can_pause(now):
            shortfall -= victim.amount
            chosen += victim.tickets
    return chosen if shortfall <= 0 else []
