"""What the live agents report, indexed by adapter, and what of that is new in a pass."""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.state_stream import RevisionState
from lorakeet_operator.planner.changes import changed_keys
from lorakeet_operator.planner.sizes import SizeReports


@dataclass
class News:
    """What agents have reported since the last pass."""

    names: set[str] = field(default_factory=set)
    """The adapters whose holdings have changed."""
    keys: set[str] = field(default_factory=set)
    """The digests whose copies or size have changed, and the requests with another answer."""


class Fleet:
    """The agents of each pool. It serves for as long as none joins, restarts, drains or stops."""

    def __init__(self, pools: Container[str], agents: Mapping[AgentAddress, AgentState]) -> None:
        self._pools = pools
        self._seen = {address: AgentState(state.info) for address, state in agents.items()}
        self._holdings: dict[tuple[str, str, str], dict[str, RevisionState]] = {}
        self.resident: Counter[str] = Counter()
        """How many slots each adapter has, if it has any."""
        self.sizes = SizeReports({state.epoch for a, state in agents.items() if a.pool in pools})

    def update(
        self, agents: Mapping[AgentAddress, AgentState], quiet: Container[AgentAddress]
    ) -> News:
        news = News()
        for address, state in agents.items():
            if address in quiet:
                continue
            seen = self._seen[address]
            self._update_resident(seen, state)
            if address.pool not in self._pools:
                continue
            self._update_holdings(address, seen, state, news)
            if orders := changed_keys(seen.resolutions, state.resolutions):
                seen.resolutions = state.resolutions.copy()
            if digests := changed_keys(seen.copies, state.copies):
                seen.copies = state.copies.copy()
            news.keys |= orders | digests
        news.keys |= self.sizes.settle()
        return news

    def holdings(self, pool: str, revision: RevisionId) -> Mapping[str, RevisionState]:
        """Return a revision's holdings, by the name of each agent that reports one."""
        return self._holdings.get((pool, revision.name, revision.digest), {})

    def has_copy(self, pool: str, revision: RevisionId) -> bool:
        return any(held.level != "absent" for held in self.holdings(pool, revision).values())

    def failures(self, pool: str, revision: RevisionId) -> dict[str, Failure]:
        holdings = self.holdings(pool, revision)
        return {agent: held.failure for agent, held in holdings.items() if held.failure}

    def _update_resident(self, seen: AgentState, state: AgentState) -> None:
        self.resident.update(revision.name for revision in state.resident - seen.resident)
        for revision in seen.resident - state.resident:
            self.resident[revision.name] -= 1
            if not self.resident[revision.name]:
                del self.resident[revision.name]
        seen.resident = state.resident.copy()

    def _update_holdings(
        self, address: AgentAddress, seen: AgentState, state: AgentState, news: News
    ) -> None:
        if seen.holdings == state.holdings:
            return
        # Unlike a lookup, this hashes only the revisions that differ.
        differing = seen.holdings.items() ^ state.holdings.items() if seen.holdings else None
        for revision in state.holdings if differing is None else {key for key, _ in differing}:
            key = address.pool, revision.name, revision.digest
            by_agent = self._holdings.setdefault(key, {})
            held = state.holdings.get(revision)
            self.sizes.replace(address, state, by_agent.pop(address.name, None), held)
            if held:
                by_agent[address.name] = held
            elif not by_agent:
                del self._holdings[key]
            news.names.add(revision.name)
        seen.holdings = state.holdings.copy()
