"""Gets the data of a level's planned runs into host memory, from wherever it lies above."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from lorakeet_node_agent.kv.device import BlockAllocator
from lorakeet_node_agent.kv.disk_level import DiskLevel
from lorakeet_node_agent.kv.host_pool import HostBlock
from lorakeet_node_agent.kv.level import Context, Level, Run
from lorakeet_node_agent.kv.tasks import Lane, Task


class _File(NamedTuple):
    disk: DiskLevel
    run: Run


_Source = HostBlock | int | _File
"""An int is a block of the device."""


class Stager:
    def __init__(self, device: BlockAllocator, levels: Sequence[Level], context: Context) -> None:
        self.lane = Lane("kv-copy-out", 1, context.machine, context.pool)
        self._device, self._levels, self._context = device, levels, context
        self._disks = [level for level in levels if isinstance(level, DiskLevel)]
        self._copy_of: dict[int, Task] = {}

    def before_overwriting(self, blocks: Sequence[int]) -> set[Task]:
        """No more is copied from these device blocks. Returns the copies that must end first."""
        self._device.overwrite(blocks)
        return {self._copy_of[block] for block in blocks if block in self._copy_of}

    def stage(self, level: Level) -> None:
        """As much of its backlog as there is room for."""
        above = self._levels[: self._levels.index(level)]
        copies: list[tuple[Task, list[int]]] = []
        while level.backlog:
            run = next(iter(level.backlog))
            found = (self._find(above, key, at) for at, key in enumerate(run.keys, run.start))
            sources = [source for source in found if source is not None]
            if len(sources) < len(run.keys):
                level.remove(run, "queue")  # It was overwritten while it waited for room.
            elif self._make_room(level, sum(not isinstance(s, HostBlock) for s in sources)):
                copies += self._fill(level, run, sources)
                level.staged(run)
            elif any(disk.writer.queued_blocks for disk in self._disks):
                break
            else:
                level.remove(run, "memory")
        # Leaves first, since the device overwrites those first.
        for task, blocks in reversed(copies):
            self._copy_of.update(dict.fromkeys(blocks, self.lane.submit(task)))
        if isinstance(level, DiskLevel):
            level.writer.advance()

    def _find(self, above: Sequence[Level], key: bytes, position: int) -> _Source | None:
        file = None
        for level in above:
            if (run := level.find(key)) is None:
                continue
            if run.hosts:
                return run.hosts[position - run.start]
            if run.file and level.is_readable and isinstance(level, DiskLevel):
                file = _File(level, run)
        block = self._device.find_remains(key)
        return file if block is None else block

    def _make_room(self, level: Level, blocks: int) -> bool:
        pool = self._context.pool
        if not blocks:
            return True
        if isinstance(level, DiskLevel):
            queued, most = level.writer.queued_blocks, self._context.queue_blocks
            return pool.has_room(blocks) and (not queued or queued + blocks <= most)
        if not pool.has_room(blocks):
            # What waits for a slow disk must not crowd out the RAM tier.
            for disk in reversed(self._disks):
                for run in reversed(disk.unwritten):
                    if not pool.has_room(blocks) and _holds_memory_alone(run):
                        disk.remove(run, "queue")
        return pool.has_room(blocks)

    def _fill(self, level: Level, run: Run, sources: list[_Source]) -> list[tuple[Task, list[int]]]:
        pool = self._context.pool
        pool.hold(source for source in sources if isinstance(source, HostBlock))
        run.hosts = [s if isinstance(s, HostBlock) else pool.take() for s in sources]
        start = run.start
        for source, same in groupby(sources):
            end = start + len(list(same))
            if isinstance(source, _File):
                self._read(source, level, run, start, end)
            start = end
        pairs = [(s, host) for s, host in zip(sources, run.hosts, strict=True) if type(s) is int]
        step = self._context.blocks_in(self._context.options.slab_bytes)
        return [self._copy(pairs[at : at + step]) for at in range(0, len(pairs), step)]

    def _copy(self, pairs: list[tuple[int, HostBlock]]) -> tuple[Task, list[int]]:
        blocks, hosts = [block for block, _ in pairs], [host for _, host in pairs]

        def done(task: Task) -> None:
            for block, host in pairs:
                host.filled_by = None
                if self._copy_of.get(block) is task:
                    del self._copy_of[block]

        task = Task(lambda _: self._context.machine.copy_out(blocks, hosts), done, hosts)
        for host in hosts:
            host.filled_by = task
        return task, blocks

    def _read(self, source: _File, level: Level, run: Run, start: int, end: int) -> None:
        def done(wanted: int, good: int) -> None:
            run.unfilled -= 1
            if good < wanted and run in level.runs:
                level.remove(run, "damaged")

        step = self._context.read_blocks
        for at in range(start, end, step):
            hosts = run.hosts[at - run.start : min(at + step, end) - run.start]
            run.unfilled += 1
            source.disk.reader.to_hosts(source.run, at, hosts, partial(done, len(hosts)))


def _holds_memory_alone(run: Run) -> bool:
    """But for its own write."""
    return any(host.users <= 2 for host in run.hosts)
