"""Chooses what to evict from a cache that tenants share."""

import time
from collections import Counter, OrderedDict
from collections.abc import Container, Iterator
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K")

# An entry unused for this long may be evicted, or a quiet tenant would keep its share for ever.
IDLE_SECONDS = 600.0


class _Entry(NamedTuple):
    tenant: str
    size: int
    used_at: float


class FairLru(Generic[K]):
    """Tracks sizes and uses, but holds no values. It iterates from the least recently used key."""

    def __init__(self) -> None:
        self.size = 0
        self._entries: OrderedDict[K, _Entry] = OrderedDict()
        self._held: Counter[str] = Counter()

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    def put(self, key: K, tenant: str, size: int = 1, *, is_used: bool = True) -> None:
        self.discard(key)
        self._entries[key] = _Entry(tenant, size, time.monotonic() if is_used else -IDLE_SECONDS)
        self._entries.move_to_end(key, last=is_used)
        self._held[tenant] += size
        self.size += size

    def touch(self, key: K) -> None:
        if entry := self._entries.get(key):
            self.put(key, entry.tenant, entry.size)

    def discard(self, key: K) -> None:
        if entry := self._entries.pop(key, None):
            self.size -= entry.size
            self._held[entry.tenant] -= entry.size
            if not self._held[entry.tenant]:
                del self._held[entry.tenant]

    def keys_of(self, tenants: Container[str]) -> list[K]:
        return [key for key, entry in self._entries.items() if entry.tenant in tenants]

    def is_idle(self, key: K) -> bool:
        return self._entries[key].used_at <= time.monotonic() - IDLE_SECONDS

    def victim(self, limit: int, kept: Container[K] = ()) -> K | None:
        """Return the oldest key that is idle or whose tenant is over its share. None if all fit."""
        if self.size <= limit:
            return None
        for key, entry in self._entries.items():
            is_over = self._held[entry.tenant] * len(self._held) > limit
            if (is_over or self.is_idle(key)) and key not in kept:
                return key
        return None
