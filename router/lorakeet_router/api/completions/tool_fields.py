"""The parts of a request that say what shape its reply takes: tools, and the response format."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, PlainValidator, Tag

from lorakeet_router.api.bodies.fields import Fields
from lorakeet_router.api.bodies.sampling import Schema, json_constraint
from lorakeet_router.api.bodies.tools import MAX_TOOLS, Function, ToolMode, as_tool
from lorakeet_router.replies.options import Constraint


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


def _as_sent(tool: Any) -> Any:
    Tool.model_validate(tool)
    return as_tool(tool["function"])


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
    Annotated[ToolMode, Tag("mode")]
    | Annotated[NamedTool, Tag("function")]
    | Annotated[AllowedTools, Tag("allowed_tools")],
    Discriminator(_kind_of_choice),
]


class _JsonSchema(Fields):
    ignored = ("name", "description", "strict")

    definition: Schema | None = Field(None, alias="schema")


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: _JsonSchema


ResponseFormat = Annotated[
    Annotated[PlainFormat, Tag("plain")] | Annotated[SchemaFormat, Tag("schema")],
    Discriminator(_kind_of_format),
]


def constraint_of(form: PlainFormat | SchemaFormat | None) -> Constraint | None:
    if form is None or form.type == "text":
        return None
    schema = form.json_schema.definition if isinstance(form, SchemaFormat) else None
    return json_constraint(schema, "response_format")
