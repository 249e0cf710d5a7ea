"""One agent as a router sees it, for as long as one state stream lasts."""

from collections.abc import Iterable

from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.common import DEVICE, HEARTBEAT_SECONDS
from lorakeet_core.protocol.load import TYPICAL_REPLY_TOKENS, RequestProgress, total_load
from lorakeet_core.protocol.state_stream import Load, Rates, RevisionState
from lorakeet_router.routing.cost import NO_SLOT, Backlog, CostModel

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
        # These are the adapters of running requests, while other routers have any there.
        self.in_use: frozenset[str] = frozenset()
        # These are the sizes of those `revisions` that are not in a slot yet.
        self._unloaded: dict[RevisionId, int] = {}
        self._unloaded_bytes = 0
        self._seats = state.info.max_seqs
        # Part of the room is only for extras, which few adapters have.
        room = state.info.adapter_room
        self._extras_room = room.bytes - room.lora_bytes if room else 0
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
        self.in_use = frozenset(self.state.gauges.in_use if self._others.requests else ())
        self._seats = self._count_seats()

    def note_sent(self, revision: RevisionId, size: int) -> bool:
        """Count one request more on an adapter, and return whether it is the only one."""
        count = self.revisions.get(revision, 0)
        self.revisions[revision] = count + 1
        if not count and revision not in self.state.resident:
            self._await_load(revision, size)
        return not count

    def note_ended(self, revision: RevisionId) -> bool:
        """Count one request less on an adapter, and return whether it was the last."""
        if others := self.revisions.pop(revision) - 1:
            self.revisions[revision] = others
        else:
            self._unloaded_bytes -= self._unloaded.pop(revision, 0)
        return not others

    def note_holding(self, holding: RevisionState) -> None:
        if holding.id in self.revisions:
            known = self._unloaded.pop(holding.id, 0)
            self._unloaded_bytes -= known
            if holding.level != "slot":
                self._await_load(holding.id, holding.footprint.lora_bytes or known)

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
        )

    def update_backlog(self, costs: CostModel) -> None:
        """Recompute the backlog. This is done at each change, so that a decision only reads it."""
        state = self.state
        others = self._others
        self.has_room = self.requests < state.info.max_seqs
        spare_bytes = NO_SLOT
        if state.gauges.spare_slots > len(self._unloaded):
            taken = self._extras_room + self._unloaded_bytes
            spare_bytes = max(state.gauges.spare_bytes - taken, 0)
        self.backlog = costs.backlog(
            self.requests + others.requests,
            self.prefill_tokens + others.prefill_tokens,
            self.decode_tokens + others.decode_tokens,
            state.gauges.rates,
            self._seats,
            spare_bytes=spare_bytes,
            passable=self.prompts + others.prompts if state.info.runs_short_first else 0,
        )

    def _await_load(self, revision: RevisionId, size: int) -> None:
        self._unloaded[revision] = size
        self._unloaded_bytes += size

    def _count_seats(self) -> int:
        """Return how many requests like its present ones fit in both its batch and its KV."""
        max_seqs = self.state.info.max_seqs
        device = self.state.gauges.tiers.get(DEVICE)
        requests = self.requests + self._others.requests
        if not (device and device.held_bytes and requests):
            return max_seqs
        # Of the requests that have had no token, usually only one holds KV.
        holders = min(requests - self.prompts - self._others.prompts + 1, requests)
        return min(max(holders * device.size // device.held_bytes, holders, 1), max_seqs)


def healthy_of(agents: Iterable[AgentView], now: float) -> list[AgentView]:
    return [agent for agent in agents if agent.is_healthy(now)]
