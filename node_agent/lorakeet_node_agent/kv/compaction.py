"""Gives memory back once RAM has shrunk. It goes by the slab, so what stays is moved together."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from lorakeet_node_agent.kv.disk_level import DiskLevel
from lorakeet_node_agent.kv.host_pool import HostBlock, closing, copies_into
from lorakeet_node_agent.kv.level import Context
from lorakeet_node_agent.kv.ram_level import RamLevel
from lorakeet_node_agent.kv.tasks import Lane, Task


class _Held(NamedTuple):
    key: bytes
    position: int
    host: HostBlock


class Compactor:
    def __init__(self, ram: RamLevel, disks: Sequence[DiskLevel], context: Context) -> None:
        self._ram, self._disks, self._context = ram, disks, context
        self._lane = Lane("kv-compact", 1, context.machine, context.pool)
        self._steps: Iterator[None] | None = None

    def start(self) -> None:
        self._steps = self._compact()

    def tick(self) -> None:
        if self._steps is None or self._lane.tasks:
            return
        try:
            next(self._steps)
        except StopIteration:
            self._steps = None
        if slabs := self._context.pool.give_up_empty_slabs():
            self._lane.submit(closing(slabs))

    def _compact(self) -> Iterator[None]:
        """It yields to wait for a later tick."""
        pool, options = self._context.pool, self._context.options
        while self._ram.is_shrinking:
            yield
        # What has left RAM keeps its memory until a disk has it.
        for run in [run for disk in self._disks for run in disk.unwritten]:
            while run.hosts:
                yield
        pool.vacate_spare_slabs()
        step = self._context.blocks_in(min(options.slab_bytes, options.queue_bytes))
        strays = self._strays()
        while pool.is_vacating:
            if pool.has_room(step) and (some := list(islice(strays, step))):
                self._move(some)
            yield

    def _strays(self) -> Iterator[_Held]:
        # By key, since runs are split and evicted meanwhile.
        for keys, start in [(run.keys, run.start) for run in self._ram.runs]:
            for position, key in enumerate(keys, start):
                if (run := self._ram.find(key)) and run.hosts:
                    host = run.hosts[position - run.start]
                    if self._context.pool.is_leaving(host):
                        yield _Held(key, position, host)

    def _move(self, blocks: list[_Held]) -> None:
        pool = self._context.pool
        sources, targets = [block.host for block in blocks], [pool.take() for _ in blocks]

        def work(task: Task) -> None:
            task.wait_turn()
            self._context.machine.copy_within(sources, targets)

        def done(task: Task) -> None:
            for (key, position, source), target in zip(blocks, targets, strict=True):
                if not task.error and (run := self._ram.find(key)) and source in run.hosts:
                    # Whoever is still reading the source has a hold of its own.
                    run.hosts[position - run.start] = target
                    pool.release([source])
                else:
                    pool.release([target])

        self._lane.submit(Task(work, done, [*sources, *targets], copies_into(sources)))
