"""The tiers as one whole. One thread calls all of it, and nothing in it blocks."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

from lorakeet_core.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.quantities import format_size
from lorakeet_core.wire import TierStats
from lorakeet_node_agent.kv.device import BlockAllocator
from lorakeet_node_agent.kv.disk_level import DiskLevel
from lorakeet_node_agent.kv.flush import Flush
from lorakeet_node_agent.kv.history import History
from lorakeet_node_agent.kv.host_pool import HostPool
from lorakeet_node_agent.kv.level import Context, Level
from lorakeet_node_agent.kv.machine import Machine
from lorakeet_node_agent.kv.options import TierOptions, aligned
from lorakeet_node_agent.kv.ram_level import RamLevel
from lorakeet_node_agent.kv.recency import Standing
from lorakeet_node_agent.kv.restores import Restorer
from lorakeet_node_agent.kv.spills import HEADROOM, Spiller
from lorakeet_node_agent.kv.staging import Stager
from lorakeet_node_agent.kv.upkeep import Upkeep

log = logging.getLogger(__name__)


class Cascade:
    def __init__(self, blocks: int, options: TierOptions, machine: Machine) -> None:
        self.standing = Standing(options.idle_after, machine.now())
        self.pool = _host_pool(options, machine)
        self._context = context = Context(options, machine, self.standing, self.pool)
        self.device = BlockAllocator(blocks, self.standing)
        self.ram = RamLevel(options.ram, context) if options.ram else None
        self.disks = [DiskLevel(disk, context) for disk in options.disks]
        self.levels: list[Level] = [self.ram, *self.disks] if self.ram else [*self.disks]
        self.stager = Stager(self.device, self.levels, context)
        self.restorer = Restorer(self.device, self.levels, self.stager, context)
        self._spiller = Spiller(self.device, self.levels, self.stager, context)
        self._upkeep = Upkeep(self.levels, self._spiller, context)
        self._history = History()
        self._flushes: list[Flush] = []
        self._turnover = self._releases = self._longest = 0
        for level in self.levels:
            if level.size < context.stride:
                block = format_size(context.stride)
                log.warning("kv.%s.size is less than one block, which is %s", level.name, block)
        if self.levels:
            self.device.before_evicting = self._spiller.leave_device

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
        if self.ram:
            self._spiller.make_room(self.ram)

    def set_policy(
        self, ranks: Mapping[RevisionId, int], is_wanted: Callable[[RevisionId | None], bool]
    ) -> None:
        """Blocks that are not wanted leave RAM and the disks, and stay out."""
        if ranks != self.standing.ranks:
            self.standing.ranks = ranks
        self._spiller.is_wanted = is_wanted
        self._upkeep.erase_unwanted()

    def flush(self, on_done: Callable[[], None]) -> None:
        self._flushes.append(
            Flush(self.device, self.ram, self.disks, self._spiller, self.standing, on_done)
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
                    self._spiller.evict(disk, run, "failing")
            self._spiller.make_room(disk)
        for level in self.levels:
            self.stager.stage(level)
        self._flushes = [flush for flush in self._flushes if not flush.advance()]

    def work_ahead(self) -> None:
        """Copy out what the device will evict next, so that no step has to wait for it."""
        device = self.device
        # Enough for one more conversation like the longest, which may all be restored at once.
        headroom = max(math.ceil(device.count * HEADROOM), min(self._longest, device.count // 2))
        short = headroom - (device.count - device.occupied)
        # Looking costs as much as the headroom is long, so it waits until some of it has changed.
        turnover = device.occupied + device.evictions + self._releases
        if self.levels and short > 0 and abs(turnover - self._turnover) > headroom // 8:
            self._turnover = turnover
            self._spiller.leave_device(short, ahead=True)

    def stats(self) -> dict[str, TierStats]:
        return {level.name: self._stats_of(level) for level in self.levels}

    def take_landmarks(self) -> dict[str, dict[bytes, bool]]:
        return {level.name: changes for level in self.levels if (changes := level.take_changes())}

    def _stats_of(self, level: Level) -> TierStats:
        tally, is_read = level.tally, self.restorer.is_worth_reading(level)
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
            failing=level.is_failing,
            restore_token=level.speed.seconds_per_block / BLOCK_TOKENS if is_read else None,
        )


def _host_pool(options: TierOptions, machine: Machine) -> HostPool:
    stride = aligned(machine.block_bytes)
    # One queue's worth more, for blocks that have left RAM and are still on their way up.
    queues = (len(options.disks) + 1) * max(options.queue_bytes, stride)
    capacity = ((options.ram.size if options.ram else 0) + queues) // stride
    return HostPool(capacity, options.slab_bytes // stride, machine.new_slab)
