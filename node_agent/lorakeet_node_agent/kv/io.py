"""All that the tiers do to the world. A test or a simulation may stand in for it."""
# MERGED Host memory, by the block. The RAM tier and the disks' queues share it, and share blocks.

# MERGED Work that blocks: handed to threads, and heard back from on the thread that decides.

import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from lorakeet_node_agent.kv.file_format import Contents, FoundFile, Header
from lorakeet_node_agent.kv.options import DiskOptions


@dataclass(eq=False)
class Task:
    work: Callable[["Task"], Any]
    """Runs on a worker, and touches no bookkeeping."""
    then: Callable[["Task"], None] = lambda _: None
    """Runs on the deciding thread, once: when the work returns or is cancelled."""
    hosts: Sequence["HostBlock"] = ()
    """Held until the work returns, however late that is."""
    after: Collection["Task"] = ()
    """Copies from the device that must end first. They never wait for a disk."""
    is_last: Callable[[], bool] = lambda: True
    """Asked once, when the work returns. Only the last of a set wakes the deciding thread."""
    result: Any = None
    error: Exception | None = None
    started: bool = False
    cancelled: bool = False
    at_disk_since: float | None = None
    submitted_at: float = 0.0
    finished_at: float = 0.0
    finished: threading.Event = field(default_factory=threading.Event)
    lane: "Lane" = field(init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def run(self) -> None:
        with self._lock:
            self.started = not self.cancelled
        try:
            if self.started:
                self.result = self.work(self)
        except Exception as error:
            self.error = error
        self.finished_at = self.lane.machine.now()
        self.finished.set()

    def wait_turn(self) -> None:
        for earlier in self.after:
            earlier.finished.wait()
        self.after = ()

    @contextmanager
    def at_disk(self) -> Iterator[None]:
        self.at_disk_since = self.lane.machine.now()
        try:
            yield
        finally:
            self.at_disk_since = None

    def unless_cancelled(self, copy: Callable[[], None]) -> None:
        """Once `cancel` returns, no copy is under way and none will begin."""
        self.wait_turn()
        with self._lock:
            if not self.cancelled:
                copy()

    def cancel(self) -> None:
        if self.cancelled or self not in self.lane.tasks:
            return
        with self._lock:
            self.cancelled = True
        if not self.started:
            self.lane.retire(self)
        self.then(self)

    def settle(self) -> None:
        """On the deciding thread, after `run`. Only a disk may fail without stopping the agent."""
        if self.error and not isinstance(self.error, OSError):
            raise self.error
        if self in self.lane.tasks:
            self.lane.retire(self)
            if not self.cancelled:
                self.then(self)


def last_of(count: int) -> Callable[[], bool]:
    ended = itertools.count(1)
    return lambda: next(ended) == count


class Lane:
    """Threads that take tasks in order. Each disk has its own, so a hang holds up no other."""

    def __init__(self, name: str, width: int, machine: "TierIO", pool: "HostPool") -> None:
        self.machine = machine
        self.tasks: dict[Task, None] = {}
        self._width = width
        self._pool = pool
        self._start = machine.workers(name, width)

    def submit(self, task: Task) -> Task:
        task.lane = self
        task.submitted_at = self.machine.now()
        self._pool.hold(task.hosts)
        self.tasks[task] = None
        self._start(task)
        return task

    def retire(self, task: Task) -> None:
        del self.tasks[task]
        if task.started:
            self._pool.touch(task.hosts)
        self._pool.release(task.hosts)

    def is_stalled(self, since: float) -> bool:
        """Whether a disk call that began before then still holds up work that is wanted."""
        running = itertools.takewhile(lambda task: task.started, self.tasks)
        stuck = [t for t in running if (began := t.at_disk_since) is not None and began < since]
        return len(stuck) >= self._width or not all(task.cancelled for task in stuck)


class Slab(Protocol):
    """Host memory for some blocks, each aligned for O_DIRECT."""

    def view(self, index: int) -> memoryview: ...

    def close(self) -> None: ...


class FolderTaken(OSError):
    """Another agent is using it."""


class Disk(Protocol):
    """One agent's folder on one disk. Every call may block, or raise OSError."""

    def open(self) -> Contents: ...

    def write(self, header: Header, blocks: Sequence[memoryview], ledger: bytes | None) -> Header:
        """Returns the header with its checksums."""

    def read(self, header: Header, first: int, blocks: Sequence[memoryview]) -> int:
        """How many of the blocks, from the first on, are intact."""

    def delete(self, file: FoundFile | Header) -> None:
        """If this fails, it is tried again, and no write succeeds until it has."""

    def tidy(self, last_used: Mapping[str, float], ledger: bytes) -> None: ...

    def set_ttl(self, ttl: float) -> None: ...


class TierIO(Protocol):
    model_identity: str
    block_bytes: int

    def now(self) -> float:
        """Seconds since the epoch. It never goes back."""

    def free_memory(self) -> int: ...

    def workers(self, name: str, count: int) -> Callable[["Task"], None]:
        """A way to have tasks run, in order. Each is later settled on the deciding thread."""

    def disk(self, options: DiskOptions) -> Disk: ...

    def new_slab(self, blocks: int) -> Slab: ...

    def buffer(self, blocks: int) -> Sequence["HostBlock"]:
        """The calling thread's own."""

    def copy_out(self, blocks: Sequence[int], hosts: Sequence["HostBlock"]) -> None: ...

    def copy_in(self, hosts: Sequence["HostBlock"], blocks: Sequence[int]) -> None: ...

    def copy_within(
        self, sources: Sequence["HostBlock"], targets: Sequence["HostBlock"]
    ) -> None: ...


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
        self._vacated = dict(slabs[:spare])
        self._free = dict(reversed(slabs[spare:]))

    def give_up_empty_slabs(self) -> list[Slab]:
        """The caller closes them."""
        slabs = self._free | self._vacated
        empty = [slab for slab, free in slabs.items() if len(free) == self._slab_blocks]
        for slab in empty:
            self.touch((self._vacated if slab in self._vacated else self._free).pop(slab))
            self.committed -= self._slab_blocks
            self.headroom += self._slab_blocks
        return empty
