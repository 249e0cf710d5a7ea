"""Cuts text where a tokenizer would anyway, so that the pieces' tokens are those of the whole."""

import re
from collections.abc import Collection
from itertools import islice

from tokenizers import AddedToken

from lorakeet_router.text.word_ends import WordEnds

_SEARCH_BYTES = 1024
_MOST_LOOKALIKES = 32
_LONGEST_MARKER_BYTES = 2 + 64 * 4
_SHAPES = {"<": r"<[^<>\[\s]{1,%d}>", "[": r"\[[^\[\]<\s]{1,%d}\]"}
_ANY_SHAPE = re.compile("|".join(shape % 64 for shape in _SHAPES.values()))
# Each matches in UTF-8 just after a word. The last is for a Chinese or Japanese sentence.
_AFTER_LETTER = rb" (?<=[A-Za-z] )"
_AFTER_ANY_WORD = (
    rb" (?:(?<=[!-~] )|(?<=[\xc3-\xdf]. )|(?<=[\xe0\xe4-\xed].. ))"
    rb"|\xe3\x80[\x81\x82](?<=[\xe5-\xe8].....)"
)
_WORD_ENDS = {
    WordEnds.AFTER_LETTERS: re.compile(_AFTER_LETTER),
    WordEnds.ALL: re.compile(_AFTER_ANY_WORD),
}


class Cuts:
    """A cut is safe before a marker, and for most tokenizers at a word's end.

    A tokenizer first splits text at its added tokens, and a marker is one that is found wherever
    its text stands. A piece keeps its marker or its space at its start, since some tokenizers
    treat the very start of a text otherwise.
    """

    def __init__(self, added: Collection[AddedToken], word_ends: WordEnds) -> None:
        self.markers = frozenset(marker.encode() for marker in _markers(added))
        # One shape alone is found several times faster.
        shapes = {_SHAPES[chr(marker[0])] % _LONGEST_MARKER_BYTES for marker in self.markers}
        self._shape = re.compile("|".join(shapes).encode()) if shapes else None
        self.word_end = _WORD_ENDS.get(word_ends)
        if self.word_end and any(_may_cross(self.word_end, token) for token in added):
            self.word_end = None

    def find(self, data: bytes, least: int, start: int, end: int) -> list[int]:
        """Return cuts between `start` and `end`, each `least` bytes or more after the one before.

        Adding to a text changes none of its cuts.
        """
        cuts = []
        at = start + least
        while at < end:
            stop = at + _SEARCH_BYTES if at + _SEARCH_BYTES < end else end
            # A marker is preferred, since the next turn of a chat starts with one.
            match = self._shape.search(data, at, stop) if self._shape else None
            if match and match[0] not in self.markers:
                others = islice(match.re.finditer(data, match.end(), stop), _MOST_LOOKALIKES)
                match = next((each for each in others if each[0] in self.markers), None)
            if not match and self.word_end and stop < end:
                match = self.word_end.search(data, stop - _SEARCH_BYTES // 2, stop)
            if match:
                cuts.append(cut := match.start())
                at = cut + least
            else:
                at = stop
        return cuts


def _markers(added: Collection[AddedToken]) -> list[str]:
    found = set()
    openers = set(_SHAPES)
    for token in added:
        if token.normalized:
            continue  # These are looked for later, within the parts.
        text = token.content
        # This token might be found across a marker's start, or in a marker's place.
        openers -= set(text[1:])
        if match := _ANY_SHAPE.match(text):
            if match.end() < len(text):
                openers.discard(text[0])
            elif not (token.lstrip or token.single_word):
                found.add(text)
    return [marker for marker in found if marker[0] in openers]


def _may_cross(word_end: re.Pattern[bytes], token: AddedToken) -> bool:
    """Say whether a token might span a word's end, or depend on what is beyond one."""
    if token.single_word or (token.normalized and not token.content.replace("▁", "").isascii()):
        return True
    text = token.content.replace("▁", " ") + (" " if token.rstrip else "")
    return any(word_end.search(each.encode()) for each in (text, token.content))
