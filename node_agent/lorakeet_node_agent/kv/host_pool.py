"""Host memory, by the block. The RAM tier and the disks' queues share it, and share blocks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lorakeet_node_agent.kv.machine import Slab
from lorakeet_node_agent.kv.tasks import Task


@dataclass(eq=False, slots=True)
class HostBlock:
    slab: Slab
    index: int
    users: int = 0
    is_touched: bool = False
    filled_by: Task | None = None
    """The copy from the device, until it has ended."""

    @property
    def view(self) -> memoryview:
        return self.slab.view(self.index)


def copies_into(hosts: Iterable[HostBlock]) -> set[Task]:
    return {host.filled_by for host in hosts if host.filled_by}


def closing(slabs: list[Slab]) -> Task:
    def close(_: Task) -> None:
        for slab in slabs:
            slab.close()

    return Task(close)


class HostPool:
    """Counts are in blocks."""

    def __init__(self, capacity: int, slab_blocks: int, new_slab: Callable[[int], Slab]) -> None:
        self.capacity = capacity
        self.in_use = 0
        self.committed = 0
        self._untouched = 0
        self.headroom = 0
        """How much more the machine can spare. Below 0, it wants that much back."""
        self._slab_blocks = max(1, min(slab_blocks, capacity))
        self._new_slab = new_slab
        self._free: dict[Slab, list[HostBlock]] = {}
        self._vacated: dict[Slab, list[HostBlock]] = {}
        """Like `_free`, for the slabs that are to be given up. Those are taken from last."""

    @property
    def affordable(self) -> int:
        return self.committed + self.headroom // self._slab_blocks * self._slab_blocks

    @property
    def is_vacating(self) -> bool:
        return bool(self._vacated)

    def is_leaving(self, host: HostBlock) -> bool:
        return host.slab in self._vacated

    def measure(self, spare: int) -> None:
        """`spare` is the machine's word, and it does not yet miss what we have never written to."""
        self.headroom = spare - self._untouched

    def touch(self, hosts: Iterable[HostBlock]) -> None:
        for host in hosts:
            self._untouched -= not host.is_touched
            host.is_touched = True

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
        """The emptiest, as many as the others have room for."""
        slabs = sorted((self._free | self._vacated).items(), key=lambda item: -len(item[1]))
        spare = (self.committed - self.in_use) // self._slab_blocks
        self._vacated, self._free = dict(slabs[:spare]), dict(reversed(slabs[spare:]))

    def give_up_empty_slabs(self) -> list[Slab]:
        """The caller closes them."""
        slabs = self._free | self._vacated
        empty = [slab for slab, free in slabs.items() if len(free) == self._slab_blocks]
        for slab in empty:
            self.touch((self._vacated if slab in self._vacated else self._free).pop(slab))
            self.committed -= self._slab_blocks
            self.headroom += self._slab_blocks
        return empty
