"""Caches the tokens and block keys of recent prompts, so a chat's turn costs only its new text."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from lorakeet_core.protocol.block_keys import (
    BLOCK_TOKENS,
    TOKEN_BYTES,
    Activation,
    RevisionId,
    find_activation,
    pack_tokens,
    packed_block_keys,
    unpack_tokens,
)
from lorakeet_core.protocol.tokenizer import PromptFrame
from lorakeet_router.text.vocabulary import Vocabulary, off_loop
from lorakeet_router.text.word_cache import WordCache

CAPACITY_BYTES = 128 * 1024**2
# Cutting and hashing more than this would hold the event loop for over a millisecond.
_INLINE_CHARACTERS = 65_536
_WORDWISE_CHARACTERS = 16_384
_ENTRY_BYTES = 560
_KEY_BYTES = 88

# These are plain tuples, which the garbage collector learns to pass over.
State = tuple[bytes, bytes]
"""The last block key and the packed tokens after its block stand for all the text so far."""
Entry = tuple[bytes, tuple[bytes, ...], int, State]
"""A piece of text has packed tokens, keys of the blocks ending in it, a highest id and a state."""
EntryKey = tuple[int, State, str]
"""An entry is found by its vocabulary's serial number, the state before it, and its text."""


@dataclass(slots=True)
class Prompt:
    packed: bytes
    keys: list[bytes]
    highest_token: int
    activation: Activation | None = None

    def __len__(self) -> int:
        return len(self.packed) // TOKEN_BYTES

    def last_tokens(self, count: int) -> list[int]:
        return unpack_tokens(self.packed[-count * TOKEN_BYTES :])

    def activated(self, root: bytes, revision: RevisionId, invocation: Sequence[int]) -> "Prompt":
        """Return this prompt of the base model as an activated adapter has it."""
        if (activation := find_activation(revision, invocation, self.packed)) is None:
            return self
        keys = self.keys[: activation.shared_blocks()]
        rest = self.packed[len(keys) * BLOCK_TOKENS * TOKEN_BYTES :]
        keys += packed_block_keys(keys[-1] if keys else root, rest, activation, len(keys))
        return Prompt(self.packed, keys, self.highest_token, activation)


class PromptCache:
    """Entries chain from a root key of the tenant and salt, so timing reveals no other's prompt."""

    def __init__(self, capacity: int = CAPACITY_BYTES) -> None:
        self.size = 0
        self.reused_tokens = 0
        self._capacity = capacity
        self._by_tenant: dict[str, OrderedDict[EntryKey, Entry]] = defaultdict(OrderedDict)
        self._sizes: Counter[str] = Counter()
        self._words = WordCache()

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
        entries = _chain((root, b""), [frame.before])
        known = self._extend_from_cache(entries, tenant, vocabulary.serial, pieces)
        if new := pieces[known:]:
            length = sum(map(len, new))
            state = entries[-1][-1]
            tokenize = partial(vocabulary.encode, limit=limit, tenant=tenant)
            if vocabulary.splits_into_words and length <= _WORDWISE_CHARACTERS:
                runs = await self._words.encode(new, tenant, vocabulary.serial, tokenize)
            else:
                runs = await tokenize(new)
            is_long = length > _INLINE_CHARACTERS
            added = await off_loop(tenant, _chain, state, runs) if is_long else _chain(state, runs)
            self._store(tenant, vocabulary.serial, state, zip(new, added, strict=True))
            entries += added
        if frame.after:
            entries += _chain(entries[-1][-1], [frame.after])
        packed, keys, highest, _ = zip(*entries, strict=True)
        return Prompt(b"".join(packed), [key for some in keys for key in some], max(highest))

    def _extend_from_cache(
        self, entries: list[Entry], tenant: str, serial: int, pieces: Iterable[str]
    ) -> int:
        """Append the entries of the leading pieces that are cached, and return their number."""
        if cached := self._by_tenant.get(tenant):
            for piece in pieces:
                key = serial, entries[-1][-1], piece
                if (entry := cached.get(key)) is None:
                    break
                cached.move_to_end(key)
                entries.append(entry)
                self.reused_tokens += len(entry[0]) // TOKEN_BYTES
        return len(entries) - 1

    def _store(
        self, tenant: str, serial: int, state: State, added: Iterable[tuple[str, Entry]]
    ) -> None:
        size = 0
        for piece, entry in added:
            if self._by_tenant[tenant].setdefault((serial, state, piece), entry) is entry:
                size += _size(piece, entry)
            state = entry[-1]
        self._sizes[tenant] += size
        self.size += size
        if self.size > self._capacity:
            self._trim()

    def _trim(self) -> None:
        """Evict from the tenant that has the most, with a little extra so that this is rare."""
        goal = self._capacity - self._capacity // 1024
        while self.size > goal:
            tenant = max(self._sizes, key=self._sizes.__getitem__)
            cached = self._by_tenant[tenant]
            before = self.size
            while cached and self.size > goal:
                key, entry = cached.popitem(last=False)
                self.size -= _size(key[-1], entry)
            self._sizes[tenant] -= before - self.size
            if not cached:
                del self._by_tenant[tenant], self._sizes[tenant]


def _chain(state: State, runs: Iterable[Sequence[int]]) -> list[Entry]:
    """Return an entry for each run of tokens, hashing on from `state`."""
    last_key, loose = state
    entries = []
    for tokens in runs:
        packed = pack_tokens(tokens)
        loose += packed
        if keys := packed_block_keys(last_key, loose):
            last_key = keys[-1]
            loose = loose[len(keys) * BLOCK_TOKENS * TOKEN_BYTES :]
        entries.append((packed, tuple(keys), max(tokens) if tokens else 0, (last_key, loose)))
    return entries


def _size(piece: str, entry: Entry) -> int:
    text = len(piece) * (1 if piece.isascii() else 8)
    return _ENTRY_BYTES + text + len(entry[0]) + _KEY_BYTES * len(entry[1])
