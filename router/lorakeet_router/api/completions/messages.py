"""The messages of a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, field_validator, model_validator

from lorakeet_core.errors import quoted
from lorakeet_core.types import Json
from lorakeet_router.api.bodies.chat import content_of
from lorakeet_router.api.bodies.fields import Fields

# A message is copied for each trial of a template, on the event loop.
MAX_KEYS = 32
# Clients and gateways send past reasoning under any of these names, often under several at once.
_REASONING_KEYS = (
    *("reasoning", "reasoning_content", "reasoning_text", "thinking"),
    *("reasoning_details", "thinking_blocks"),
)
_THOUGHT_PARTS = ("reasoning", "thinking")
# Clients copy these from replies, and no template should write them out.
_DROPPED_KEYS = ("annotations", "cache_control", "parsed", "provider_specific_fields")
# These would be part of the turn, and we have no way to write them.
_REFUSED_KEYS = ("audio", "function_call")


class _PastFunction(Fields):
    ignored = ("parsed_arguments",)  # The openai client's helpers add these.

    name: str
    arguments: str = "{}"


class PastToolCall(Fields):
    ignored = ("index",)

    id: str | None = None
    type: Literal["function"] = "function"
    function: _PastFunction


class TextPart(BaseModel):
    """Any other key, such as a hint about caching, has no effect."""

    type: Literal["text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


class ThoughtPart(BaseModel):
    """Its text is under `text`, or under the name of its type."""

    type: Literal["reasoning", "thinking"]


_NULL = {"type": "null"}
_NO_CALLS = {"maxItems": 0}
# This tells the OpenAPI document what `_fits_its_role` checks.
_BY_ROLE: list[Any] = [
    {"properties": {"role": {"const": "assistant"}, "tool_call_id": _NULL}},
    *(
        {
            "properties": {"content": {"type": ["string", "array"]}, "tool_calls": _NO_CALLS} | own,
            "required": ["content"],
        }
        for own in ({"role": {"const": "tool"}}, {"tool_call_id": _NULL})
    ),
]


class Message(BaseModel):
    """Any other key goes to the chat template, as in transformers."""

    model_config = ConfigDict(
        strict=True, use_attribute_docstrings=True, json_schema_extra={"anyOf": _BY_ROLE}
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] | None = None
    """Only an assistant's may be left out."""
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    """It may also be named `reasoning_content`."""
    tool_calls: list[PastToolCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None

    @field_validator(
        "content",
        mode="plain",
        json_schema_input_type=str | list[TextPart | RefusalPart | ThoughtPart] | None,
    )
    @classmethod
    def _check_parts(cls, content: object) -> object:
        if not isinstance(content, str | list | None):
            raise ValueError("should be a text or a list of parts")
        for part in content if isinstance(content, list) else ():
            kind = part.get("type") if isinstance(part, dict) else None
            has_text = kind in ("text", "refusal") and isinstance(part.get(kind), str)
            if not has_text and kind not in _THOUGHT_PARTS:
                raise ValueError(
                    f"only parts with text are supported, not this {quoted(kind)} part"
                )
        return content

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and self.content is None:
            raise ValueError(f"a message of the role {self.role} needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant's message can have tool_calls")
        if self.role != "tool" and self.tool_call_id is not None:
            raise ValueError("only a tool's message can have a tool_call_id")
        return self


def _as_dict(message: Any) -> Json:
    """Validate a message. Plain ones skip the model, which would take most of the parsing time."""
    if (
        type(message) is dict
        and len(message) == 2
        and type(message.get("content")) is str
        and (role := message.get("role")) in ("user", "assistant", "system")
    ):
        return {"role": role, "content": message["content"]}
    checked = Message.model_validate(message)
    if len(message) > MAX_KEYS:
        raise ValueError(f"a message should have at most {MAX_KEYS} keys")
    texts, thoughts = _texts_and_thoughts(checked)
    turn: Json = {"role": checked.role, "content": content_of(texts)}
    named = (_thought_in(message[key]) for key in _REASONING_KEYS if key in message)
    if reasoning := _thought_in(thoughts) or next(filter(None, named), None):
        turn["reasoning"] = reasoning
    if checked.tool_calls:
        turn["tool_calls"] = [call.model_dump(exclude_none=True) for call in checked.tool_calls]
    for key, value in message.items():
        if key in _REFUSED_KEYS and value is not None:
            raise ValueError(f"{key!r} is not supported")
        # Templates test whether a key is present, so empty ones are left out.
        if value is not None and key not in _NOT_PASSED_ON:
            turn[key] = value
    return turn


_NOT_PASSED_ON = {"role", "content", "refusal", "tool_calls", *_REASONING_KEYS, *_DROPPED_KEYS}


def _texts_and_thoughts(message: Message) -> tuple[list[str], list[Json]]:
    refusal = [message.refusal] if message.refusal else []
    if not isinstance(parts := message.content, list):
        return [parts, *refusal] if parts else refusal, []
    texts = [part[part["type"]] for part in parts if part["type"] not in _THOUGHT_PARTS]
    thoughts = [part for part in parts if part["type"] in _THOUGHT_PARTS]
    if thoughts and message.role != "assistant":
        raise ValueError("only an assistant's message can have a part with reasoning")
    return texts + refusal, thoughts


def _thought_in(value: object) -> str:
    """Return the text of past reasoning, which may be nested in lists of blocks."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_thought_in, value)))
    if isinstance(value, dict):
        return _thought_in([value.get(key) for key in ("text", *_THOUGHT_PARTS)])
    return value if isinstance(value, str) else ""


MessageDict = Annotated[dict[str, Any], PlainValidator(_as_dict, json_schema_input_type=Message)]
