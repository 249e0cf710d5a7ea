"""The messages of a chat request."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, TypeAdapter, with_config
from typing_extensions import TypedDict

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


def _check_parts(content: object) -> object:
    if content is None or isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("should be a text or a list of parts")
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        has_text = kind in ("text", "refusal") and isinstance(part.get(kind), str)
        if not has_text and kind not in _THOUGHT_PARTS:
            raise ValueError(f"only parts with text are supported, not this {quoted(kind)} part")
    return content


_GivenContent = str | list[TextPart | RefusalPart | ThoughtPart] | None
_Content = Annotated[Any, PlainValidator(_check_parts, json_schema_input_type=_GivenContent)]


# A long chat has hundreds, and a model for each would take most of the parsing time.
@with_config(
    ConfigDict(strict=True, use_attribute_docstrings=True, json_schema_extra={"anyOf": _BY_ROLE})
)
class Message(TypedDict):
    """Any other key goes to the chat template, as in transformers."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[_Content]
    """Only an assistant's may be left out."""
    name: NotRequired[str | None]
    refusal: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    """It may also be named `reasoning_content`."""
    tool_calls: NotRequired[Annotated[list[PastToolCall], Field(fail_fast=True)] | None]
    tool_call_id: NotRequired[str | None]


_validate = TypeAdapter(Message).validator.validate_python
_NOT_PASSED_ON = {"role", "content", "refusal", "tool_calls", *_REASONING_KEYS, *_DROPPED_KEYS}
_TEXT_KEYS = frozenset({"refusal", *_REASONING_KEYS})


def _as_dict(message: Any) -> Json:
    """Validate a message, and bring it to the one shape that templates get."""
    if (
        type(message) is dict
        and len(message) == 2
        and type(message.get("content")) is str
        and (role := message.get("role")) in ("user", "assistant", "system")
    ):
        return {"role": role, "content": message["content"]}
    checked: Message = _validate(message)
    if len(message) > MAX_KEYS:
        raise ValueError(f"a message should have at most {MAX_KEYS} keys")
    _fits_its_role(checked)
    content = checked.get("content") or ""
    turn: Json = {"role": checked["role"], "content": content}
    if type(content) is list or not _TEXT_KEYS.isdisjoint(message):
        turn |= _text_and_reasoning(message)
    if calls := checked.get("tool_calls"):
        turn["tool_calls"] = list(map(_call_as_dict, calls))
    for key, value in message.items():
        # Templates test whether a key is present, so empty ones are left out.
        if key not in _NOT_PASSED_ON and value is not None:
            if key in _REFUSED_KEYS:
                raise ValueError(f"{key!r} is not supported")
            turn[key] = value
    return turn


def _fits_its_role(message: Message) -> None:
    role = message["role"]
    if role != "assistant" and message.get("content") is None:
        raise ValueError(f"a message of the role {role} needs content")
    if role != "assistant" and message.get("tool_calls"):
        raise ValueError("only an assistant's message can have tool_calls")
    if role != "tool" and message.get("tool_call_id") is not None:
        raise ValueError("only a tool's message can have a tool_call_id")


def _call_as_dict(call: PastToolCall) -> Json:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    rest = {"type": "function", "function": function}
    return rest if call.id is None else {"id": call.id, **rest}


def _text_and_reasoning(message: Json) -> Json:
    thoughts = []
    if isinstance(parts := message.get("content"), list):
        texts = [part[part["type"]] for part in parts if part["type"] not in _THOUGHT_PARTS]
        thoughts = [part for part in parts if part["type"] in _THOUGHT_PARTS]
    else:
        texts = [parts] if parts else []
    if thoughts and message["role"] != "assistant":
        raise ValueError("only an assistant's message can have a part with reasoning")
    if refusal := message.get("refusal"):
        texts.append(refusal)
    for given in (thoughts, *map(message.get, _REASONING_KEYS)):
        if given and (reasoning := _thought_in(given)):
            return {"content": content_of(texts), "reasoning": reasoning}
    return {"content": content_of(texts)}


def _thought_in(value: object) -> str:
    """Return the text of past reasoning, which may be nested in lists of blocks."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_thought_in, value)))
    if isinstance(value, dict):
        return _thought_in([value.get(key) for key in ("text", *_THOUGHT_PARTS)])
    return value if isinstance(value, str) else ""


MessageDict = Annotated[dict[str, Any], PlainValidator(_as_dict, json_schema_input_type=Message)]
