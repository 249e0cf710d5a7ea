"""The items of a Responses request's input, and the messages that they make.

Clients send back whole items as they got them, so keys such as `id` have no effect.
"""

from dataclasses import dataclass
from typing import Annotated, Literal, NotRequired

from pydantic import BeforeValidator, Field, Tag, ValidateAs
from typing_extensions import TypedDict

from lorakeet_core.types import Json
from lorakeet_router.api.bodies.chat import Turns, refuse_chat_keys
from lorakeet_router.api.bodies.fields import TEXT_OR_LIST, by_type


class InputText(TypedDict):
    type: Literal["input_text"]
    text: str


class PastText(TypedDict):
    type: Literal["output_text"]
    text: str


class PastRefusal(TypedDict):
    type: Literal["refusal"]
    refusal: str


_Part = Annotated[
    Annotated[InputText, Tag("input_text")]
    | Annotated[PastText, Tag("output_text")]
    | Annotated[PastRefusal, Tag("refusal")],
    by_type("input", "input_text", "output_text", "refusal"),
]
_Content = Annotated[
    Annotated[str, Tag("text")] | Annotated[list[_Part], Field(fail_fast=True), Tag("list")],
    TEXT_OR_LIST,
]


class InputMessage(TypedDict):
    type: NotRequired[Literal["message"] | None]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    status: NotRequired[str | None]


class PastCall(TypedDict):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutput(TypedDict):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class _ThoughtText(TypedDict):
    text: str


_Thoughts = Annotated[list[_ThoughtText], Field(fail_fast=True)]


class PastReasoning(TypedDict):
    type: Literal["reasoning"]
    content: NotRequired[_Thoughts | None]
    summary: NotRequired[_Thoughts | None]


Item = Annotated[
    Annotated[InputMessage, BeforeValidator(refuse_chat_keys), Tag("message")]
    | Annotated[PastCall, Tag("function_call")]
    | Annotated[CallOutput, Tag("function_call_output")]
    | Annotated[PastReasoning, Tag("reasoning")],
    by_type(
        "input", "message", "function_call", "function_call_output", "reasoning", default="message"
    ),
]


_Items = Annotated[list[Item], Field(min_length=1, fail_fast=True)]
_Given = Annotated[Annotated[str, Tag("text")] | Annotated[_Items, Tag("list")], TEXT_OR_LIST]


@dataclass(slots=True)
class _ReadInput:
    messages: list[Json]
    is_unfinished: bool = False
    """Whether the last item is an assistant's message that the reply continues, as in vLLM."""


def _read(given: str | list[Json]) -> _ReadInput:
    if isinstance(given, str):
        return _ReadInput([{"role": "user", "content": given}])
    last = given[-1]
    is_cut = last.get("role") == "assistant" and last.get("status") in ("in_progress", "incomplete")
    return _ReadInput(_messages_of(given), is_cut)


Input = Annotated[_ReadInput, ValidateAs(_Given, _read)]


def _messages_of(items: list[Json]) -> list[Json]:
    """Return the messages. An assistant's items in a row are one turn."""
    turns = Turns()
    for item in items:
        kind = item.get("type")
        if kind == "function_call":
            turns.add_call(item["call_id"], item["name"], item["arguments"])
        elif kind == "function_call_output":
            turns.add_result(item["call_id"], _texts(item["output"]))
        elif kind == "reasoning":
            for part in item.get("content") or item.get("summary") or ():
                turns.add_thought(part["text"])
        else:
            role = item["role"]
            for text in _texts(item["content"]):
                turns.add_text(role, text)
            if role != "assistant":
                turns.end_turn()
    return turns.finish()


def _texts(content: str | list[Json]) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part["text"] if "text" in part else part["refusal"] for part in content] or [""]
