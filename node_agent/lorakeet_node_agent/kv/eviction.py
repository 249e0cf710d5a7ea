"""The order in which every tier evicts, and the estimate of how likely blocks are to be reused."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.purges import Purges, Tenancy

T = TypeVar("T", bound=Hashable)

REMEMBERED_PROMPTS = 65_536
# Adding this many blocks (4,096 tokens) to a conversation halves its promise.
LARGE_ADDITION_BLOCKS = 256


@dataclass(eq=False, slots=True)
class BlockUse:
    """One request's use of a chain of blocks. Each block is labelled with its latest use."""

    owner: RevisionId | None
    at: float
    promise: float = 1.0
    """A score above 0, which is higher if the conversation is more likely to come back."""
    superseded: bool = False
    """Whether the next turn has come. Blocks that keep this label are a reply that it left out."""
    left_device: bool = False
    shared_blocks: int = 0
    """This many leading blocks are the base model's, if the owner is an activated adapter."""
    tenancy: Tenancy | None = None
    """Whose request it was. A file of version 1 does not say."""
    _base: "BlockUse | None" = None

    def of_block(self, position: int) -> "BlockUse":
        """Return a block's label. A shared one gets the base model's, and outlives the owner."""
        if position >= self.shared_blocks:
            return self
        if self._base is None:
            self._base = BlockUse(None, self.at, self.promise, tenancy=self.tenancy)
        return self._base


@dataclass(frozen=True)
class Chain:
    """The block keys of one conversation, from the root on."""

    keys: list[bytes]
    use: BlockUse
    own: int
    """How many of its blocks no later conversation has used."""


@dataclass
class EvictionPolicy:
    """Ranks blocks for every tier: idle ones go first, then the lowest rank, then the oldest."""

    idle_after: float
    now: float = 0.0
    ranks: Mapping[RevisionId, int] = field(default_factory=dict)
    """Revisions' ranks, by default 0. Replace the mapping whole, so that the change is noticed."""

    def rank(self, owner: RevisionId | None) -> int:
        return self.ranks.get(owner, 0) if owner else 0

    def rank_of_use(self, use: BlockUse) -> int:
        """Blocks that hang from the base model's have its rank, or their parents could go first."""
        return self.rank(None if use.shared_blocks else use.owner)

    def eviction_key(self, use: BlockUse) -> tuple[float, float]:
        is_idle = self.now - use.at >= self.idle_after
        return (-math.inf if is_idle else self.rank_of_use(use)), use.at


class EvictionOrder(Generic[T]):
    """A set of items in order of eviction. One owner's keep the order in which they were added.

    Callers add a chain from its leaf up, so that a block always goes before its parents.
    """

    def __init__(self, policy: EvictionPolicy, use_of: Callable[[T], BlockUse]) -> None:
        self._policy = policy
        self._use_of = use_of
        self._ranks = policy.ranks
        self._queues: dict[int, OrderedDict[T, None]] = {}
        self._queue_of: dict[T, OrderedDict[T, None]] = {}

    def __len__(self) -> int:
        return len(self._queue_of)

    def __contains__(self, item: T) -> bool:
        return item in self._queue_of

    def __iter__(self) -> Iterator[T]:
        """Iterate from the first item to evict. The iterator is valid until the next change."""
        if self._ranks is not self._policy.ranks:
            self._ranks = self._policy.ranks
            self._queues = {}
            for item in list(self._queue_of):
                self.add(item)
        queues = (queue for queue in self._queues.values() if queue)
        return iter(
            heapq.merge(*queues, key=lambda item: self._policy.eviction_key(self._use_of(item)))
        )

    def add(self, item: T) -> None:
        """Make the item the most recent one, whether or not it is new."""
        self.discard(item)
        self.add_new([item], self._use_of(item))

    def add_new(self, items: Iterable[T], use: BlockUse) -> None:
        """Add items that are absent and all have this label. The last becomes the most recent."""
        rank = self._policy.rank_of_use(use)
        if (queue := self._queues.get(rank)) is None:
            queue = OrderedDict()
            self._queues[rank] = queue
        for item in items:
            queue[item] = None
            self._queue_of[item] = queue

    def discard(self, item: T) -> None:
        self.discard_all([item])

    def discard_all(self, items: Iterable[T]) -> None:
        for item in items:
            if (queue := self._queue_of.pop(item, None)) is not None:
                del queue[item]


@dataclass(slots=True)
class _Prompt:
    use: BlockUse
    blocks: int
    rest: Sequence[int]
    """The tokens after its last full block."""
    turn: int
    was_continued: bool


class History:
    """Counts turns. A request follows the latest one whose whole prompt it begins with."""

    def __init__(self, block_tokens: int = BLOCK_TOKENS) -> None:
        self._block_tokens = block_tokens
        self._by_last_key: OrderedDict[bytes, _Prompt] = OrderedDict()

    def record(
        self,
        keys: Sequence[bytes],
        prompt: Sequence[int],
        owner: RevisionId | None,
        now: float,
        shared_blocks: int = 0,
        tenancy: Tenancy | None = None,
    ) -> BlockUse:
        keys = keys[: len(prompt) // self._block_tokens]
        turn = 1
        known = 0
        was_continued = False
        if earlier := next(filter(None, map(self._by_last_key.get, reversed(keys))), None):
            known = earlier.blocks
            # A prompt that many continue is a shared preamble, and does not count as a turn.
            turn = earlier.turn if earlier.was_continued else earlier.turn + 1
            if known == len(keys):
                was_continued = earlier.was_continued
            # An activated adapter branches off the base model's chat, which may still go on.
            elif not shared_blocks or earlier.use.owner == owner:
                earlier.was_continued = True
                # Two users' prompts may differ in their last few tokens alone.
                rest = prompt[known * self._block_tokens :][: len(earlier.rest)]
                earlier.use.superseded |= rest == earlier.rest
        new_tokens = (len(keys) - known) * self._block_tokens
        score = promise(turn, new_tokens // BLOCK_TOKENS)
        use = BlockUse(owner, now, score, shared_blocks=shared_blocks, tenancy=tenancy)
        if len(keys) > shared_blocks:
            rest = prompt[len(keys) * self._block_tokens :][: self._block_tokens]
            self._by_last_key[keys[-1]] = _Prompt(use, len(keys), rest, turn, was_continued)
            self._by_last_key.move_to_end(keys[-1])
            if len(self._by_last_key) > REMEMBERED_PROMPTS:
                self._by_last_key.popitem(last=False)
        return use

    def purge(self, purges: Purges) -> None:
        for key, prompt in list(self._by_last_key.items()):
            if purges.covers(prompt.use.tenancy):
                del self._by_last_key[key]


def promise(turn: int, new_blocks: int) -> float:
    """Score a turn. A small, late one is an active chat, and a large one is seldom followed."""
    return turn / (1 + (new_blocks / LARGE_ADDITION_BLOCKS) ** 2)
