"""Writes a response of the Responses API, and its events."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic_core import from_json, to_json

from lorakeet_core.errors import RequestError
from lorakeet_core.types import Json
from lorakeet_router.api.encoding.encoder import (
    BLANK,
    Encoder,
    ReplyContext,
    named_event,
    new_id,
    stencil_of,
)
from lorakeet_router.api.encoding.logprobs import LogprobsWriter
from lorakeet_router.http.errors import error_body
from lorakeet_router.replies.parts import ChoiceDelta, Finish, Part, PartKind, joined

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "arguments": "fc"}
_EVENTS = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "arguments": "response.function_call_arguments",
}


@dataclass(slots=True)
class _Item:
    """An output item that is being written. A call's kind is that of its pieces, `arguments`."""

    kind: PartKind
    place: Json
    """These fields say in each event which item it is about."""
    call: Json = field(default_factory=dict)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    stencil: list[bytes] = field(default_factory=list)
    """This is for a delta with no log-probabilities. Its blanks are the text and the number."""

    def delta(self, text: str, scores: list[Json]) -> Json:
        event = {"type": _EVENTS[self.kind] + ".delta", "delta": text, **self.place}
        return event | {"logprobs": scores} if self.kind == "text" else event

    def content(self) -> Json:
        text = "".join(self.pieces)
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}

    def written(self, status: str, contents: list[Json]) -> Json:
        item = {"id": self.place["item_id"], "status": status}
        if self.kind == "arguments":
            return item | self.call | {"arguments": "".join(self.pieces)}
        if self.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": contents}
        return item | {"type": "message", "role": "assistant", "content": contents}


class ResponseEncoder(Encoder):
    """Builds the output item by item. A whole response is the same work with no events."""

    def __init__(self, context: ReplyContext, settings: Json, shows_reasoning: bool) -> None:
        """`settings` are the fields of the request that a response repeats."""
        self._record = context.record
        self._settings = settings
        self._shows_reasoning = shows_reasoning
        self._logprobs = LogprobsWriter(context.tokenizer.vocabulary)
        self._output: list[Json] = []
        self._item: _Item | None = None
        self._has_answer = False
        self._finish: Finish | None = None
        self._is_streamed = True
        self._unsent = b""
        self._sequence_number = 0

    def whole(self, choices: Sequence[Sequence[ChoiceDelta]]) -> Json:
        self._is_streamed = False
        (deltas,) = choices
        # Joining would lose which part each log-probability belongs to.
        for delta in [joined(deltas)] if deltas[0].logprobs is None else deltas:
            self._add(delta)
        return self._end()

    def events(self, index: int, delta: ChoiceDelta) -> bytes:
        if not self._sequence_number:
            self._begin()
        self._add(delta)
        return self._take_events()

    def last_events(self) -> bytes:
        response = self._end()
        self._emit({"type": f"response.{response['status']}", "response": response})
        return self._take_events()

    def error_events(self, error: RequestError) -> bytes:
        if not self._sequence_number:
            self._begin()
        body = error_body(error)
        # The reference has the cause's fields in the event, and OpenAI's client raises on `error`.
        self._emit(body["error"] | body | {"type": "error"})
        codes = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
        cause = {"code": codes.get(error.status, "server_error"), "message": str(error)}
        failed = self._response("failed") | {"error": cause}
        self._emit({"type": "response.failed", "response": failed})
        return self._take_events()

    def _begin(self) -> None:
        response = self._response("in_progress")
        self._emit({"type": "response.created", "response": response})
        self._emit({"type": "response.in_progress", "response": response})

    def _add(self, delta: ChoiceDelta) -> None:
        scores = self._logprobs.for_chat(delta.logprobs) if delta.logprobs else []
        parts = delta.parts
        if scores and not parts and self._item and self._item.kind == "text":
            parts = [Part("text", "")]  # A token may be scored after its text has gone.
        for kind, text in parts:
            if kind == "call":
                call = {"type": "function_call", "call_id": new_id("call"), "name": text}
                self._open("arguments", call)
            elif kind != "reasoning" or self._shows_reasoning:
                item = self._item
                if item is None or item.kind != kind:
                    item = self._open(kind, {})
                item.pieces.append(text)
                if scores and kind == "text":
                    self._emit(item.delta(text, scores))
                    item.logprobs += scores
                    scores = []
                elif self._is_streamed:
                    start, middle, end = item.stencil
                    number = self._sequence_number
                    self._sequence_number += 1
                    self._unsent += b"%b%b%b%d%b" % (start, to_json(text), middle, number, end)
        self._finish = delta.finish

    def _open(self, kind: PartKind, call: Json) -> _Item:
        self._close("completed")
        index = len(self._output)
        place = {"item_id": new_id(_ID_PREFIXES[kind]), "output_index": index}
        item = _Item(kind, place if call else place | {"content_index": 0}, call)
        self._item = item
        self._has_answer |= kind != "reasoning"
        if self._is_streamed:
            blank = item.delta(BLANK, []) | {"sequence_number": BLANK}
            item.stencil = stencil_of(named_event(blank))
            added = item.written("in_progress", [])
            self._emit({"type": "response.output_item.added", "output_index": index, "item": added})
            if not call:
                part = item.content()
                self._emit({"type": "response.content_part.added", "part": part, **item.place})
        return item

    def _close(self, status: str) -> None:
        if (item := self._item) is None:
            return
        self._item = None
        done: Json = {"type": _EVENTS[item.kind] + ".done", **item.place}
        if item.call:
            arguments = "".join(item.pieces)
            written = item.written("completed" if _is_whole_json(arguments) else "incomplete", [])
            self._emit(done | {"name": item.call["name"], "arguments": arguments})
        else:
            part = item.content()
            written = item.written(status, [part])
            if item.kind == "text":
                done["logprobs"] = item.logprobs
            self._emit(done | {"text": part["text"]})
            self._emit({"type": "response.content_part.done", "part": part, **item.place})
        index = len(self._output)
        self._emit({"type": "response.output_item.done", "output_index": index, "item": written})
        self._output.append(written)

    def _end(self) -> Json:
        status = "incomplete" if self._finish == "length" else "completed"
        # Agent frameworks ask again without end if a turn has neither a message nor a call.
        if status == "completed" and not self._has_answer:
            self._open("text", {})
        self._close(status)
        usage = self._record.usage
        response = self._response(status)
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._record.id}",
            "object": "response",
            "created_at": int(self._record.time),
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            **self._settings,
        }

    def _emit(self, event: Json) -> None:
        if self._is_streamed:
            event["sequence_number"] = self._sequence_number
            self._sequence_number += 1
            self._unsent += named_event(event)

    def _take_events(self) -> bytes:
        events = self._unsent
        self._unsent = b""
        return events


def _is_whole_json(text: str) -> bool:
    try:
        from_json(text)
    except ValueError:
        return False
    return True
