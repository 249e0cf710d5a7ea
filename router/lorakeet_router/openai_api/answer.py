"""Turns an agent's tokens into a reply, streamed or whole."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from lorakeet_core.wire import Output
from lorakeet_router.dispatcher import Job
from lorakeet_router.openai_api.exchange import Exchange
from lorakeet_router.openai_api.replies import Json, ReplyShape
from lorakeet_router.openai_api.requests import ChatBody, CompletionBody
from lorakeet_router.tenants.record import RequestRecord
from lorakeet_router.text.detokenizer import CONTEXT_TOKENS, Detokenizer
from lorakeet_router.text.stop_strings import StopStrings
from lorakeet_router.text.tokenizer import Tokenizer


class Answer:
    """It keeps no hold on the body, which may be large."""

    def __init__(
        self,
        body: ChatBody | CompletionBody,
        job: Job,
        tokenizer: Tokenizer,
        exchange: Exchange,
        record: RequestRecord,
    ) -> None:
        self._job, self._exchange, self._record = job, exchange, record
        self._is_streamed, self._ends_with_usage = body.stream, body.stream_options.include_usage
        self._shape = ReplyShape(record.id, body.model, is_chat=isinstance(body, ChatBody))
        context = () if self._shape.is_chat else job.prompt.last_tokens(CONTEXT_TOKENS)
        self._detokenizer = Detokenizer(tokenizer, context)
        self._stops = StopStrings(body.stop)

    async def give(
        self, outputs: AsyncGenerator[Output, None], on_tokens: Callable[[int], None]
    ) -> Json | None:
        """Streams it, or returns it whole."""
        exchange, record, shape = self._exchange, self._record, self._shape
        if self._is_streamed:
            exchange.keep_alive(self._name_the_source)
        texts: list[str] = []
        finish: str | None = None
        async with aclosing(outputs):
            async for output in outputs:
                if first := record.first_token_seconds is None:
                    record.note_first_token(output)
                    self._name_the_source()
                on_tokens(len(output.tokens))
                text = self._text(output)
                finish = "stop" if self._stops.stopped else output.finish
                if not self._is_streamed:
                    texts.append(text)
                elif text or finish or first:
                    await exchange.send_event(shape.chunk(text, finish, first=first))
                if self._stops.stopped:
                    break
        if not self._is_streamed:
            return shape.whole("".join(texts), finish, record.usage)
        if self._ends_with_usage:
            await exchange.send_event(shape.usage_chunk(record.usage))
        return None

    def _name_the_source(self) -> None:
        """As late as can be, since another agent may take over."""
        job, headers = self._job, self._exchange.headers
        revision = job.target.revision
        headers["x-lorakeet-agent"] = job.agent
        headers["x-lorakeet-revision"] = revision.digest if revision else job.model_identity

    def _text(self, output: Output) -> str:
        detokenizer, stops, text = self._detokenizer, self._stops, ""
        for token in output.tokens:
            self._record.usage.completion_tokens += 1
            if token not in self._job.sampling.stop_tokens:
                text += stops.add(detokenizer.add(token))
            if stops.stopped:
                return text
        return text + stops.add(detokenizer.finish()) + stops.finish() if output.finish else text
