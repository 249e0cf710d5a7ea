"""Request bodies. docs/reference/api.md has the table of their fields."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from lorakeet_core.errors import quoted
from lorakeet_core.protocol.common import MAX_VOCAB_SIZE
from lorakeet_core.text.chat_template import RESERVED_VARIABLES
from lorakeet_router.api.fields import Body, Fields, refusal
from lorakeet_router.api.openai.messages import MessageDict
from lorakeet_router.api.openai.tool_fields import (
    MAX_TOOLS,
    SMALL,
    AllowedTools,
    NamedTool,
    ResponseFormat,
    ToolChoice,
    ToolDict,
)

MAX_MESSAGES = 10_000
MAX_PAST_CALLS = 10_000
MAX_ARGUMENT_VALUES = 200_000
MAX_N = 128
MAX_CHOICES = 1024
MAX_TOP_LOGPROBS = 20
MAX_BIASES = 16_384
MAX_STOPS = 64

TokenId = Annotated[int, Field(ge=0, lt=MAX_VOCAB_SIZE)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Prompt = str | Annotated[list[TokenId], Field(min_length=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Messages = Annotated[
    list[MessageDict], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    """With `include_usage`, every chunk has the usage so far."""


class GenerationBody(Body):
    max_tokens: int | None = Field(default=None, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    n: int = Field(default=1, ge=1, le=MAX_N)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=MAX_BIASES
    )
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: tuple[_Stop, ...] = Field((), max_length=MAX_STOPS, strict=False, fail_fast=True)
    stop_token_ids: list[TokenId] | None = Field(None, max_length=1024, fail_fast=True)
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions | None = None

    @field_validator(
        "stop",
        mode="before",
        json_schema_input_type=Literal[""]
        | _Stop
        | Annotated[list[_Stop], Field(max_length=MAX_STOPS)],
    )
    @classmethod
    def _stop_as_list(cls, stop: object) -> object:
        if isinstance(stop, str):
            return [stop] if stop else []
        return stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, biases: object) -> object:
        """Check the count first, or pydantic would build an error for each bad entry."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"should have at most {MAX_BIASES} tokens")
        return biases


class Conversation(Body):
    """What a chat template is given."""

    messages: Messages
    tools: Annotated[list[ToolDict], Field(max_length=MAX_TOOLS, fail_fast=True), SMALL] | None = (
        None
    )
    chat_template_kwargs: Annotated[dict[str, Any], SMALL] | None = None
    add_generation_prompt: bool = True

    @field_validator("messages")
    @classmethod
    def _limit_tool_calls(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Limit past calls' arguments: they are JSON in a string, which the body's limits skip."""
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        if len(calls) > MAX_PAST_CALLS:
            raise ValueError(f"they have over {MAX_PAST_CALLS} tool calls")
        values = sum(call["function"]["arguments"].count(mark) for call in calls for mark in ",[{")
        if values + len(calls) > MAX_ARGUMENT_VALUES:
            raise ValueError(f"their tool calls have over {MAX_ARGUMENT_VALUES} values")
        return messages

    @field_validator("tools")
    @classmethod
    def _require_unique_names(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        names = [tool["function"]["name"] for tool in tools]
        if len(set(names)) < len(names):
            raise ValueError(f"two are named {quoted(max(names, key=names.count))}")
        return tools

    @field_validator("chat_template_kwargs")
    @classmethod
    def _refuse_reserved(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if taken := variables.keys() & RESERVED_VARIABLES:
            raise ValueError(f"{min(taken)} cannot be set here")
        return variables

    def opening(self) -> Iterator[tuple[str, str]]:
        """Yield the messages up to the first user turn, which all of a chat's requests share."""
        for message in self.messages:
            yield message["role"], message["content"]
            if message["role"] == "user":
                return


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def logprob_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def chosen_tools(self) -> list[str] | None:
        """Return the names in `tool_choice`, or None if it names no tool."""
        if isinstance(choice := self.tool_choice, AllowedTools):
            return [tool.function.name for tool in choice.allowed_tools.tools]
        return [choice.function.name] if isinstance(choice, NamedTool) else None

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "it needs logprobs to be true")
        if self.tool_choice not in ("auto", "none"):
            if not self.tools:
                raise refusal("tool_choice", "it needs tools")
            names = {tool["function"]["name"] for tool in self.tools}
            if unknown := set(self.chosen_tools or ()) - names:
                raise refusal("tool_choice", f"{quoted(min(unknown))} is not among the tools")
        return self


class CompletionBody(GenerationBody):
    prompts: list[str | list[int]] = Field(alias="prompt")
    logprob_count: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS, alias="logprobs")
    add_special_tokens: bool = True

    def opening(self) -> Iterator[tuple[str, str]]:
        """Yield the first prompt, which decides the canary side of the whole batch."""
        yield "prompt", str(self.prompts[0])

    @field_validator(
        "prompts",
        mode="plain",
        json_schema_input_type=_Prompt
        | Annotated[list[_Prompt], Field(min_length=1, max_length=MAX_CHOICES)],
    )
    @classmethod
    def _prompt_as_list(cls, prompt: object) -> object:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and len(prompt) > MAX_CHOICES:
            raise ValueError(f"should be at most {MAX_CHOICES} prompts")
        if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
            return prompt
        raise ValueError("should be a text or a list of token ids, or a list of either")

    @field_validator(
        "logprob_count",
        mode="before",
        json_schema_input_type=Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | Literal[False],
    )
    @classmethod
    def _false_as_none(cls, count: object) -> object:
        return None if count is False else count

    @model_validator(mode="after")
    def _limit_choices(self) -> Self:
        if self.n * len(self.prompts) > MAX_CHOICES:
            raise refusal("n", f"times the number of prompts, it should be at most {MAX_CHOICES}")
        return self


class TokenizeBody(Conversation):
    """It has either `prompt` or `messages`."""

    messages: Messages = []  # noqa: RUF012
    prompt: str | None = None
    add_special_tokens: bool | None = None
    """Only for `prompt`, where it is true by default."""
    return_token_strs: bool = False
    cache_salt: ClassVar[None] = None

    def opening(self) -> Iterator[tuple[str, str]]:
        return super().opening() if self.prompt is None else iter([("prompt", self.prompt)])

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise refusal("prompt", "give either it or messages")
        if self.messages and self.add_special_tokens:
            raise refusal("add_special_tokens", "a chat template writes them itself")
        if not self.messages and (self.tools or self.chat_template_kwargs):
            raise refusal("messages", "tools and chat_template_kwargs need them")
        return self


ChatOrCompletion = ChatBody | CompletionBody


def _is_prompt(prompt: object) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} <= {int})
