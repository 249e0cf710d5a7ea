"""Accounts for KV blocks and finds them by key. It holds no tensors."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockAllocator:
    """Each block is in use, idle (cached, and free to take) or empty.

    Sequences let go of their blocks from the leaf up, so a block is always evicted before its
    parent. Routers rely on that: the cached part of any chain of keys is a prefix of it.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.evictions = 0
        self.stores = 0
        self._users = [0] * count
        self._empty = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def occupied(self) -> int:
        return self.count - len(self._empty)

    def match(self, keys: Sequence[bytes]) -> list[int]:
        """The blocks of the longest cached prefix. Safe only until the next `acquire`."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, cached: Sequence[int], fresh: int) -> list[int] | None:
        """The cached blocks and then fresh ones; or None, and no change, if there is no room."""
        if fresh > self.available - sum(block in self._idle for block in cached):
            return None
        for block in cached:
            self._use(block)
        return [*cached, *(self._take_fresh() for _ in range(fresh))]

    def publish(self, block: int, key: bytes) -> int:
        """Make a full block findable. Returns the block to use: an equal one may be there."""
        if (twin := self._block_of.get(key)) is not None:
            self._use(twin)
            self.release([block])
            return twin
        self._block_of[key], self._key_of[block] = block, key
        self._changes[key] = True
        self.stores += 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def take_changes(self) -> dict[bytes, bool]:
        changes, self._changes = self._changes, {}
        return changes

    def _use(self, block: int) -> None:
        self._idle.pop(block, None)
        self._users[block] += 1

    def _take_fresh(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            key = self._key_of.pop(block)
            del self._block_of[key]
            self._changes[key] = False
            self.evictions += 1
        self._users[block] = 1
        return block
