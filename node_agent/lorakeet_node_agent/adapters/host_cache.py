"""Checked adapters in host RAM, by digest. A tenant that is over its share is evicted first."""

from collections import Counter
from typing import NamedTuple

from lorakeet_core.runtime.fair_cache import FairLru
from lorakeet_node_agent.engines.base import HostAdapter


class _Held(NamedTuple):
    digest: str
    tenant: str
    nbytes: int


class HostCache:
    """On a CPU, slots hold some of these adapters. Those count, but cannot be evicted."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._adapters: dict[str, HostAdapter] = {}
        self._order: FairLru[str] = FairLru()
        self._held: dict[int, _Held] = {}
        self._holders: Counter[str] = Counter()
        self._held_bytes = 0

    def __contains__(self, digest: str) -> bool:
        return digest in self._adapters

    @property
    def bytes(self) -> int:
        return self._order.size + self._held_bytes

    def digests(self) -> list[str]:
        """List the digests, the next to be evicted first."""
        return [*self._order, *filter(self._adapters.__contains__, self._holders)]

    def get(self, digest: str) -> HostAdapter | None:
        self._order.touch(digest)
        return self._adapters.get(digest)

    def put(self, digest: str, adapter: HostAdapter, tenant: str = "", *, in_demand: bool) -> None:
        """Cache an adapter. One that no request has asked for takes only free room."""
        if digest in self._holders:
            self._adapters.setdefault(digest, adapter)
            return
        self.remove(digest)
        if adapter.nbytes > self.limit - self._held_bytes:
            return
        self._adapters[digest] = adapter
        self._order.put(digest, tenant, adapter.nbytes, is_used=in_demand)
        self._trim()

    def hold(self, slot: int, digest: str, adapter: HostAdapter, tenant: str) -> None:
        if digest not in self._holders:
            self._held_bytes += adapter.nbytes
        self._holders[digest] += 1
        self._held[slot] = _Held(digest, tenant, adapter.nbytes)
        self._adapters[digest] = adapter
        self._order.discard(digest)
        self._trim()

    def release(self, slot: int) -> None:
        """Let the adapter that a slot held, if any, be evicted again."""
        if (held := self._held.pop(slot, None)) is None:
            return
        self._holders[held.digest] -= 1
        if not self._holders[held.digest]:
            del self._holders[held.digest]
            self._held_bytes -= held.nbytes
            if adapter := self._adapters.get(held.digest):
                self.put(held.digest, adapter, held.tenant, in_demand=True)

    def remove(self, digest: str) -> None:
        self._adapters.pop(digest, None)
        self._order.discard(digest)

    def _trim(self) -> None:
        while victim := self._order.victim(self.limit - self._held_bytes):
            self.remove(victim)
