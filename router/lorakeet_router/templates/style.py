"""How a template wants each field of a message written."""

import hashlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from pydantic_core import from_json

from lorakeet_core.types import Json

THINKING_PART = "a part"
_SHORT_ID = 9


class Content(Enum):
    TEXT = auto()
    PARTS = auto()
    ONE_PART = auto()
    """The template takes a list, and shows only its first part."""


@dataclass(frozen=True)
class Style:
    """The defaults are what transformers' documentation asks of a template."""

    content: Mapping[str, Content] = field(default_factory=dict)
    """This has the roles whose content is not a text."""
    shows_text: bool = True
    """If not even a user's text shows, the template makes its prompt of something else."""
    keeps_history: bool = True
    opening: str = ""
    """This is the shape of what must come before the first user's message."""
    knows_developer: bool = False
    shows_tools: bool = True
    shows_calls: bool = True
    shows_results: bool = True
    parses_arguments: bool = True
    calls_need_null_content: bool = False
    needs_short_ids: bool = False
    needs_result_names: bool = False
    reasoning_place: str | None = None
    """This is a key or `THINKING_PART`, if the template reads none of the usual keys."""


def text_of(content: str | Sequence[Json]) -> str:
    return content if isinstance(content, str) else "\n".join([part["text"] for part in content])


def parsed(arguments: object) -> object:
    """Parse a call's arguments. Invalid ones stay text."""
    if isinstance(arguments, str):
        try:
            return from_json(arguments.strip() or "{}", allow_inf_nan=False, cache_strings=False)
        except ValueError:
            return arguments
    return arguments


def as_turns(messages: Sequence[Json], style: Style) -> list[Json]:
    """Copy messages, with their roles, calls and results in a template's style."""
    turns = []
    names: dict[str | None, str] = {}
    unanswered: deque[Json] = deque()
    links_results = style.needs_short_ids or style.needs_result_names
    for place, message in enumerate(messages):
        if None in message.values():
            turn = {key: value for key, value in message.items() if value is not None}
        else:
            turn = message.copy()
        turn.setdefault("content", "")
        if calls := turn.pop("tool_calls", None):
            turn["tool_calls"] = [_call(c, place, n, style) for n, c in enumerate(calls)]
            if links_results:
                unanswered = deque(turn["tool_calls"])
                names.update({call.get("id"): call["function"]["name"] for call in unanswered})
        elif links_results and turn["role"] == "tool":
            _link_result(turn, unanswered.popleft() if unanswered else None, names, style)
        elif turn["role"] == "developer" and not style.knows_developer:
            turn["role"] = "system"
        turns.append(turn)
    return turns


def _call(call: Json, place: int, number: int, style: Style) -> Json:
    if style.parses_arguments:
        function = call["function"]
        call = call | {"function": function | {"arguments": parsed(function["arguments"])}}
    if style.needs_short_ids:
        call = call | {"id": _short_id(call.get("id") or f"{place}.{number}")}
    return call


def _link_result(
    result: Json, next_call: Json | None, names: Mapping[str | None, str], style: Style
) -> None:
    """Give a result what the template needs of its call. With no id, it answers `next_call`."""
    call_id = result.get("tool_call_id")
    if style.needs_short_ids and call_id:
        call_id = result["tool_call_id"] = _short_id(call_id)
    elif style.needs_short_ids and next_call:
        call_id = result["tool_call_id"] = next_call["id"]
    if style.needs_result_names:
        name = names.get(call_id) if call_id else next_call and next_call["function"]["name"]
        if name:
            result.setdefault("name", name)


def _short_id(call_id: str) -> str:
    """Return an id as Mistral's are. It depends on nothing else, so a prefix stays cached."""
    if len(call_id) == _SHORT_ID and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID]


def with_styled_content(turn: Json, style: Style) -> Json:
    """Return a turn with its text and its reasoning where the template looks for them."""
    content = turn["content"]
    form = style.content.get(turn["role"])
    reasoning = turn.get("reasoning")
    if form is None:
        if reasoning is None and content and isinstance(content, str):
            return turn
        content = text_of(content)
    elif form is Content.ONE_PART or isinstance(content, str):
        content = [{"type": "text", "text": text_of(content)}]
    if style.calls_need_null_content and "tool_calls" in turn and not turn["content"]:
        content = None
    if reasoning is None:
        return turn | {"content": content}
    keys = ["reasoning_content", "thinking"]  # transformers fills in both.
    if style.reasoning_place == THINKING_PART:
        if isinstance(content, str):
            content = [{"type": "text", "text": content}] if content else []
        content = [{"type": "thinking", "thinking": reasoning}, *(content or ())]
    elif style.reasoning_place:
        keys.append(style.reasoning_place)
    return dict.fromkeys(keys, reasoning) | turn | {"content": content}


def with_default_keys(tool: Json) -> Json:
    """Add the keys that some templates need, and that OpenAI's API leaves optional."""
    function = {"description": ""} | tool["function"]
    parameters = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    return tool | {"function": function | {"parameters": parameters}}
