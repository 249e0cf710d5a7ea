"""Holds the pieces of recent prompts within a budget, and chooses which to evict."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from lorakeet_core.runtime.fair_cache import IDLE_SECONDS

# This is what Python spends on an entry and on the note of an evicted one, apart from their data.
ENTRY_BYTES = 800

# It is a plain tuple, which the garbage collector learns to pass over.
Entry = tuple[bytes, bytes]
"""A piece of text has packed tokens, and the joined keys of the blocks that end in it."""


@dataclass(slots=True)
class _Shelf:
    """One tenant's pieces. Times are in nanoseconds, and no two prompts have the same."""

    entries: dict[bytes, Entry] = field(default_factory=dict)
    used_at: OrderedDict[bytes, int] = field(default_factory=OrderedDict)
    """The oldest is first. A piece comes before those that it follows, so tails leave first."""
    evicted: OrderedDict[bytes, int] = field(default_factory=OrderedDict)
    """This has the first piece that each prompt has lost, and when that was last used."""
    size: int = 0

    def evict(self, key: bytes) -> int:
        used_at = self.used_at.pop(key)
        evicted = self.evicted
        if evicted and evicted[next(reversed(evicted))] == used_at:
            evicted.popitem()  # It was a later piece of the same prompt.
        evicted[key] = used_at
        size = _size(self.entries.pop(key))
        while len(evicted) > len(self.entries):
            evicted.popitem(last=False)
        self.size -= size
        return size


class PieceStore:
    """Evicts what is long idle, and then the least recently used of the tenant that has the most.

    When more chats take turns than fit, that alone would evict each just before its turn. So a
    chat that returns displaces only those that have been idle for all of its absence, as in LIRS.
    """

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self._capacity = capacity
        self._shelves: dict[str, _Shelf] = defaultdict(_Shelf)
        self._now = 0

    def leading(self, tenant: str, keys: Sequence[bytes]) -> list[Entry]:
        """Return the entries of a prompt's pieces, up to the first that is missing."""
        if not keys or (shelf := self._shelves.get(tenant)) is None:
            return []
        return list(iter(map(shelf.entries.get, keys).__next__, None))

    def keep(self, tenant: str, keys: Sequence[bytes], entries: Sequence[Entry]) -> None:
        """Note the use of a prompt's pieces, which are in order, and add those that are new."""
        self._now = now = max(time.monotonic_ns(), self._now + 1)
        shelf = self._shelves[tenant]
        used_at = shelf.used_at
        last_seen = now
        added = []
        for key, entry in zip(reversed(keys), reversed(entries), strict=True):
            if key in used_at:
                used_at.move_to_end(key)
            else:
                last_seen = shelf.evicted.pop(key, last_seen)
                shelf.entries[key] = entry
                shelf.size += (size := _size(entry))
                self.size += size
                added.append(key)
            used_at[key] = now
        if self.size > self._capacity:
            self._trim(shelf, added[::-1], last_seen)

    def forget(self, tenant: str) -> None:
        if shelf := self._shelves.pop(tenant, None):
            self.size -= shelf.size

    def _trim(self, own: _Shelf, added: list[bytes], last_seen: int) -> None:
        """Free a little more than is needed, so that the tenants are seldom compared."""
        goal = self._capacity - self._capacity // 1024
        self._evict_idle(goal)
        while self.size > goal:
            tenant = max(self._shelves, key=lambda each: self._shelves[each].size)
            shelf = self._shelves[tenant]
            while shelf.entries and self.size > goal:
                key = next(iter(shelf.used_at))
                if shelf is own and added and shelf.used_at[key] > last_seen:
                    key = added.pop()
                self.size -= shelf.evict(key)
            if not shelf.entries:
                del self._shelves[tenant]

    def _evict_idle(self, goal: int) -> None:
        idle_since = self._now - IDLE_SECONDS * 1e9
        for tenant, shelf in list(self._shelves.items()):
            used_at = shelf.used_at
            while self.size > goal and used_at and used_at[key := next(iter(used_at))] < idle_since:
                self.size -= shelf.evict(key)
            if not used_at:
                del self._shelves[tenant]


def _size(entry: Entry) -> int:
    return ENTRY_BYTES + len(entry[0]) + len(entry[1])
