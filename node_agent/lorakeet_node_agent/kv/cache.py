"""The KV cache as the engine sees it: the device, RAM and the disks as one."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.state_stream import TierStats
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.kv.block_allocator import BlockAllocator
from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.eviction import EvictionPolicy, History
from lorakeet_node_agent.kv.host_pool import HostPool
from lorakeet_node_agent.kv.io import TierIO
from lorakeet_node_agent.kv.maintenance import Demoter, Flush, Sweeper
from lorakeet_node_agent.kv.offload import HEADROOM, Offloader, Stager
from lorakeet_node_agent.kv.options import TierOptions, aligned
from lorakeet_node_agent.kv.ram import Compactor, RamTier
from lorakeet_node_agent.kv.restore import Restorer
from lorakeet_node_agent.kv.tier import Context, Tier

log = logging.getLogger(__name__)


class TieredKVCache:
    """Owns the tiers and all that moves blocks. One thread calls it, and nothing in it blocks."""

    def __init__(self, blocks: int, options: TierOptions, io: TierIO) -> None:
        self.policy = EvictionPolicy(options.idle_after, io.now())
        self.has_pending_work = False
        """Whether the next tick has work to do even if no task ends before it."""
        stride = aligned(io.block_bytes)
        capacity = _capacity(options.ram.size, len(options.disks), options, stride)
        self.pool = HostPool(capacity, options.slab_bytes // stride, io.new_slab)
        context = Context(options, io, self.policy, self.pool)
        self._context = context
        self.device = BlockAllocator(blocks, self.policy)
        self.ram = RamTier(options.ram, context)
        self.disks = [DiskTier(disk, context) for disk in options.disks]
        self.tiers: list[Tier] = [self.ram, *self.disks]
        self.stager = Stager(self.device, self.tiers, context)
        self.restorer = Restorer(self.device, self.tiers, self.stager, context)
        self._offloader = Offloader(self.device, self.tiers, self.stager, context)
        self._sweeper = Sweeper(self._offloader, self.ram, self.disks)
        self._demoter = Demoter(self._offloader)
        self._compactor = Compactor(self.ram, self.disks, context)
        self._history = History()
        self._flushes: list[Flush] = []
        self._turnover = 0
        self._releases = 0
        self._longest = 0
        self.device.before_evicting = self._offloader.leave_device
        self._cap_device()
        self._warn_of_tiny(self.tiers)

    def configure(self, options: TierOptions) -> None:
        """Apply new limits. They hold for new blocks at once, and an excess goes later."""
        context = self._context
        before = context.options
        sizes = {tier: tier.size for tier in self.tiers}
        context.options = options
        self.policy.now = context.io.now()
        self._cap_device()
        self.ram.configure(options.ram)
        for disk, own in zip(self.disks, options.disks, strict=True):
            disk.configure(own)
        self._warn_of_tiny([tier for tier in self.tiers if tier.size != sizes[tier]])
        if options.ram.size < before.ram.size or options.ram.slots < before.ram.slots:
            self._compactor.start()
        if (options.ram, options.disks) != (before.ram, before.disks):
            # A tier may now take what it turned away, or lose what was offloaded to it early.
            self.device.forget_offers()
            self._turnover = -self.device.count
            for tier in self.tiers:
                for run in tier.runs:
                    run.offered_down = False
        self._sweeper.sweep()
        self._fit_pool()

    def release(
        self,
        keys: Sequence[bytes],
        blocks: Sequence[int],
        prompt: Sequence[int],
        owner: RevisionId | None,
    ) -> None:
        """Release a request's blocks. `keys` are those of the full ones."""
        use = self._history.record(keys, prompt, owner, self.policy.now)
        self.device.release(blocks, use)
        self._releases += len(blocks)
        self._longest = max(self._longest, len(keys))
        for tier in self.tiers:
            tier.touch(keys, use)
        self._offloader.make_room(self.ram)

    def set_policy(
        self, ranks: Mapping[RevisionId, int], is_wanted: Callable[[RevisionId | None], bool]
    ) -> None:
        """Set the eviction ranks. Unwanted owners' blocks leave RAM and the disks, and stay out."""
        if ranks != self.policy.ranks:
            self.policy.ranks = ranks
        self._offloader.is_wanted = is_wanted
        self._sweeper.erase_unwanted()

    def flush(self, on_done: Callable[[], None]) -> None:
        self._flushes.append(Flush(self._offloader, self.ram, self.disks, on_done))

    def tick(self) -> None:
        """Advance background work. Call it before each step, after settling, and every second."""
        self.policy.now = self._context.io.now()
        self._sweeper.tick()
        self.restorer.tick()
        for disk in self.disks:
            disk.tick(self._sweeper.erase_unwanted)
            if disk.writer.has_failed:
                disk.writer.has_failed = False
                for run in reversed(disk.unwritten):
                    self._offloader.evict(disk, run, "failing")
            self._offloader.make_room(disk)
        for tier in self.tiers:
            self.stager.stage(tier)
        self._flushes = [flush for flush in self._flushes if not flush.advance()]
        # A flush goes first, since a shutdown has little time to save what would be lost.
        self.has_pending_work = not self._flushes and self._demoter.advance()
        self._compactor.tick()
        self._fit_pool()

    def work_ahead(self) -> None:
        """Copy out what the device will evict next, so that no step has to wait for it."""
        device = self.device
        # Leave room for one more conversation like the longest, which may be restored at once.
        headroom = max(math.ceil(device.cap * HEADROOM), min(self._longest, device.cap // 2))
        short = headroom - max(device.cap - device.occupied, 0)
        # Looking costs as much as the headroom is long, so it waits until some of it has changed.
        turnover = device.occupied + device.evictions + self._releases
        if short > 0 and abs(turnover - self._turnover) > headroom // 8:
            self._turnover = turnover
            self._offloader.leave_device(short, ahead=True)

    def stats(self) -> dict[str, TierStats]:
        return {tier.name: self._stats_of(tier) for tier in self.tiers}

    def take_landmarks(self) -> dict[str, dict[bytes, bool]]:
        return {tier.name: changes for tier in self.tiers if (changes := tier.take_changes())}

    def _stats_of(self, tier: Tier) -> TierStats:
        counters = tier.counters
        disk = tier if isinstance(tier, DiskTier) else None
        is_read = (tier.is_on or tier.used) and self.restorer.is_worth_reading(tier)
        return TierStats(
            bytes=tier.stored_bytes,
            hit_tokens=counters.hit_tokens,
            written_bytes=counters.written_bytes,
            dropped=counters.drops.total(),
            size=tier.size,
            spills=counters.offloads,
            read_bytes=counters.read_bytes,
            drops=dict(counters.drops),
            faults=dict(counters.faults),
            failing=tier.is_on and tier.is_failing and not (disk and disk.is_opening),
            restore_token=tier.speed.per_block.value / BLOCK_TOKENS if is_read else None,
            budget_left=disk.budget_left if disk else None,
            restore_seconds=counters.restore_seconds,
            block_bytes=self._context.io.block_bytes,
        )

    def _cap_device(self) -> None:
        size = self._context.options.device_size
        device = self.device
        blocks = device.count if size is None else size // self._context.io.block_bytes
        device.cap = min(blocks, device.count)

    def _fit_pool(self) -> None:
        ram_bytes = max(self.ram.size, self.ram.tolerated)
        queues = sum(bool(disk.is_on or disk.used) for disk in self.disks)
        context = self._context
        self.pool.capacity = _capacity(ram_bytes, queues, context.options, context.stride)

    def _warn_of_tiny(self, tiers: Sequence[Tier]) -> None:
        for tier in tiers:
            if 0 < tier.size < self._context.stride:
                block = format_size(self._context.stride)
                log.warning("kv.%s.size is less than one block, which is %s", tier.name, block)


def _capacity(ram_bytes: int, queues: int, options: TierOptions, stride: int) -> int:
    # One more queue's worth is for blocks that have left RAM and are still being restored.
    return (ram_bytes + (queues + 1) * max(options.queue_bytes, stride)) // stride
