"""The text of a reply as it comes, for parsers that are written as if it were all there.

A parser is a generator, which yields when it needs more text. It decides nothing until more text
could not change the decision, so how tokens split a reply changes nothing.
"""

import re
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from lorakeet_router.replies.parts import Part, PartKind

T = TypeVar("T")
Steps = Generator[None, None, T]
Write = Callable[[str], None]

_BLANKS = " \t\r\n"
SPACE = re.compile(f"[{_BLANKS}]*")
TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_WORDS = re.compile(rf"{TAG}|[<\[]?[^\s<\[]+|\S")


def words_of(markup: str) -> list[str]:
    """Split markup into its tags and other words, between which a model may put any space."""
    return _WORDS.findall(markup)


class Garbled(Exception):
    """The text is not what the parser expects."""


class Scanner:
    """Text that has been read is held, until it is shown as a part or discarded as markup."""

    __slots__ = ("_at", "_earlier", "_hidden", "_mark", "_offset", "_text", "is_over", "parts")

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.is_over = False
        self._text = ""
        self._at = 0
        # What is held is `_earlier`, and `_text` from `_mark` to `_at`. It starts at `_offset`.
        self._earlier: list[str] = []
        self._mark = 0
        self._offset = 0
        self._hidden: deque[tuple[int, int]] = deque()

    def feed(self, text: str) -> None:
        if self._mark < self._at:
            self._earlier.append(self._text[self._mark : self._at])
        self._text = self._text[self._at :] + text
        self._at = 0
        self._mark = 0

    def hide(self, start: int, end: int) -> None:
        """Keep a special token's span of the reply out of what is shown. Parsers still see it."""
        self._hidden.append((start, end))

    def emit(self, kind: PartKind, text: str) -> None:
        if not text:
            return
        if self.parts and self.parts[-1].kind == kind:
            text = self.parts.pop().text + text
        self.parts.append(Part(kind, text))

    def show(self, kind: PartKind) -> None:
        """Emit what is held."""
        self.emit(kind, self.visible(self._take()))

    def show_all(self, kind: PartKind) -> None:
        """Emit what is held, and what has come but is unread."""
        self._at = len(self._text)
        self.show(kind)

    def discard(self) -> None:
        """Forget what is held."""
        self.visible(self._take())

    def skip_all(self) -> None:
        self._at = len(self._text)
        self.discard()

    def visible(self, text: str) -> str:
        """Pass the reply's next text, and return it without special tokens."""
        start = self._offset
        self._offset += len(text)
        if not self._hidden:
            return text
        pieces = []
        at = 0
        while self._hidden and self._hidden[0][0] < self._offset:
            begin, end = self._hidden[0]
            pieces.append(text[at : max(begin - start, 0)])
            at = end - start
            if end > self._offset:
                break
            self._hidden.popleft()
        return "".join(pieces) + text[at:]

    def peek(self) -> Steps[str]:
        """Return the next character, or nothing at the end of the reply."""
        while self._at == len(self._text) and not self.is_over:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *words: str) -> Steps[str]:
        """Return the longest of `words` that comes next, if any does, and leave it unread."""
        while True:
            coming = self._text[self._at : self._at + max(map(len, words), default=0)]
            if self.is_over or not any(w.startswith(coming) and w != coming for w in words):
                return max(filter(coming.startswith, words), key=len, default="")
            yield

    def accept(self, *words: str) -> Steps[str]:
        word = yield from self.sees(*words)
        self._at += len(word)
        return word

    def expect(self, *words: str) -> Steps[str]:
        if word := (yield from self.accept(*words)):
            return word
        raise Garbled

    def expect_each(self, words: Sequence[str]) -> Steps[None]:
        """Read the words in turn, with any space before each."""
        for word in words:
            yield from self.run(SPACE)
            yield from self.expect(word)

    def match(self, whole: re.Pattern[str], unfinished: re.Pattern[str]) -> Steps[str]:
        """Read a match of `whole`, once the unread text is no longer all `unfinished`."""
        while not self.is_over and unfinished.fullmatch(self._text, self._at):
            yield
        if not (found := whole.match(self._text, self._at)):
            raise Garbled
        self._at = found.end()
        return found[0]

    def copy_run(self, run: re.Pattern[str], write: Write) -> Steps[None]:
        """Read all that a pattern of the shape `X*` matches, and write it as it comes."""
        while True:
            if (found := run.match(self._text, self._at)) and found[0]:
                self._at = found.end()
                write(found[0])
            if self._at < len(self._text) or self.is_over:
                return
            yield

    def run(self, run: re.Pattern[str]) -> Steps[str]:
        pieces: list[str] = []
        yield from self.copy_run(run, pieces.append)
        return "".join(pieces)

    def copy_until(self, markers: Sequence[str], write: Write) -> Steps[str]:
        """Write the text before a marker as it comes. Return the marker, unread, if one came."""
        while True:
            stop, marker = self._find(markers)
            write(self._text[self._at : stop])
            self._at = stop
            if marker or self.is_over:
                return marker
            yield

    def until(self, *markers: str) -> Steps[str]:
        """Read and return the text before a marker, or up to the end of the reply."""
        pieces: list[str] = []
        yield from self.copy_until(markers, pieces.append)
        return "".join(pieces)

    def show_until(self, markers: Sequence[str], kind: PartKind) -> Steps[str]:
        """As `copy_until`, but the space just before the marker or the end stays held."""
        while True:
            stop, marker = self._find(markers)
            if size := len(self._text[self._at : stop].rstrip(_BLANKS)):
                self._at += size
                self.show(kind)
            self._at = stop
            if marker or self.is_over:
                return marker
            yield

    def _find(self, markers: Sequence[str]) -> tuple[int, str]:
        """Return where the first marker starts or may yet start, and the marker if it is whole."""
        text = self._text
        stop = len(text)
        found = ""
        for marker in markers:
            at = self._at - 1
            while (at := text.find(marker[0], at + 1, stop)) >= 0:
                coming = text[at : at + len(marker)]
                if coming == marker or (marker.startswith(coming) and not self.is_over):
                    stop = at
                    found = marker if coming == marker else ""
                    break
        return stop, found

    def _take(self) -> str:
        held = self._text[self._mark : self._at]
        self._mark = self._at
        if self._earlier:
            held = "".join(self._earlier) + held
            self._earlier = []
        return held
