"""Work that blocks: handed to threads, and heard back from on the thread that decides."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorakeet_node_agent.kv.host_pool import HostBlock, HostPool
    from lorakeet_node_agent.kv.machine import Machine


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

    def __init__(self, name: str, width: int, machine: "Machine", pool: "HostPool") -> None:
        self.machine = machine
        self.tasks: dict[Task, None] = {}
        self._width, self._pool = width, pool
        self._start = machine.workers(name, width)

    def submit(self, task: Task) -> Task:
        task.lane, task.submitted_at = self, self.machine.now()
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
