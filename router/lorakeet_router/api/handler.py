"""Handles the routes that take a body in plain ASGI, since every token passes through."""

import asyncio
import logging
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.types import Receive, Scope, Send

from lorakeet_core.errors import ModelNotFound, RequestError, Unavailable, UnknownRevision
from lorakeet_core.types import Json
from lorakeet_router.api.bodies.limits import BodyParser
from lorakeet_router.api.bodies.request import GenerationBody, TokensBody
from lorakeet_router.api.convert import jobs_for
from lorakeet_router.api.encoding.encoder import ReplyContext
from lorakeet_router.api.reply import Reply
from lorakeet_router.api.routes import ROUTES, error_body_at
from lorakeet_router.fleet.directory import SIDE_HEADER, Target, as_shown_to, parse_side
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.http.exchange import ClientGone, Exchange
from lorakeet_router.inference.dispatcher import Dispatcher
from lorakeet_router.inference.models import Models
from lorakeet_router.inference.prompts import PromptEncoder
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.inference.waiting_room import WaitingRoom
from lorakeet_router.telemetry.logs import log_fields
from lorakeet_router.telemetry.observer import RequestObserver
from lorakeet_router.tenants.auth import Caller, identify
from lorakeet_router.tenants.limits import Limiter
from lorakeet_router.text.prompt_cache import PromptCache

MAX_CLIENT_ID_BYTES = 256
TICK_SECONDS = 1.0
_SHUTTING_DOWN = "Lorakeet is shutting down"

log = logging.getLogger(__name__)


@dataclass(eq=False)
class GenerationHandler:
    """The ASGI app that takes a request from its first byte to its last."""

    fleet: Fleet
    models: Models
    prompts: PromptCache
    dispatcher: Dispatcher
    limiter: Limiter
    observer: RequestObserver
    _bodies: BodyParser = field(default_factory=BodyParser)
    _waiting: WaitingRoom = field(default_factory=WaitingRoom)
    _exchanges: set[Exchange] = field(default_factory=set)
    _is_running: bool = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        record = RequestRecord(f"{random.getrandbits(128):032x}", scope["path"])
        route = ROUTES[record.route]
        if client_id := exchange.request_headers.get(b"x-request-id"):
            record.note_client_id(client_id[:MAX_CLIENT_ID_BYTES].decode(errors="replace"))
        # In metrics and logs, /tokenize would look like a reply of no tokens.
        is_observed = route.generates
        if is_observed:
            self.observer.begin(record, exchange.request_headers)
        exchange.headers = dict.fromkeys(route.id_headers, record.id)
        self._exchanges.add(exchange)
        is_complete = False
        try:
            with exchange.interruptible():
                rest = await self._serve(exchange, record)
            await (
                exchange.end_events(rest) if isinstance(rest, bytes) else exchange.send_json(rest)
            )
            is_complete = True
        except ClientGone:
            pass
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("request %s failed", record.id, extra=log_fields(record))
                error = RequestError(f"an internal error; the log has it as request {record.id}")
            await _send_error(error, exchange, record)
        finally:
            self._exchanges.remove(exchange)
            record.note_end(is_complete=is_complete)
            if is_observed:
                self.observer.end(record)

    async def _serve(self, exchange: Exchange, record: RequestRecord) -> Json | bytes:
        """Serve a request within its tenant's limits. Return the reply, or its stream's end."""
        if not self._is_running:
            raise Unavailable(_SHUTTING_DOWN)
        access = self.fleet.directory.catalog.access
        caller = identify(access, exchange.request_headers)
        record.note_caller(caller)

        def charge(tokens: int) -> None:
            self.limiter.spend_tokens(caller, tokens, time.monotonic())

        self.limiter.enter(caller, record.started)
        try:
            try:
                reply = await self._prepare(caller, exchange, record)
            finally:
                self._bodies.release(caller.tenant, exchange.body_bytes)
            if not isinstance(reply, Reply):
                return reply
            self.limiter.require_tokens(caller, time.monotonic())
            record.note_tokens(prompt=reply.prompt_tokens)
            charge(record.usage.prompt_tokens)
            return await reply.generate(charge)
        except RequestError:
            if record.first_token_seconds is None:  # A prompt that got no token is refunded.
                charge(-record.usage.prompt_tokens)
                record.note_tokens(prompt=-record.usage.prompt_tokens)
            raise
        finally:
            self.limiter.leave(caller)

    async def _prepare(
        self, caller: Caller, exchange: Exchange, record: RequestRecord
    ) -> Reply | Json:
        """Read and tokenise the body. Return the reply to generate, or the answer to /tokenize."""
        data = await exchange.read_body(lambda size: self._bodies.hold(caller.tenant, size))
        body, target = await self._resolve(data, caller, exchange, record)
        deadline = time.monotonic() + caller.limits.max_wait
        if not self.fleet.pools[target.pool].open or self.fleet.directory.is_unplaced(target):
            del body  # It may take many times the memory of its text.
            # Meanwhile the adapter may be changed, suspended or deleted, so it is resolved again.
            with (
                self._waiting.seat(target.pool, caller.tenant, len(data)),
                suppress(UnknownRevision),
            ):
                await self.models.get(target, deadline)
            body, target = await self._resolve(data, caller, exchange, record)
        model = await self.models.get(target, deadline)
        prompts = PromptEncoder(model, caller.tenant, body.cache_salt, self.prompts)
        if isinstance(body, TokensBody):
            return await body.answer(prompts)
        assert isinstance(body, GenerationBody)
        request = body.request()
        jobs, form = await jobs_for(request, prompts, caller, record)
        context = ReplyContext(record, model.tokenizer, jobs[0].sampling, [j.prompt for j in jobs])
        encoder = body.encoder(context)
        return Reply(request, jobs, form, context, encoder, exchange, self.dispatcher)

    async def _resolve(
        self, data: bytes, caller: Caller, exchange: Exchange, record: RequestRecord
    ) -> tuple[GenerationBody | TokensBody, Target]:
        body = await self._bodies.parse(ROUTES[record.route].body, data, caller.tenant)
        side = parse_side(exchange.request_headers.get(SIDE_HEADER.encode()))
        directory = self.fleet.directory
        try:
            target = directory.resolve(body.model, caller, body.opening(), side)
        except RequestError as error:
            if not isinstance(error, ModelNotFound):
                record.note_refusing_adapter(directory.full_name(body.model, caller.tenant))
            raise
        record.note_target(target)
        if target.revision:
            exchange.headers[SIDE_HEADER] = target.side
        return body, target

    async def run(self) -> None:
        """Keep waiting streams alive. Once this is cancelled, every request ends with an error."""
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                self._tick()
        finally:
            self._is_running = False
            for exchange in self._exchanges:
                exchange.interrupt(Unavailable(_SHUTTING_DOWN))

    def _tick(self) -> None:
        # This is a separate function so that the loop variable does not keep a request alive.
        for exchange in self._exchanges:
            exchange.tick(TICK_SECONDS)


async def _send_error(error: RequestError, exchange: Exchange, record: RequestRecord) -> None:
    # This is a separate function to avoid a reference cycle through the error's traceback.
    shown = as_shown_to(record.caller, record.target, error)
    record.note_error(error, shown)
    await exchange.send_error(shown, error_body_at(record.route, shown))
