"""The replies of the completions routes, for the OpenAPI document."""

from typing import Literal

from lorakeet_router.api.encoding.described import Described, ScoredToken
from lorakeet_router.replies.parts import Finish


class PromptDetails(Described):
    cached_tokens: int


class CompletionDetails(Described):
    reasoning_tokens: int


class PromptToken(Described):
    logprob: float
    rank: int
    decoded_token: str


class _OfPrompt(Described):
    """These come once, if they were asked for."""

    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, PromptToken] | None] | None = None


class _Choice(Described):
    index: int
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None


class Usage(Described):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails | None = None


class _Envelope(Described):
    id: str
    created: int
    model: str


class ChatLogprobs(Described):
    content: list[ScoredToken]
    refusal: None


class CalledFunction(Described):
    name: str
    arguments: str
    """A JSON object, or the start of one if the call is unfinished."""


class ToolCall(Described):
    id: str
    type: Literal["function"]
    function: CalledFunction


class _Reasoning(Described):
    reasoning: str | None = None
    reasoning_content: str | None = None
    """The same as `reasoning`."""


class ReplyMessage(_Reasoning):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(_Choice):
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish


class ChatCompletion(_Envelope, _OfPrompt):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class StreamedFunction(Described):
    name: str | None = None
    arguments: str


class StreamedToolCall(Described):
    """Only a call's first piece has its id, type and name."""

    index: int
    id: str | None = None
    type: Literal["function"] | None = None
    function: StreamedFunction


class Delta(_Reasoning):
    role: Literal["assistant"] | None = None
    content: str
    tool_calls: list[StreamedToolCall] | None = None


class ChatChunkChoice(_Choice):
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None


class ChatChunk(_Envelope, _OfPrompt):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: Usage | None = None


class TextLogprobs(Described):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(_Choice, _OfPrompt):
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"] | None
    """Null only in a chunk."""


class CompletionChunk(_Envelope):
    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: Usage | None = None


class Completion(CompletionChunk):
    usage: Usage


class Tokens(Described):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(Described):
    prompt: str
