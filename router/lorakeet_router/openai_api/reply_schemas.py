"""The replies, as the OpenAPI document describes them. They are built as plain dicts, for speed."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Finish = Literal["stop", "length", "tool_calls"]


class _Described(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class PromptDetails(_Described):
    cached_tokens: int


class Usage(_Described):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class _Envelope(_Described):
    id: str
    created: int
    model: str


class Rival(_Described):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Rival):
    top_logprobs: list[Rival]


class ChatLogprobs(_Described):
    content: list[ScoredToken]
    refusal: None


class CalledFunction(_Described):
    name: str
    arguments: str
    """A JSON object."""


class ToolCall(_Described):
    id: str
    type: Literal["function"]
    function: CalledFunction


class ReplyMessage(_Described):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(_Described):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish


class ChatCompletion(_Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class StreamedToolCall(ToolCall):
    index: int


class Delta(_Described):
    role: Literal["assistant"] | None = None
    content: str
    tool_calls: list[StreamedToolCall] | None = None


class ChatChunkChoice(_Described):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None


class ChatChunk(_Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: Usage | None = None


class TextLogprobs(_Described):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class TextChoice(_Described):
    index: int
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


class Tokens(_Described):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Model(_Described):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(_Described):
    object: Literal["list"]
    data: list[Model]


class Status(_Described):
    status: str


class Cause(_Described):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str


class Error(_Described):
    error: Cause
