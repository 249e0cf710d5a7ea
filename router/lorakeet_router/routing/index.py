"""Which agents hold each block of one tier. An agent is a bit, and a set of them a mask."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

SHARDS = 256
# 60 bits of a key's hash make an int a third of the key's size. A clash only misleads a guess.
_DROPPED_BITS = 4
# Leaves the top 8 bits. They are signed, which indexes the shards from both ends.
_SHARD_SHIFT = 52


class BlockIndex:
    """In shards, so that neither growing it nor sweeping it holds the router up for long."""

    def __init__(self) -> None:
        self._shards: list[dict[int, int]] = [{} for _ in range(SHARDS)]

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def holders(self, key: bytes) -> int:
        short = hash(key) >> _DROPPED_BITS
        return self._shards[short >> _SHARD_SHIFT].get(short, 0)

    def add(self, keys: Iterable[bytes], agent: int) -> None:
        for key in keys:
            short = hash(key) >> _DROPPED_BITS
            shard = self._shards[short >> _SHARD_SHIFT]
            # Most blocks have one holder, and then share its int.
            if (others := shard.setdefault(short, agent)) != agent:
                shard[short] = others | agent

    def drop(self, keys: Iterable[bytes], agent: int) -> None:
        for key in keys:
            short = hash(key) >> _DROPPED_BITS
            shard = self._shards[short >> _SHARD_SHIFT]
            if others := shard.pop(short, 0) & ~agent:
                shard[short] = others

    def sweep(self, agents: int) -> Iterator[None]:
        """Drops all that they hold, a shard at each step."""
        for shard in self._shards:
            for short in [short for short, holders in shard.items() if holders & agents]:
                if others := shard.pop(short) & ~agents:
                    shard[short] = others
            yield


def prefixes(holders: Callable[[int], int], length: int, agents: int) -> Iterator[tuple[int, int]]:
    """Each group of agents that holds the same number of leading positions, with that number.

    An agent holds a block only with all its parents, so one binary search serves them all, and
    forks where they differ.
    """
    searches = [(agents & holders(0), 1, length)] if length else []
    while searches:
        group, least, most = searches.pop()
        while group and least < most:
            middle = (least + most) // 2
            if not (having := group & holders(middle)):
                most = middle
                continue
            if having != group:
                searches.append((group ^ having, least, middle))
            group, least = having, middle + 1
        if group:
            yield group, least


@lru_cache(maxsize=4096)  # The same groups of agents come up again and again.
def numbers(mask: int) -> tuple[int, ...]:
    found = []
    while mask:
        found.append(number := mask.bit_length() - 1)
        mask ^= 1 << number
    return tuple(found)
