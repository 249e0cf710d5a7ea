"""Puts a chat into the form that its model's template expects."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pydantic_core import from_json

from lorakeet_core.text.vocabulary import TOOL_CALL, TOOL_CALL_END
from lorakeet_core.types import Json

_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n"
    f"To call one, write:\n{TOOL_CALL}\n"
    '{{"name": "the function", "arguments": {{"a parameter": "its value"}}}}'
    f"\n{TOOL_CALL_END}"
)


def knows_tools(template: str) -> bool:
    return bool(re.search(r"\btools(?: is | if |\s{0,9}(?:\||[-+]?%\}|-?\}\}))", template))


def is_plain(messages: Sequence[Json]) -> bool:
    return all(len(m) == 2 and m["role"] not in ("developer", "tool") for m in messages)


def adapt_messages(messages: Sequence[Json], tools: Sequence[Json], template: str) -> list[Json]:
    turns = [_turn(message, template) for message in messages]
    if not knows_tools(template):
        return _in_words(turns, tools)
    return list(_one_call_a_turn(turns)) if "ipython" in template else turns


def with_default_keys(tools: Sequence[Json]) -> list[Json]:
    """Add the two keys that Hermes's template needs, and that OpenAI's API leaves optional."""
    nothing = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [tool | {"function": nothing | tool["function"]} for tool in tools]


def _turn(message: Json, template: str) -> Json:
    if message["role"] == "developer" and "developer" not in template:
        return message | {"role": "system"}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": list(map(_with_parsed_arguments, calls))}
    return message


def _with_parsed_arguments(call: Json) -> Json:
    """Parse a call's arguments, since a template writes them as JSON. Invalid ones stay text."""
    arguments = call["function"]["arguments"]
    with suppress(ValueError):
        arguments = from_json(arguments.strip() or "{}", allow_inf_nan=False)
    return call | {"function": {"name": call["function"]["name"], "arguments": arguments}}


def _one_call_a_turn(turns: list[Json]) -> Iterator[Json]:
    """Give each call a turn, followed by its result: Llama's template takes one and shows no id."""
    index = 0
    while index < len(turns):
        turn = turns[index]
        index += 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: dict[str | None, list[Json]] = {}
        while index < len(turns) and turns[index]["role"] == "tool":
            results.setdefault(turns[index].get("tool_call_id"), []).append(turns[index])
            index += 1
        for number, call in enumerate(calls):
            yield turn | {"tool_calls": [call]} | ({"content": ""} if number else {})
            if own := results.get(call.get("id")):
                yield own.pop(0)
        yield from (result for left in results.values() for result in left)


def _in_words(turns: list[Json], tools: Sequence[Json]) -> list[Json]:
    """Write tools, calls and results into the messages' text, for a template that drops them."""
    runs: list[tuple[Json, list[str]]] = []
    follows_result = False
    for turn in turns:
        if is_result := turn["role"] == "tool":
            if not follows_result:
                runs.append(({"role": "user"}, []))
            runs[-1][1].append(f"<tool_response>\n{turn['content']}\n</tool_response>")
        else:
            calls = [_json(call["function"]) for call in turn.get("tool_calls", ())]
            lines = [turn["content"], *(f"{TOOL_CALL}\n{call}\n{TOOL_CALL_END}" for call in calls)]
            runs.append(({k: v for k, v in turn.items() if k != "tool_calls"}, lines))
        follows_result = is_result
    if tools:
        if runs[0][0]["role"] != "system":
            runs.insert(0, ({"role": "system"}, []))
        runs[0][1].append(_INSTRUCTIONS.format("\n".join(map(_json, tools))))
    return [turn | {"content": "\n".join(filter(None, lines))} for turn, lines in runs]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
