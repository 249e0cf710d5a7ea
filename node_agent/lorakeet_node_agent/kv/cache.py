"""The tiers as one whole. One thread calls all of it, and nothing in it blocks."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.state_stream import TierStats
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.kv.block_allocator import BlockAllocator
from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.eviction import History, Standing
from lorakeet_node_agent.kv.io import HostPool, TierIO
from lorakeet_node_agent.kv.maintenance import Demoter, Flush, Upkeep
from lorakeet_node_agent.kv.offload import HEADROOM, Offloader, Stager
from lorakeet_node_agent.kv.options import TierOptions, aligned
from lorakeet_node_agent.kv.ram import Compactor, RamTier
from lorakeet_node_agent.kv.restore import Restorer
from lorakeet_node_agent.kv.tier import Context, Tier

log = logging.getLogger(__name__)


class TieredKVCache:
    def __init__(self, blocks: int, options: TierOptions, machine: TierIO) -> None:
        self.standing = Standing(options.idle_after, machine.now())
        self.can_go_on = False
        """Whether the next tick has work that no task's end will announce."""
        stride = aligned(machine.block_bytes)
        capacity = _capacity(options.ram.size, len(options.disks), options, stride)
        self.pool = HostPool(capacity, options.slab_bytes // stride, machine.new_slab)
        self._context = context = Context(options, machine, self.standing, self.pool)
        self.device = BlockAllocator(blocks, self.standing)
        self.ram = RamTier(options.ram, context)
        self.disks = [DiskTier(disk, context) for disk in options.disks]
        self.levels: list[Tier] = [self.ram, *self.disks]
        self.stager = Stager(self.device, self.levels, context)
        self.restorer = Restorer(self.device, self.levels, self.stager, context)
        self._offloader = Offloader(self.device, self.levels, self.stager, context)
        self._upkeep = Upkeep(self.ram, self.disks, self._offloader, context)
        self._demoter = Demoter(self.device, self.levels, self._offloader, self.stager, context)
        self._compactor = Compactor(self.ram, self.disks, context)
        self._history = History()
        self._flushes: list[Flush] = []
        self._turnover = 0
        self._releases = 0
        self._longest = 0
        self.device.before_evicting = self._offloader.leave_device
        self._cap_device()
        self._warn_of_tiny(self.levels)

    def configure(self, options: TierOptions) -> None:
        """The limits hold for what comes from now on. What is over them leaves in later ticks."""
        context = self._context
        before = self._context.options
        sizes = {level: level.size for level in self.levels}
        context.options = options
        self.standing.now = context.machine.now()
        self._cap_device()
        self.ram.configure(options.ram)
        for disk, own in zip(self.disks, options.disks, strict=True):
            disk.configure(own)
        self._warn_of_tiny([level for level in self.levels if level.size != sizes[level]])
        if options.ram.size < before.ram.size or options.ram.slots < before.ram.slots:
            self._compactor.start()
        if (options.ram, options.disks) != (before.ram, before.disks):
            # A level may now take what it turned away, or lose what it was handed ahead of need.
            self.device.forget_offers()
            self._turnover = -self.device.count
            for level in self.levels:
                for run in level.runs:
                    run.handed_down = False
        self._upkeep.make_round()
        self._fit_pool()

    def release(
        self,
        keys: Sequence[bytes],
        blocks: Sequence[int],
        prompt: Sequence[int],
        owner: RevisionId | None,
    ) -> None:
        """A request lets go of its blocks. `keys` are those of the full ones."""
        use = self._history.record(keys, prompt, owner, self.standing.now)
        self.device.release(blocks, use)
        self._releases += len(blocks)
        self._longest = max(self._longest, len(keys))
        for level in self.levels:
            level.touch(keys, use)
        self._offloader.make_room(self.ram)

    def set_policy(
        self, ranks: Mapping[RevisionId, int], is_wanted: Callable[[RevisionId | None], bool]
    ) -> None:
        """Blocks that are not wanted leave RAM and the disks, and stay out."""
        if ranks != self.standing.ranks:
            self.standing.ranks = ranks
        self._offloader.is_wanted = is_wanted
        self._upkeep.erase_unwanted()

    def flush(self, on_done: Callable[[], None]) -> None:
        self._flushes.append(
            Flush(self.device, self.ram, self.disks, self._offloader, self.standing, on_done)
        )

    def tick(self) -> None:
        """Call it before each step, after tasks are settled, and at least every second."""
        self.standing.now = self._context.machine.now()
        self._upkeep.tick()
        self.restorer.tick()
        for disk in self.disks:
            disk.tick(self._upkeep.erase_unwanted)
            if disk.writer.has_failed:
                disk.writer.has_failed = False
                for run in reversed(disk.unwritten):
                    self._offloader.evict(disk, run, "failing")
            self._offloader.make_room(disk)
        for level in self.levels:
            self.stager.stage(level)
        self._flushes = [flush for flush in self._flushes if not flush.advance()]
        # A stop has little time, and needs the disks for what would otherwise be lost.
        self.can_go_on = not self._flushes and self._demoter.advance()
        self._compactor.tick()
        self._fit_pool()

    def work_ahead(self) -> None:
        """Copy out what the device will evict next, so that no step has to wait for it."""
        device = self.device
        # Enough for one more conversation like the longest, which may all be restored at once.
        headroom = max(math.ceil(device.cap * HEADROOM), min(self._longest, device.cap // 2))
        short = headroom - max(device.cap - device.occupied, 0)
        # Looking costs as much as the headroom is long, so it waits until some of it has changed.
        turnover = device.occupied + device.evictions + self._releases
        if short > 0 and abs(turnover - self._turnover) > headroom // 8:
            self._turnover = turnover
            self._offloader.leave_device(short, ahead=True)

    def stats(self) -> dict[str, TierStats]:
        return {level.name: self._stats_of(level) for level in self.levels}

    def take_landmarks(self) -> dict[str, dict[bytes, bool]]:
        return {level.name: changes for level in self.levels if (changes := level.take_changes())}

    def _stats_of(self, level: Tier) -> TierStats:
        tally = level.tally
        disk = level if isinstance(level, DiskTier) else None
        is_read = (level.is_on or level.used) and self.restorer.is_worth_reading(level)
        return TierStats(
            bytes=level.stored_bytes,
            hit_tokens=tally.hit_tokens,
            written_bytes=tally.written_bytes,
            dropped=tally.drops.total(),
            size=level.size,
            spills=tally.spills,
            read_bytes=tally.read_bytes,
            drops=dict(tally.drops),
            faults=dict(tally.faults),
            failing=level.is_on and level.is_failing and not (disk and disk.is_opening),
            restore_token=level.speed.seconds_per_block / BLOCK_TOKENS if is_read else None,
            budget_left=disk.budget_left if disk else None,
            restore_seconds=tally.restore_seconds,
            block_bytes=self._context.machine.block_bytes,
        )

    def _cap_device(self) -> None:
        size = self._context.options.device_size
        device = self.device
        blocks = device.count if size is None else size // self._context.machine.block_bytes
        device.cap = min(blocks, device.count)

    def _fit_pool(self) -> None:
        ram_bytes = max(self.ram.size, self.ram.tolerated)
        queues = sum(bool(disk.is_on or disk.used) for disk in self.disks)
        context = self._context
        self.pool.capacity = _capacity(ram_bytes, queues, context.options, context.stride)

    def _warn_of_tiny(self, levels: Sequence[Tier]) -> None:
        for level in levels:
            if 0 < level.size < self._context.stride:
                block = format_size(self._context.stride)
                log.warning("kv.%s.size is less than one block, which is %s", level.name, block)


def _capacity(ram_bytes: int, queues: int, options: TierOptions, stride: int) -> int:
    # One queue's worth more, for blocks that have left RAM and are still on their way up.
    return (ram_bytes + (queues + 1) * max(options.queue_bytes, stride)) // stride
