"""Sample chats in which every text is a marker, to see what a template leaves out."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lorakeet_core.types import Json
from lorakeet_router.templates.shapes import KINDS
from lorakeet_router.templates.style import Content, Style

FUNCTION = "look_up"
ARGUMENT = "topic"
_MARKER = re.compile(r"zq\d+qz")
_PARAMETERS = {
    "type": "object",
    "properties": {ARGUMENT: {"type": "string", "description": "What to look for."}},
    "required": [ARGUMENT],
}


class Piece(NamedTuple):
    """Something that a client sends: its field, and the place of its message if it has one."""

    field: str
    place: int | None = None


class Sample:
    def __init__(
        self,
        shape: str,
        style: Style,
        *,
        has_tools: bool = False,
        has_bad_arguments: bool = False,
        extra_keys: Sequence[Json] = (),
        variables: Mapping[str, object] | None = None,
    ) -> None:
        """`extra_keys` has a client's own keys for each message, which a template may need."""
        self._pieces: dict[str, Piece] = {}
        self._has_bad_arguments = has_bad_arguments
        self._unanswered: list[str] = []
        self.messages = [self._message(place, letter, style) for place, letter in enumerate(shape)]
        for message, keys in zip(self.messages, extra_keys, strict=False):
            message.update(keys)
        self.tools = self._tools() if has_tools else None
        self.variables: Json = dict(variables or ())
        if documents := self.variables.get("documents"):
            marker = self._marker("documents")
            self.variables["documents"] = [dict.fromkeys(documents[0], marker)]

    def missing_from(self, text: str) -> list[Piece]:
        shown = set(_MARKER.findall(text.lower()))
        return [piece for marker, piece in self._pieces.items() if marker not in shown]

    def _marker(self, field: str, place: int | None = None) -> str:
        marker = f"zq{len(self._pieces)}qz"
        self._pieces[marker] = Piece(field, place)
        return marker

    def _message(self, place: int, letter: str, style: Style) -> Json:
        kind = KINDS[letter]
        message: Json = {"role": kind.role, "content": ""}
        if kind.has_text and style.content.get(kind.role) is Content.PARTS:
            texts = self._marker("content", place), self._marker("content", place)
            message["content"] = [{"type": "text", "text": text} for text in texts]
        elif kind.has_text:
            message["content"] = self._marker("content", place)
        if kind.has_reasoning:
            message["reasoning"] = self._marker("reasoning", place)
        if kind.calls:
            self._unanswered = [f"call_sample_{place}_{n}" for n in range(kind.calls)]
            message["tool_calls"] = [self._call(place, call_id) for call_id in self._unanswered]
        if kind.role == "tool":
            # An abridged shape may have more results than calls. The last call gets the rest.
            message["tool_call_id"] = (self._unanswered or ["call_unknown"])[0]
            self._unanswered = self._unanswered[1:] or self._unanswered
        return message

    def _call(self, place: int, call_id: str) -> Json:
        marker = self._marker("tool_calls", place)
        arguments = marker if self._has_bad_arguments else f'{{"{ARGUMENT}": "{marker}"}}'
        function = {"name": FUNCTION, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    def _tools(self) -> list[Json]:
        # The marked tool is never called, or a call would seem to show the tools.
        functions = [
            {"name": name, "description": f"Runs {name}.", "parameters": _PARAMETERS}
            for name in (FUNCTION, self._marker("tools"))
        ]
        return [{"type": "function", "function": function} for function in functions]
