"""What leaves the tiers unprompted: for the memory floor, a ttl, or an owner that is gone."""

import logging
import math
from collections.abc import Sequence

from lorakeet_node_agent.kv.disk_level import DiskLevel
from lorakeet_node_agent.kv.host_pool import closing
from lorakeet_node_agent.kv.level import Context
from lorakeet_node_agent.kv.ram_level import RamLevel
from lorakeet_node_agent.kv.spills import Spiller
from lorakeet_node_agent.kv.tasks import Lane

ROUND_SECONDS = 1.0
WARNING_SECONDS = 600.0

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(
        self, ram: RamLevel, disks: Sequence[DiskLevel], spiller: Spiller, context: Context
    ) -> None:
        self._ram, self._disks, self._spiller, self._context = ram, disks, spiller, context
        self._levels = [ram, *disks]
        self._lane = Lane("kv-give-back", 1, context.machine, context.pool)
        self._round_at = self._warned_at = -math.inf

    def tick(self) -> None:
        if self._context.standing.now - self._round_at >= ROUND_SECONDS:
            self.make_round()

    def make_round(self) -> None:
        self._round_at = self._context.standing.now
        if any(level.is_on or level.used for level in self._levels):
            self._keep_memory_floor()
        for disk in self._disks:
            disk.budget_left = disk.budget.left(self._round_at) if disk.is_on else None
            if not self._context.options.is_provisional:
                disk.find_overdue()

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
        coldest_last = self._ram.runs_by_slab()[::-1]
        while coldest_last and pool.headroom < 0:
            for run in coldest_last.pop():
                self._ram.remove_branch(run, "memory")
            slabs += pool.give_up_empty_slabs()
        if slabs:
            self._lane.submit(closing(slabs))
