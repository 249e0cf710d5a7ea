"""Moves down what a lowered limit or a ttl has no place for, no faster than it can be taken."""
# MERGED Before a stop: writes out what the device and RAM hold, the most valuable first.
# MERGED What leaves the tiers unprompted: for the memory floor, a ttl, or an owner that is gone.

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from lorakeet_node_agent.kv.block_allocator import BlockAllocator
from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.eviction import BlockUse, Standing
from lorakeet_node_agent.kv.file_format import FoundFile
from lorakeet_node_agent.kv.io import Lane, closing
from lorakeet_node_agent.kv.offload import Offloader, Stager
from lorakeet_node_agent.kv.ram import RamTier
from lorakeet_node_agent.kv.tier import Context, Run, Tier

# The batch waits meanwhile.
RUNS_A_TICK = 8
DEVICE_BLOCKS_A_TICK = 256

ROUND_SECONDS = 1.0
WARNING_SECONDS = 600.0

log = logging.getLogger(__name__)


class Demoter:
    """An eviction drops what the next level cannot queue at once. This waits for it."""

    def __init__(
        self,
        device: BlockAllocator,
        levels: Sequence[Tier],
        offloader: Offloader,
        stager: Stager,
        context: Context,
    ) -> None:
        self._device = device
        self._levels = levels
        self._context = context
        self._offloader = offloader
        self._stager = stager

    def advance(self) -> bool:
        """Returns whether anything moved, in which case more may be able to."""
        has_moved = False
        for level in reversed(self._levels):
            for _ in range(RUNS_A_TICK):
                if not (self._expire_one(level) or self._shrink_by_one(level)):
                    break
                has_moved = True
        return self._trim_device() or has_moved

    def _expire_one(self, level: Tier) -> bool:
        if not isinstance(level, DiskTier) or (overdue := level.next_overdue()) is None:
            return False
        if isinstance(overdue, FoundFile):
            level.remove_leftover(overdue, "expired")
            return True
        return self._let_down(level, overdue, "expired")

    def _shrink_by_one(self, level: Tier) -> bool:
        if not level.is_shrinking:
            level.tolerated = 0
            return False
        if isinstance(level, DiskTier) and level.leftovers:
            level.remove_oldest_leftover()
            return True
        return self._let_down(level, next(iter(level.runs)), "full")

    def _let_down(self, level: Tier, run: Run, reason: str) -> bool:
        below = self._offloader.below(level)
        if any(map(self._is_occupied, below)):
            return False
        if not run.use.superseded:
            self._offloader.hand_down(level, run)
        if any(lower.backlog for lower in below):
            return False
        self._offloader.evict(level, run, reason)
        return True

    def _trim_device(self) -> bool:
        if not (blocks := min(self._device.excess, DEVICE_BLOCKS_A_TICK)):
            return False
        below = self._offloader.below(None)
        if self._stager.lane.tasks or any(map(self._is_occupied, below)):
            return False
        self._offloader.leave_device(blocks)
        if any(lower.backlog for lower in below):
            return False
        self._device.trim(blocks)
        return True

    def _is_occupied(self, level: Tier) -> bool:
        if level.backlog or level.is_shrinking:
            return True
        # Half of a disk's queue is left to the evictions that cannot wait.
        return isinstance(level, DiskTier) and (
            level.is_opening or level.writer.queued_blocks > self._context.queue_blocks // 2
        )


@dataclass(frozen=True)
class _Leaf:
    holder: BlockAllocator | Tier
    key: bytes
    use: BlockUse


def _leaves_in(level: Tier) -> Iterator[_Leaf]:
    for use, runs in groupby(level.runs, key=lambda run: run.use):
        yield _Leaf(level, next(runs).keys[-1], use)


class Flush:
    def __init__(
        self,
        device: BlockAllocator,
        ram: Tier,
        disks: Sequence[DiskTier],
        offloader: Offloader,
        standing: Standing,
        on_done: Callable[[], None],
    ) -> None:
        # RAM's come first, since the device may have only the start of the same conversation.
        leaves = [*_leaves_in(ram)]
        leaves += (_Leaf(device, key, use) for key, use in device.idle_leaves(device.count))
        has_disk = any(disk.is_on for disk in disks)
        kept = [leaf for leaf in leaves if has_disk and not leaf.use.superseded]
        kept.sort(key=lambda leaf: standing.worth(leaf.use), reverse=True)
        self._leaves = deque(kept)
        self._disks = disks
        self._offloader = offloader
        self._on_done = on_done
        self._taken = dict.fromkeys(disks, 0)
        self._kept: dict[DiskTier, set[bytes]] = {disk: set() for disk in disks}
        self._has_tidied = False

    def advance(self) -> bool:
        """Returns whether it has ended."""
        while self._leaves and not any(disk.backlog for disk in self._disks):
            self._offer(self._leaves.popleft())
        working = [disk for disk in self._disks if disk.is_on and not disk.is_failing]
        if self._leaves or any(disk.backlog or not disk.writer.is_idle for disk in working):
            return False
        if working and not self._has_tidied:
            self._has_tidied = True
            for disk in working:
                disk.tidy()
            return False
        self._on_done()
        return True

    def _offer(self, leaf: _Leaf) -> None:
        if (chain := leaf.holder.chain(leaf.key, leaf.use)) is None:
            return
        disks = [disk for disk in self._disks if disk.is_on]
        holders = [disk for disk in disks if not disk.count_absent(chain.keys)]
        takers = holders or [disk for disk in disks if not disk.refusal(chain)]
        for disk in takers:
            kept = self._kept[disk]
            size = disk.bytes_for(sum(key not in kept for key in chain.keys))
            # Or it would push out a better one that has just been written.
            if self._taken[disk] + size <= disk.limit or not kept:
                self._taken[disk] += size
                kept.update(chain.keys)
                self._offloader.offer(chain, [disk], urgent=True)
                return


class Upkeep:
    def __init__(
        self, ram: RamTier, disks: Sequence[DiskTier], offloader: Offloader, context: Context
    ) -> None:
        self._ram = ram
        self._disks = disks
        self._offloader = offloader
        self._context = context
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
        is_wanted = self._offloader.is_wanted
        for level in self._levels:
            for run in [run for run in level.runs if not is_wanted(run.use.owner)]:
                level.remove(run, "deleted")
        for disk in self._disks:
            for file in list(disk.leftovers.values()):
                if file.header and not is_wanted(file.header.owner):
                    disk.remove_leftover(file, "deleted")

    def _keep_memory_floor(self) -> None:
        context = self._context
        pool = self._context.pool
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
