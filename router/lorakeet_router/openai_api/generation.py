"""The two generation routes. They are plain ASGI, since every token passes through them."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.types import Receive, Scope, Send

from lorakeet_core.errors import RequestError
from lorakeet_core.names import DEFAULT_NAMESPACE
from lorakeet_router import sides
from lorakeet_router.dispatcher import Dispatcher, Job
from lorakeet_router.fleet import Fleet
from lorakeet_router.metrics import Metrics, RequestRecord
from lorakeet_router.models import Models
from lorakeet_router.openai_api.exchange import ClientGone, Exchange
from lorakeet_router.openai_api.prompts import sampling_for, tokenize
from lorakeet_router.openai_api.replies import Json, ReplyShape
from lorakeet_router.openai_api.requests import ChatBody, CompletionBody, parse_body
from lorakeet_router.text.detokenizer import Detokenizer
from lorakeet_router.text.stop_strings import StopStrings
from lorakeet_router.text.tokenizer import Tokenizer

BODIES: dict[str, type[ChatBody] | type[CompletionBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}

log = logging.getLogger(__name__)


class Generation:
    def __init__(
        self, fleet: Fleet, models: Models, dispatcher: Dispatcher, metrics: Metrics
    ) -> None:
        self._fleet, self._models = fleet, models
        self._dispatcher, self._metrics = dispatcher, metrics
        self._shutdown: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def shut_down(self) -> None:
        """End every request, now and from now on, with an error."""
        self._shutdown.set_result(None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, record = Exchange(scope, receive, send), RequestRecord(secrets.token_hex(16))
        exchange.headers["x-request-id"] = record.id
        try:
            body = parse_body(BODIES[scope["path"]], await exchange.read_body())
            answer = self._answer(body, exchange, record)
            whole = await exchange.while_connected(answer, self._shutdown)
            await (exchange.end_events() if whole is None else exchange.send_json(whole))
            record.outcome = "ok"
        except ClientGone:
            pass
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("request %s failed", record.id)
                error = RequestError(f"an internal error; the log has it as request {record.id}")
            record.outcome = error.code
            await exchange.send_error(error)
        finally:
            self._metrics.observe(record)

    async def _answer(
        self, body: ChatBody | CompletionBody, exchange: Exchange, record: RequestRecord
    ) -> Json | None:
        """Streams the reply, or returns it whole."""
        job, tokenizer = await self._prepare(body, exchange, record)
        shape = ReplyShape(record.id, body.model, is_chat=isinstance(body, ChatBody))
        detokenizer = Detokenizer(tokenizer, () if shape.is_chat else job.prompt)
        texts, finish = [], None
        async with aclosing(self._text(job, detokenizer, StopStrings(body.stop), record)) as pieces:
            async for text, finish in pieces:
                # Headers wait for the first token: until then, another agent may take over.
                first = "x-lorakeet-agent" not in exchange.headers
                if first:
                    revision = job.target.revision
                    exchange.headers["x-lorakeet-agent"] = job.agent
                    exchange.headers["x-lorakeet-revision"] = (
                        revision.digest if revision else job.model_identity
                    )
                if not body.stream:
                    texts.append(text)
                elif text or finish or first:
                    await exchange.send_event(shape.chunk(text, finish, first=first))
        if not body.stream:
            return shape.whole("".join(texts), finish, record.usage)
        if body.stream_options.include_usage:
            await exchange.send_event(shape.usage_chunk(record.usage))
        return None

    async def _prepare(
        self, body: ChatBody | CompletionBody, exchange: Exchange, record: RequestRecord
    ) -> tuple[Job, Tokenizer]:
        tenant = DEFAULT_NAMESPACE  # Without API keys, every caller is this tenant.
        side = sides.parse_side(exchange.request_header(sides.HEADER))
        target = record.target = self._fleet.resolve(body.model, tenant, body.opening(), side)
        if target.revision:
            exchange.headers[sides.HEADER] = target.side
        model = await self._models.get(target)
        prompt = await tokenize(body, model, target.owner)
        sampling = sampling_for(body, len(prompt), model)
        job = Job(record.id, target, tenant, body.cache_salt, model.base, prompt, sampling)
        return job, model.tokenizer

    async def _text(
        self, job: Job, detokenizer: Detokenizer, stops: StopStrings, record: RequestRecord
    ) -> AsyncGenerator[tuple[str, str | None], None]:
        """The text that each output adds. The last comes with the finish reason."""
        async with aclosing(self._dispatcher.run(job)) as outputs:
            async for output in outputs:
                record.note_output(len(job.prompt), output.cached_tokens)
                text = ""
                for token in output.tokens:
                    record.usage.completion_tokens += 1
                    if token not in job.sampling.stop_tokens:
                        text += stops.add(detokenizer.add(token))
                    if stops.stopped:
                        break
                if output.finish and not stops.stopped:
                    text += stops.add(detokenizer.finish()) + stops.finish()
                yield text, "stop" if stops.stopped else output.finish
                if stops.stopped:
                    return
