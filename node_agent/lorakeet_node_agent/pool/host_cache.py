"""Checked adapters in host RAM, by digest. The least recently used go first."""

from collections import OrderedDict

from lorakeet_node_agent.engine.interface import HostAdapter


class HostCache:
    def __init__(self, limit: int) -> None:
        self.bytes = 0
        self.limit = limit
        self._adapters: OrderedDict[str, HostAdapter] = OrderedDict()

    def __contains__(self, digest: str) -> bool:
        return digest in self._adapters

    def digests(self) -> list[str]:
        return list(self._adapters)

    def get(self, digest: str) -> HostAdapter | None:
        if digest in self._adapters:
            self._adapters.move_to_end(digest)
        return self._adapters.get(digest)

    def put(self, digest: str, adapter: HostAdapter, *, in_demand: bool) -> None:
        """One that nobody has asked for takes only free room."""
        self.remove(digest)
        if adapter.nbytes > self.limit:
            return
        self._adapters[digest] = adapter
        self._adapters.move_to_end(digest, last=in_demand)
        self.bytes += adapter.nbytes
        while self.bytes > self.limit:
            self.remove(next(iter(self._adapters)))

    def remove(self, digest: str) -> None:
        if (adapter := self._adapters.pop(digest, None)) is not None:
            self.bytes -= adapter.nbytes
