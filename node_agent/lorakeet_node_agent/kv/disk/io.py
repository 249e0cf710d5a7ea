"""A disk's reader and writer threads, and the circuit breaker that sets a failing disk aside."""

import errno
import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from lorakeet_core.runtime.backoff import backoff
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_node_agent.kv.file_format import Contents, FoundFile, Header
from lorakeet_node_agent.kv.host_pool import HostBlock
from lorakeet_node_agent.kv.io import Disk, FolderTaken
from lorakeet_node_agent.kv.tasks import Task
from lorakeet_node_agent.kv.tier import Context, Run, Tier

FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 300.0

READERS = 4
READ_DEADLINE_SECONDS = 3.0
WRITE_DEADLINE_SECONDS = 30.0
# One file that cannot be read says little about the disk.
FAILURES_IN_A_ROW = 3
# At the start these stop the agent, so they are not logged as something to be tried again.
SETUP_ERRORS = (FolderTaken, NotADirectoryError)
_FAULTS = {errno.ENOSPC: "no_space", errno.EDQUOT: "no_space", errno.EROFS: "read_only"}

OnRead = Callable[[int], None]
"""A callback that is told how many leading blocks of a read have arrived intact."""

log = logging.getLogger(__name__)


class CircuitBreaker:
    """Opens after a failure, for longer each time. The disk is not used while it is open."""

    def __init__(self, what: str, now: Callable[[], float]) -> None:
        self._outage = OutageLog(log, what)
        self._now = now
        self._until = -math.inf
        self._pauses = backoff(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)

    @property
    def is_open(self) -> bool:
        return self._now() < self._until

    def trip(self, error: Exception) -> None:
        if not self.is_open:
            self._until = self._now() + next(self._pauses)
        self._outage.begins(error)

    def succeed(self) -> None:
        if not self.is_open:
            self._pauses = backoff(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
            self._outage.ends()


class DiskReader:
    """Reads a disk's files, and sets the disk aside when reads fail or hang."""

    def __init__(self, tier: Tier, disk: Disk, context: Context) -> None:
        self.breaker = CircuitBreaker(f"reading the {tier.name} KV disk", context.io.now)
        self._tier = tier
        self._disk = disk
        self._context = context
        self.restores = context.new_lane(f"{tier.name}-read", READERS)
        # Offloads have their own lane, so that no restore waits behind one.
        self._offloads = context.new_lane(f"{tier.name}-offload")
        self._failures = 0

    def to_device(self, run: Run, start: int, blocks: Sequence[int], on_done: OnRead) -> Task:
        """Return a task that restores blocks, for the caller to submit to `restores`."""
        io = self._context.io
        fetch = self._fetcher(run, start)

        def work(task: Task) -> int:
            # The read goes through a buffer, so that it spoils no device block if it returns late.
            buffer = io.buffer(self._context.read_blocks)
            good = 0
            while good < len(blocks) and not task.cancelled:
                hosts = buffer[: len(blocks) - good]
                intact = fetch(task, good, hosts)
                targets = blocks[good : good + intact]
                task.unless_cancelled(partial(io.copy_in, hosts[:intact], targets))
                good += intact
                if intact < len(hosts):
                    break
            return good

        def done(task: Task) -> None:
            if (good := self._record_outcome(task, run, len(blocks))) == len(blocks):
                self._tier.speed.record(task, good)
            on_done(good)

        return Task(work, done)

    def to_hosts(self, run: Run, start: int, hosts: Sequence[HostBlock], on_done: OnRead) -> None:
        fetch = self._fetcher(run, start)

        def done(task: Task) -> None:
            on_done(self._record_outcome(task, run, len(hosts)))

        self._offloads.submit(Task(lambda task: fetch(task, 0, hosts), done, hosts))

    def tick(self) -> None:
        lanes = (self.restores, self._offloads)
        since = self._context.now - READ_DEADLINE_SECONDS
        if not self.breaker.is_open and any(lane.is_stalled(since) for lane in lanes):
            self._tier.counters.faults["timeout"] += 1
            self.breaker.trip(TimeoutError(f"a read took over {READ_DEADLINE_SECONDS:g} s"))
        if self.breaker.is_open:
            for task in [task for lane in lanes for task in lane.tasks]:
                task.cancel()

    def _fetcher(self, run: Run, start: int) -> Callable[[Task, int, Sequence[HostBlock]], int]:
        header = run.file
        assert header is not None
        run.readers += 1

        def fetch(task: Task, skip: int, hosts: Sequence[HostBlock]) -> int:
            views = [host.view for host in hosts]
            with task.at_disk():
                return self._disk.read(header, start - header.start + skip, views)

        return fetch

    def _record_outcome(self, task: Task, run: Run, wanted: int) -> int:
        run.readers -= 1
        if task.cancelled:
            return 0
        good: int = task.result or 0
        if good == wanted:
            self._failures = 0
            self.breaker.succeed()
        elif run in self._tier.runs:
            self._tier.remove(run, "damaged")
            self._count(task.error)
        return good

    def _count(self, error: Exception | None) -> None:
        if error is None or isinstance(error, FileNotFoundError):
            self._tier.counters.faults["missing" if error else "damaged"] += 1
            return
        self._tier.counters.faults["read"] += 1
        self._failures += 1
        if self._failures >= FAILURES_IN_A_ROW:
            self.breaker.trip(error)


class _Deletion(NamedTuple):
    file: FoundFile | Header
    run: Run | None


@dataclass(eq=False)
class _Write:
    run: Run
    header: Header
    budget_state: bytes | None
    task: Task | None = None


@dataclass(eq=False)
class DiskWriter:
    """A disk's one writer. Writes and deletions run in order, which holds the size limit."""

    _tier: Tier
    _disk: Disk
    _context: Context
    _on_written: Callable[[Run], None]
    _on_no_space: Callable[[], None]

    def __post_init__(self) -> None:
        name = self._tier.name
        self.breaker = CircuitBreaker(f"writing to the {name} KV disk", self._context.io.now)
        self.has_failed = False
        """Set by a failure. The caller then withdraws what is queued, and resets it."""
        self.queued_blocks = 0
        self._writes: dict[Run, _Write] = {}
        self._lane = self._context.new_lane(f"{name}-write")
        self._waiting: deque[_Write | _Deletion | Task] = deque()

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._lane.tasks)

    def open(self, on_done: Callable[[Contents | Exception], None], *, is_first: bool) -> None:
        """List the disk's files. This has no deadline, since many files take long to list."""

        def done(task: Task) -> None:
            if not (is_first and isinstance(task.error, SETUP_ERRORS)):
                self._record_outcome(task)
            on_done(task.error or task.result)

        self._lane.submit(Task(lambda _: self._disk.open(), done))

    def write(self, run: Run, budget_state: bytes | None) -> None:
        model = self._context.io.model_identity
        use = run.use
        stride = self._context.stride
        header = Header(
            model,
            use.owner,
            stride,
            run.start,
            run.parent,
            use.promise,
            run.keys,
            tenancy=use.tenancy,
        )
        self._writes[run] = _Write(run, header, budget_state)
        self.queued_blocks += len(run.keys)
        self._waiting.append(self._writes[run])

    def withdraw(self, run: Run) -> bool:
        """Cancel a run's write. Return whether that was in time to keep its bytes off the disk."""
        if (write := self._writes.get(run)) is None:
            return True
        self._forget(write)
        if write.task is None:
            return True
        write.task.cancel()
        if write.task.started:
            self.delete(write.header)
        return not write.task.started

    def delete(self, file: FoundFile | Header, run: Run | None = None) -> None:
        self._waiting.append(_Deletion(file, run))

    def queue(self, task: Task) -> None:
        """Run a task after every write and deletion that has been asked for so far."""
        self._waiting.append(task)

    def submit(self, call: Callable[[], None]) -> None:
        def work(task: Task) -> None:
            with task.at_disk():
                call()

        self._lane.submit(Task(work, self._record_outcome))

    def advance(self) -> None:
        while self._waiting:
            match self._waiting[0]:
                case _Deletion(file, run):
                    if run and run.readers:
                        return
                    self.submit(partial(self._disk.delete, file))
                case Task() as task:
                    self._lane.submit(task)
                case write if self._writes.get(write.run) is write:
                    if write.run.unfilled:
                        return
                    self._start(write)
            self._waiting.popleft()

    def tick(self) -> None:
        since = self._context.now - WRITE_DEADLINE_SECONDS
        if not self.breaker.is_open and self._lane.is_stalled(since):
            self._tier.counters.faults["timeout"] += 1
            self._fail(TimeoutError(f"a write took over {WRITE_DEADLINE_SECONDS:g} s"))
        self.advance()

    def _start(self, write: _Write) -> None:
        hosts = write.run.hosts

        def work(task: Task) -> Header:
            task.wait_for_copies()
            views = [host.view for host in hosts]
            with task.at_disk():
                return self._disk.write(write.header, views, write.budget_state)

        def done(task: Task) -> None:
            if not task.cancelled and self._record_outcome(task):
                self.breaker.succeed()
                self._forget(write)
                write.run.file = task.result
                self._on_written(write.run)

        write.task = self._lane.submit(Task(work, done, hosts, self._context.copies_into(hosts)))

    def _forget(self, write: _Write) -> None:
        del self._writes[write.run]
        self.queued_blocks -= len(write.run.keys)

    def _record_outcome(self, task: Task) -> bool:
        """Count a task's fault, if it had one. Return whether it succeeded."""
        if not isinstance(task.error, OSError):
            return True
        fault = _FAULTS.get(task.error.errno or 0, "write")
        self._tier.counters.faults[fault] += 1
        if fault == "no_space" and not self.breaker.is_open:
            self._on_no_space()
        self._fail(task.error)
        return False

    def _fail(self, error: OSError) -> None:
        self.has_failed = True
        self.breaker.trip(error)
