"""The two generation routes. They are plain ASGI, since every token passes through them."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence

from starlette.types import Receive, Scope, Send

from lorakeet_core.errors import RequestError, Unavailable
from lorakeet_router import sides
from lorakeet_router.dispatcher import Dispatcher, Job
from lorakeet_router.fleet import Fleet
from lorakeet_router.models import Models
from lorakeet_router.openai_api.answer import Answer
from lorakeet_router.openai_api.bodies import Bodies
from lorakeet_router.openai_api.exchange import ClientGone, Exchange
from lorakeet_router.openai_api.prompts import sampling_for, tokenize
from lorakeet_router.openai_api.replies import Json
from lorakeet_router.openai_api.requests import ChatBody, CompletionBody
from lorakeet_router.request_logs import log_fields
from lorakeet_router.tenants.callers import Caller, identify
from lorakeet_router.tenants.directory import as_shown_to
from lorakeet_router.tenants.limits import Limiter
from lorakeet_router.tenants.record import RequestRecord
from lorakeet_router.text.prompt_cache import PromptCache

BODIES: dict[str, type[ChatBody] | type[CompletionBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}
TICK_SECONDS = 1.0

log = logging.getLogger(__name__)


class Generation:
    def __init__(
        self,
        fleet: Fleet,
        models: Models,
        prompts: PromptCache,
        dispatcher: Dispatcher,
        limiter: Limiter,
        greeters: Sequence[Callable[[RequestRecord, Mapping[bytes, bytes]], None]],
        observers: Sequence[Callable[[RequestRecord], None]],
    ) -> None:
        """Greeters hear of each request as it comes, with its headers, and observers as it ends."""
        self._fleet, self._models, self._prompts = fleet, models, prompts
        self._dispatcher, self._limiter, self._observers = dispatcher, limiter, observers
        self._greeters, self._bodies = greeters, Bodies()
        self._exchanges: set[Exchange] = set()
        self._is_running = True

    async def run(self) -> None:
        """Keeps waiting streams alive. Once cancelled, every request ends with an error."""
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                for exchange in self._exchanges:
                    exchange.note_time(TICK_SECONDS)
        finally:
            self._is_running = False
            for exchange in self._exchanges:
                exchange.interrupt(_shutting_down())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        record = RequestRecord(f"{random.getrandbits(128):032x}", scope["path"])
        for greet in self._greeters:
            greet(record, exchange.request_headers)
        exchange.headers["x-request-id"] = record.id
        self._exchanges.add(exchange)
        try:
            with exchange.interruptible():
                whole = await self._serve(BODIES[scope["path"]], exchange, record)
            await (exchange.end_events() if whole is None else exchange.send_json(whole))
            record.outcome = "ok"
        except ClientGone:
            pass
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("request %s failed", record.id, extra=log_fields(record))
                error = RequestError(f"an internal error; the log has it as request {record.id}")
            record.note_error(error)
            if record.caller:
                error = as_shown_to(record.caller, record.target, error)
                record.outcome = error.code
            await exchange.send_error(error)
        finally:
            self._exchanges.remove(exchange)
            record.ended = time.monotonic()
            for observe in self._observers:
                observe(record)

    async def _serve(
        self, kind: type[ChatBody] | type[CompletionBody], exchange: Exchange, record: RequestRecord
    ) -> Json | None:
        """Streams the reply, or returns it whole."""
        if not self._is_running:
            raise _shutting_down()
        access, limiter = self._fleet.directory.catalog.access, self._limiter
        caller = record.caller = identify(access, exchange.request_headers.get(b"authorization"))
        limiter.enter(caller, record.started)
        try:
            try:
                job, answer = await self._prepare(kind, caller, exchange, record)
            finally:
                self._bodies.release(caller.tenant, exchange.body_bytes)
            limiter.require_tokens(caller, time.monotonic())
            limiter.spend_tokens(caller, len(job.prompt), time.monotonic())
            record.usage.prompt_tokens = len(job.prompt)
            return await answer.give(
                self._dispatcher.run(job),
                lambda tokens: limiter.spend_tokens(caller, tokens, time.monotonic()),
            )
        except RequestError:
            if record.first_token_seconds is None:
                limiter.spend_tokens(caller, -record.usage.prompt_tokens, time.monotonic())
                record.usage.prompt_tokens = 0
            raise
        finally:
            limiter.leave(caller)

    async def _prepare(
        self,
        kind: type[ChatBody] | type[CompletionBody],
        caller: Caller,
        exchange: Exchange,
        record: RequestRecord,
    ) -> tuple[Job, Answer]:
        tenant = caller.tenant
        data = await exchange.read_body(lambda size: self._bodies.hold(tenant, size))
        body: ChatBody | CompletionBody = await self._bodies.parse(kind, data, tenant)
        side = sides.parse_side(exchange.request_headers.get(sides.HEADER.encode()))
        target = self._fleet.directory.resolve(body.model, caller, body.opening(), side)
        record.target = target
        if target.revision:
            exchange.headers[sides.HEADER] = target.side
        model = await self._models.get(target)
        prompt = await tokenize(body, model, target, tenant, self._prompts)
        sampling = sampling_for(body, len(prompt), model)
        job = Job(record, target, caller, body.cache_salt, model.base, prompt, sampling)
        return job, Answer(body, job, model.tokenizer, exchange, record)


def _shutting_down() -> Unavailable:
    return Unavailable("Lorakeet is shutting down")
