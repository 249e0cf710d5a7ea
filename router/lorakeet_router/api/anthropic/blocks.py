"""The messages of an Anthropic request and their blocks, and the messages that they make.

Keys that only Anthropic's service reads, such as `cache_control` and `signature`, have no effect.
"""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import BeforeValidator, Field, Tag, ValidateAs
from pydantic_core import to_json
from typing_extensions import TypedDict

from lorakeet_core.errors import quoted
from lorakeet_core.types import Json
from lorakeet_router.api.bodies.chat import MAX_MESSAGES, Turns, content_of, refuse_chat_keys
from lorakeet_router.api.bodies.fields import TEXT_OR_LIST, by_type

# Chat templates have no place for `is_error`, so the text says it.
_ERROR_MARK = "Error: "


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


def _only_text(block: Any) -> Any:
    if isinstance(block, dict) and (kind := block.get("type")) != "text":
        raise ValueError(f"only text is supported here, not the type {quoted(kind)}")
    return block


_OnlyText = Annotated[TextBlock, BeforeValidator(_only_text)]
_Texts = Annotated[
    Annotated[str, Tag("text")] | Annotated[list[_OnlyText], Field(fail_fast=True), Tag("list")],
    TEXT_OR_LIST,
]


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str


class RedactedThinkingBlock(TypedDict):
    """Only Anthropic can read it, so it has no effect."""

    type: Literal["redacted_thinking"]


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: NotRequired[_Texts | None]
    is_error: NotRequired[bool | None]


_Block = Annotated[
    Annotated[TextBlock, Tag("text")]
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[RedactedThinkingBlock, Tag("redacted_thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")],
    by_type("messages", "text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


class InputTurn(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Annotated[str, Tag("text")] | Annotated[list[_Block], Field(fail_fast=True), Tag("list")],
        TEXT_OR_LIST,
    ]


def _messages_of(given: list[Json]) -> list[Json]:
    """Return the messages. As at Anthropic, those of one role in a row are one turn."""
    turns = Turns()
    for message in given:
        role = message["role"]
        content = message["content"]
        if not content or isinstance(content, str):
            turns.add_text(role, content or "")
        else:
            for block in content:
                _add_block(turns, role, block)
    return turns.finish()


def _add_block(turns: Turns, role: str, block: Json) -> None:
    kind = block["type"]
    if kind == "text":
        turns.add_text(role, block["text"])
    elif role != ("user" if kind == "tool_result" else "assistant"):
        raise ValueError(f"a message of the role {role} cannot have a {quoted(kind)} block")
    elif kind == "tool_use":
        turns.add_call(block["id"], block["name"], to_json(block["input"]).decode())
    elif kind == "tool_result":
        texts = _texts(block.get("content") or "")
        if block.get("is_error"):
            texts[0] = _ERROR_MARK + texts[0]
        turns.add_result(block["tool_use_id"], texts)
    else:
        turns.add_thought(block.get("thinking", ""))


def _texts(content: str | list[Json]) -> list[str]:
    return [content] if isinstance(content, str) else [block["text"] for block in content]


def _system_content(given: str | list[Json]) -> str | list[Json]:
    return content_of(_texts(given))


_Turn = Annotated[InputTurn, BeforeValidator(refuse_chat_keys)]
_Given = Annotated[list[_Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
Messages = Annotated[list[Json], ValidateAs(_Given, _messages_of)]
System = Annotated[str | list[Json], ValidateAs(_Texts, _system_content)]
