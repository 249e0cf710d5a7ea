"""Writes tools, calls and results into the messages' text, in Hermes's form."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from lorakeet_core.text.vocabulary import TOOL_CALL, TOOL_CALL_END
from lorakeet_core.types import Json
from lorakeet_router.templates.style import parsed, text_of

_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n"
    f"To call one, write:\n{TOOL_CALL}\n"
    '{{"name": "the function", "arguments": {{"a parameter": "its value"}}}}'
    f"\n{TOOL_CALL_END}"
)


def with_tools_in_words(turns: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    if turns[0]["role"] != "system":
        turns = [{"role": "system", "content": ""}, *turns]
    return [_with_lines(turns[0], [_INSTRUCTIONS.format("\n".join(map(_json, tools)))]), *turns[1:]]


def calls_in_words(turns: Sequence[Json]) -> Iterator[Json]:
    for turn in turns:
        if calls := turn.get("tool_calls"):
            turn = _with_lines(turn, [_written(call["function"]) for call in calls])
            del turn["tool_calls"]
        yield turn


def results_in_words(turns: Sequence[Json]) -> Iterator[Json]:
    for role, run in groupby(turns, lambda turn: turn["role"]):
        if role == "tool":
            lines = [f"<tool_response>\n{text_of(t['content'])}\n</tool_response>" for t in run]
            yield {"role": "user", "content": "\n".join(lines)}
        else:
            yield from run


def all_in_words(turns: Sequence[Json]) -> Iterator[Json]:
    """This is for a template that shows no tools, so the tools go with it."""
    return results_in_words(list(calls_in_words(turns)))


def _written(function: Json) -> str:
    call = {"name": function["name"], "arguments": parsed(function["arguments"])}
    return f"{TOOL_CALL}\n{_json(call)}\n{TOOL_CALL_END}"


def _with_lines(turn: Json, lines: list[str]) -> Json:
    return turn | {"content": "\n".join(filter(None, [text_of(turn["content"]), *lines]))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
