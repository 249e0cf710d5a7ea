"""What leaves the tiers unprompted: for the memory floor, a ttl, or an owner that is gone."""

import logging
import math
from collections.abc import Sequence

from lorakeet_node_agent.kv.disk_level import DiskLevel
from lorakeet_node_agent.kv.level import Context, Level
from lorakeet_node_agent.kv.machine import Slab
from lorakeet_node_agent.kv.ram_level import RamLevel
from lorakeet_node_agent.kv.spills import Spiller
from lorakeet_node_agent.kv.tasks import Lane, Task

ROUND_SECONDS = 1.0
RUNS_CHECKED_A_SECOND = 1000
WARNING_SECONDS = 600.0

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, levels: Sequence[Level], spiller: Spiller, context: Context) -> None:
        self._levels, self._spiller, self._context = levels, spiller, context
        self._ram = next((level for level in levels if isinstance(level, RamLevel)), None)
        self._disks = [level for level in levels if isinstance(level, DiskLevel)]
        self._lane = Lane("kv-give-back", 1, context.machine, context.pool)
        self._round_at = self._warned_at = -math.inf

    def tick(self) -> None:
        if self._levels and self._context.standing.now - self._round_at >= ROUND_SECONDS:
            self._round_at = self._context.standing.now
            self._keep_memory_floor()
            for disk in self._disks:
                self._expire(disk)

    def erase_unwanted(self) -> None:
        is_wanted = self._spiller.is_wanted
        for level in self._levels:
            for run in [run for run in level.runs if not is_wanted(run.use.owner)]:
                level.remove(run, "deleted")
        for disk in self._disks:
            for file in list(disk.leftovers.values()):
                if file.header and not is_wanted(file.header.owner):
                    disk.remove_leftover(file, "deleted")

    def _keep_memory_floor(self) -> None:
        context, pool = self._context, self._context.pool
        spare = context.machine.free_memory() - context.options.free_floor
        pool.measure(spare // context.stride)
        if pool.headroom >= 0:
            return
        if self._context.standing.now - self._warned_at >= WARNING_SECONDS:
            self._warned_at = self._context.standing.now
            log.warning("free memory is below kv.ram.freeFloor, so evicted KV is dropped")
        slabs = pool.give_up_empty_slabs()
        # With no write, since what waits for a disk frees nothing.
        coldest_last = self._ram.runs_by_slab()[::-1] if self._ram else []
        while self._ram and coldest_last and pool.headroom < 0:
            for run in coldest_last.pop():
                self._ram.remove_branch(run, "memory")
            slabs += pool.give_up_empty_slabs()
        if slabs:
            self._lane.submit(_closing(slabs))

    def _expire(self, disk: DiskLevel) -> None:
        if not disk.has_expired(disk.oldest_use):
            return
        for file in [file for file in disk.leftovers.values() if disk.has_expired(file.last_used)]:
            disk.remove_leftover(file, "expired")
        for run in [run for run in disk.runs if disk.has_expired(run.use.at)]:
            self._spiller.expire(disk, run)
        times = [file.last_used for file in disk.leftovers.values()]
        oldest = min([*times, *(run.use.at for run in disk.runs)], default=math.inf)
        # A large disk is gone through less often, since the batch waits meanwhile.
        pause = len(disk.runs) / RUNS_CHECKED_A_SECOND
        disk.oldest_use = max(oldest, self._context.standing.now - disk.options.ttl + pause)


def _closing(slabs: list[Slab]) -> Task:
    def close(_: Task) -> None:
        for slab in slabs:
            slab.close()

    return Task(close)
