"""The order in which waiting requests are served."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from lorakeet_node_agent.admission.ticket import Ticket

_HEAVY_OVER_MEAN = 1.25
# After this long, no later request of the same tenant goes first for its adapter's priority.
AGEING_SECONDS = 10.0


class TokenUsage:
    """Each tenant's recent tokens. They fade to a third while `window_tokens` more are served."""

    def __init__(self, window_tokens: int) -> None:
        self._window = window_tokens
        self._tokens: dict[str, float] = {}
        self._heavy_above = math.inf

    def of(self, tenant: str) -> float:
        return self._tokens.get(tenant, 0.0)

    def is_heavy(self, tenant: str) -> bool:
        """Say whether a tenant is well over the mean. One that is alone or among equals is not."""
        return self.of(tenant) > self._heavy_above

    def charge(self, tokens: Mapping[str, int]) -> None:
        fade = math.exp(-min(sum(tokens.values()) / self._window, 1))
        kept = {name: left for name, had in self._tokens.items() if (left := had * fade) >= 1}
        for tenant, count in tokens.items():
            kept[tenant] = kept.get(tenant, 0.0) + count
        self._tokens = kept
        self._heavy_above = _HEAVY_OVER_MEAN * sum(kept.values()) / len(kept)


def fair_order(
    tickets: Iterable[Ticket], usage: TokenUsage, priority: Callable[[Ticket], int], now: float
) -> Iterator[Ticket]:
    """Serve the tenant that has had the fewest tokens next, with its most urgent request."""

    def urgency(ticket: Ticket) -> tuple[int, bool, int, float]:
        # A request's own priority does not age, or a long backlog of batch work would come first.
        if now - ticket.arrived < AGEING_SECONDS:
            return ticket.priority, True, -priority(ticket), ticket.arrived
        return ticket.priority, False, 0, ticket.arrived

    queues: dict[str, list[Ticket]] = defaultdict(list)
    for ticket in sorted(tickets, key=urgency):
        queues[ticket.tenant].append(ticket)
    heap = [(usage.of(tenant), queue[0].arrived, tenant, 0) for tenant, queue in queues.items()]
    heapq.heapify(heap)
    while len(heap) > 1:
        had, _, tenant, at = heapq.heappop(heap)
        queue = queues[tenant]
        yield queue[at]
        if at + 1 < len(queue):
            heapq.heappush(heap, (had + queue[at].tokens, queue[at + 1].arrived, tenant, at + 1))
    for _, _, tenant, at in heap:
        yield from queues[tenant][at:]
