"""Caches the tokens and block keys of recent prompts, so a chat's turn costs only its new text."""

import asyncio
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import pairwise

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
from lorakeet_router.text.piece_store import Entry, PieceStore
from lorakeet_router.text.vocabulary import Vocabulary, off_loop
from lorakeet_router.text.word_cache import WordCache

# This holds about 25 million tokens.
CAPACITY_BYTES = 160 * 1024**2
# Each piece costs a look-up, so a prompt is kept in long ones. Only its end is in short ones, so
# that the next turn finds nearly all of it.
LONG_PIECE_BYTES = 8192
SHORT_PIECE_BYTES = 48
# Cutting, hashing blocks and going word by word each take about a millisecond for this much.
_CUT_AT_ONCE_BYTES = 131_072
_INLINE_BYTES = 65_536
_WORDWISE_BYTES = 20_000
_BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES
_KEY_BYTES = 32
_KEY_SPLITTERS = [struct.Struct(f"{_KEY_BYTES}s" * count) for count in range(65)]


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
    """Keys chain from a root key of the tenant and salt, so timing reveals no other's prompt."""

    def __init__(self, capacity: int = CAPACITY_BYTES) -> None:
        self.reused_tokens = 0
        self._store = PieceStore(capacity)
        self._words = WordCache()

    @property
    def size(self) -> int:
        return self._store.size

    async def encode(
        self,
        text: str,
        vocabulary: Vocabulary,
        frame: PromptFrame,
        root: bytes,
        tenant: str,
        limit: int,
    ) -> Prompt:
        data = text.encode()
        # A piece's key is a hash of its text and of the key before it. These are the long ones'.
        keys = [b"%b %d %a" % (root, vocabulary.serial, frame.before)]
        starts = [0]
        for at in range(0, len(data) - LONG_PIECE_BYTES, _CUT_AT_ONCE_BYTES):
            if at:
                await asyncio.sleep(0)  # Other requests' tokens flow meanwhile.
            end = min(at + _CUT_AT_ONCE_BYTES, len(data))
            cuts = vocabulary.cuts.find(data, LONG_PIECE_BYTES, at, end)
            keys += _keys(keys[-1], data, [starts[-1], *cuts])
            starts += cuts
        long = self._store.leading(tenant, keys[1:])
        known = len(long)
        last = _short_bounds(data, vocabulary, starts[-1], len(data))
        last_keys = _keys(keys[-1], data, last)
        if lacks_long := known + 1 < len(starts):
            # The first that is missing may have been an earlier prompt's end, in short pieces.
            first = _short_bounds(data, vocabulary, starts[known], starts[known + 1])
            short = self._store.leading(tenant, _keys(keys[known], data, first))
            bounds = [*first[len(short) : -1], *starts[known + 1 : -1], *last]
        else:
            short = self._store.leading(tenant, last_keys)
            bounds = last[len(short) :]

        # What lies between `bounds` is new.
        tokens = _Tokens(root)
        if frame.before:
            tokens.add([pack_tokens(frame.before)])
        self.reused_tokens += tokens.reuse(long + short)
        if texts := [data[start:end].decode() for start, end in pairwise(bounds)]:
            size = len(data) - bounds[0]
            runs = await self._tokenize(texts, size, vocabulary, tenant, limit)
            is_long = size > _INLINE_BYTES
            short += await off_loop(tenant, tokens.add, runs) if is_long else tokens.add(runs)
        if lacks_long:  # Its short pieces have now made it up.
            short[: len(first) - 1] = [_merged(short[: len(first) - 1])]
        self._store.keep(tenant, keys[1:] + last_keys, long + short)
        if frame.after:
            tokens.add([pack_tokens(frame.after)])
        return tokens.prompt()

    async def _tokenize(
        self, texts: Sequence[str], size: int, vocabulary: Vocabulary, tenant: str, limit: int
    ) -> Iterable[bytes]:
        tokenize = partial(vocabulary.encode, limit=limit, tenant=tenant)
        if vocabulary.splits_into_words and size <= _WORDWISE_BYTES:
            return await self._words.encode(texts, tenant, vocabulary.serial, tokenize)
        return map(pack_tokens, await tokenize(texts))


def _short_bounds(data: bytes, vocabulary: Vocabulary, start: int, end: int) -> list[int]:
    """Cut up a long piece. One that is far longer than usual has no more cuts to find."""
    reach = min(end, start + 3 * LONG_PIECE_BYTES)
    return [start, *vocabulary.cuts.find(data, SHORT_PIECE_BYTES, start, reach), end]


def _keys(key: bytes, data: bytes, bounds: Sequence[int]) -> list[bytes]:
    return [key := sha256(key + data[start:end]).digest() for start, end in pairwise(bounds)]


class _Tokens:
    """Gathers a prompt's tokens, and hashes the blocks of those that are new."""

    def __init__(self, root: bytes) -> None:
        self._packed = b""
        self._keys = [root]
        self._highest = 0

    def reuse(self, entries: Sequence[Entry]) -> int:
        """Add cached entries, and return how many tokens they have."""
        if not entries:
            return 0
        packed, keys, highest = _merged(entries)
        self._packed += packed
        self._keys += _split_keys(keys)
        self._highest = max(self._highest, highest)
        return len(packed) // TOKEN_BYTES

    def add(self, runs: Iterable[bytes]) -> list[Entry]:
        """Add runs of packed tokens, and return an entry for each."""
        entries = []
        parts = [self._packed]
        loose = self._packed[(len(self._keys) - 1) * _BLOCK_BYTES :]
        for packed in runs:
            loose += packed
            keys = packed_block_keys(self._keys[-1], loose)
            loose = loose[len(keys) * _BLOCK_BYTES :]
            highest = max(unpack_tokens(packed)) if packed else 0
            entries.append((packed, b"".join(keys), highest))
            parts.append(packed)
            self._keys += keys
            if highest > self._highest:
                self._highest = highest
        self._packed = b"".join(parts)
        return entries

    def prompt(self) -> Prompt:
        del self._keys[0]
        return Prompt(self._packed, self._keys, self._highest)


def _merged(entries: Sequence[Entry]) -> Entry:
    packed, keys, highest = zip(*entries, strict=True)
    return b"".join(packed), b"".join(keys), max(highest)


def _split_keys(joined: bytes) -> list[bytes]:
    """Split keys many at a time. As objects of their own, they would take 2.7 times the room."""
    many = _KEY_SPLITTERS[-1]
    count, rest = divmod(len(joined), many.size)
    keys: list[bytes] = []
    for number in range(count):
        keys += many.unpack_from(joined, number * many.size)
    keys += _KEY_SPLITTERS[rest // _KEY_BYTES].unpack_from(joined, count * many.size)
    return keys
