"""What this router has sent to one agent. It knows that before the agent can report it."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager

from lorakeet_core.block_keys import RevisionId
from lorakeet_core.load import Progress

# The last word of a reply may overtake the state stream's news of its blocks.
PROMISE_SECONDS = 0.25


class Dispatches:
    def __init__(self) -> None:
        self.in_flight: set[Progress] = set()
        self.revisions: Counter[RevisionId | None] = Counter()
        self._promised: dict[bytes, int] = {}

    def cached_blocks(self, keys: Sequence[bytes], reported: Set[bytes]) -> int:
        """An agent holds a block only with all its parents, so a binary search finds the end."""
        return bisect_left(
            keys, True, key=lambda key: key not in reported and key not in self._promised
        )

    @contextmanager
    def track(
        self, progress: Progress, revision: RevisionId | None, keys: Sequence[bytes]
    ) -> Iterator[None]:
        self.in_flight.add(progress)
        self.revisions[revision] += 1
        for key in keys:
            self._promised[key] = self._promised.get(key, 0) + 1
        try:
            yield
        finally:
            self.in_flight.remove(progress)
            self.revisions -= Counter([revision])
            if progress.generated:
                asyncio.get_running_loop().call_later(PROMISE_SECONDS, self._withdraw, keys)
            else:
                self._withdraw(keys)

    def _withdraw(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if left := self._promised.pop(key) - 1:
                self._promised[key] = left
