"""A router's or the operator's copy of one agent's state, kept by applying its state stream.

The fields are those of `StateUpdate`, except the KV blocks, which routers index separately.
"""

from dataclasses import dataclass, field

from lorakeet_core.errors import ProtocolError
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.purges import PurgeStatus
from lorakeet_core.protocol.state_stream import (
    AgentInfo,
    Gauges,
    OverrideStatus,
    Resolution,
    RevisionState,
    StateUpdate,
)


@dataclass
class AgentState:
    info: AgentInfo
    epoch: str = ""
    sequence: int = 0
    gauges: Gauges = field(default_factory=Gauges)
    holdings: dict[RevisionId, RevisionState] = field(default_factory=dict)
    resident: set[RevisionId] = field(default_factory=set)
    """The revisions that are in a device slot."""
    resolutions: dict[str, Resolution] = field(default_factory=dict)
    copies: dict[str, bool] = field(default_factory=dict)
    tuning: OverrideStatus = field(default_factory=OverrideStatus)
    purging: PurgeStatus = field(default_factory=PurgeStatus)

    def holding(self, revision: RevisionId) -> RevisionState:
        return self.holdings.get(revision) or RevisionState(revision)


def apply_update(state: AgentState | None, update: StateUpdate) -> AgentState:
    """Return the state after an update. A gap raises ProtocolError: only a snapshot mends it."""
    if update.info is not None:
        state = AgentState(update.info, update.epoch)
    elif state is None or (update.epoch, update.sequence) != (state.epoch, state.sequence + 1):
        raise ProtocolError(f"the state stream has a gap before update {update.sequence}")
    state.sequence = update.sequence
    state.gauges = update.gauges
    for revision in update.dropped_holdings:
        state.holdings.pop(revision, None)
        state.resident.discard(revision)
    for holding in update.holdings:
        state.holdings[holding.id] = holding
        if holding.level == "slot":
            state.resident.add(holding.id)
        else:
            state.resident.discard(holding.id)
    if update.resolutions is not None:
        state.resolutions = {resolution.order: resolution for resolution in update.resolutions}
    for digest in update.dropped_copies:
        state.copies.pop(digest, None)
    state.copies |= update.copies
    state.tuning = update.tuning or state.tuning
    state.purging = update.purging or state.purging
    return state
