"""Caches the tokens and block keys of recent prompts, so a chat's turn costs only its new text."""

import asyncio
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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
from lorakeet_router.text.cuts import Cuts
from lorakeet_router.text.piece_store import Entry, PieceStore
from lorakeet_router.text.vocabulary import Vocabulary, off_loop
from lorakeet_router.text.word_cache import WordCache

# This holds about 25 million tokens.
CAPACITY_BYTES = 160 * 1024**2
# Each piece costs a look-up, so a prompt is kept in long ones. Only its end is in short ones, so
# that the next turn finds nearly all of it.
LONG_PIECE_BYTES = 8192
SHORT_PIECE_BYTES = 48
# Each of these is about a millisecond's work, or less.
_SEARCHES_AT_ONCE = 48
_INLINE_BYTES = 65_536
_WORDWISE_BYTES = 16_384
_BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES
_KEY_BYTES = 32
_KEY_SPLITTERS = [struct.Struct(f"{_KEY_BYTES}s" * count) for count in range(129)]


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


@dataclass(slots=True)
class _Chain:
    """The pieces of a text. A piece's key is a hash of its text and of the key before it."""

    root: bytes
    bounds: list[int]
    keys: list[bytes] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    """These belong to the leading pieces."""

    async def cut(self, data: bytes, cuts: Cuts, least: int, end: int) -> None:
        for searches, at in enumerate(cuts.find(data, least, self.bounds[-1], end), 1):
            if at is not None:
                self.add(data, at)
            if searches % _SEARCHES_AT_ONCE == 0:
                await asyncio.sleep(0)  # Other requests' tokens flow meanwhile.

    def add(self, data: bytes, end: int) -> None:
        self.keys.append(sha256(self.key_before(len(self.keys)) + data[self.bounds[-1] : end]).digest())
        self.bounds.append(end)

    def key_before(self, piece: int) -> bytes:
        return self.keys[piece - 1] if piece else self.root

    def look_up(self, cached: Mapping[bytes, Entry]) -> None:
        for key in self.keys:
            if (entry := cached.get(key)) is None:
                break
            self.entries.append(entry)

    def missing(self) -> list[tuple[int, int]]:
        return list(pairwise(self.bounds[len(self.entries) :]))


class PromptCache:
    """Entries chain from a root key of the tenant and salt, so timing reveals no other's prompt."""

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
        start = sha256(b"%b %d %b" % (root, vocabulary.serial, pack_tokens(frame.before))).digest()
        long = _Chain(start, [0])
        await long.cut(data, vocabulary.cuts, LONG_PIECE_BYTES, len(data))
        long.look_up(self._store.entries(tenant))
        known = len(long.entries)
        # The first long piece that is missing may have been an earlier prompt's end.
        bounds = [*long.bounds[known:], len(data)]
        short = await _short_pieces(data, vocabulary.cuts, long.key_before(known), *bounds[:2])
        short.look_up(self._store.entries(tenant))
        found = long.entries + short.entries
        self.reused_tokens += sum([len(entry[0]) for entry in found]) // TOKEN_BYTES

        spans = short.missing()
        completing = len(spans)
        end = short
        if known < len(long.keys):
            end = await _short_pieces(data, vocabulary.cuts, long.keys[-1], *bounds[-2:])
            spans += [*pairwise(bounds[1:-1]), *end.missing()]
        tokens = _Tokens(root)
        tokens.add([pack_tokens(frame.before)])
        tokens.reuse(found)
        added = await self._extend(tokens, data, spans, vocabulary, tenant, limit)
        if end is short:
            short.entries += added
        else:
            first_short = len(added) - len(end.keys)
            long.entries.append(_merged(short.entries + added[:completing]))
            long.entries += added[completing:first_short]
            end.entries = added[first_short:]
        self._store.keep(tenant, long.keys + end.keys, long.entries + end.entries)
        if frame.after:
            tokens.add([pack_tokens(frame.after)])
        return tokens.prompt()

    async def _extend(
        self,
        tokens: "_Tokens",
        data: bytes,
        spans: Sequence[tuple[int, int]],
        vocabulary: Vocabulary,
        tenant: str,
        limit: int,
    ) -> list[Entry]:
        """Tokenise some spans of a text, add them to `tokens`, and return their entries."""
        if not spans:
            return []
        size = spans[-1][1] - spans[0][0]
        pieces = [data[start:end].decode() for start, end in spans]
        tokenize = partial(vocabulary.encode, limit=limit, tenant=tenant)
        runs: Iterable[bytes]
        if vocabulary.splits_into_words and size <= _WORDWISE_BYTES:
            runs = await self._words.encode(pieces, tenant, vocabulary.serial, tokenize)
        else:
            runs = map(pack_tokens, await tokenize(pieces))
        return await off_loop(tenant, tokens.add, runs) if size > _INLINE_BYTES else tokens.add(runs)


async def _short_pieces(data: bytes, cuts: Cuts, root: bytes, start: int, end: int) -> _Chain:
    """Cut one long piece. A key stands for the same tokens whichever chain it was made for."""
    chain = _Chain(root, [start])
    await chain.cut(data, cuts, SHORT_PIECE_BYTES, min(end, start + 2 * LONG_PIECE_BYTES))
    chain.add(data, end)
    return chain


class _Tokens:
    """Gathers a prompt's tokens, and hashes the blocks of those that are new."""

    def __init__(self, root: bytes) -> None:
        self._packed = b""
        self._keys = [root]
        self._highest = 0

    def reuse(self, entries: Sequence[Entry]) -> None:
        if entries:
            packed, keys, highest = zip(*entries, strict=True)
            self._packed = b"".join([self._packed, *packed])
            self._keys += _split_keys(b"".join(keys))
            self._highest = max(self._highest, *highest)

    def add(self, runs: Iterable[bytes]) -> list[Entry]:
        """Add runs of packed tokens, and return an entry for each."""
        entries = []
        parts = [self._packed]
        loose = self._packed[(len(self._keys) - 1) * _BLOCK_BYTES :]
        for packed in runs:
            loose += packed
            keys = packed_block_keys(self._keys[-1], loose)
            loose = loose[len(keys) * _BLOCK_BYTES :]
            highest = max(unpack_tokens(packed), default=0)
            entries.append((packed, b"".join(keys), highest))
            parts.append(packed)
            self._keys += keys
            self._highest = max(self._highest, highest)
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
