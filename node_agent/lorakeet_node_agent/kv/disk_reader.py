"""Reads a disk's files, and sets the disk aside when reads fail or hang."""

from collections.abc import Callable, Sequence
from functools import partial

from lorakeet_node_agent.kv.breaker import Breaker
from lorakeet_node_agent.kv.host_pool import HostBlock
from lorakeet_node_agent.kv.level import Context, Level, Run
from lorakeet_node_agent.kv.machine import Disk
from lorakeet_node_agent.kv.tasks import Lane, Task

READERS = 4
READ_DEADLINE_SECONDS = 3.0
# One file that cannot be read says little about the disk.
FAILURES_IN_A_ROW = 3

Then = Callable[[int], None]
"""Told how many of the blocks, from the first on, have arrived intact."""


class DiskReader:
    def __init__(self, level: Level, disk: Disk, context: Context) -> None:
        self.breaker = Breaker(f"reading the {level.name} KV disk", context.machine.now)
        self._level, self._disk, self._context = level, disk, context
        self.restores = Lane(f"{level.name}-read", READERS, context.machine, context.pool)
        # Apart, so that no restore waits behind a spill.
        self._spills = Lane(f"{level.name}-spill", 1, context.machine, context.pool)
        self._failures = 0

    def to_device(self, run: Run, start: int, blocks: Sequence[int], then: Then) -> Task:
        """For the caller to complete, and to submit to `restores`."""
        machine, fetch = self._context.machine, self._fetcher(run, start)

        def work(task: Task) -> int:
            # Through a buffer, so that a read which returns late has nothing to spoil.
            buffer, good = machine.buffer(self._context.read_blocks), 0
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
        lanes, now = (self.restores, self._spills), self._context.standing.now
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
