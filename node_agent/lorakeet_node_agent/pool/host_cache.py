"""Checked adapters in host RAM, by digest. A tenant that is over its share gives way."""

from lorakeet_core.fair_cache import FairLru
from lorakeet_node_agent.engine.interface import HostAdapter


class HostCache:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._reserved = 0
        self._adapters: dict[str, HostAdapter] = {}
        self._order: FairLru[str] = FairLru()

    def __contains__(self, digest: str) -> bool:
        return digest in self._adapters

    @property
    def bytes(self) -> int:
        return self._order.size

    def digests(self) -> list[str]:
        """The least recently used first."""
        return list(self._order)

    def get(self, digest: str) -> HostAdapter | None:
        self._order.touch(digest)
        return self._adapters.get(digest)

    def put(self, digest: str, adapter: HostAdapter, tenant: str = "", *, in_demand: bool) -> None:
        """One that nobody has asked for takes only free room."""
        self.remove(digest)
        if adapter.nbytes > self.limit - self._reserved:
            return
        self._adapters[digest] = adapter
        self._order.put(digest, tenant, adapter.nbytes, is_used=in_demand)
        self._trim()

    def reserve(self, nbytes: int) -> None:
        """Adapters in slots take so much of the limit, in place of what they took before."""
        self._reserved = nbytes
        self._trim()

    def remove(self, digest: str) -> None:
        self._adapters.pop(digest, None)
        self._order.discard(digest)

    def _trim(self) -> None:
        while victim := self._order.victim(self.limit - self._reserved):
            self.remove(victim)
