"""Keeps the list of an agent's holdings, which is long, and changes in few places at a time.

Each load moves a revision or two among thousands. Sets and mappings are compared here in ways that
run no Python code for an entry that is unchanged.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import compress, repeat
from typing import Any

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.state_stream import RevisionState

Holdings = Mapping[RevisionId, RevisionState]


class HoldingsCache:
    """Describes a revision again only when some fact about it has changed."""

    def __init__(self, describe: Callable[[RevisionId], RevisionState | None]) -> None:
        self._describe = describe
        self._holdings: dict[RevisionId, RevisionState] = {}
        self._known: set[RevisionId] = set()
        self._with_digest: dict[str, list[RevisionId]] = {}
        self._facts: Sequence[dict[Any, Any]] = ()

    def update(self, known: set[RevisionId], facts: Sequence[dict[Any, Any]]) -> Holdings:
        """`facts` has copies of all that `describe` reads, each keyed by revision or by digest."""
        stale = known ^ self._known
        if stale:
            self._known = known
            self._with_digest = defaultdict(list)
            for revision in known:
                self._with_digest[revision.digest].append(revision)
        for new, old in zip(facts, self._facts or repeat({}), strict=False):
            for key, _ in new.items() ^ old.items():
                stale.update(self._with_digest.get(key, ()) if isinstance(key, str) else (key,))
        self._facts = facts
        for revision in stale:
            if revision in known and (held := self._describe(revision)):
                self._holdings[revision] = held
            else:
                self._holdings.pop(revision, None)
        return self._holdings.copy()


def changes_between(old: Holdings, new: Holdings) -> tuple[list[RevisionState], list[RevisionId]]:
    """Return the holdings that are new or differ, and the revisions that have gone."""
    # A holding that is unchanged is nearly always the very same object.
    was_there = set(map(id, old.values())).__contains__
    others = compress(new.values(), map(operator.not_, map(was_there, map(id, new.values()))))
    return [held for held in others if old.get(held.id) != held], list(set(old) - set(new))
