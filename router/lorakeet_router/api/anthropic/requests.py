"""The bodies of Anthropic's /v1/messages and its count_tokens."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    field_validator,
    model_validator,
)

from lorakeet_core.errors import quoted
from lorakeet_core.types import Json
from lorakeet_router.api.anthropic.blocks import Messages, System
from lorakeet_router.api.anthropic.encoder import MessageEncoder
from lorakeet_router.api.anthropic.errors import ThreadUnsupported
from lorakeet_router.api.bodies.chat import ChatFields, Effort
from lorakeet_router.api.bodies.fields import NO_EFFECT, SMALL, Fields
from lorakeet_router.api.bodies.request import GenerationBody, GenerationRequest, TokensBody
from lorakeet_router.api.bodies.sampling import MAX_STOPS, Schema, Stop, json_constraint
from lorakeet_router.api.bodies.tools import MAX_TOOLS, ToolMode, ToolName, as_tool, tool_set
from lorakeet_router.api.encoding.encoder import Encoder, ReplyContext
from lorakeet_router.inference.prompts import PromptEncoder
from lorakeet_router.replies.options import ToolSet
from lorakeet_router.templates.conversation import Conversation

_MODES: dict[str, ToolMode] = {"none": "none", "auto": "auto", "any": "required"}


class ClientTool(Fields):
    ignored = ("cache_control", "eager_input_streaming")

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False


def _as_function(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type")) not in ("custom", None):
        raise ValueError(f"only a client's own tools are supported, not the type {quoted(kind)}")
    schema = ClientTool.model_validate(tool).input_schema
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": schema}
    return as_tool(function | {"strict": tool.get("strict")})


_Tool = Annotated[dict[str, Any], PlainValidator(_as_function, json_schema_input_type=ClientTool)]


class ToolUseChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_only_a_tool(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("it has a name if and only if its type is tool")
        return self


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    """Only `max_tokens` bounds a thought."""
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class _KeptThinking(Fields):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Fields):
    """Only an edit that changes nothing is supported."""

    edits: list[_KeptThinking] = Field([], fail_fast=True)


class _PromptFields(ChatFields):
    ignored = (*NO_EFFECT, "cache_control")

    messages: Messages
    system: System = ""
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True), SMALL] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    context_management: ContextManagement | None = None

    def conversation(self) -> Conversation:
        messages = self.messages
        last = messages[-1]
        # A final message of the assistant's is the start of its reply.
        is_prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if is_prefilled and last == {"role": "assistant", "content": ""} and len(messages) > 1:
            messages = messages[:-1]
            is_prefilled = False
        if self.system:
            messages = [{"role": "system", "content": self.system}, *messages]
        return self._conversation(
            messages,
            self.tools,
            continue_final_message=is_prefilled or None,
            enable_thinking=self.thinking and self.thinking.type != "disabled",
            reasoning_effort=self.output_config and self.output_config.effort,
        )


class CountTokensBody(_PromptFields, TokensBody):
    async def answer(self, prompts: PromptEncoder) -> Json:
        return {"input_tokens": len(await prompts.encode_to_count(self.conversation()))}


class MessageBody(_PromptFields, GenerationBody):
    max_tokens: int = Field(ge=0)
    stop_sequences: list[Stop] | None = Field(None, max_length=MAX_STOPS, fail_fast=True)

    def request(self) -> GenerationRequest:
        form = self.output_config and self.output_config.format
        return GenerationRequest(
            self.conversation(),
            self,
            self.max_tokens,
            self.stop_sequences or (),
            self._constraint(json_constraint(form.definition, "output_config") if form else None),
            "messages",
            # The field is required, so clients send a large number whatever the model.
            may_lower_max_tokens=True,
            tools=self._tool_set(),
            truncate_to=self.truncate_prompt_tokens,
        )

    def encoder(self, context: ReplyContext) -> Encoder:
        shows_thinking = self.thinking is None or self.thinking.display != "omitted"
        is_lowered = context.sampling.max_tokens < self.max_tokens
        return MessageEncoder(context, self.model, shows_thinking, ends_with_context=is_lowered)

    def _tool_set(self) -> ToolSet | None:
        if (choice := self.tool_choice) is None:
            return tool_set(self.tools, "auto", (), allows_several=True)
        if choice.name is not None:
            return tool_set(self.tools, "required", [choice.name], allows_several=False)
        several = not choice.disable_parallel_tool_use
        return tool_set(self.tools, _MODES[choice.type], (), allows_several=several)

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_thread(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(data, dict) and data.get("thread") is not None:
            message = "'thread' is not supported (Lorakeet stores no replies)"
            raise ThreadUnsupported(message, param="thread")
        return validate(data)

    @field_validator("stop")
    @classmethod
    def _refuse_stop(cls, stop: tuple[str, ...]) -> tuple[str, ...]:
        if stop:
            raise ValueError("use stop_sequences")
        return stop
