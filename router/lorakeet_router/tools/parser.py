"""Tells tool calls from text in a reply as it comes. How the reply is split changes nothing.

A call is held back until it is whole, since one that turns out garbled must go out as text.
"""
# MERGED The forms in which models write a tool call. A model's chat template shows which is its own.
# MERGED Which tools one reply may call, and whether it must.

import functools
import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from lorakeet_core.text.vocabulary import PYTHON_TAG, TOOL_CALL, TOOL_CALL_END

_SPACE = " \t\r\n"
_THINK = "<think>"
_THINK_END = "</think>"
_OUTSIDE_STRINGS = frozenset(_SPACE + '{}[]",:+-.0123456789Eaeflnrstu')
_PUNCTUATION = re.compile(r"[ \t\r\n,:]*")


@dataclass(frozen=True)
class Dialect:
    """A call is a JSON object, with the tool's `name` and its arguments."""

    opener: str
    closer: str
    arguments_key: str
    separator: str
    is_opener_optional: bool = False
    """If so, an object at the very start of a reply is a call too."""


HERMES = Dialect(TOOL_CALL, TOOL_CALL_END, "arguments", "\n")
LLAMA = Dialect(PYTHON_TAG, "", "parameters", "; ", is_opener_optional=True)

# As a variable, and not as a word of some system prompt.
_READS_TOOLS = re.compile(r"\btools(?: is | if |\s{0,9}(?:\||[-+]?%\}|-?\}\}))")


@dataclass(frozen=True)
class TemplateTraits:
    knows_tools: bool
    dialect: Dialect | None
    """None if it is one that we cannot read."""
    knows_developer: bool


@functools.lru_cache(maxsize=1024)
def traits_of(template: str) -> TemplateTraits:
    knows_tools = _READS_TOOLS.search(template) is not None
    dialect: Dialect | None = None
    # Some put XML inside Hermes's tags.
    if not knows_tools or (
        TOOL_CALL in template and not re.search("<function=|<arg_key>", template)
    ):
        dialect = HERMES
    elif PYTHON_TAG in template or "ipython" in template:
        dialect = LLAMA
    return TemplateTraits(knows_tools, dialect, bool(re.search("""['"]developer['"]""", template)))


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """A JSON object, as the model wrote it."""


class _Thought:
    """The one that a reply may open with. A call that the model only ponders there is text."""

    def __init__(self) -> None:
        self._seen = ""
        self._has_begun = False
        self._is_over = False

    def holds(self, character: str) -> bool:
        if self._is_over:
            return False
        if self._has_begun:
            self._seen = (self._seen + character)[-len(_THINK_END) :]
            self._is_over = self._seen == _THINK_END
            return True
        self._seen = (self._seen + character).lstrip(_SPACE)
        self._has_begun = self._seen == _THINK
        self._is_over = not _THINK.startswith(self._seen)
        return False


class CallReader:
    def __init__(self, dialect: Dialect, names: Collection[str], most_calls: int | None) -> None:
        self.calls = 0
        self._dialect = dialect
        self._names = names
        self._most_calls = most_calls
        self._found: list[str | Call] = []
        self._read: Callable[[str], None] = self._in_text
        self._held: list[str] = []
        """What may yet turn out to be a call, or the space around one."""
        self._marker = ""
        """The end of what is held, if it may be the start of an opener or closer."""
        self._follows_text = False
        self._thought = _Thought()
        self._object_start = 0
        self._depth = 0
        self._in_string = False
        self._is_escaped = False
        self._call: Call | None = None

    @property
    def is_done(self) -> bool:
        return self.calls == self._most_calls

    def add(self, text: str) -> list[str | Call]:
        for character in text:
            if self._thought.holds(character):
                self._found.append(character)
            elif not self.is_done:
                self._read(character)
        found = self._found
        self._found = []
        return found

    def finish(self) -> list[str | Call]:
        """A model may stop before the closer."""
        if self._call:
            self._accept()
        elif self._follows_text or not self.calls or "".join(self._held).strip(_SPACE + ";"):
            self._give_up()
        return self.add("")

    def _in_text(self, character: str) -> None:
        dialect = self._dialect
        is_at_a_start = dialect.is_opener_optional and not self._follows_text
        if dialect.opener.startswith(self._marker + character):
            self._hold_marker(character)
            if self._marker == dialect.opener:
                self._marker = ""
                self._read = self._before_object
        elif self._marker:
            self._give_up(character)
        elif character in _SPACE or (character == ";" and is_at_a_start and self.calls):
            self._held.append(character)
        elif character == "{" and is_at_a_start:
            self._before_object(character)
        else:
            self._held.append(character)
            self._give_up()

    def _before_object(self, character: str) -> None:
        if character == "{":
            self._object_start = len(self._held)
            self._depth = 1
            self._read = self._in_object
            self._in_string = False
            self._is_escaped = False
        elif character not in _SPACE:
            self._give_up(character)
            return
        self._held.append(character)

    def _in_object(self, character: str) -> None:
        # Giving up at the first character that JSON forbids spares the calls that follow.
        if character < " " if self._in_string else character not in _OUTSIDE_STRINGS:
            self._give_up(character)
            return
        self._held.append(character)
        if self._in_string:
            self._in_string = self._is_escaped or character != '"'
            self._is_escaped = character == "\\" and not self._is_escaped
            return
        self._in_string = character == '"'
        self._depth += (character == "{") - (character == "}")
        if self._depth:
            return
        self._call = _call_in("".join(self._held[self._object_start :]), self._names)
        if self._call is None:
            self._give_up()
        elif self._dialect.closer:
            self._read = self._before_closer
        else:
            self._accept()

    def _before_closer(self, character: str) -> None:
        if self._dialect.closer.startswith(self._marker + character):
            self._hold_marker(character)
            if self._marker == self._dialect.closer:
                self._accept()
        elif character in _SPACE and not self._marker:
            self._held.append(character)
        else:
            begun = self._marker
            del self._held[len(self._held) - len(begun) :]
            self._give_up(begun + character)

    def _hold_marker(self, character: str) -> None:
        self._held.append(character)
        self._marker += character

    def _accept(self) -> None:
        assert self._call
        self._found.append(self._call)
        self.calls += 1
        self._start_over(follows_text=False)

    def _give_up(self, unread: str = "") -> None:
        """What is held is text."""
        if self._held:
            self._found.append("".join(self._held))
        self._start_over(follows_text=True)
        for character in unread:
            self._read(character)

    def _start_over(self, *, follows_text: bool) -> None:
        self._held = []
        self._marker = ""
        self._call = None
        self._read = self._in_text
        self._follows_text = follows_text


def _call_in(text: str, names: Collection[str]) -> Call | None:
    try:
        fields = from_json(text, allow_inf_nan=False)
        key = "arguments" if "arguments" in fields else "parameters"
        name = fields.get("name")
        arguments = _value_as_written(text, key) or "{}"
        if isinstance(fields.get(key), str):  # Some models write the JSON into a string.
            arguments = fields[key]
        is_object = isinstance(from_json(arguments, allow_inf_nan=False), dict)
    except ValueError:
        return None
    # Arguments beside the name would be lost.
    is_whole = fields.keys() <= {"name", key, "type", "id"}
    is_call = is_object and is_whole and isinstance(name, str) and name in names
    return Call(name, arguments) if is_call else None


def _value_as_written(valid_object: str, key: str) -> str | None:
    """Parsing and writing it again would round its numbers."""
    decoder = json.JSONDecoder(parse_int=str)
    spans = []
    at = 1
    while (match := _PUNCTUATION.match(valid_object, at)) and valid_object[match.end()] != "}":
        value, at = decoder.raw_decode(valid_object, match.end())
        spans.append((value, valid_object[match.end() : at]))
    members = {
        name: written for (name, _), (_, written) in zip(spans[::2], spans[1::2], strict=True)
    }
    return members.get(key)


@dataclass(frozen=True)
class Offer:
    dialect: Dialect
    functions: dict[str, dict[str, Any]]
    """By name, as the client described them."""
    is_required: bool
    allows_several: bool

    @property
    def is_strict(self) -> bool:
        return any(function.get("strict") for function in self.functions.values())

    def new_reader(self) -> CallReader:
        return CallReader(self.dialect, self.functions, None if self.allows_several else 1)
