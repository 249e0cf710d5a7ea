"""Before a stop: writes out what the device and RAM hold, the most valuable first."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from lorakeet_node_agent.kv.device import BlockAllocator
from lorakeet_node_agent.kv.disk_level import DiskLevel
from lorakeet_node_agent.kv.level import Level
from lorakeet_node_agent.kv.recency import Standing, Use
from lorakeet_node_agent.kv.spills import Spiller


@dataclass(frozen=True)
class _Leaf:
    holder: BlockAllocator | Level
    key: bytes
    use: Use


def _leaves_in(level: Level) -> Iterator[_Leaf]:
    for use, runs in groupby(level.runs, key=lambda run: run.use):
        yield _Leaf(level, next(runs).keys[-1], use)


class Flush:
    def __init__(
        self,
        device: BlockAllocator,
        ram: Level,
        disks: Sequence[DiskLevel],
        spiller: Spiller,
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
        self._disks, self._spiller, self._on_done = disks, spiller, on_done
        self._taken = dict.fromkeys(disks, 0)
        self._kept: dict[DiskLevel, set[bytes]] = {disk: set() for disk in disks}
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
                self._spiller.offer(chain, [disk], urgent=True)
                return
