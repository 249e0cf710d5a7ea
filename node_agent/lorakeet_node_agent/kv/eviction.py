"""Whose blocks go first, at every level: the lowest rank, then the least recently used."""
# MERGED Tells how likely a conversation is to come back, even if its blocks are long gone.

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId

T = TypeVar("T", bound=Hashable)

REMEMBERED_PROMPTS = 65_536
# Adding this much to a conversation, 4,096 tokens, halves its promise.
LARGE_ADDITION_BLOCKS = 256


@dataclass(eq=False, slots=True)
class BlockUse:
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
    use: BlockUse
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

    def worth(self, use: BlockUse) -> tuple[float, float]:
        is_idle = self.now - use.at >= self.idle_after
        return -math.inf if is_idle else self.rank(use.owner), use.at


class EvictionOrder(Generic[T]):
    """Items of one owner keep the order in which they were added.

    Callers add a chain from its leaf up, so that a block always goes before its parents.
    """

    def __init__(self, standing: Standing, use_of: Callable[[T], BlockUse]) -> None:
        self._standing = standing
        self._use_of = use_of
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
            self._ranks = self._standing.ranks
            self._queues = {}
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


def promise(turn: int, new_blocks: int) -> float:
    """A late turn that adds little is a chat in full swing. A large addition is seldom followed."""
    return turn / (1 + (new_blocks / LARGE_ADDITION_BLOCKS) ** 2)


@dataclass(slots=True)
class _Prompt:
    use: BlockUse
    blocks: int
    rest: Sequence[int]
    """The tokens after its last full block."""
    turn: int
    was_continued: bool


class History:
    """A request follows the latest one whose whole prompt it begins with."""

    def __init__(self) -> None:
        self._by_last_key: OrderedDict[bytes, _Prompt] = OrderedDict()

    def record(
        self, keys: Sequence[bytes], prompt: Sequence[int], owner: RevisionId | None, now: float
    ) -> BlockUse:
        keys = keys[: len(prompt) // BLOCK_TOKENS]
        turn = 1
        known = 0
        was_continued = False
        if earlier := next(filter(None, map(self._by_last_key.get, reversed(keys))), None):
            known = earlier.blocks
            # A prompt that many go on from is a shared preamble, and no turn of theirs.
            turn = earlier.turn + (not earlier.was_continued)
            if known < len(keys):
                earlier.was_continued = True
                # Two users' prompts may differ in their last few tokens alone.
                earlier.use.superseded |= _after(prompt, known, len(earlier.rest)) == earlier.rest
            else:
                was_continued = earlier.was_continued
        use = BlockUse(owner, now, promise(turn, len(keys) - known))
        if keys:
            rest = _after(prompt, len(keys), BLOCK_TOKENS)
            self._by_last_key[keys[-1]] = _Prompt(use, len(keys), rest, turn, was_continued)
            self._by_last_key.move_to_end(keys[-1])
            if len(self._by_last_key) > REMEMBERED_PROMPTS:
                self._by_last_key.popitem(last=False)
        return use


def _after(prompt: Sequence[int], blocks: int, tokens: int) -> Sequence[int]:
    return prompt[blocks * BLOCK_TOKENS : blocks * BLOCK_TOKENS + tokens]
