"""The body of a request to the Responses API."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, PlainValidator, Tag

from lorakeet_core.errors import quoted
from lorakeet_core.types import Json
from lorakeet_router.api.bodies.chat import ChatFields, Effort
from lorakeet_router.api.bodies.fields import NO_EFFECT, SMALL, Fields, by_type
from lorakeet_router.api.bodies.request import GenerationBody, GenerationRequest
from lorakeet_router.api.bodies.sampling import Schema, TopCount, json_constraint
from lorakeet_router.api.bodies.tools import MAX_TOOLS, Function, ToolMode, as_tool, tool_set
from lorakeet_router.api.encoding.encoder import Encoder, ReplyContext
from lorakeet_router.api.responses.encoder import ResponseEncoder
from lorakeet_router.api.responses.items import Input
from lorakeet_router.replies.options import Constraint, ToolSet
from lorakeet_router.templates.conversation import Conversation

_LOGPROBS = "message.output_text.logprobs"


class FunctionTool(Function):
    type: Literal["function"] = "function"


def _as_sent(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type")) not in ("function", None):
        raise ValueError(f"only functions are supported, not a tool of the type {quoted(kind)}")
    FunctionTool.model_validate(tool)
    return as_tool(tool)


_Tool = Annotated[dict[str, Any], PlainValidator(_as_sent, json_schema_input_type=FunctionTool)]


class NamedFunction(Fields):
    type: Literal["function"]
    name: str


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedFunction] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


_ChosenTools = Annotated[
    Annotated[NamedFunction, Tag("function")] | Annotated[AllowedFunctions, Tag("allowed_tools")],
    by_type("tool_choice", "function", "allowed_tools"),
]
_ToolChoice = Annotated[
    Annotated[ToolMode, Tag("mode")] | Annotated[_ChosenTools, Tag("tools")],
    Discriminator(lambda choice: "tools" if isinstance(choice, dict) else "mode"),
]


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str = Field("response", max_length=1024)
    definition: Schema | None = Field(None, alias="schema")
    description: Annotated[str, SMALL] | None = None
    strict: bool | None = None


class TextOptions(Fields):
    format: TextFormat | None = None


class ReasoningOptions(Fields):
    ignored = ("summary", "generate_summary")  # The whole thought is returned.

    effort: Effort | None = None


class _StreamOptions(Fields):
    ignored = ("include_obfuscation",)


class ResponseBody(ChatFields, GenerationBody):
    # `max_tool_calls` counts only hosted tools.
    ignored = (*NO_EFFECT, "max_tool_calls")

    input: Input
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True), SMALL] | None = None
    tool_choice: _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include_reasoning: bool = True
    include: list[str] | None = Field(None, max_length=64, fail_fast=True)
    """Only `message.output_text.logprobs` adds anything."""
    top_logprobs: TopCount = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Annotated[dict[str, str], Field(max_length=64), SMALL] | None = None
    stream_options: _StreamOptions | None = None

    def conversation(self) -> Conversation:
        given = self.input
        messages = given.messages
        if self.instructions:
            messages = [{"role": "system", "content": self.instructions}, *messages]
        return self._conversation(
            messages,
            self.tools,
            continue_final_message=given.is_unfinished or None,
            reasoning_effort=self.reasoning and self.reasoning.effort,
        )

    def request(self) -> GenerationRequest:
        has_logprobs = self.top_logprobs or _LOGPROBS in (self.include or ())
        truncate_to = self.truncate_prompt_tokens
        return GenerationRequest(
            self.conversation(),
            self,
            self.max_output_tokens,
            self.stop,
            self._constraint(self._text_constraint()),
            "input",
            "max_output_tokens",
            tools=self._tool_set(),
            logprobs=self.top_logprobs if has_logprobs else None,
            truncate_to=-1 if truncate_to is None and self.truncation == "auto" else truncate_to,
        )

    def encoder(self, context: ReplyContext) -> Encoder:
        choice = self.tool_choice
        form = self.text and self.text.format
        text: Json = form.model_dump(by_alias=True, exclude_none=True) if form else {"type": "text"}
        if text["type"] == "json_schema":
            text.setdefault("schema", {"type": "object"})
        settings = {
            "model": self.model,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning and self.reasoning.effort},
            "store": False,
            "temperature": context.sampling.temperature,
            "text": {"format": text},
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "tools": [{"type": "function"} | tool["function"] for tool in self.tools or ()],
            "top_p": context.sampling.top_p,
            "truncation": self.truncation,
        }
        return ResponseEncoder(context, settings, self.include_reasoning)

    def _text_constraint(self) -> Constraint | None:
        if self.text is None or (form := self.text.format) is None or form.type == "text":
            return None
        return json_constraint(form.definition, "text")

    def _tool_set(self) -> ToolSet | None:
        choice = self.tool_choice
        several = self.parallel_tool_calls
        if isinstance(choice, NamedFunction):
            return tool_set(self.tools, "required", [choice.name], allows_several=False)
        if isinstance(choice, AllowedFunctions):
            names = [tool.name for tool in choice.tools]
            return tool_set(self.tools, choice.mode, names, allows_several=several)
        return tool_set(self.tools, choice, (), allows_several=several)
