"""Brings a waiting request's prefix back from the tier store into the built-in engine's cache."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from lorakeet_core.protocol.block_keys import Activation, RevisionId
from lorakeet_core.protocol.purges import Tenancy
from lorakeet_node_agent.engines.native.block_allocator import BlockAllocator
from lorakeet_node_agent.kv.disk.io import READ_DEADLINE_SECONDS
from lorakeet_node_agent.kv.eviction import BlockUse
from lorakeet_node_agent.kv.load import MAX_ATTEMPTS, Load
from lorakeet_node_agent.kv.store import TierStore


@dataclass(eq=False)
class PrefixHold:
    """A waiting request's hold on the device blocks of its prefix."""

    keys: Sequence[bytes]
    owner: RevisionId | None
    activation: Activation | None = None
    tenancy: Tenancy | None = None
    blocks: list[int] = field(default_factory=list)
    restored_by_tier: Counter[str] = field(default_factory=Counter)
    """How many blocks came from each tier, by its name."""
    attempts: int = 0
    load: Load | None = None
    """The load that is under way, if there is one."""
    wait_until: float = math.inf


class Restorer:
    def __init__(self, device: BlockAllocator, store: TierStore) -> None:
        self._device = device
        self._store = store
        self._loading: set[bytes] = set()
        """The first key of each load under way. Another request for that key waits."""

    def start_restore(self, hold: PrefixHold) -> bool:
        """Start a restore if one would help. Return whether the request should wait."""
        if hold.load or hold.attempts >= MAX_ATTEMPTS:
            return bool(hold.load)
        keys = hold.keys
        now = self._store.policy.now
        if (start := self._device.count_cached(keys)) == len(keys):
            return False
        if keys[start] in self._loading:
            return True
        if len(keys) - start > self._device.available:
            return False
        if load := self._store.look_up(keys, start):
            return self._start(hold, load)
        if self._store.is_between_disks(keys[start]):
            hold.wait_until = min(hold.wait_until, now + READ_DEADLINE_SECONDS)
            return now < hold.wait_until
        return False

    def release_hold(self, hold: PrefixHold) -> None:
        """Cancel any restore, and release the hold's blocks. What has arrived stays cached."""
        if hold.load:
            hold.load.cancel()
        self._release(hold, keep=0)

    def _start(self, hold: PrefixHold, load: Load) -> bool:
        device = self._device
        cached = device.match(hold.keys)
        fresh = load.end - load.start
        if not device.has_room(cached, fresh):
            return False

        def take_blocks() -> list[int]:
            blocks = device.acquire(cached, fresh)
            assert blocks is not None
            self._release(hold, keep=0)
            hold.blocks = blocks
            device.overwrite(blocks[load.start :])
            return blocks[load.start :]

        hold.load = load
        hold.attempts += 1
        self._loading.add(hold.keys[load.start])
        self._store.load(load, take_blocks, lambda: self._finish(hold, load))
        return True

    def _finish(self, hold: PrefixHold, load: Load) -> None:
        end = load.start + load.loaded_by_tier.total()
        for index in range(load.start, end):
            hold.blocks[index] = self._device.publish(hold.blocks[index], hold.keys, index)
        self._release(hold, keep=end)
        self._loading.remove(hold.keys[load.start])
        hold.restored_by_tier += load.loaded_by_tier
        hold.load = None
        if load.is_late:
            hold.attempts = MAX_ATTEMPTS

    def _release(self, hold: PrefixHold, keep: int) -> None:
        shared = hold.activation.shared_blocks() if hold.activation else 0
        use = BlockUse(
            hold.owner, self._store.policy.now, shared_blocks=shared, tenancy=hold.tenancy
        )
        # Labels go by position from the first block. If any are kept, the rest were never filled,
        # and so get no label.
        self._device.release(hold.blocks[keep:], use)
        hold.blocks = hold.blocks[:keep]
