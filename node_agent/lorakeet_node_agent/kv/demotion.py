"""Moves down what a lowered limit or a ttl has no place for, no faster than it can be taken."""

from collections.abc import Sequence

from lorakeet_node_agent.kv.device import BlockAllocator
from lorakeet_node_agent.kv.disk_level import DiskLevel
from lorakeet_node_agent.kv.files import FoundFile
from lorakeet_node_agent.kv.level import Context, Level, Run
from lorakeet_node_agent.kv.spills import Spiller
from lorakeet_node_agent.kv.staging import Stager

# The batch waits meanwhile.
RUNS_A_TICK, DEVICE_BLOCKS_A_TICK = 8, 256


class Demoter:
    """An eviction drops what the next level cannot queue at once. This waits for it."""

    def __init__(
        self,
        device: BlockAllocator,
        levels: Sequence[Level],
        spiller: Spiller,
        stager: Stager,
        context: Context,
    ) -> None:
        self._device, self._levels, self._context = device, levels, context
        self._spiller, self._stager = spiller, stager

    def advance(self) -> bool:
        """Returns whether anything moved, in which case more may be able to."""
        has_moved = False
        for level in reversed(self._levels):
            for _ in range(RUNS_A_TICK):
                if not (self._expire_one(level) or self._shrink_by_one(level)):
                    break
                has_moved = True
        return self._trim_device() or has_moved

    def _expire_one(self, level: Level) -> bool:
        if not isinstance(level, DiskLevel) or (overdue := level.next_overdue()) is None:
            return False
        if isinstance(overdue, FoundFile):
            level.remove_leftover(overdue, "expired")
            return True
        return self._let_down(level, overdue, "expired")

    def _shrink_by_one(self, level: Level) -> bool:
        if not level.is_shrinking:
            level.tolerated = 0
            return False
        if isinstance(level, DiskLevel) and level.leftovers:
            level.remove_oldest_leftover()
            return True
        return self._let_down(level, next(iter(level.runs)), "full")

    def _let_down(self, level: Level, run: Run, reason: str) -> bool:
        below = self._spiller.below(level)
        if any(map(self._is_occupied, below)):
            return False
        if not run.use.superseded:
            self._spiller.hand_down(level, run)
        if any(lower.backlog for lower in below):
            return False
        self._spiller.evict(level, run, reason)
        return True

    def _trim_device(self) -> bool:
        if not (blocks := min(self._device.excess, DEVICE_BLOCKS_A_TICK)):
            return False
        below = self._spiller.below(None)
        if self._stager.lane.tasks or any(map(self._is_occupied, below)):
            return False
        self._spiller.leave_device(blocks)
        if any(lower.backlog for lower in below):
            return False
        self._device.trim(blocks)
        return True

    def _is_occupied(self, level: Level) -> bool:
        if level.backlog or level.is_shrinking:
            return True
        # Half of a disk's queue is left to the evictions that cannot wait.
        return isinstance(level, DiskLevel) and (
            level.is_opening or level.writer.queued_blocks > self._context.queue_blocks // 2
        )
