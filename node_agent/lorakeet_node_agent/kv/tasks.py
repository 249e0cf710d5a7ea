"""Work that blocks. It runs on worker threads, and its results return to the store's thread."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from lorakeet_node_agent.kv.host_pool import HostBlock, HostPool, Slab


@dataclass(eq=False)
class Task:
    work: Callable[["Task"], Any]
    """The blocking call. It runs on a worker, and must not touch the tiers' accounting."""
    on_done: Callable[["Task"], object] = lambda _: None
    """The callback that runs once on the store's thread, when the task returns or is cancelled."""
    hosts: Sequence[HostBlock] = ()
    """The host blocks that stay held until the work returns, however late that is."""
    after: Collection["Task"] = ()
    """The copies from the device that must end first. Those never wait for a disk."""
    is_last: Callable[[], bool] = lambda: True
    """Called once, when the work returns. Only the last task of a set wakes the store's thread."""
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
        self.finished_at = self.lane.executor.now()
        self.finished.set()

    def wait_for_copies(self) -> None:
        for earlier in self.after:
            earlier.finished.wait()
            if earlier.error:
                raise earlier.error  # Its host blocks hold anything, and must reach no file.
        self.after = ()

    @contextmanager
    def at_disk(self) -> Iterator[None]:
        self.at_disk_since = self.lane.executor.now()
        try:
            yield
        finally:
            self.at_disk_since = None

    def unless_cancelled(self, copy: Callable[[], None]) -> None:
        """Run the copy under a lock, so that none is under way or begins once `cancel` returns."""
        self.wait_for_copies()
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
        self.on_done(self)

    def settle(self) -> None:
        """Finish a task that has run, on the store's thread. Any error but an OSError is fatal."""
        if self.error and not isinstance(self.error, OSError):
            raise self.error
        if self in self.lane.tasks:
            self.lane.retire(self)
            if not self.cancelled:
                self.on_done(self)


class Executor(Protocol):
    def now(self) -> float:
        """Return the seconds since the epoch, from a clock that never goes back."""

    def workers(self, name: str, count: int) -> Callable[[Task], None]:
        """Return a function that queues a task for `count` threads. Each task is settled later."""


class Lane:
    """Threads that take tasks in order. Each disk has its own, so a hang holds up no other disk."""

    def __init__(self, name: str, width: int, io: Executor, pool: HostPool) -> None:
        self.executor = io
        self.tasks: dict[Task, None] = {}
        self._width = width
        self._pool = pool
        self._start = io.workers(name, width)

    def submit(self, task: Task) -> Task:
        task.lane = self
        task.submitted_at = self.executor.now()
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
        """Return whether a disk call that began before `since` still holds up wanted work."""
        running = itertools.takewhile(lambda task: task.started, self.tasks)
        stuck = [t for t in running if (began := t.at_disk_since) is not None and began < since]
        return len(stuck) >= self._width or not all(task.cancelled for task in stuck)


def last_of(count: int) -> Callable[[], bool]:
    """Return an `is_last` that a set of `count` tasks can share."""
    ended = itertools.count(1)
    return lambda: next(ended) == count


def closing(slabs: list[Slab]) -> Task:
    def close(_: Task) -> None:
        for slab in slabs:
            slab.close()

    return Task(close)
