"""The order in which waiting requests are served."""
# MERGED How much of the recent work each tenant has had. Work makes it fade, so it needs no clock.

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from lorakeet_node_agent.admission.ticket import Ticket

_HEAVY_OVER_MEAN = 1.25

# After this long, no later request of the same tenant goes first, whatever its priority.
AGEING_SECONDS = 10.0


class Shares:
    def __init__(self, memory_tokens: int) -> None:
        """What a tenant had fades to a third while so many tokens are served."""
        self._memory = memory_tokens
        self._tokens: dict[str, float] = {}
        self._heavy_above = math.inf

    def of(self, tenant: str) -> float:
        return self._tokens.get(tenant, 0.0)

    def is_heavy(self, tenant: str) -> bool:
        """Never true of a tenant that has had the agent to itself, or of equals."""
        return self.of(tenant) > self._heavy_above

    def charge(self, tokens: Mapping[str, int]) -> None:
        """By tenant."""
        fade = math.exp(-min(sum(tokens.values()) / self._memory, 1))
        kept = {name: left for name, had in self._tokens.items() if (left := had * fade) >= 1}
        for tenant, count in tokens.items():
            kept[tenant] = kept.get(tenant, 0.0) + count
        self._tokens = kept
        self._heavy_above = _HEAVY_OVER_MEAN * sum(kept.values()) / len(kept)


def fair_order(
    tickets: Iterable[Ticket], shares: Shares, priority: Callable[[Ticket], int], now: float
) -> Iterator[Ticket]:
    """The tenant that has had the fewest tokens goes next, with its most urgent request."""

    def urgency(ticket: Ticket) -> tuple[bool, int, float]:
        is_young = now - ticket.arrived < AGEING_SECONDS
        return is_young, -priority(ticket) if is_young else 0, ticket.arrived

    queues: dict[str, list[Ticket]] = defaultdict(list)
    for ticket in sorted(tickets, key=urgency):
        queues[ticket.tenant].append(ticket)
    turns = [(shares.of(tenant), queue[0].arrived, tenant, 0) for tenant, queue in queues.items()]
    heapq.heapify(turns)
    while len(turns) > 1:
        had, _, tenant, at = heapq.heappop(turns)
        queue = queues[tenant]
        yield queue[at]
        if at + 1 < len(queue):
            heapq.heappush(turns, (had + queue[at].tokens, queue[at + 1].arrived, tenant, at + 1))
    for _, _, tenant, at in turns:
        yield from queues[tenant][at:]
