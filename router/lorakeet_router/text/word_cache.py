"""Caches each tenant's recent words. Tokenising them anew costs a request a fifth more CPU."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain, filterfalse
from typing import Any

from tokenizers import Tokenizer

CAPACITY_WORDS = 100_000
MAX_CHARACTERS = 48
MAX_TOKENS = 8
# A word ends before a space that follows a visible ASCII character, or after a line break that
# stands alone between a letter and such a character, as after a role's name.
_WORD = re.compile(r"(?s).[^ \n]*+(?:(?<![!-~]) [^ \n]*+|(?!(?<=[a-z])\n[!-~])\n[^ \n]*+)*+\n?")
_SPACE = re.compile(r"[ \n]")
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_THE_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# These are Qwen's and Llama 3's patterns. As in GPT-2's, no match goes past a word's end.
_PATTERNS = [{"Regex": _CONTRACTIONS + digits + _THE_REST} for digits in (r"\p{N}", r"\p{N}{1,3}")]

Encode = Callable[[Sequence[str]], Awaitable[list[list[int]]]]


def splits_into_words(backend: Tokenizer) -> bool:
    """Return whether tokenising word by word is sure to give the tokens of the whole text."""
    added = backend.get_added_tokens_decoder().values()
    if any(token.lstrip or token.rstrip or _SPACE.search(token.content) for token in added):
        return False
    if _spec(backend.normalizer).get("type") not in (None, "NFC"):
        return False
    spec = _spec(backend.pre_tokenizer)
    *first, last = spec.get("pretokenizers") or [spec]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return False
    if last["use_regex"]:
        return all(step["type"] == "Digits" for step in first)
    return len(first) == 1 and first[0].get("pattern") in _PATTERNS and _isolates(first[0])


class WordCache:
    def __init__(self) -> None:
        self._known: dict[tuple[str, int], dict[str, tuple[int, ...]]] = {}
        self._count = 0

    async def encode(
        self, pieces: Sequence[str], tenant: str, vocabulary: int, encode: Encode
    ) -> list[list[int]]:
        owner = tenant, vocabulary
        known = self._known.get(owner, {})
        split = [_WORD.findall(piece) for piece in pieces]
        learnt: dict[str, tuple[int, ...]] = {}
        if new := list(dict.fromkeys(filterfalse(known.__contains__, chain.from_iterable(split)))):
            learnt = dict(zip(new, map(tuple, await encode(new)), strict=True))
            self._keep(owner, learnt)
        runs: list[list[int]] = []
        for words in split:
            tokens: list[int] = []
            for word in words:
                # Eviction drops an owner's whole dict, so `known` still has every word it had.
                tokens += learnt[word] if word in learnt else known[word]
            runs.append(tokens)
        return runs

    def _keep(self, owner: tuple[str, int], learnt: dict[str, tuple[int, ...]]) -> None:
        short = {
            word: tokens
            for word, tokens in learnt.items()
            if len(word) <= MAX_CHARACTERS and len(tokens) <= MAX_TOKENS
        }
        if short:
            known = self._known.setdefault(owner, {})
            self._count -= len(known)
            known |= short
            self._count += len(known)
        while self._count > CAPACITY_WORDS:
            largest = max(self._known, key=lambda each: len(self._known[each]))
            self._count -= len(self._known.pop(largest))


def _spec(step: Any) -> dict[str, Any]:
    return json.loads(step.__getstate__()) if step else {}


def _isolates(split: dict[str, Any]) -> bool:
    return split["type"] == "Split" and split["behavior"] == "Isolated" and not split["invert"]
