"""One agent as a router sees it, for as long as one state stream lasts."""

from collections.abc import Iterable

from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.common import HEARTBEAT_SECONDS
from lorakeet_core.protocol.load import TYPICAL_REPLY_TOKENS, Progress, total_load
from lorakeet_core.protocol.state_stream import Load, Rates
from lorakeet_router.routing.cost import Backlog, Prices

# An agent that has missed two heartbeats is passed over, well before it is given up on.
SUSPECT_SECONDS = 2.5 * HEARTBEAT_SECONDS
FIRST_EJECTION_SECONDS = 5.0
LONGEST_EJECTION_SECONDS = 120.0


class AgentView:
    def __init__(self, address: AgentAddress, state: AgentState, number: int) -> None:
        self.address = address
        self.state = state
        self.name = address.name
        self.number = number
        self.bit = 1 << number
        self.block_tokens = state.info.block_tokens
        self.backlog = Backlog()
        self.has_seats = True
        """If so, its backlog is the same for every tenant."""
        self.restore_rates: dict[str, float] = {}
        """Seconds for a block, from each tier that it would read."""
        self.trusted_until = 0.0
        self.ejected_until = 0.0
        # What this router has sent there. It knows that before the agent can report it.
        self.requests = 0
        self.prefill_tokens = 0
        self.decode_tokens = 0
        self.prompts = 0
        self.revisions: dict[RevisionId, int] = {}
        self.by_tenant: dict[str, set[Progress]] = {}
        self.promises: dict[bytes, int] = {}
        self._others = Load()
        self._next_ejection = FIRST_EJECTION_SECONDS

    def note_report(self, router: str, prices: Prices, now: float) -> None:
        self.trusted_until = now + SUSPECT_SECONDS
        # Capped, so that a pool which always restores sends a prompt to where it lies.
        self.restore_rates = {
            tier: BLOCK_TOKENS * min(stats.restore_token, prices.prefill_token)
            for tier, stats in self.state.gauges.tiers.items()
            if stats.restore_token is not None
        }
        loads = self.state.gauges.load
        self._others = total_load((), (load for sender, load in loads.items() if sender != router))

    def note_lost_call(self, now: float) -> None:
        if now >= self.ejected_until:
            self.ejected_until = now + self._next_ejection
            self._next_ejection = min(2 * self._next_ejection, LONGEST_EJECTION_SECONDS)

    def note_answer(self) -> None:
        self.ejected_until = 0.0
        self._next_ejection = FIRST_EJECTION_SECONDS

    def is_healthy(self, now: float) -> bool:
        return self.ejected_until <= now <= self.trusted_until

    def backlog_for(self, tenant: str, prices: Prices) -> Backlog:
        """A tenant within its share passes others' queue, and finds a full batch and its own."""
        seats = self.state.info.max_seqs
        own = self.by_tenant.get(tenant, ())
        if self.requests - len(own) < seats or len(own) >= seats / (
            len(self.by_tenant) + (not own)
        ):
            return self.backlog
        return prices.backlog(
            seats,
            total_load(own).prefill_tokens,
            seats * TYPICAL_REPLY_TOKENS,
            Rates(prefill_token=prices.prefill_token, decode_token=prices.decode_token),
            seats,
            has_spare_slot=True,
        )

    def reprice(self, prices: Prices) -> None:
        """Done as things change, so that a decision only reads the result."""
        state = self.state
        others = self._others
        self.has_seats = self.requests < state.info.max_seqs
        spare = state.gauges.spare_slots
        sent = self.revisions
        self.backlog = prices.backlog(
            self.requests + others.requests,
            self.prefill_tokens + others.prefill_tokens,
            self.decode_tokens + others.decode_tokens,
            state.gauges.rates,
            state.info.max_seqs,
            has_spare_slot=spare > len(sent) or spare > len(sent.keys() - state.resident),
            passable=self.prompts + others.prompts if state.info.runs_short_first else 0,
        )


def healthy_of(agents: Iterable[AgentView], now: float) -> list[AgentView]:
    return [agent for agent in agents if agent.is_healthy(now)]
