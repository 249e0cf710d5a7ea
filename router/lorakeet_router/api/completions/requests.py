"""The bodies of chat completions and text completions."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from lorakeet_router.api.bodies.chat import (
    MAX_MESSAGES,
    ChatFields,
    Effort,
    limit_past_calls,
)
from lorakeet_router.api.bodies.fields import SMALL, Fields, refusal
from lorakeet_router.api.bodies.request import GenerationBody, GenerationRequest
from lorakeet_router.api.bodies.sampling import TokenId, TopCount
from lorakeet_router.api.bodies.tools import MAX_TOOLS, tool_set
from lorakeet_router.api.completions.encoder import ChatEncoder, Extras, TextEncoder
from lorakeet_router.api.completions.messages import MessageDict
from lorakeet_router.api.completions.tool_fields import (
    AllowedTools,
    NamedTool,
    ResponseFormat,
    ToolChoice,
    ToolDict,
    constraint_of,
)
from lorakeet_router.api.encoding.encoder import Encoder, ReplyContext
from lorakeet_router.replies.options import ToolSet
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.style import text_of

MAX_N = 128
MAX_CHOICES = 1024

_Prompt = str | Annotated[list[TokenId], Field(min_length=1)]
Messages = Annotated[
    list[MessageDict],
    Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
    AfterValidator(limit_past_calls),
]
_Tools = Annotated[list[ToolDict], Field(max_length=MAX_TOOLS, fail_fast=True), SMALL]


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    """With `include_usage`, every chunk has the usage so far."""


class _ChoicesBody(GenerationBody):
    max_tokens: int | None = Field(default=None, ge=0)
    n: int = Field(default=1, ge=1, le=MAX_N)
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    echo: bool = False
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def _extras(self, *, lists_prompt_scores: bool) -> Extras:
        options = self.stream_options
        has_usage = options is not None and options.include_usage
        return Extras(
            ends_with_usage=has_usage,
            repeats_usage=bool(options and has_usage and options.continuous_usage_stats),
            lists_prompt_scores=lists_prompt_scores,
            lists_token_ids=self.return_token_ids,
            names_tokens_by_id=self.return_tokens_as_token_ids,
        )


class MessagesFields(ChatFields):
    """What a chat template is given."""

    messages: Messages
    tools: _Tools | None = None
    documents: Annotated[list[dict[str, Any]], Field(fail_fast=True), SMALL] | None = None
    add_generation_prompt: bool | None = None
    """It is true unless the final message is continued."""
    continue_final_message: bool | None = None
    reasoning_effort: Effort | None = None

    def conversation(self) -> Conversation:
        return self._conversation(
            self.messages,
            self.tools,
            documents=self.documents,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            reasoning_effort=self.reasoning_effort,
        )


class ChatBody(MessagesFields, _ChoicesBody):
    max_completion_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    def request(self) -> GenerationRequest:
        newer = self.max_completion_tokens
        repeats_prompt = self.return_token_ids or self.prompt_logprobs is not None
        return GenerationRequest(
            self.conversation(),
            self,
            self.max_tokens if newer is None else newer,
            self.stop,
            self._constraint(constraint_of(self.response_format)),
            "messages",
            tools=self._tool_set(),
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self._prompt_count(),
            scores_every_token=self.return_token_ids,
            prompt_copies=self.n if self.echo else int(repeats_prompt),
            truncate_to=self.truncate_prompt_tokens,
        )

    def encoder(self, context: ReplyContext) -> Encoder:
        last = self.messages[-1]
        echoed = text_of(last["content"]) if self.echo and last["role"] == "assistant" else ""
        extras = self._extras(lists_prompt_scores=self._prompt_count() is not None)
        return ChatEncoder(context, self.model, self.n, extras, echoed, self.include_reasoning)

    def _prompt_count(self) -> int | None:
        if self.prompt_logprobs is None and self.echo and self.logprobs:
            return self.top_logprobs
        return self.prompt_logprobs

    def _tool_set(self) -> ToolSet | None:
        choice = self.tool_choice
        several = self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            return tool_set(self.tools, "required", [choice.function.name], allows_several=False)
        if isinstance(choice, AllowedTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return tool_set(self.tools, choice.allowed_tools.mode, names, allows_several=several)
        return tool_set(self.tools, choice, (), allows_several=several)

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "it needs logprobs to be true")
        return self


class CompletionBody(_ChoicesBody):
    prompts: list[str | list[int]] = Field(alias="prompt")
    logprobs: TopCount | None = None
    add_special_tokens: bool = True

    def opening(self) -> Iterator[tuple[str, str]]:
        """Yield the first prompt, which decides the canary side of the whole batch."""
        yield "prompt", str(self.prompts[0])

    def request(self) -> GenerationRequest:
        count = self.prompt_logprobs
        if count is None and self.echo:
            count = self.logprobs
        repeats_prompt = self.echo or self.return_token_ids or count is not None
        return GenerationRequest(
            self.prompts,
            self,
            self.max_tokens,
            self.stop,
            self._constraint(constraint_of(self.response_format)),
            "prompt",
            n=self.n,
            logprobs=self.logprobs,
            prompt_logprobs=count,
            # Scorers and trainers line the scores up with the tokens by their count.
            scores_every_token=self.echo or self.return_token_ids,
            prompt_copies=self.n if repeats_prompt else 0,
            truncate_to=self.truncate_prompt_tokens,
            add_special_tokens=self.add_special_tokens,
        )

    def encoder(self, context: ReplyContext) -> Encoder:
        extras = self._extras(lists_prompt_scores=self.prompt_logprobs is not None)
        echoed: list[str | None] | None = None
        if self.echo:
            is_whole = self.truncate_prompt_tokens is None
            echoed = [each if is_whole and isinstance(each, str) else None for each in self.prompts]
        return TextEncoder(context, self.model, self.n, extras, echoed)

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

    @field_validator("logprobs", mode="before", json_schema_input_type=TopCount | Literal[False])
    @classmethod
    def _false_as_none(cls, count: object) -> object:
        return None if count is False else count

    @model_validator(mode="after")
    def _limit_choices(self) -> Self:
        if self.n * len(self.prompts) > MAX_CHOICES:
            raise refusal("n", f"times the number of prompts, it should be at most {MAX_CHOICES}")
        return self


def _is_prompt(prompt: object) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} <= {int})
