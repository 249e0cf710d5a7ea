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
from lorakeet_core.protocol.purges import Purges, Tenancy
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
_NOTHING = b"", b""
_KEY_SPLITTERS = [struct.Struct(f"{_KEY_BYTES}s" * count) for count in range(65)]


@dataclass(slots=True)
class Prompt:
    packed: bytes
    keys: list[bytes]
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
        return Prompt(self.packed, keys, activation)


class PromptCache:
    """Keys chain from a root key of the tenant and salt, so timing reveals no other's prompt."""

    def __init__(self, capacity: int = CAPACITY_BYTES) -> None:
        self.reused_tokens = 0
        self.purges = Purges()
        self._store = PieceStore(capacity)
        self._words = WordCache()

    @property
    def size(self) -> int:
        return self._store.size

    def purge(self, purges: Purges) -> None:
        for tenant in purges.missing_from(self.purges):
            self._forget(tenant)
        self.purges = purges

    async def encode(
        self,
        text: str,
        vocabulary: Vocabulary,
        frame: PromptFrame,
        root: bytes,
        tenant: str,
        limit: int,
        is_salted: bool = False,
        purge: str = "",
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

        before = _hashed(root, _NOTHING, [pack_tokens(frame.before)]) if frame.before else []
        whole = _merged(before + long + short)
        self.reused_tokens += len(whole[0]) // TOKEN_BYTES - len(frame.before)
        # What lies between `bounds` is new.
        if texts := [data[start:end].decode() for start, end in pairwise(bounds)]:
            size = len(data) - bounds[0]
            # A tenant's prompts share their words, and a salt is there to keep prompts apart.
            by_word = vocabulary.splits_into_words and size <= _WORDWISE_BYTES and not is_salted
            runs = await self._tokenize(texts, by_word, vocabulary, tenant, limit)
            if size > _INLINE_BYTES:
                new = await off_loop(tenant, _hashed, root, whole, runs)
            else:
                new = _hashed(root, whole, runs)
            whole = _merged([whole, *new])
            short += new
        if lacks_long:  # Its short pieces have now made it up.
            short[: len(first) - 1] = [_merged(short[: len(first) - 1])]
        self._store.keep(tenant, keys[1:] + last_keys, long + short)
        if self.purges.covers(Tenancy(tenant, purge)):  # A purge has overtaken the request.
            self._forget(tenant)
        if frame.after:
            whole = _merged([whole, *_hashed(root, whole, [pack_tokens(frame.after)])])
        return Prompt(whole[0], _split_keys(whole[1]))

    def _forget(self, tenant: str) -> None:
        self._store.forget(tenant)
        self._words.forget(tenant)

    async def _tokenize(
        self, texts: Sequence[str], by_word: bool, vocabulary: Vocabulary, tenant: str, limit: int
    ) -> Iterable[bytes]:
        tokenize = partial(vocabulary.encode, limit=limit, tenant=tenant)
        if by_word:
            return await self._words.encode(texts, tenant, vocabulary.serial, tokenize)
        return map(pack_tokens, await tokenize(texts))


def _short_bounds(data: bytes, vocabulary: Vocabulary, start: int, end: int) -> list[int]:
    """Cut up a long piece. One that is far longer than usual has no more cuts to find."""
    reach = min(end, start + 3 * LONG_PIECE_BYTES)
    return [start, *vocabulary.cuts.find(data, SHORT_PIECE_BYTES, start, reach), end]


def _keys(key: bytes, data: bytes, bounds: Sequence[int]) -> list[bytes]:
    return [key := sha256(key + data[start:end]).digest() for start, end in pairwise(bounds)]


def _hashed(root: bytes, earlier: Entry, runs: Iterable[bytes]) -> list[Entry]:
    """Return an entry for each run of packed tokens, which go on from the `earlier` ones."""
    packed, joined = earlier
    runs = list(runs)
    loose = packed[len(joined) // _KEY_BYTES * _BLOCK_BYTES :]
    keys = packed_block_keys(joined[-_KEY_BYTES:] or root, b"".join([loose, *runs]))
    entries = []
    size = len(loose)
    for run in runs:
        first = size // _BLOCK_BYTES
        size += len(run)
        entries.append((run, b"".join(keys[first : size // _BLOCK_BYTES])))
    return entries


def _merged(entries: Sequence[Entry]) -> Entry:
    return b"".join([packed for packed, _ in entries]), b"".join([keys for _, keys in entries])


def _split_keys(joined: bytes) -> list[bytes]:
    """Split keys many at a time. As objects of their own, they would take 2.7 times the room."""
    many = _KEY_SPLITTERS[-1]
    count, rest = divmod(len(joined), many.size)
    keys: list[bytes] = []
    for number in range(count):
        keys += many.unpack_from(joined, number * many.size)
    keys += _KEY_SPLITTERS[rest // _KEY_BYTES].unpack_from(joined, count * many.size)
    return keys
