"""The generation routes and /tokenize, in plain ASGI, since every token passes through them."""
# MERGED `/tokenize`, in vLLM's shape.

import asyncio
import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence

from starlette.types import Receive, Send
from starlette.types import Scope as AsgiScope

from lorakeet_core.errors import ContextTooLong, RequestError, Unavailable
from lorakeet_core.protocol.block_keys import unpack_tokens
from lorakeet_core.types import Json
from lorakeet_router.api.body_limits import Bodies
from lorakeet_router.api.openai.answer import Answer
from lorakeet_router.api.openai.convert import (
    grammar_of,
    of_chat,
    offer_of,
    sampling_for,
    scope_of,
    tokenize,
)
from lorakeet_router.api.openai.requests import ChatBody, CompletionBody, TokenizeBody
from lorakeet_router.fleet import directory
from lorakeet_router.fleet.directory import Target, as_shown_to
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.http.exchange import ClientGone, Exchange
from lorakeet_router.inference.dispatcher import Dispatcher, InferenceJob
from lorakeet_router.inference.models import Models, ServedModel
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.telemetry.logs import log_fields
from lorakeet_router.tenants.auth import Caller, identify
from lorakeet_router.tenants.limits import Limiter
from lorakeet_router.text.prompt_cache import PromptCache
from lorakeet_router.text.tokenizer import Scope

# People ask in order to learn whether a text fits, so it may be longer than the context.
MAX_TOKENS = 2**18

AnyBody = ChatBody | CompletionBody | TokenizeBody
BODIES: dict[str, type[AnyBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/tokenize": TokenizeBody,
}
TICK_SECONDS = 1.0

log = logging.getLogger(__name__)


async def count_tokens(
    body: TokenizeBody, target: Target, model: ServedModel, scope: Scope
) -> Json:
    scope.limit = max(scope.limit, MAX_TOKENS)
    try:
        if body.prompt is None:
            prompt = await of_chat(body, model, target, scope)
        else:
            framed = body.add_special_tokens is not False
            prompt = await model.tokenizer.encode_text(body.prompt, scope, framed=framed)
    except ContextTooLong:
        raise ContextTooLong(f"the text has over {scope.limit} tokens") from None
    tokens = unpack_tokens(prompt.packed)
    vocabulary = model.tokenizer.vocabulary
    return {
        "count": len(tokens),
        "max_model_len": model.base.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(vocabulary.piece_of, tokens)) if body.return_token_strs else None,
    }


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
        self._fleet = fleet
        self._models = models
        self._prompts = prompts
        self._dispatcher = dispatcher
        self._limiter = limiter
        self._observers = observers
        self._greeters = greeters
        self._bodies = Bodies()
        self._exchanges: set[Exchange] = set()
        self._is_running = True

    async def run(self) -> None:
        """Keeps waiting streams alive. Once cancelled, every request ends with an error."""
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                self._tick()
        finally:
            self._is_running = False
            for exchange in self._exchanges:
                exchange.interrupt(_shutting_down())

    def _tick(self) -> None:
        """Not in `run`, where the loop's variable would keep its last request alive."""
        for exchange in self._exchanges:
            exchange.note_time(TICK_SECONDS)

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        record = RequestRecord(f"{random.getrandbits(128):032x}", scope["path"])
        kind = BODIES[scope["path"]]
        is_watched = kind is not TokenizeBody  # It would pass for a reply of no tokens.
        for greet in self._greeters if is_watched else ():
            greet(record, exchange.request_headers)
        exchange.headers["x-request-id"] = record.id
        self._exchanges.add(exchange)
        try:
            with exchange.interruptible():
                whole = await self._serve(kind, exchange, record)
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
            for observe in self._observers if is_watched else ():
                observe(record)

    async def _serve(
        self, kind: type[AnyBody], exchange: Exchange, record: RequestRecord
    ) -> Json | None:
        """Streams the reply, or returns it whole."""
        if not self._is_running:
            raise _shutting_down()
        access = self._fleet.directory.catalog.access
        limiter = self._limiter
        caller = record.caller = identify(access, exchange.request_headers.get(b"authorization"))
        limiter.enter(caller, record.started)
        try:
            try:
                answer = await self._prepare(kind, caller, exchange, record)
            finally:
                self._bodies.release(caller.tenant, exchange.body_bytes)
            if not isinstance(answer, Answer):
                return answer
            limiter.require_tokens(caller, time.monotonic())
            record.usage.prompt_tokens = answer.prompt_tokens
            limiter.spend_tokens(caller, record.usage.prompt_tokens, time.monotonic())
            return await answer.give(
                self._dispatcher,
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
        kind: type[AnyBody],
        caller: Caller,
        exchange: Exchange,
        record: RequestRecord,
    ) -> Answer | Json:
        tenant = caller.tenant
        data = await exchange.read_body(lambda size: self._bodies.hold(tenant, size))
        body: AnyBody = await self._bodies.parse(kind, data, tenant)
        side = directory.parse_side(exchange.request_headers.get(directory.HEADER.encode()))
        target = self._fleet.directory.resolve(body.model, caller, body.opening(), side)
        record.target = target
        if target.revision:
            exchange.headers[directory.HEADER] = target.side
        model = await self._models.get(target)
        scope = scope_of(model, target, tenant, body.cache_salt, self._prompts)
        if isinstance(body, TokenizeBody):
            return await count_tokens(body, target, model, scope)
        prompts = await tokenize(body, model, target, scope)
        offer = offer_of(body, model)
        grammar = grammar_of(body, offer, model, target)
        jobs = list[InferenceJob]()
        for prompt in prompts:
            sampling = sampling_for(body, len(prompt), model, grammar)
            jobs.append(
                InferenceJob(
                    record, target, caller, body.cache_salt, model.base, prompt, sampling, not jobs
                )
            )
        return Answer(body, jobs, model.tokenizer, offer, exchange)


def _shutting_down() -> Unavailable:
    return Unavailable("Lorakeet is shutting down")
