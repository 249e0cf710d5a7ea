"""A disk's one writer thread, and the queue before it."""

import errno
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from lorakeet_node_agent.kv.breaker import Breaker
from lorakeet_node_agent.kv.files import Contents, FoundFile, Header
from lorakeet_node_agent.kv.host_pool import copies_into
from lorakeet_node_agent.kv.level import Context, Level, Run
from lorakeet_node_agent.kv.machine import Disk, FolderTaken
from lorakeet_node_agent.kv.tasks import Lane, Task

WRITE_DEADLINE_SECONDS = 30.0
# At the start these stop the agent, so they are not logged as something to be tried again.
SETUP_MISTAKES = (FolderTaken, NotADirectoryError)
_FAULTS = {errno.ENOSPC: "no_space", errno.EDQUOT: "no_space", errno.EROFS: "read_only"}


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
        level: Level,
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
        self._level, self._disk, self._context = level, disk, context
        self._on_written, self._on_no_space = on_written, on_no_space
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
        model, use = self._context.machine.model_identity, run.use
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
