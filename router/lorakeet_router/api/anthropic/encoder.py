"""Writes a message of Anthropic's, and its events."""

from collections.abc import Sequence

from pydantic_core import from_json, to_json

from lorakeet_core.errors import RequestError
from lorakeet_core.types import Json
from lorakeet_router.api.anthropic.errors import error_body
from lorakeet_router.api.encoding.encoder import (
    BLANK,
    Encoder,
    ReplyContext,
    named_event,
    new_id,
    stencil_of,
)
from lorakeet_router.replies.parts import ChoiceDelta, PartKind, joined

# For each kind of part, these are the type of its deltas and the key of their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Nothing checks it, but clients drop a thinking block that has none.
_SIGNATURE = "lorakeet"


class MessageEncoder(Encoder):
    def __init__(
        self, context: ReplyContext, model: str, shows_thinking: bool, *, ends_with_context: bool
    ) -> None:
        """With `ends_with_context`, the context is full before the reply has `max_tokens`."""
        self._record = context.record
        self._model = model
        self._hidden = None if shows_thinking else "reasoning"
        self._ends_with_context = ends_with_context
        self._last: ChoiceDelta | None = None
        self._index = -1
        self._open_kind: PartKind | None = None
        self._stencil: list[bytes] = []

    def whole(self, choices: Sequence[Sequence[ChoiceDelta]]) -> Json:
        (deltas,) = choices
        parts = [part for delta in deltas for part in delta.parts if part.kind != self._hidden]
        whole = joined([ChoiceDelta(parts)])
        blocks: list[Json] = []
        for kind, text in whole.parts:
            if kind == "arguments":
                blocks[-1]["input"] = _input_of(text)
            else:
                blocks.append(_block(kind, text, _SIGNATURE))
        return self._message(blocks) | self._ending(deltas[-1])

    def events(self, index: int, delta: ChoiceDelta) -> bytes:
        events = b""
        if self._last is None:
            events = named_event({"type": "message_start", "message": self._message([])})
        self._last = delta
        for kind, text in delta.parts:
            if kind == self._hidden:
                continue
            if kind == "call":
                events += self._start_block(_block(kind, text), "arguments")
                continue
            if kind != self._open_kind:
                events += self._start_block(_block(kind, ""), kind)
            events += to_json(text).join(self._stencil)
        return events

    def last_events(self) -> bytes:
        assert self._last
        ending = {
            "type": "message_delta",
            "delta": self._ending(self._last),
            "usage": self._usage(),
        }
        return self._stop_block() + named_event(ending) + named_event({"type": "message_stop"})

    def error_events(self, error: RequestError) -> bytes:
        return named_event(error_body(error))

    def _start_block(self, block: Json, kind: PartKind) -> bytes:
        events = self._stop_block()
        self._index += 1
        self._open_kind = kind
        name, key = _DELTAS[kind]
        self._stencil = stencil_of(self._block_delta({"type": name, key: BLANK}))
        start = {"type": "content_block_start", "index": self._index, "content_block": block}
        return events + named_event(start)

    def _block_delta(self, delta: Json) -> bytes:
        return named_event({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _stop_block(self) -> bytes:
        if self._open_kind is None:
            return b""
        stop = named_event({"type": "content_block_stop", "index": self._index})
        if self._open_kind == "reasoning":
            return self._block_delta({"type": "signature_delta", "signature": _SIGNATURE}) + stop
        return stop

    def _message(self, blocks: list[Json]) -> Json:
        return {
            "id": f"msg_{self._record.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self, last: ChoiceDelta) -> Json:
        if last.finish == "stop" and isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        reason = _STOP_REASONS[last.finish or "stop"]
        if last.finish == "length" and self._ends_with_context:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self._record.usage
        return {
            # Anthropic counts the cached tokens apart from the others.
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }


def _input_of(arguments: str) -> object:
    """Wrap half a call, or a client would run it with defaults for the arguments that it lacks."""
    try:
        return from_json(arguments)
    except ValueError:
        return {"INVALID_JSON": arguments}


def _block(kind: PartKind, text: str, signature: str = "") -> Json:
    if kind == "call":
        return {"type": "tool_use", "id": new_id("toolu"), "name": text, "input": {}}
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}
