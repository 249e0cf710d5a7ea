"""Tells tool calls from text in a reply as it comes. How the reply is split changes nothing.

A call is held back until it is whole, since one that turns out garbled must go out as text.
"""

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

import msgspec
from pydantic_core import from_json

from lorakeet_core.text.vocabulary import PYTHON_TAG, TOOL_CALL, TOOL_CALL_END

_SPACE = " \t\r\n"
_THINK = "<think>"
_THINK_END = "</think>"
_OUTSIDE_STRINGS = frozenset(_SPACE + '{}[]",:+-.0123456789Eaeflnrstu')
# This finds `tools` as a variable of a template, and not as a word of some system prompt.
_READS_TOOLS = re.compile(r"\btools(?: is | if |\s{0,9}(?:\||[-+]?%\}|-?\}\}))")


@dataclass(frozen=True)
class CallSyntax:
    """How a kind of model writes a call: as a JSON object with the tool's `name` and arguments."""

    opener: str
    closer: str
    arguments_key: str
    separator: str
    is_opener_optional: bool = False
    """If True, an object at the very start of a reply is a call too."""


HERMES = CallSyntax(TOOL_CALL, TOOL_CALL_END, "arguments", "\n")
LLAMA = CallSyntax(PYTHON_TAG, "", "parameters", "; ", is_opener_optional=True)


@dataclass(frozen=True)
class TemplateTraits:
    """What a chat template shows of its model's way with tools."""

    knows_tools: bool
    syntax: CallSyntax | None
    """This is None if the model writes calls in a way that we cannot parse."""
    knows_developer: bool


@functools.lru_cache(maxsize=1024)
def traits_of(template: str) -> TemplateTraits:
    knows_tools = _READS_TOOLS.search(template) is not None
    syntax: CallSyntax | None = None
    # Some templates put XML inside Hermes's tags.
    if not knows_tools or (
        TOOL_CALL in template and not re.search("<function=|<arg_key>", template)
    ):
        syntax = HERMES
    elif PYTHON_TAG in template or "ipython" in template:
        syntax = LLAMA
    return TemplateTraits(knows_tools, syntax, bool(re.search("""['"]developer['"]""", template)))


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """This is a JSON object, just as the model wrote it."""


class _Thought:
    """Finds the <think> block that a reply may open with. A call inside it is only text."""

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


class ToolCallParser:
    """A state machine over characters. `_read` is the method of the current state."""

    def __init__(self, syntax: CallSyntax, names: Collection[str], max_calls: int | None) -> None:
        self.calls = 0
        self._dialect = syntax
        self._names = names
        self._max_calls = max_calls
        self._found: list[str | ToolCall] = []
        self._read: Callable[[str], None] = self._in_text
        # These characters may yet turn out to be a call, or the space around one.
        self._held: list[str] = []
        # This is the end of what is held, if that may be the start of an opener or closer.
        self._marker = ""
        self._follows_text = False
        self._thought = _Thought()
        self._object_start = 0
        self._depth = 0
        self._in_string = False
        self._is_escaped = False
        self._call: ToolCall | None = None

    @property
    def is_done(self) -> bool:
        return self.calls == self._max_calls

    def add(self, text: str) -> list[str | ToolCall]:
        for character in text:
            if self._thought.holds(character):
                self._found.append(character)
            elif not self.is_done:
                self._read(character)
        found = self._found
        self._found = []
        return found

    def finish(self) -> list[str | ToolCall]:
        """Return what is still held. A call counts even if the model stopped before its closer."""
        if self._call:
            self._accept()
        elif self._follows_text or not self.calls or "".join(self._held).strip(_SPACE + ";"):
            self._give_up()
        return self.add("")

    def _in_text(self, character: str) -> None:
        syntax = self._dialect
        is_at_a_start = syntax.is_opener_optional and not self._follows_text
        if syntax.opener.startswith(self._marker + character):
            self._hold_marker(character)
            if self._marker == syntax.opener:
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
        is_valid = character >= " " if self._in_string else character in _OUTSIDE_STRINGS
        if not is_valid:
            self._give_up(character)
            return
        self._held.append(character)
        if self._in_string:
            self._in_string = self._is_escaped or character != '"'
            self._is_escaped = character == "\\" and not self._is_escaped
            return
        self._in_string = character == '"'
        self._depth += {"{": 1, "}": -1}.get(character, 0)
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
        """Release what is held as text, and read `unread` afresh."""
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


def _call_in(text: str, names: Collection[str]) -> ToolCall | None:
    try:
        fields = from_json(text, allow_inf_nan=False)
        key = "arguments" if "arguments" in fields else "parameters"
        name = fields.get("name")
        # Parsing the arguments and writing them again would round their numbers.
        written = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        arguments = bytes(written.get(key, b"{}")).decode()
        if isinstance(fields.get(key), str):  # Some models write the JSON into a string.
            arguments = fields[key]
        is_object = isinstance(from_json(arguments, allow_inf_nan=False), dict)
    except (ValueError, msgspec.DecodeError):
        return None
    # Arguments beside the name would be lost.
    is_whole = fields.keys() <= {"name", key, "type", "id"}
    is_call = is_object and is_whole and isinstance(name, str) and name in names
    return ToolCall(name, arguments) if is_call else None
