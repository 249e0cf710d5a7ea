"""The parts of a request that say what shape its reply takes: tools, and the response format."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field, PlainValidator, Tag
from pydantic_core import to_json

from lorakeet_core.quantities import format_size
from lorakeet_router.api.fields import Fields

MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 1024**2


def size_of(value: object) -> int:
    """Return the size of `value` as JSON. Raise ValueError if it is too large."""
    if (size := len(to_json(value))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"should be at most {format_size(MAX_SCHEMA_BYTES)} of JSON")
    return size


def _small(value: Any) -> Any:
    size_of(value)
    return value


SMALL = AfterValidator(_small)


class _Function(Fields):
    name: str = Field(pattern=r"^[^\x00-\x1f\"\\]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {}  # noqa: RUF012
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: _Function


def _as_sent(tool: Any) -> Any:
    """Validate a tool, but keep its keys in the client's order, since a template writes it out."""
    Tool.model_validate(tool)
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return {"type": "function", "function": function}


ToolDict = Annotated[dict[str, Any], PlainValidator(_as_sent, json_schema_input_type=Tool)]


class _Name(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: _Name


class _Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


def _kind_of_format(form: Any) -> str:
    return "schema" if isinstance(form, dict) and form.get("type") == "json_schema" else "plain"


def _kind_of_choice(choice: Any) -> str:
    if not isinstance(choice, dict):
        return "mode"
    return "allowed_tools" if choice.get("type") == "allowed_tools" else "function"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[NamedTool, Tag("function")]
    | Annotated[AllowedTools, Tag("allowed_tools")],
    Discriminator(_kind_of_choice),
]


class _JsonSchema(Fields):
    ignored = ("name", "description", "strict")

    definition: Annotated[dict[str, Any], SMALL] = Field({"type": "object"}, alias="schema")


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: _JsonSchema


ResponseFormat = Annotated[
    Annotated[PlainFormat, Tag("plain")] | Annotated[SchemaFormat, Tag("schema")],
    Discriminator(_kind_of_format),
]


def schema_of(form: PlainFormat | SchemaFormat | None) -> dict[str, Any] | None:
    if isinstance(form, SchemaFormat):
        return form.json_schema.definition
    return {"type": "object"} if form and form.type == "json_object" else None
