"""Accounts for the device's KV blocks and finds them by key. It holds no tensors."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from lorakeet_node_agent.kv.eviction import BlockUse, Chain, EvictionOrder, EvictionPolicy


class BlockAllocator:
    """Each block is in use, idle (cached, and free to take), empty, or lent to an adapter.

    Sequences release their blocks from the leaf up, so a block is always evicted before its
    parent. Routers rely on that: the cached part of any chain of keys is a prefix of it.
    """

    def __init__(self, count: int, policy: EvictionPolicy) -> None:
        self.count = count
        """The blocks that are not lent."""
        self.limit = count
        self.evictions = 0
        self.stores = 0
        self.before_evicting: Callable[[int], None] = lambda _: None
        """Called with the number of blocks about to be evicted, while their chains are whole."""
        self._users = [0] * count
        self._empty = list(reversed(range(count)))
        self._use_of: dict[int, BlockUse] = {}
        self._idle = EvictionOrder[int](policy, self._use_of.__getitem__)
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._parent_of: dict[bytes, bytes | None] = {}
        self._changes: dict[bytes, bool] = {}
        # These are evicted but not yet overwritten, as a long prompt takes blocks ahead of use.
        self._evicted_block_of: dict[bytes, int] = {}
        self._evicted_key_of: dict[int, bytes] = {}

    @property
    def cap(self) -> int:
        """The limit that idle blocks are evicted to stay within. Blocks in use may exceed it."""
        return min(self.limit, self.count)

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def occupied(self) -> int:
        return self.count - len(self._empty)

    @property
    def excess(self) -> int:
        """The number of idle blocks that are over the cap."""
        return max(0, min(self.occupied - self.cap, len(self._idle)))

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def find_content(self, key: bytes) -> int | None:
        """Return a block that has this key's content, even one that has been evicted."""
        return self._block_of.get(key, self._evicted_block_of.get(key))

    def overwrite(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if (key := self._evicted_key_of.pop(block, None)) and self._evicted_block_of.get(
                key
            ) == block:
                del self._evicted_block_of[key]

    def count_cached(self, keys: Sequence[bytes]) -> int:
        return bisect_left(keys, True, key=lambda key: key not in self._block_of)

    def match(self, keys: Sequence[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix, valid until the next `acquire`."""
        return list(map(self._block_of.__getitem__, keys[: self.count_cached(keys)]))

    def has_room(self, cached: Sequence[int], fresh: int) -> bool:
        spare = self.available - fresh
        return spare >= len(cached) or spare >= sum(not self._users[block] for block in cached)

    def acquire(self, cached: Sequence[int], fresh: int) -> list[int] | None:
        """Return the cached blocks and then fresh ones. With no room, only return None."""
        if not self.has_room(cached, fresh):
            return None
        self._use(cached)
        empty = min(fresh, max(self.cap - self.occupied, fresh - len(self._idle), 0))
        taken = [self._empty.pop() for _ in range(empty)]
        taken += self._evict_next(fresh - empty)
        for block in taken:
            self._users[block] = 1
        return [*cached, *taken]

    def lend(self, count: int) -> list[int] | None:
        """Give up some blocks, evicting if need be. With no room, only return None."""
        if count > self.available:
            return None
        blocks = [self._empty.pop() for _ in range(min(count, len(self._empty)))]
        blocks += self._evict_next(count - len(blocks))
        self.count -= count
        return blocks

    def take_back(self, blocks: Sequence[int]) -> None:
        self._empty += blocks
        self.count += len(blocks)

    def trim(self, blocks: int) -> None:
        self._empty += self._evict_next(blocks)

    def erase(self, is_unwanted: Callable[[BlockUse], bool]) -> None:
        """Empty the idle blocks that have such a label, without saving them."""
        blocks = [block for block in self._idle if is_unwanted(self._use_of[block])]
        self._forget(blocks)
        self.overwrite(blocks)
        self._empty += blocks

    def forget_offers(self) -> None:
        for use in self._use_of.values():
            use.left_device = False

    def publish(self, block: int, keys: Sequence[bytes], index: int) -> int:
        """Make a full block findable. Return it, or an equal block that is cached already."""
        key = keys[index]
        if (equal := self._block_of.get(key)) is not None:
            self._use([equal])
            self._users[block] = 0
            self._empty.append(block)
            return equal
        self._block_of[key] = block
        self._key_of[block] = key
        self._parent_of[key] = keys[index - 1] if index else None
        self._changes[key] = True
        self.stores += 1
        return block

    def release(self, blocks: Sequence[int], use: BlockUse) -> None:
        self._release(blocks[use.shared_blocks :], use)
        if use.shared_blocks:
            self._release(blocks[: use.shared_blocks], use.of_block(0))

    def idle_leaves(self, blocks: int) -> Iterator[tuple[bytes, BlockUse]]:
        """Yield the last key of each conversation that has some of the next `blocks` to go."""
        previous = None
        for block in islice(self._idle, blocks):
            if (use := self._use_of[block]) is not previous:
                yield self._key_of[block], use
            previous = use

    def chain(self, leaf: bytes, use: BlockUse) -> Chain | None:
        if leaf not in self._block_of:
            return None
        keys = [leaf]
        while (parent := self._parent_of[keys[-1]]) is not None:
            keys.append(parent)
        own = sum(self._use_of.get(self._block_of[key]) is use for key in keys)
        return Chain(keys[::-1], use, own)

    def take_changes(self) -> dict[bytes, bool]:
        """Return each key that has entered (True) or left (False) since the last call."""
        changes = self._changes
        self._changes = {}
        return changes

    def _use(self, blocks: Sequence[int]) -> None:
        self._idle.discard_all(blocks)
        users = self._users
        for block in blocks:
            users[block] += 1

    def _release(self, blocks: Sequence[int], use: BlockUse) -> None:
        users = self._users
        idle = []
        for block in reversed(blocks):
            users[block] -= 1
            if users[block]:
                continue
            if block in self._key_of:
                self._use_of[block] = use
                idle.append(block)
            else:
                self._empty.append(block)
        self._idle.add_new(idle, use)

    def _evict_next(self, blocks: int) -> list[int]:
        if not blocks:
            return []
        self.before_evicting(blocks)
        evicted = list(islice(self._idle, blocks))
        self._forget(evicted)
        self.evictions += len(evicted)
        return evicted

    def _forget(self, blocks: Sequence[int]) -> None:
        self._idle.discard_all(blocks)
        for block in blocks:
            key = self._key_of.pop(block)
            del self._block_of[key], self._parent_of[key], self._use_of[block]
            self._evicted_block_of[key] = block
            self._evicted_key_of[block] = key
            self._changes[key] = False
