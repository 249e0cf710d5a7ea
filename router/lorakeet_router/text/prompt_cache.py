"""The tokens and block keys of recent prompts, so that a turn costs only what it adds."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lorakeet_core.protocol.block_keys import (
    BLOCK_TOKENS,
    TOKEN_BYTES,
    pack_tokens,
    packed_block_keys,
    unpack_tokens,
)
from lorakeet_core.protocol.tokenizer import PromptFrame
from lorakeet_router.text.vocabulary import Vocabulary, off_loop
from lorakeet_router.text.words import Words

CAPACITY_BYTES = 128 * 1024**2
# Cutting and hashing more than this would hold the event loop for over a millisecond.
_INLINE_CHARACTERS = 65_536
_WORDWISE_CHARACTERS = 16_384
_ENTRY_BYTES = 560
_KEY_BYTES = 88

# These are plain tuples, which the garbage collector learns to pass over.
State = tuple[bytes, bytes]
"""The last key, and the packed tokens after its block. They stand for all that came before."""
Step = tuple[bytes, tuple[bytes, ...], int, State]
"""A piece's packed tokens, the keys of the blocks that end in it, its highest token, the state."""
Place = tuple[int, State, str]
"""A vocabulary's serial number, and a piece after a state."""


@dataclass(slots=True)
class Prompt:
    packed: bytes
    keys: list[bytes]
    highest_token: int

    def __len__(self) -> int:
        return len(self.packed) // TOKEN_BYTES

    def last_tokens(self, count: int) -> list[int]:
        return unpack_tokens(self.packed[-count * TOKEN_BYTES :])


class PromptCache:
    """A root key holds the tenant and the salt, so no timing tells of another's prompts."""

    def __init__(self, capacity: int = CAPACITY_BYTES) -> None:
        self.size = 0
        self.reused_tokens = 0
        self._capacity = capacity
        self._shelves: dict[str, OrderedDict[Place, Step]] = {}
        self._sizes: Counter[str] = Counter()
        self._words = Words()

    async def encode(
        self,
        text: str,
        vocabulary: Vocabulary,
        frame: PromptFrame,
        root: bytes,
        tenant: str,
        limit: int,
    ) -> Prompt:
        cut = vocabulary.markers.cut
        pieces = await off_loop(tenant, cut, text) if len(text) > _INLINE_CHARACTERS else cut(text)
        steps = _steps((root, b""), [frame.before])
        new = pieces[self._recall(tenant, vocabulary.serial, pieces, steps) :]
        if new:
            length = sum(map(len, new))
            state = steps[-1][-1]
            if vocabulary.splits_into_words and length <= _WORDWISE_CHARACTERS:
                runs = await self._words.encode(
                    new,
                    tenant,
                    vocabulary.serial,
                    lambda words: vocabulary.encode(words, limit, tenant),
                )
            else:
                runs = await vocabulary.encode(new, limit, tenant)
            is_long = length > _INLINE_CHARACTERS
            added = await off_loop(tenant, _steps, state, runs) if is_long else _steps(state, runs)
            self._keep(tenant, vocabulary.serial, state, zip(new, added, strict=True))
            steps += added
        if frame.after:
            steps += _steps(steps[-1][-1], [frame.after])
        packed, keys, highest, _ = zip(*steps, strict=True)
        return Prompt(b"".join(packed), [key for some in keys for key in some], max(highest))

    def _recall(self, tenant: str, serial: int, pieces: Iterable[str], steps: list[Step]) -> int:
        """Adds the steps of the leading pieces that are known, and returns their number."""
        if shelf := self._shelves.get(tenant):
            step = steps[0]
            reused = 0
            for piece in pieces:
                if (known := shelf.get(place := (serial, step[-1], piece))) is None:
                    break
                shelf.move_to_end(place)
                steps.append(step := known)
                reused += len(step[0])
            self.reused_tokens += reused // TOKEN_BYTES
        return len(steps) - 1

    def _keep(
        self, tenant: str, serial: int, state: State, added: Iterable[tuple[str, Step]]
    ) -> None:
        if (shelf := self._shelves.get(tenant)) is None:
            shelf = self._shelves[tenant] = OrderedDict()
        size = 0
        for piece, step in added:
            if shelf.setdefault((serial, state, piece), step) is step:
                size += _size(piece, step)
            state = step[-1]
        self._sizes[tenant] += size
        self.size += size
        if self.size > self._capacity:
            self._trim()

    def _trim(self) -> None:
        """From whoever has the most, and a little extra, so that it is seldom done."""
        goal = self._capacity - self._capacity // 1024
        while self.size > goal:
            tenant = max(self._sizes, key=self._sizes.__getitem__)
            shelf = self._shelves[tenant]
            before = self.size
            while shelf and self.size > goal:
                place, step = shelf.popitem(last=False)
                self.size -= _size(place[-1], step)
            self._sizes[tenant] -= before - self.size
            if not shelf:
                del self._shelves[tenant], self._sizes[tenant]


def _steps(state: State, runs: Iterable[Sequence[int]]) -> list[Step]:
    (last_key, loose), steps = state, []
    for tokens in runs:
        loose += (packed := pack_tokens(tokens))
        if keys := packed_block_keys(last_key, loose):
            last_key = keys[-1]
            loose = loose[len(keys) * BLOCK_TOKENS * TOKEN_BYTES :]
        steps.append((packed, tuple(keys), max(tokens) if tokens else 0, (last_key, loose)))
    return steps


def _size(piece: str, step: Step) -> int:
    text = len(piece) * (1 if piece.isascii() else 8)
    return _ENTRY_BYTES + text + len(step[0]) + _KEY_BYTES * len(step[1])
