"""How much of the device's KV the running requests take, worked out from their tokens.

vLLM does not say who holds its blocks, so the agent keeps these books for both engines.
"""

from collections import Counter
from collections.abc import Collection

from lorakeet_node_agent.pool.fair_order import PIECE_TOKENS, Ticket
from lorakeet_node_agent.pool.pausing import Hold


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
