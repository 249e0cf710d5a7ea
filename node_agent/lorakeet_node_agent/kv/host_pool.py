"""Host memory by the block. The RAM tier and the disks' write queues share it, and its blocks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol


class Slab(Protocol):
    """Host memory for some blocks, each aligned for O_DIRECT."""

    def view(self, index: int) -> memoryview: ...

    def close(self) -> None: ...


@dataclass(eq=False, slots=True)
class HostBlock:
    """One block of host memory. `is_touched` is set once its pages have been written to."""

    slab: Slab
    index: int
    users: int = 0
    is_touched: bool = False

    @property
    def view(self) -> memoryview:
        return self.slab.view(self.index)


class HostPool:
    """Hands out reference-counted blocks from slabs. All its counts are in blocks."""

    def __init__(self, capacity: int, slab_blocks: int, new_slab: Callable[[int], Slab]) -> None:
        self.capacity = capacity
        self.in_use = 0
        self.committed = 0
        self._untouched = 0
        self.headroom = 0
        """How many more blocks the host can spare. Below 0, that many must be given back."""
        self._slab_blocks = max(1, min(slab_blocks, capacity))
        self._new_slab = new_slab
        self._free: dict[Slab, list[HostBlock]] = {}
        self._vacated: dict[Slab, list[HostBlock]] = {}
        """Like `_free`, for the slabs that are to be given back. These are taken from last."""

    @property
    def affordable(self) -> int:
        return self.committed + self.headroom // self._slab_blocks * self._slab_blocks

    @property
    def is_vacating(self) -> bool:
        return bool(self._vacated)

    def is_leaving(self, host: HostBlock) -> bool:
        return host.slab in self._vacated

    def measure(self, spare: int) -> None:
        """Set the headroom. The kernel's `spare` still counts pages that we have not written to."""
        self.headroom = spare - self._untouched

    def touch(self, hosts: Iterable[HostBlock]) -> None:
        for host in hosts:
            if not host.is_touched:
                host.is_touched = True
                self._untouched -= 1

    def has_room(self, blocks: int) -> bool:
        return self.in_use + blocks <= min(self.capacity, self.affordable)

    def take(self) -> HostBlock:
        if not self._free and self._vacated:
            self._free.update([self._vacated.popitem()])
        if not self._free:
            slab = self._new_slab(self._slab_blocks)
            self._free[slab] = [HostBlock(slab, i) for i in reversed(range(self._slab_blocks))]
            self.committed += self._slab_blocks
            self._untouched += self._slab_blocks
            self.headroom -= self._slab_blocks
        slab, free = next(iter(self._free.items()))
        host = free.pop()
        if not free:
            del self._free[slab]
        host.users = 1
        self.in_use += 1
        return host

    def hold(self, hosts: Iterable[HostBlock]) -> None:
        for host in hosts:
            host.users += 1

    def release(self, hosts: Iterable[HostBlock]) -> None:
        for host in hosts:
            host.users -= 1
            if not host.users:
                slabs = self._vacated if self.is_leaving(host) else self._free
                slabs.setdefault(host.slab, []).append(host)
                self.in_use -= 1

    def vacate_spare_slabs(self) -> None:
        """Mark the emptiest slabs to be given back, as many as the others have room for."""
        slabs = sorted((self._free | self._vacated).items(), key=lambda item: -len(item[1]))
        spare = (self.committed - self.in_use) // self._slab_blocks
        self._vacated = dict(slabs[:spare])
        self._free = dict(reversed(slabs[spare:]))

    def give_up_empty_slabs(self) -> list[Slab]:
        """Remove the empty slabs from the pool, and return them for the caller to close."""
        slabs = self._free | self._vacated
        empty = [slab for slab, free in slabs.items() if len(free) == self._slab_blocks]
        for slab in empty:
            self.touch((self._vacated if slab in self._vacated else self._free).pop(slab))
            self.committed -= self._slab_blocks
            self.headroom += self._slab_blocks
        return empty
