"""Replies and errors, in OpenAI's shapes."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from lorakeet_core.errors import BadSettings, RateLimited, RequestError, SuspectRequest
from lorakeet_router.tenants.record import Usage

Json = dict[str, Any]


@dataclass(frozen=True)
class ReplyShape:
    request_id: str
    model: str
    is_chat: bool
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, text: str, finish: str | None, usage: Usage) -> Json:
        message = {"role": "assistant", "content": text, "refusal": None}
        choice = _choice({"message": message} if self.is_chat else {"text": text}, finish)
        return self._envelope("chat.completion", [choice]) | {"usage": _usage(usage)}

    def chunk(self, text: str, finish: str | None, *, first: bool) -> Json:
        delta = {"role": "assistant", "content": text} if first else {"content": text}
        choice = _choice({"delta": delta} if self.is_chat else {"text": text}, finish)
        return self._envelope("chat.completion.chunk", [choice])

    def usage_chunk(self, usage: Usage) -> Json:
        return self._envelope("chat.completion.chunk", []) | {"usage": _usage(usage)}

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        return {
            "id": ("chatcmpl-" if self.is_chat else "cmpl-") + self.request_id,
            "object": chat_object if self.is_chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _choice(content: Json, finish: str | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish}


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    kind = "rate_limit_error" if isinstance(error, RateLimited) else kind
    body: Json = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": body | {"fields": error.fields} if isinstance(error, BadSettings) else body}


def error_headers(error: RequestError) -> dict[str, str]:
    if isinstance(error, SuspectRequest):
        return {"x-should-retry": "false"}  # OpenAI's clients obey it.
    if error.status in (429, 503):
        return {"retry-after": str(max(math.ceil(error.retry_after), 1))}
    return {"www-authenticate": "Bearer"} if error.status == 401 else {}
