"""Background work on the tiers: shrinking and expiry, the flush at shutdown, and cleanup."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.eviction import BlockUse, Chain
from lorakeet_node_agent.kv.file_format import FoundFile
from lorakeet_node_agent.kv.offload import Offloader
from lorakeet_node_agent.kv.ram import RamTier
from lorakeet_node_agent.kv.tasks import closing
from lorakeet_node_agent.kv.tier import Run, Tier

# A tick moves little, since the batch waits meanwhile.
RUNS_PER_TICK = 8

SWEEP_SECONDS = 1.0
WARNING_SECONDS = 600.0

log = logging.getLogger(__name__)


class Demoter:
    """Offloads what a lowered limit or a ttl has no place for.

    An eviction drops what the next tier cannot queue at once, but a demotion waits for that tier.
    """

    def __init__(self, offloader: Offloader) -> None:
        self._offloader = offloader

    def advance(self) -> bool:
        """Demote a little. Return whether anything moved, in which case more may be able to."""
        has_moved = False
        for tier in reversed(self._offloader.tiers):
            for _ in range(RUNS_PER_TICK):
                if not (self._expire_one(tier) or self._shrink_by_one(tier)):
                    break
                has_moved = True
        return has_moved

    def _expire_one(self, tier: Tier) -> bool:
        if not isinstance(tier, DiskTier) or (expired := tier.next_expired()) is None:
            return False
        if isinstance(expired, FoundFile):
            tier.remove_foreign(expired, "expired")
            return True
        return self._demote(tier, expired, "expired")

    def _shrink_by_one(self, tier: Tier) -> bool:
        if not tier.is_shrinking:
            tier.tolerated = 0
            return False
        if isinstance(tier, DiskTier) and tier.foreign_files:
            tier.remove_oldest_foreign()
            return True
        return self._demote(tier, next(iter(tier.runs)), "full")

    def _demote(self, tier: Tier, run: Run, reason: str) -> bool:
        below = self._offloader.below(tier)
        if any(map(self.is_occupied, below)):
            return False
        if not run.use.superseded:
            self._offloader.offer_down(tier, run)
        if any(lower.backlog for lower in below):
            return False
        self._offloader.evict(tier, run, reason)
        return True

    def is_occupied(self, tier: Tier) -> bool:
        if tier.backlog or tier.is_shrinking:
            return True
        # Half of a disk's queue is left to the evictions that cannot wait.
        most = self._offloader.context.queue_blocks // 2
        return isinstance(tier, DiskTier) and (tier.is_opening or tier.writer.queued_blocks > most)


class Leaf(NamedTuple):
    """A conversation's last key. Its holder's `chain` finds the rest, if it is still there."""

    chain: Callable[[bytes, BlockUse], Chain | None]
    key: bytes
    use: BlockUse


class Flush:
    """Writes what the device and RAM hold to the disks, the most valuable first."""

    def __init__(
        self,
        offloader: Offloader,
        ram: Tier,
        disks: list[DiskTier],
        on_device: Iterable[Leaf],
        on_done: Callable[[], None],
    ) -> None:
        # RAM's leaves come first, since the device may have only the start of a conversation.
        by_use = groupby(ram.runs, key=lambda run: run.use)
        leaves = [Leaf(ram.chain, next(runs).keys[-1], use) for use, runs in by_use]
        leaves += on_device
        has_disk = any(disk.is_on for disk in disks)
        kept = [leaf for leaf in leaves if has_disk and not leaf.use.superseded]
        kept.sort(key=lambda leaf: offloader.context.policy.eviction_key(leaf.use), reverse=True)
        self._leaves = deque(kept)
        self._disks = disks
        self._offloader = offloader
        self._on_done = on_done
        self._taken = dict.fromkeys(disks, 0)
        self._kept: dict[DiskTier, set[bytes]] = {disk: set() for disk in disks}
        self._has_tidied = False

    def advance(self) -> bool:
        """Write some more, and return whether the flush has ended."""
        while self._leaves and not any(disk.backlog for disk in self._disks):
            self._offer(self._leaves.popleft())
        working = [disk for disk in self._disks if disk.is_on and not disk.is_failing]
        if self._leaves or any(disk.backlog or not disk.writer.is_idle for disk in working):
            return False
        if working and not self._has_tidied:
            self._has_tidied = True
            for disk in working:
                disk.save_metadata()
            return False
        self._on_done()
        return True

    def _offer(self, leaf: Leaf) -> None:
        if (chain := leaf.chain(leaf.key, leaf.use)) is None:
            return
        disks = [disk for disk in self._disks if disk.is_on]
        holders = [disk for disk in disks if not disk.count_absent(chain.keys)]
        takers = holders or [disk for disk in disks if not disk.refusal(chain)]
        for disk in takers:
            kept = self._kept[disk]
            size = disk.bytes_for(sum(key not in kept for key in chain.keys))
            # Beyond the limit, it would push out a better chain that has just been written.
            if self._taken[disk] + size <= disk.limit or not kept:
                self._taken[disk] += size
                kept.update(chain.keys)
                self._offloader.offer(chain, [disk], urgent=True)
                return


class Sweeper:
    """Drops blocks for the memory floor, a purge or an owner that is gone. Finds expired files."""

    def __init__(self, offloader: Offloader, ram: RamTier, disks: Sequence[DiskTier]) -> None:
        self._offloader = offloader
        self._ram = ram
        self._disks = disks
        self._context = offloader.context
        self._lane = self._context.new_lane("kv-give-back")
        self._swept_at = -math.inf
        self._warned_at = -math.inf

    def tick(self) -> None:
        if self._context.now - self._swept_at >= SWEEP_SECONDS:
            self.sweep()

    def sweep(self) -> None:
        self._swept_at = self._context.now
        if any(tier.is_on or tier.used for tier in self._offloader.tiers):
            self._keep_memory_floor()
        for disk in self._disks:
            disk.budget_left = disk.budget.left(self._swept_at) if disk.is_on else None
            if not self._context.options.is_provisional:
                disk.find_expired()

    def erase_unwanted(self) -> None:
        may_keep = self._offloader.may_keep
        for tier in self._offloader.tiers:
            for run in [run for run in tier.runs if not may_keep(run.use.owner, run.use.tenancy)]:
                tier.remove(run, "deleted")
        for disk in self._disks:
            for file in list(disk.foreign_files.values()):
                if not may_keep(file.header.owner if file.header else None, file.tenancy):
                    disk.remove_foreign(file, "deleted")

    def _keep_memory_floor(self) -> None:
        pool = self._context.pool
        spare = self._context.io.free_memory() - self._context.options.free_floor
        pool.measure(spare // self._context.stride)
        if pool.headroom >= 0:
            return
        if self._context.now - self._warned_at >= WARNING_SECONDS:
            self._warned_at = self._context.now
            log.warning("free memory is below kv.ram.freeFloor, so evicted KV is dropped")
        slabs = pool.give_up_empty_slabs()
        # The runs are not offloaded, since what waits for a disk frees no memory.
        coldest_last = self._ram.runs_by_slab()[::-1]
        while coldest_last and pool.headroom < 0:
            for run in coldest_last.pop():
                self._ram.remove_branch(run, "memory")
            slabs += pool.give_up_empty_slabs()
        if slabs:
            self._lane.submit(closing(slabs))
