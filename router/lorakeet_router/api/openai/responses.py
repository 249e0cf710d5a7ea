"""A reply and its chunks, in OpenAI's shapes."""
# MERGED Log-probabilities, in the shapes of the two routes.

import random
import time
from collections.abc import Sequence
from typing import Any

from lorakeet_core.types import Json
from lorakeet_router.inference.output import Piece, Scored
from lorakeet_router.inference.request_record import Usage
from lorakeet_router.text.vocabulary import Vocabulary
from lorakeet_router.tools.parser import Call

# JSON has no infinity. OpenAI gives this to a token that is out of the question.
LOWEST = -9999.0


def of_chat(scored: Sequence[Scored], vocabulary: Vocabulary) -> dict[str, Any]:
    def described(token: int, logprob: float) -> dict[str, Any]:
        spelled = vocabulary.bytes_of(token)
        return {"token": _text(spelled), "logprob": max(LOWEST, logprob), "bytes": list(spelled)}

    content = [
        described(each.token, each.logprobs.chosen)
        | {"top_logprobs": [described(*other) for other in each.logprobs.top]}
        for each in scored
    ]
    return {"content": content, "refusal": None}


def of_completion(scored: Sequence[Scored], vocabulary: Vocabulary) -> dict[str, Any]:
    def rivals(each: Scored) -> dict[str, float]:
        """With the chosen token, which wins if another has the same text."""
        found: dict[str, float] = {}
        for token, logprob in each.logprobs.top:
            found.setdefault(_text(vocabulary.bytes_of(token)), max(LOWEST, logprob))
        return found | {_text(vocabulary.bytes_of(each.token)): max(LOWEST, each.logprobs.chosen)}

    return {
        "tokens": [_text(vocabulary.bytes_of(each.token)) for each in scored],
        "token_logprobs": [max(LOWEST, each.logprobs.chosen) for each in scored],
        "top_logprobs": list(map(rivals, scored)),
        "text_offset": [each.offset for each in scored],
    }


def _text(spelled: bytes) -> str:
    return spelled.decode(errors="backslashreplace")


class ReplyShape:
    def __init__(
        self, request_id: str, model: str, vocabulary: Vocabulary, *, is_chat: bool
    ) -> None:
        self._id = ("chatcmpl-" if is_chat else "cmpl-") + request_id
        self._model = model
        self._vocabulary = vocabulary
        self._is_chat = is_chat
        self._created = int(time.time())
        self._calls_sent: dict[int, int] = {}

    def whole(self, pieces: Sequence[Piece], usage: Usage) -> Json:
        choices = []
        for index, piece in enumerate(pieces):
            message: Json = {"role": "assistant", "content": piece.text, "refusal": None}
            if piece.calls:
                message |= {"content": piece.text or None, "tool_calls": [*map(_call, piece.calls)]}
            choices.append(self._choice(index, piece, "message", message))
        return with_usage(self._envelope("chat.completion", choices), usage)

    def chunk(self, index: int, piece: Piece, *, first: bool) -> Json:
        delta: Json = (
            {"role": "assistant", "content": piece.text} if first else {"content": piece.text}
        )
        if piece.calls:
            sent = self._calls_sent.get(index, 0)
            self._calls_sent[index] = sent + len(piece.calls)
            numbered = enumerate(piece.calls, sent)
            delta["tool_calls"] = [{"index": number} | _call(call) for number, call in numbered]
        return self._envelope("chat.completion.chunk", [self._choice(index, piece, "delta", delta)])

    def usage_chunk(self, usage: Usage) -> Json:
        return with_usage(self._envelope("chat.completion.chunk", []), usage)

    def _choice(self, index: int, piece: Piece, key: str, message: Json) -> Json:
        scores = None
        if piece.scored is not None:
            describe = of_chat if self._is_chat else of_completion
            scores = describe(piece.scored, self._vocabulary)
        if self._is_chat:
            return {"index": index, key: message, "logprobs": scores, "finish_reason": piece.finish}
        return {
            "index": index,
            "text": piece.text,
            "logprobs": scores,
            "finish_reason": piece.finish,
        }

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": chat_object if self._is_chat else "text_completion",
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }


def with_usage(reply: Json, usage: Usage) -> Json:
    reply["usage"] = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    return reply


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{random.getrandbits(96):024x}", "type": "function", "function": function}
