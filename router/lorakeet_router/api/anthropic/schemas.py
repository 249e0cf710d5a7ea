"""The replies of Anthropic's API, for the OpenAPI document."""

from typing import Any, Literal

from lorakeet_router.api.encoding.described import Described

StopReason = Literal[
    "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
]


class TextContent(Described):
    type: Literal["text"]
    text: str


class ThinkingContent(Described):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseContent(Described):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(Described):
    input_tokens: int
    """These are the prompt's tokens that did not come from the cache."""
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int


class AssistantMessage(Described):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextContent | ThinkingContent | ToolUseContent]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class MessageEvent(Described):
    type: Literal["message_start", "message_delta", "message_stop"]
    message: AssistantMessage | None = None
    delta: dict[str, str | None] | None = None
    usage: MessageUsage | None = None


class BlockEvent(Described):
    type: Literal["content_block_start", "content_block_delta", "content_block_stop"]
    index: int
    content_block: TextContent | ThinkingContent | ToolUseContent | None = None
    delta: dict[str, str] | None = None


class TokenCount(Described):
    input_tokens: int


class MessageCause(Described):
    type: str
    message: str
    details: dict[Literal["error_code"], str]


class MessageError(Described):
    type: Literal["error"]
    error: MessageCause
