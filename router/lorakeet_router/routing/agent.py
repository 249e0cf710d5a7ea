"""One agent as a router sees it, for as long as one state stream lasts."""

from collections.abc import Iterable

from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.common import HEARTBEAT_SECONDS
from lorakeet_core.protocol.load import TYPICAL_REPLY_TOKENS, RequestProgress, total_load
from lorakeet_core.protocol.state_stream import Load, Rates
from lorakeet_router.routing.cost import Backlog, CostModel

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
        # While the batch has room, the backlog is the same for every tenant.
        self.has_room = True
        # This has the seconds to restore a block, for each tier that the agent would read.
        self.restore_rates: dict[str, float] = {}
        self.trusted_until = 0.0
        self.ejected_until = 0.0
        # These count what this router has sent there, which it knows before the agent reports it.
        self.requests = 0
        self.prefill_tokens = 0
        self.decode_tokens = 0
        self.prompts = 0
        self.revisions: dict[RevisionId, int] = {}
        self.by_tenant: dict[str, set[RequestProgress]] = {}
        self.provisional: dict[bytes, int] = {}
        self._others = Load()
        self._next_ejection = FIRST_EJECTION_SECONDS

    def note_report(self, router: str, costs: CostModel, now: float) -> None:
        self.trusted_until = now + SUSPECT_SECONDS
        # The cap at prefill's rate sends a prompt to its KV even in a pool that always restores.
        self.restore_rates = {
            tier: BLOCK_TOKENS * min(stats.restore_token, costs.prefill_token)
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

    def backlog_for(self, tenant: str, costs: CostModel) -> Backlog:
        """Return a tenant's backlog. Within its share, that is a full batch and its own prompts."""
        max_seqs = self.state.info.max_seqs
        own = self.by_tenant.get(tenant, ())
        tenants = len(self.by_tenant) if own else len(self.by_tenant) + 1
        if self.requests - len(own) < max_seqs or len(own) >= max_seqs / tenants:
            return self.backlog
        return costs.backlog(
            max_seqs,
            total_load(own).prefill_tokens,
            max_seqs * TYPICAL_REPLY_TOKENS,
            Rates(prefill_token=costs.prefill_token, decode_token=costs.decode_token),
            max_seqs,
            has_spare_slot=True,
        )

    def update_backlog(self, costs: CostModel) -> None:
        """Recompute the backlog. This is done at each change, so that a decision only reads it."""
        state = self.state
        others = self._others
        self.has_room = self.requests < state.info.max_seqs
        spare = state.gauges.spare_slots
        sent = self.revisions
        self.backlog = costs.backlog(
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
