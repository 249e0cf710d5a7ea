"""Builds replies and their chunks in OpenAI's shapes."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from lorakeet_core.types import Json
from lorakeet_router.replies.decoder import ChoiceDelta, TokenLogprobs
from lorakeet_router.inference.request_record import Usage
from lorakeet_router.text.vocabulary import Vocabulary
from lorakeet_router.replies.parser import ToolCall

# JSON has no infinity, so OpenAI gives this to a token that cannot be chosen.
LOWEST_LOGPROB = -9999.0


@dataclass(slots=True)
class ResponseBuilder:
    """Builds the JSON of one reply, as a chat completion or as a text completion."""

    request_id: str
    model: str
    vocabulary: Vocabulary
    is_chat: bool
    _created: int = field(default_factory=lambda: int(time.time()))
    _calls_sent: dict[int, int] = field(default_factory=dict)

    def whole(self, finished: Sequence[ChoiceDelta], usage: Usage) -> Json:
        choices = []
        for index, choice in enumerate(finished):
            message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
            if choice.calls:
                message["content"] = choice.text or None
                message["tool_calls"] = list(map(_tool_call, choice.calls))
            choices.append(self._choice(index, choice, "message", message))
        return with_usage(self._envelope("chat.completion", choices), usage)

    def chunk(self, index: int, delta: ChoiceDelta, *, first: bool) -> Json:
        part: Json = {"role": "assistant"} if first else {}
        part["content"] = delta.text
        if delta.calls:
            sent = self._calls_sent.get(index, 0)
            self._calls_sent[index] = sent + len(delta.calls)
            numbered = enumerate(delta.calls, sent)
            part["tool_calls"] = [{"index": number} | _tool_call(call) for number, call in numbered]
        return self._envelope("chat.completion.chunk", [self._choice(index, delta, "delta", part)])

    def usage_chunk(self, usage: Usage) -> Json:
        return with_usage(self._envelope("chat.completion.chunk", []), usage)

    def _choice(self, index: int, delta: ChoiceDelta, key: str, message: Json) -> Json:
        scores = None
        if delta.logprobs is not None:
            describe = self._chat_logprobs if self.is_chat else self._completion_logprobs
            scores = describe(delta.logprobs)
        content = message if self.is_chat else delta.text
        key = key if self.is_chat else "text"
        return {"index": index, key: content, "logprobs": scores, "finish_reason": delta.finish}

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        return {
            "id": ("chatcmpl-" if self.is_chat else "cmpl-") + self.request_id,
            "object": chat_object if self.is_chat else "text_completion",
            "created": self._created,
            "model": self.model,
            "choices": choices,
        }

    def _chat_logprobs(self, tokens: Sequence[TokenLogprobs]) -> Json:
        def describe(token: int, logprob: float) -> Json:
            raw = self.vocabulary.bytes_of(token)
            logprob = max(LOWEST_LOGPROB, logprob)
            return {"token": _text(raw), "logprob": logprob, "bytes": list(raw)}

        content = [
            describe(each.token, each.logprobs.chosen)
            | {"top_logprobs": [describe(*other) for other in each.logprobs.top]}
            for each in tokens
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, tokens: Sequence[TokenLogprobs]) -> Json:
        bytes_of = self.vocabulary.bytes_of

        def top(each: TokenLogprobs) -> dict[str, float]:
            found: dict[str, float] = {}
            for token, logprob in each.logprobs.top:
                found.setdefault(_text(bytes_of(token)), max(LOWEST_LOGPROB, logprob))
            # The chosen token is always listed, and wins over another with the same text.
            return found | {_text(bytes_of(each.token)): max(LOWEST_LOGPROB, each.logprobs.chosen)}

        return {
            "tokens": [_text(bytes_of(each.token)) for each in tokens],
            "token_logprobs": [max(LOWEST_LOGPROB, each.logprobs.chosen) for each in tokens],
            "top_logprobs": list(map(top, tokens)),
            "text_offset": [each.offset for each in tokens],
        }


def with_usage(reply: Json, usage: Usage) -> Json:
    reply["usage"] = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    return reply


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{random.getrandbits(96):024x}", "type": "function", "function": function}


def _text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")
