"""The built-in engine's KV cache: the device's blocks, with the tier store below them."""

import math
import sys
from collections.abc import Callable, Sequence

from lorakeet_core.protocol.block_keys import Activation, RevisionId
from lorakeet_core.protocol.purges import Purges, Tenancy
from lorakeet_node_agent.engines.native.block_allocator import BlockAllocator
from lorakeet_node_agent.engines.native.prefix_restore import Restorer
from lorakeet_node_agent.kv.io import TierIO
from lorakeet_node_agent.kv.maintenance import Leaf
from lorakeet_node_agent.kv.offload import HEADROOM
from lorakeet_node_agent.kv.options import TierOptions
from lorakeet_node_agent.kv.store import TierStore
from lorakeet_node_agent.kv.tasks import Task

# A tick frees few blocks, since the batch waits meanwhile.
DEVICE_BLOCKS_PER_TICK = 256


class TieredKVCache:
    """Saves a conversation only as the device is about to evict it. Nothing in it blocks."""

    def __init__(self, blocks: int, options: TierOptions, io: TierIO) -> None:
        self.has_pending_work = False
        """Whether the next tick has work to do even if no task ends before it."""
        self.store: TierStore = TierStore(options, io, lambda key: self.device.find_content(key))
        self.device = BlockAllocator(blocks, self.store.policy)
        self.restorer = Restorer(self.device, self.store)
        self._block_bytes = io.block_bytes
        self._turnover = 0
        self._releases = 0
        self._longest = 0
        self.device.before_evicting = self._save_next
        self._cap_device()

    def configure(self, options: TierOptions) -> None:
        """Apply new limits. They hold for new blocks at once, and an excess goes later."""
        before = self.store.options
        self.store.configure(options)
        self._cap_device()
        if (options.ram, options.disks) != (before.ram, before.disks):
            # A tier may now take what it turned away, or lose what was saved to it early.
            self.device.forget_offers()
            self._turnover = -self.device.count

    def release(
        self,
        keys: Sequence[bytes],
        blocks: Sequence[int],
        prompt: Sequence[int],
        owner: RevisionId | None,
        activation: Activation | None = None,
        tenancy: Tenancy | None = None,
    ) -> None:
        """Release a request's blocks. `keys` are those of the full ones."""
        self.device.release(blocks, self.store.note_use(keys, prompt, owner, activation, tenancy))
        self._releases += len(blocks)
        self._longest = max(self._longest, len(keys))

    def before_overwriting(self, blocks: Sequence[int]) -> set[Task]:
        """Stop copying from these device blocks, and return the copies that must end first."""
        self.device.overwrite(blocks)
        return self.store.stager.copies_from(blocks)

    def purge(self, purges: Purges) -> str | None:
        """Erase the idle blocks that the purges cover. Return what a disk still waits for."""
        self.device.erase(lambda use: purges.covers(use.tenancy))
        return self.store.purge(purges)

    def flush(self, on_done: Callable[[], None]) -> None:
        idle = self.device.idle_leaves(self.device.count)
        self.store.flush(on_done, (Leaf(self.device.chain, key, use) for key, use in idle))

    def tick(self) -> None:
        """Advance background work. Call it before each step, after settling, and every second."""
        self.store.poll()
        self.has_pending_work = self._trim_device() or self.store.has_pending_work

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
            # A conversation is offered only once, so trouble is waited out.
            if self.store.is_healthy:
                self._save_next(short)

    def _save_next(self, blocks: int) -> None:
        """Save every conversation that has some of the next `blocks` to be evicted."""
        if not self.store.is_on:
            return
        for leaf, use in list(self.device.idle_leaves(blocks)):
            if not use.left_device and (chain := self.device.chain(leaf, use)):
                use.left_device = True
                self.store.save(chain)

    def _trim_device(self) -> bool:
        """Free some of what a lowered size has no place for. Return whether any block went."""
        blocks = min(self.device.excess, DEVICE_BLOCKS_PER_TICK)
        if not blocks or self.store.is_busy:
            return False
        self._save_next(blocks)
        if self.store.has_backlog:
            return False
        self.device.trim(blocks)
        return True

    def _cap_device(self) -> None:
        size = self.store.options.device_size
        self.device.limit = sys.maxsize if size is None else size // self._block_bytes
