"""Reads a JSON value or a Python literal, and writes JSON as it goes.

What has been written is always the start of a valid value.
"""

import json
import math
import re
from dataclasses import dataclass
from json.encoder import encode_basestring

from lorakeet_router.replies.scanner import SPACE, Garbled, Scanner, Steps, Write

# Parsers refuse values that are much deeper, and numbers that are much longer.
MAX_DEPTH = 100
MAX_DIGITS = 4000
_WORD = re.compile(r"[\w.+-]*")
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_HEX = "[0-9A-Fa-f]"
# Strict parsers refuse half of a surrogate pair, so only a whole pair is an escape.
_HIGH = rf"u[Dd][89ABab]{_HEX}{{2}}"
_UNICODE = rf"u(?![Dd][89A-Fa-f]){_HEX}{{4}}|{_HIGH}\\u[Dd][C-Fc-f]{_HEX}{{2}}"
_JSON_ESCAPE = re.compile(rf'\\(?:["\\/bfnrt]|{_UNICODE})')
_JSON_CHARACTERS = re.compile(rf'(?:[^"\\\x00-\x1f]+|{_JSON_ESCAPE.pattern})*+')
_PYTHON_CHARACTERS = re.compile(r"""[^"'\\]*""")
_PYTHON_ESCAPE = re.compile(rf"\\(x{_HEX}{{2}}|{_UNICODE}|U{_HEX}{{8}}|[0-7]{{1,3}}|[^xuU])")
_HALF_AN_ESCAPE = re.compile(
    rf"\\(x{_HEX}?|u{_HEX}{{0,3}}|{_HIGH}(\\(u{_HEX}{{0,3}})?)?|U{_HEX}{{0,7}}|[0-7]{{0,2}})"
)
_PYTHON_ONLY = {"'": "'", "a": "\a", "v": "\v", "\n": ""}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


@dataclass(slots=True)
class ValueReader:
    scanner: Scanner
    write: Write
    is_python: bool = False
    """If True, Python's spellings are read as well as JSON's."""

    def value(self, depth: int = 0) -> Steps[None]:
        first = yield from self.scanner.peek()
        if first in ("{", "[") or (self.is_python and first == "("):
            yield from self.scanner.expect(first)
            self.write("{" if first == "{" else "[")
            yield from self.items(_CLOSERS[first], depth + 1)
            self.write("}" if first == "{" else "]")
        elif first in ('"', "'"):
            yield from self.string()
        else:
            self.write(self._word((yield from self.scanner.run(_WORD))))

    def items(self, closer: str, depth: int = 1) -> Steps[None]:
        """Read the rest of an object or list that has been opened. Its closer is not written."""
        scanner = self.scanner
        if depth > MAX_DEPTH:
            raise Garbled
        # A comma is held until the next item, since Python allows one after the last.
        comma = ""
        while True:
            space = yield from scanner.run(SPACE)
            if (self.is_python or not comma) and (yield from scanner.accept(closer)):
                return
            self.write(comma + space)
            if closer == "}":
                yield from self.key()
                yield from scanner.expect_each(":")
                self.write(":" + (yield from scanner.run(SPACE)))
            yield from self.value(depth)
            self.write((yield from scanner.run(SPACE)))
            comma = yield from scanner.expect(",", closer)
            if comma == closer:
                return

    def key(self) -> Steps[None]:
        return self.string()

    def string(self) -> Steps[None]:
        scanner = self.scanner
        quotes = ('"', "'", '"""', "'''") if self.is_python else ('"',)
        quote = yield from scanner.expect(*quotes)
        self.write('"')
        while True:
            if self.is_python:
                yield from scanner.copy_run(_PYTHON_CHARACTERS, self.write_escaped)
            else:
                yield from scanner.copy_run(_JSON_CHARACTERS, self.write)
            if (yield from scanner.accept(quote)):
                break
            if not self.is_python:
                self.write((yield from scanner.match(_JSON_ESCAPE, _HALF_AN_ESCAPE)))
            elif other_quote := (yield from scanner.accept('"', "'")):
                self.write_escaped(other_quote)
            else:
                self.write(_as_json((yield from scanner.match(_PYTHON_ESCAPE, _HALF_AN_ESCAPE))))
        self.write('"')

    def write_escaped(self, text: str) -> None:
        self.write(escaped(text))

    def _word(self, word: str) -> str:
        """Return a number, true, false or null. A number keeps its digits wherever it can."""
        if len(word) > MAX_DIGITS:
            raise Garbled
        if _JSON_WORD.fullmatch(word):
            return word
        if not self.is_python:
            raise Garbled
        if word in _PYTHON_WORDS:
            return _PYTHON_WORDS[word]
        for kind in (int, float):
            try:
                if math.isfinite(number := kind(word)):
                    return str(number)
            except (ValueError, OverflowError):
                continue
        raise Garbled


def escaped(text: str) -> str:
    """Return text as it stands within a JSON string."""
    return encode_basestring(text)[1:-1]


def whole_value(text: str, *, is_python: bool) -> str | None:
    """Return the JSON for a text that is just one value, or else None."""
    scanner = Scanner()
    scanner.feed(text.strip())
    scanner.is_over = True
    pieces: list[str] = []

    def steps() -> Steps[None]:
        yield from ValueReader(scanner, pieces.append, is_python).value()
        if (yield from scanner.peek()):
            raise Garbled

    try:
        next(steps(), None)
    except Garbled:
        return None
    return "".join(pieces)


def _as_json(escape: str) -> str:
    """Return an escape of a Python string as JSON has it."""
    kind = escape[1]
    if _JSON_ESCAPE.fullmatch(escape):
        return escape
    if kind not in "xU01234567":
        return escaped(_PYTHON_ONLY.get(kind, escape))
    code = int(escape[2:], 16) if kind in "xU" else int(escape[1:], 8)
    if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise Garbled
    return json.dumps(chr(code))[1:-1]
