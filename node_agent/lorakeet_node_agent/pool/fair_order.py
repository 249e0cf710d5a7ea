"""The order in which waiting requests are served."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from lorakeet_core.block_keys import RevisionId
from lorakeet_core.load import Progress
from lorakeet_core.wire import Level
from lorakeet_node_agent.shares import Shares
from lorakeet_node_agent.timeline import Timeline

# After this long, no later request of the same tenant goes first, whatever its priority.
AGEING_SECONDS = 10.0


@dataclass(eq=False)
class Ticket:
    revision: RevisionId | None
    """None for the base model, which needs no slot."""
    arrived: float
    progress: Progress
    tenant: str = ""
    """Empty for the agent's own loads, which count as nobody's share."""

    charged_output: int = 0
    timeline: Timeline = field(default_factory=Timeline)
    adapter_level: Level = "slot"
    """Where its adapter was when it came."""

    @property
    def tokens(self) -> int:
        return max(self.progress.prefill_tokens, 0) + self.progress.likely_tokens_left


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
