"""The messages of a chat request."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, field_validator, model_validator

from lorakeet_core.errors import quoted
from lorakeet_router.api.fields import NO_EFFECT, Fields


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


class Message(Fields):
    model_config = ConfigDict(json_schema_extra={"anyOf": _BY_ROLE})
    ignored = (*NO_EFFECT, "parsed", "cache_control", "provider_specific_fields")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    """Only an assistant's may be left out. Parts are joined with a line break."""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """As the two fields before it, it goes to the template."""
    tool_calls: list[PastToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @field_validator(
        "content", mode="before", json_schema_input_type=str | list[TextPart | RefusalPart]
    )
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
                raise ValueError(
                    f"only parts with text are supported, not this {quoted(kind)} part"
                )
        return "\n".join(part[part["type"]] for part in content)

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a message of the role {self.role} needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant's message can have tool_calls")
        if self.role != "tool" and self.tool_call_id is not None:
            raise ValueError("only a tool's message can have a tool_call_id")
        return self


def _as_dict(message: Any) -> Any:
    """Validate a message. Plain ones skip the model, which would take most of the parsing time."""
    if (
        type(message) is dict
        and len(message) == 2
        and type(message.get("content")) is str
        and (role := message.get("role")) in ("user", "assistant", "system")
    ):
        return {"role": role, "content": message["content"]}
    checked = Message.model_validate(message)
    # Templates test whether a key is present, so empty ones are left out.
    return checked.model_dump(
        exclude_none=True, exclude=None if checked.tool_calls else {"tool_calls"}
    )


MessageDict = Annotated[dict[str, Any], PlainValidator(_as_dict, json_schema_input_type=Message)]
