"""Caches each tenant's recent words. Tokenising them anew costs a request a fifth more CPU."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import chain, compress
from operator import not_
from typing import Any

from tokenizers import AddedToken

from lorakeet_core.protocol.block_keys import TOKEN_BYTES, pack_tokens

CAPACITY_WORDS = 100_000
MAX_CHARACTERS = 48
MAX_TOKENS = 8
# A word ends before a space that follows a visible ASCII character, or after a line break that
# stands alone between a letter and such a character, as after a role's name.
_WORD = re.compile(r"(?s).[^ \n]*+(?:(?<![!-~]) [^ \n]*+|(?!(?<=[a-z])\n[!-~])\n[^ \n]*+)*+\n?")
_SPACE = re.compile(r"[ \n]")

Encode = Callable[[Sequence[str]], Awaitable[list[list[int]]]]


def stay_within_words(added: Iterable[AddedToken]) -> bool:
    return not any(token.lstrip or token.rstrip or _SPACE.search(token.content) for token in added)


class WordCache:
    def __init__(self) -> None:
        self._known: dict[tuple[str, int], dict[str, bytes]] = {}
        self._count = 0

    async def encode(
        self, pieces: Sequence[str], tenant: str, vocabulary: int, encode: Encode
    ) -> list[bytes]:
        """Return each piece's packed tokens."""
        owner = tenant, vocabulary
        known = self._known.get(owner, {})
        split = [_WORD.findall(piece) for piece in pieces]
        found: list[list[Any]] = [list(map(known.get, words)) for words in split]
        unknown = compress(chain.from_iterable(split), map(not_, chain.from_iterable(found)))
        learnt: dict[str, bytes] = {}
        if new := list(dict.fromkeys(unknown)):
            learnt = dict(zip(new, map(pack_tokens, await encode(new)), strict=True))
            self._keep(owner, learnt)
        # Each word is now either learnt or found.
        return [b"".join(map(learnt.get, *pair)) for pair in zip(split, found, strict=True)]

    def forget(self, tenant: str) -> None:
        for owner in [owner for owner in self._known if owner[0] == tenant]:
            self._count -= len(self._known.pop(owner))

    def _keep(self, owner: tuple[str, int], learnt: dict[str, bytes]) -> None:
        short = {
            word: tokens
            for word, tokens in learnt.items()
            if len(word) <= MAX_CHARACTERS and len(tokens) <= MAX_TOKENS * TOKEN_BYTES
        }
        if short:
            known = self._known.setdefault(owner, {})
            self._count -= len(known)
            known |= short
            self._count += len(known)
        while self._count > CAPACITY_WORDS:
            largest = max(self._known, key=lambda each: len(self._known[each]))
            self._count -= len(self._known.pop(largest))
