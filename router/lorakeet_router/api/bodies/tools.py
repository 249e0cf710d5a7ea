"""The tools of a request. Every dialect brings them to the shape of OpenAI's chat completions."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from lorakeet_core.errors import BadRequest, quoted
from lorakeet_core.types import Json
from lorakeet_router.api.bodies.fields import Fields
from lorakeet_router.replies.options import ToolSet

MAX_TOOLS = 512

ToolMode = Literal["none", "auto", "required"]
ToolName = Annotated[str, Field(pattern=r"^[^\x00-\x1f\"\\]{1,128}$")]


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}  # noqa: RUF012
    strict: bool = False


_FUNCTION_KEYS = frozenset(Function.model_fields)


def as_tool(function: Json) -> Json:
    """Keep a function's keys in the client's order, since a template writes them out."""
    given = {
        key: value for key, value in function.items() if value is not None and key in _FUNCTION_KEYS
    }
    return {"type": "function", "function": given}


def tool_set(
    tools: Sequence[Json] | None, mode: ToolMode, chosen: Collection[str], *, allows_several: bool
) -> ToolSet | None:
    """Return the tools that a reply may call: the `chosen` ones, or else all."""
    if not tools:
        if chosen or mode == "required":
            raise BadRequest("tool_choice: it needs tools", param="tool_choice")
        return None
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if len(functions) < len(tools):
        names = [tool["function"]["name"] for tool in tools]
        twice = quoted(max(names, key=names.count))
        raise BadRequest(f"tools: two are named {twice}", param="tools")
    if unknown := set(chosen) - functions.keys():
        message = f"tool_choice: {quoted(min(unknown))} is not among the tools"
        raise BadRequest(message, param="tool_choice")
    if mode == "none":
        return None
    allowed = {name: functions[name] for name in chosen or functions}
    return ToolSet(allowed, mode == "required", allows_several)
