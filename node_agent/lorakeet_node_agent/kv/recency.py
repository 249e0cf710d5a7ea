"""Whose blocks go first, at every level: the lowest rank, then the least recently used."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from lorakeet_core.block_keys import RevisionId

T = TypeVar("T", bound=Hashable)


@dataclass(eq=False, slots=True)
class Use:
    """One request's use of a chain of blocks. Each block is labelled with its latest."""

    owner: RevisionId | None
    at: float
    promise: float = 1.0
    """Higher if the conversation is more likely to come back. Above 0."""
    superseded: bool = False
    """The next turn has come. What still has this label is a reply that was not sent back."""
    left_device: bool = False


@dataclass(frozen=True)
class Chain:
    """A conversation: its keys from the root on."""

    keys: list[bytes]
    use: Use
    own: int
    """How many of its blocks no later conversation has used."""


@dataclass
class Standing:
    """What all levels judge by. Their owner keeps it current."""

    idle_after: float
    now: float = 0.0
    ranks: Mapping[RevisionId, int] = field(default_factory=dict)
    """Any other has 0. Replace it whole."""

    def rank(self, owner: RevisionId | None) -> int:
        return self.ranks.get(owner, 0) if owner else 0

    def worth(self, use: Use) -> tuple[float, float]:
        is_idle = self.now - use.at >= self.idle_after
        return -math.inf if is_idle else self.rank(use.owner), use.at


class EvictionOrder(Generic[T]):
    """Items of one owner keep the order in which they were added.

    Callers add a chain from its leaf up, so that a block always goes before its parents.
    """

    def __init__(self, standing: Standing, use_of: Callable[[T], Use]) -> None:
        self._standing, self._use_of = standing, use_of
        self._ranks = standing.ranks
        self._queues: dict[int, OrderedDict[T, None]] = {}
        self._queue_of: dict[T, OrderedDict[T, None]] = {}

    def __len__(self) -> int:
        return len(self._queue_of)

    def __contains__(self, item: T) -> bool:
        return item in self._queue_of

    def __iter__(self) -> Iterator[T]:
        """The first to go first. Valid until the next change."""
        if self._ranks is not self._standing.ranks:
            self._ranks, self._queues = self._standing.ranks, {}
            for item in list(self._queue_of):
                self.add(item)
        queues = (queue for queue in self._queues.values() if queue)
        return iter(heapq.merge(*queues, key=lambda item: self._standing.worth(self._use_of(item))))

    def add(self, item: T) -> None:
        """As the most recent, whether or not it is new."""
        self.discard(item)
        rank = self._standing.rank(self._use_of(item).owner)
        if rank not in self._queues:
            self._queues[rank] = OrderedDict()
        self._queue_of[item] = queue = self._queues[rank]
        queue[item] = None

    def discard(self, item: T) -> None:
        if (queue := self._queue_of.pop(item, None)) is not None:
            del queue[item]
