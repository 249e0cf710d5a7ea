"""Finds out from a tokenizer's steps whether a word's end is always a token's end."""

import json
import re
from enum import Enum, auto
from string import ascii_letters
from typing import Any

from tokenizers import Tokenizer, models

_MARK = "▁"
_MARK_AFTER_LETTER = re.compile(f"[A-Za-z]{_MARK}")
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _MARK}
_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+", rf"{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# As in GPT-2's pattern, no match goes past a word's end, and none looks behind its start.
PATTERNS = {
    family: "|".join([*words, _SPACES])
    for family, words in {
        "Qwen": (_SUFFIXES, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*"),
        "Llama 3": (_SUFFIXES, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*"),
        "Tekken": (*_CASED, r"\p{N}", _SIGNS + r"[\r\n/]*"),
        "o200k": (*(f"{word}{_SUFFIXES}?" for word in _CASED), r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*"),
    }.items()
}


class WordEnds(Enum):
    UNKNOWN = auto()
    AFTER_LETTERS = auto()
    """No token has an ASCII letter and the space that follows it, as in SentencePiece's models."""
    ALL = auto()
    """The tokenizer splits a text into words before its model sees any of it."""


def word_ends_of(backend: Tokenizer) -> WordEnds:
    """Judge a tokenizer apart from its added tokens. It may read the whole vocabulary."""
    if getattr(backend.model, "dropout", None):
        return WordEnds.UNKNOWN
    normalizers = _steps(backend.normalizer, "normalizers")
    splits = _steps(backend.pre_tokenizer, "pretokenizers")
    normalizers = [step for step in normalizers if step["type"] != "NFC"]
    if not normalizers and splits and _splits_bytes_into_words(*splits):
        return WordEnds.ALL
    if not normalizers and len(splits) == 1 and splits[0].get("replacement") == _MARK:
        # Metaspace puts no further mark before a piece that starts with a space.
        stops = splits[0]["split"] or _merges_stop_at_marks(backend)
    else:
        # Gemma's splits at spaces, but only after it has replaced them all.
        is_idle = all(s.get("pattern") == {"String": " "} and not s["invert"] for s in splits)
        stops = normalizers == [_MARKS_SPACES] and is_idle and _merges_stop_at_marks(backend)
    return WordEnds.AFTER_LETTERS if stops else WordEnds.UNKNOWN


def _splits_bytes_into_words(*steps: dict[str, Any]) -> bool:
    *first, last = steps
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return False
    if last["use_regex"]:
        return all(step["type"] == "Digits" for step in first)
    known = {"type": "Split", "behavior": "Isolated", "invert": False}
    return any(first == [known | {"pattern": {"Regex": each}}] for each in PATTERNS.values())


def _merges_stop_at_marks(backend: Tokenizer) -> bool:
    """A merge makes a token of the vocabulary, so none crosses a place that no token does."""
    model = backend.model
    if not isinstance(model, models.BPE) or model.ignore_merges:
        return False
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        return False
    tokens = backend.get_vocab(with_added_tokens=False)
    if _MARK not in tokens or any(map(_MARK_AFTER_LETTER.search, tokens)):
        return False
    # A letter that the model lacks becomes a byte's token or the unknown one, which might merge.
    return tokens.keys() >= set(ascii_letters)


def _steps(step: Any, key: str) -> list[dict[str, Any]]:
    if step is None:
        return []
    spec = json.loads(step.__getstate__())
    steps: list[dict[str, Any]] = spec.get(key, [spec])
    return steps
