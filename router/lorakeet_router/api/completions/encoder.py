"""Writes chat completions and text completions, and their chunks."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_core import to_json

from lorakeet_core.errors import BadRequest, RequestError
from lorakeet_core.protocol.block_keys import unpack_tokens
from lorakeet_core.types import Json
from lorakeet_router.api.encoding.encoder import BLANK, Encoder, ReplyContext, new_id, stencil_of
from lorakeet_router.api.encoding.logprobs import LogprobsWriter
from lorakeet_router.http.errors import error_body
from lorakeet_router.replies.parts import ChoiceDelta, Part, PartKind, joined

# A count of tokens does not bound these: a token may be long, and a prompt may be truncated.
MAX_ECHOED_CHARACTERS = 32_000_000
_DONE = b"data: [DONE]\n\n"
_NO_STENCIL: tuple[None, list[bytes]] = None, []


@dataclass(slots=True)
class Extras:
    """What the client wants beside the text."""

    ends_with_usage: bool
    repeats_usage: bool
    lists_prompt_scores: bool
    lists_token_ids: bool
    names_tokens_by_id: bool


class _ChoicesEncoder(Encoder):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, context: ReplyContext, model: str, n: int, extras: Extras) -> None:
        self._context = context
        self._n = n
        self._extras = extras
        self._id = self.id_prefix + context.record.id
        self._created = int(context.record.time)
        self._model = model
        vocabulary = context.tokenizer.vocabulary
        self._logprobs = LogprobsWriter(vocabulary, as_ids=extras.names_tokens_by_id)
        self._begun: set[int] = set()
        self._echoed_characters = 0
        self._chunks_are_alike = not (extras.lists_token_ids or extras.repeats_usage)
        self._stencils: dict[int, tuple[PartKind, list[bytes]]] = {}

    @abstractmethod
    def _content(self, index: int, delta: ChoiceDelta, *, is_first: bool, is_whole: bool) -> Json:
        """Return a choice's index, what it says, and its log-probabilities."""

    def whole(self, choices: Sequence[Sequence[ChoiceDelta]]) -> Json:
        written = [
            self._choice(index, joined(deltas), is_first=True, is_whole=True)
            for index, deltas in enumerate(choices)
        ]
        return self._envelope(self.whole_object, written, has_usage=True)

    def events(self, index: int, delta: ChoiceDelta) -> bytes:
        if index not in self._begun:
            return self._first_events(index, delta)
        is_plain = self._chunks_are_alike and not delta.finish and delta.logprobs is None
        if is_plain and len(delta.parts) == 1 and (part := delta.parts[0]).kind != "call":
            kind, stencil = self._stencils.get(index, _NO_STENCIL)
            if kind != part.kind:
                blank = ChoiceDelta([Part(part.kind, BLANK)])
                stencil = stencil_of(_event(self._chunk(index, blank, is_first=False)))
                self._stencils[index] = part.kind, stencil
            return to_json(part.text).join(stencil)
        if delta.parts:
            self._stencils.pop(index, None)  # That of arguments names a call, which may end here.
        if delta.parts or delta.finish or delta.logprobs or self._extras.lists_token_ids:
            return _event(self._chunk(index, delta, is_first=False))
        return b""

    def last_events(self) -> bytes:
        if not self._extras.ends_with_usage:
            return _DONE
        return _event(self._envelope(self.chunk_object, [], has_usage=True)) + _DONE

    def error_events(self, error: RequestError) -> bytes:
        return _event(error_body(error)) + _DONE

    def _first_events(self, index: int, delta: ChoiceDelta) -> bytes:
        return _event(self._first_chunk(index, delta))

    def _first_chunk(self, index: int, delta: ChoiceDelta) -> Json:
        self._begun.add(index)
        return self._chunk(index, delta, is_first=True)

    def _chunk(self, index: int, delta: ChoiceDelta, *, is_first: bool) -> Json:
        choice = self._choice(index, delta, is_first=is_first, is_whole=False)
        return self._envelope(self.chunk_object, [choice], has_usage=self._extras.repeats_usage)

    def _choice(self, index: int, delta: ChoiceDelta, *, is_first: bool, is_whole: bool) -> Json:
        choice = self._content(index, delta, is_first=is_first, is_whole=is_whole)
        choice["finish_reason"] = delta.finish
        reason = delta.stop_reason
        # vLLM names only what the client asked to stop at.
        if reason is not None and reason not in self._context.tokenizer.stop_tokens:
            choice["stop_reason"] = reason
        if self._extras.lists_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _envelope(self, kind: str, choices: list[Json], *, has_usage: bool) -> Json:
        reply: Json = {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }
        if has_usage:
            usage = self._context.record.usage
            reply["usage"] = {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            }
            if usage.reasoning_tokens:
                details = {"reasoning_tokens": usage.reasoning_tokens}
                reply["usage"]["completion_tokens_details"] = details
        return reply

    def _count_echo(self, text: str) -> None:
        self._echoed_characters += len(text) * self._n
        if self._echoed_characters > MAX_ECHOED_CHARACTERS:
            message = f"echo: the reply would repeat over {MAX_ECHOED_CHARACTERS} characters"
            raise BadRequest(f"{message}: send fewer prompts, or lower n", param="echo")

    def _prompt_tokens(self, number: int) -> list[int]:
        return unpack_tokens(self._context.prompts[number].packed)

    def _prompt_fields(self, number: int) -> Json:
        """Return what vLLM's fields tell of a prompt."""
        fields: Json = {}
        if self._extras.lists_token_ids:
            fields["prompt_token_ids"] = self._prompt_tokens(number)
        if self._extras.lists_prompt_scores:
            tokens = self._prompt_tokens(number)
            scores = self._context.prompt_scores[number]
            fields["prompt_logprobs"] = self._logprobs.for_prompt(tokens, scores)
        return fields


class ChatEncoder(_ChoicesEncoder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        context: ReplyContext,
        model: str,
        n: int,
        extras: Extras,
        echoed: str,
        shows_reasoning: bool,
    ) -> None:
        super().__init__(context, model, n, extras)
        self._count_echo(echoed)
        self._echoed = echoed
        self._shows_reasoning = shows_reasoning
        self._calls_sent = [0] * n

    def whole(self, choices: Sequence[Sequence[ChoiceDelta]]) -> Json:
        return super().whole(choices) | self._prompt_fields(0)

    def _first_events(self, index: int, delta: ChoiceDelta) -> bytes:
        # The stream helper of OpenAI's client fails unless it first meets the choices in order.
        nothing = ChoiceDelta([])
        chunks = [self._first_chunk(i, delta if i == index else nothing) for i in range(self._n)]
        chunks[0] |= self._prompt_fields(0)
        return b"".join(map(_event, chunks))

    def _content(self, index: int, delta: ChoiceDelta, *, is_first: bool, is_whole: bool) -> Json:
        content = self._echoed if is_first else ""
        reasoning = ""
        calls: list[Json] = []
        for kind, text in delta.parts:
            if kind == "text":
                content += text
            elif kind == "reasoning":
                reasoning += text
            elif kind == "call":
                call: Json = {} if is_whole else {"index": self._calls_sent[index]}
                self._calls_sent[index] += 1
                function = {"name": text, "arguments": ""}
                calls.append(
                    call | {"id": new_id("call"), "type": "function", "function": function}
                )
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                last = self._calls_sent[index] - 1
                calls.append({"index": last, "function": {"arguments": text}})
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = None if is_whole and calls and not content else content
        if is_whole:
            message["refusal"] = None
        if reasoning and self._shows_reasoning:
            # vLLM has the first name, and most other servers the second.
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        scores = None
        if delta.logprobs is not None:
            scores = {"content": self._logprobs.for_chat(delta.logprobs), "refusal": None}
        return {"index": index, "message" if is_whole else "delta": message, "logprobs": scores}


class TextEncoder(_ChoicesEncoder):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self,
        context: ReplyContext,
        model: str,
        n: int,
        extras: Extras,
        echoed: list[str | None] | None,
    ) -> None:
        """`echoed` has each prompt's text, or None for one that must be decoded from its tokens."""
        super().__init__(context, model, n, extras)
        for text in filter(None, echoed or ()):
            self._count_echo(text)
        self._echoed = echoed

    def _content(self, index: int, delta: ChoiceDelta, *, is_first: bool, is_whole: bool) -> Json:
        number = index // self._n
        echo = self._echo(number)
        text = "".join([part.text for part in delta.parts])
        scores = None
        if delta.logprobs is not None:
            scores = self._logprobs.for_completion(delta.logprobs, len(echo))
        if not is_first:
            return {"index": index, "text": text, "logprobs": scores}
        if scores and self._echoed:
            tokens = self._prompt_tokens(number)
            before = self._logprobs.for_echo(tokens, self._context.prompt_scores[number], echo)
            scores = {key: before[key] + scores[key] for key in scores}
        choice = {"index": index, "text": echo + text, "logprobs": scores}
        return choice | self._prompt_fields(number)

    def _echo(self, number: int) -> str:
        if self._echoed is None:
            return ""
        if (text := self._echoed[number]) is None:
            text = self._context.tokenizer.vocabulary.decode_all(self._prompt_tokens(number))
            self._count_echo(text)
            self._echoed[number] = text
        return text


def _event(content: Json) -> bytes:
    return b"data: %s\n\n" % to_json(content)
