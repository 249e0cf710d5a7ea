"""Tracks which revisions have a tokenizer of their own, so that no one scans the many without."""

from collections.abc import Collection, Mapping

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.state_stream import StateUpdate
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER

Holding = tuple[AgentAddress, RevisionId]


class OwnTokenizerIndex:
    def __init__(self) -> None:
        self._digests: dict[AgentAddress, dict[RevisionId, str]] = {}
        self._holdings: dict[str, set[Holding]] = {}

    @property
    def by_digest(self) -> Mapping[str, Collection[Holding]]:
        """The holdings that report each tokenizer."""
        return self._holdings

    def apply(self, agent: AgentAddress, update: StateUpdate | None) -> None:
        """Apply an update from an agent's state stream. None means that the stream has ended."""
        if update is None or update.info:
            for revision in list(self._digests.get(agent, ())):
                self._remove(agent, revision)
            self._digests.pop(agent, None)
        if update is None:
            return
        for revision in update.dropped_holdings:
            self._remove(agent, revision)
        for holding in update.holdings:
            self._remove(agent, holding.id)
            if holding.tokenizer is not None and holding.tokenizer != BASE_TOKENIZER:
                self._digests.setdefault(agent, {})[holding.id] = holding.tokenizer
                self._holdings.setdefault(holding.tokenizer, set()).add((agent, holding.id))

    def _remove(self, agent: AgentAddress, revision: RevisionId) -> None:
        if digest := self._digests.get(agent, {}).pop(revision, None):
            self._holdings[digest].remove((agent, revision))
            if not self._holdings[digest]:
                del self._holdings[digest]
