"""The replies of the Responses API, for the OpenAPI document."""

from typing import Any, Literal

from lorakeet_router.api.encoding.described import Cause, Described, ScoredToken


class OutputText(Described):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[ScoredToken]


class ReasoningText(Described):
    type: Literal["reasoning_text"]
    text: str


class _OutputItem(Described):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class MessageItem(_OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningItem(_OutputItem):
    type: Literal["reasoning"]
    summary: list[Any]
    content: list[ReasoningText]


class CallItem(_OutputItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResponseUsage(Described):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(Described):
    id: str
    object: Literal["response"]
    created_at: int
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: dict[str, str] | None
    incomplete_details: dict[str, str] | None
    output: list[MessageItem | ReasoningItem | CallItem]
    usage: ResponseUsage | None
    model: str
    """This and the fields after it repeat the request."""
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    reasoning: dict[str, str | None]
    store: Literal[False]
    temperature: float
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]
    top_p: float
    truncation: str


class _Event(Described):
    type: str
    sequence_number: int


class ResponseEvent(_Event):
    """The response was created, is in progress, or is completed, incomplete or failed."""

    response: Response


class ItemEvent(_Event):
    """An output item was added, or is done."""

    output_index: int
    item: MessageItem | ReasoningItem | CallItem


class ContentEvent(_Event):
    """An item's text, reasoning or arguments began, grew by `delta`, or are done."""

    item_id: str
    output_index: int
    content_index: int | None = None
    part: OutputText | ReasoningText | None = None
    delta: str | None = None
    text: str | None = None
    logprobs: list[ScoredToken] | None = None
    name: str | None = None
    arguments: str | None = None


class ErrorEvent(_Event):
    message: str
    param: str | None
    code: str
    error: Cause
