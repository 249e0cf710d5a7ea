"""Reads a disk's files, and sets the disk aside when reads fail or hang."""
# MERGED A disk's one writer thread, and the queue before it.
# MERGED Sets something that fails aside, for longer each time.

import errno
import logging
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_node_agent.kv.file_format import Contents, FoundFile, Header
from lorakeet_node_agent.kv.io import Disk, FolderTaken, HostBlock, Lane, Task, copies_into
from lorakeet_node_agent.kv.tier import Context, Run, Tier

FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 300.0

log = logging.getLogger(__name__)

READERS = 4
READ_DEADLINE_SECONDS = 3.0
# One file that cannot be read says little about the disk.
FAILURES_IN_A_ROW = 3

Then = Callable[[int], None]
"""Told how many of the blocks, from the first on, have arrived intact."""

WRITE_DEADLINE_SECONDS = 30.0
# At the start these stop the agent, so they are not logged as something to be tried again.
SETUP_MISTAKES = (FolderTaken, NotADirectoryError)
_FAULTS = {errno.ENOSPC: "no_space", errno.EDQUOT: "no_space", errno.EROFS: "read_only"}


class Breaker:
    def __init__(self, what: str, now: Callable[[], float]) -> None:
        self._outage = OutageLog(log, what)
        self._now = now
        self._until = -math.inf
        self._pause = 0.0

    @property
    def is_open(self) -> bool:
        """Whether it is set aside now."""
        return self._now() < self._until

    def trip(self, error: Exception) -> None:
        if not self.is_open:
            self._pause = min(2 * self._pause or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
            self._until = self._now() + self._pause
        self._outage.begins(error)

    def succeed(self) -> None:
        if not self.is_open:
            self._pause = 0.0
            self._outage.ends()


class DiskReader:
    def __init__(self, level: Tier, disk: Disk, context: Context) -> None:
        self.breaker = Breaker(f"reading the {level.name} KV disk", context.machine.now)
        self._level = level
        self._disk = disk
        self._context = context
        self.restores = Lane(f"{level.name}-read", READERS, context.machine, context.pool)
        # Apart, so that no restore waits behind a spill.
        self._spills = Lane(f"{level.name}-spill", 1, context.machine, context.pool)
        self._failures = 0

    def to_device(self, run: Run, start: int, blocks: Sequence[int], then: Then) -> Task:
        """For the caller to complete, and to submit to `restores`."""
        machine = self._context.machine
        fetch = self._fetcher(run, start)

        def work(task: Task) -> int:
            # Through a buffer, so that a read which returns late has nothing to spoil.
            buffer = machine.buffer(self._context.read_blocks)
            good = 0
            while good < len(blocks) and not task.cancelled:
                hosts = buffer[: len(blocks) - good]
                intact = fetch(task, good, hosts)
                targets = blocks[good : good + intact]
                task.unless_cancelled(partial(machine.copy_in, hosts[:intact], targets))
                good += intact
                if intact < len(hosts):
                    break
            return good

        def done(task: Task) -> None:
            if (good := self._judge(task, run, len(blocks))) == len(blocks):
                self._level.speed.record(task, good)
            then(good)

        return Task(work, done)

    def to_hosts(self, run: Run, start: int, hosts: Sequence[HostBlock], then: Then) -> None:
        fetch = self._fetcher(run, start)
        self._spills.submit(
            Task(
                lambda t: fetch(t, 0, hosts), lambda t: then(self._judge(t, run, len(hosts))), hosts
            )
        )

    def tick(self) -> None:
        lanes = (self.restores, self._spills)
        now = self._context.standing.now
        if not self.breaker.is_open and any(
            lane.is_stalled(now - READ_DEADLINE_SECONDS) for lane in lanes
        ):
            self._level.tally.faults["timeout"] += 1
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

    def _judge(self, task: Task, run: Run, wanted: int) -> int:
        run.readers -= 1
        if task.cancelled:
            return 0
        good: int = task.result or 0
        if good == wanted:
            self._failures = 0
            self.breaker.succeed()
        elif run in self._level.runs:
            self._level.remove(run, "damaged")
            self._count(task.error)
        return good

    def _count(self, error: Exception | None) -> None:
        if error is None or isinstance(error, FileNotFoundError):
            self._level.tally.faults["missing" if error else "damaged"] += 1
            return
        self._level.tally.faults["read"] += 1
        self._failures += 1
        if self._failures >= FAILURES_IN_A_ROW:
            self.breaker.trip(error)


@dataclass(frozen=True)
class _Deletion:
    file: FoundFile | Header
    run: Run | None


@dataclass(eq=False)
class _Write:
    run: Run
    header: Header
    ledger: bytes | None
    task: Task | None = None


class DiskWriter:
    """Writes and deletions run in the order asked for, which is what holds the size limit."""

    def __init__(
        self,
        level: Tier,
        disk: Disk,
        context: Context,
        on_written: Callable[[Run], None],
        on_no_space: Callable[[], None],
    ) -> None:
        self.breaker = Breaker(f"writing to the {level.name} KV disk", context.machine.now)
        self.has_failed = False
        """Until the caller has withdrawn what is queued, and reset this."""
        self.queued_blocks = 0
        self._writes: dict[Run, _Write] = {}
        self._level = level
        self._disk = disk
        self._context = context
        self._on_written = on_written
        self._on_no_space = on_no_space
        self._lane = Lane(f"{level.name}-write", 1, context.machine, context.pool)
        self._waiting: deque[_Write | _Deletion] = deque()

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._lane.tasks)

    def open(self, then: Callable[[Contents | Exception], None], *, is_first: bool) -> None:
        """It has no deadline: many files take long to list."""

        def done(task: Task) -> None:
            if not (is_first and isinstance(task.error, SETUP_MISTAKES)):
                self._judge(task)
            then(task.error or task.result)

        self._lane.submit(Task(lambda _: self._disk.open(), done))

    def write(self, run: Run, ledger: bytes | None) -> None:
        model = self._context.machine.model_identity
        use = run.use
        stride = self._context.stride
        header = Header(model, use.owner, stride, run.start, run.parent, use.promise, run.keys)
        self._writes[run] = write = _Write(run, header, ledger)
        self.queued_blocks += len(run.keys)
        self._waiting.append(write)

    def withdraw(self, run: Run) -> bool:
        """Whether it was in time to keep the run's bytes off the disk."""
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

    def tidy(self, last_used: Mapping[str, float], ledger: bytes) -> None:
        self._submit(lambda: self._disk.tidy(last_used, ledger))

    def set_ttl(self, ttl: float) -> None:
        self._submit(partial(self._disk.set_ttl, ttl))

    def advance(self) -> None:
        while self._waiting:
            match self._waiting[0]:
                case _Deletion(file, run):
                    if run and run.readers:
                        return
                    self._submit(partial(self._disk.delete, file))
                case write if self._writes.get(write.run) is write:
                    if write.run.unfilled:
                        return
                    self._start(write)
            self._waiting.popleft()

    def tick(self) -> None:
        since = self._context.standing.now - WRITE_DEADLINE_SECONDS
        if not self.breaker.is_open and self._lane.is_stalled(since):
            self._level.tally.faults["timeout"] += 1
            self._fail(TimeoutError(f"a write took over {WRITE_DEADLINE_SECONDS:g} s"))
        self.advance()

    def _start(self, write: _Write) -> None:
        hosts = write.run.hosts

        def work(task: Task) -> Header:
            task.wait_turn()
            views = [host.view for host in hosts]
            with task.at_disk():
                return self._disk.write(write.header, views, write.ledger)

        def done(task: Task) -> None:
            if not task.cancelled and self._judge(task):
                self.breaker.succeed()
                self._forget(write)
                write.run.file = task.result
                self._on_written(write.run)

        write.task = self._lane.submit(Task(work, done, hosts, copies_into(hosts)))

    def _forget(self, write: _Write) -> None:
        del self._writes[write.run]
        self.queued_blocks -= len(write.run.keys)

    def _submit(self, call: Callable[[], None]) -> None:
        def work(task: Task) -> None:
            with task.at_disk():
                call()

        def done(task: Task) -> None:
            self._judge(task)

        self._lane.submit(Task(work, done))

    def _judge(self, task: Task) -> bool:
        if not isinstance(task.error, OSError):
            return True
        self._level.tally.faults[fault := _FAULTS.get(task.error.errno or 0, "write")] += 1
        if fault == "no_space" and not self.breaker.is_open:
            self._on_no_space()
        self._fail(task.error)
        return False

    def _fail(self, error: OSError) -> None:
        self.has_failed = True
        self.breaker.trip(error)
