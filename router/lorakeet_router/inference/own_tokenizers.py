"""Tracks the adapters in slots that may have a tokenizer of their own, which most have not."""

from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.state_stream import RevisionState, StateUpdate
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER

# With `slots: auto`, thousands may be idle in slots, and each vocabulary takes a process here.
NEWEST_KEPT = 8


class OwnTokenizerIndex:
    def __init__(self) -> None:
        self._in_slots: dict[AgentAddress, dict[RevisionId, RevisionState]] = {}
        """Each agent's holdings are in the order in which they got their slots."""

    def apply(self, agent: AgentAddress, update: StateUpdate | None) -> None:
        """Apply an update from an agent's state stream. None means that the stream has ended."""
        if update is None or update.info:
            self._in_slots.pop(agent, None)
        if update is None:
            return
        in_slots = self._in_slots.setdefault(agent, {})
        for revision in update.dropped_holdings:
            in_slots.pop(revision, None)
        for holding in update.holdings:
            if holding.level == "slot" and holding.tokenizer != BASE_TOKENIZER:
                in_slots[holding.id] = holding
            else:
                in_slots.pop(holding.id, None)

    def to_keep(self, agent: AgentAddress, state: AgentState) -> list[RevisionId]:
        """Return the agent's revisions whose tokenizers are loaded ahead, and never evicted."""
        in_slots = self._in_slots.get(agent, {})
        if not state.info.auto_slots:
            return list(in_slots)
        holdings = list(in_slots.values())
        in_use = set(state.gauges.in_use)
        older = (h for h in holdings[:-NEWEST_KEPT] if h.pinned or h.id.name in in_use)
        return [held.id for held in (*older, *holdings[-NEWEST_KEPT:])]
