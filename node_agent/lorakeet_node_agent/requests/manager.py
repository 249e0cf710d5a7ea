"""Takes each request from the queue through the engine, and frees what it held exactly once."""

import asyncio
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from lorakeet_core.errors import (
    BadRequest,
    Overloaded,
    RequestError,
    Unavailable,
    UnknownRevision,
    error_from,
)
from lorakeet_core.protocol.block_keys import find_activation, pack_tokens, root_key, token_array
from lorakeet_core.protocol.generate import GenerateRequest, Output, Timings
from lorakeet_core.protocol.load import RequestProgress, total_load
from lorakeet_core.protocol.state_stream import Load
from lorakeet_core.runtime.tasks import spawn
from lorakeet_core.telemetry.tracing import trace_id_of
from lorakeet_node_agent.adapters.pool import AdapterPool
from lorakeet_node_agent.admission.ticket import Ticket
from lorakeet_node_agent.engines.base import Engine, EngineRequest
from lorakeet_node_agent.engines.device_time import DeviceTime
from lorakeet_node_agent.requests.backlog import PendingLoad
from lorakeet_node_agent.requests.grammar import GrammarManager, GrammarSession
from lorakeet_node_agent.requests.validation import check_request, check_tokens
from lorakeet_node_agent.stats import EngineTimings, seconds_by_wait

MAX_WAITING = 1024
# Observers hear of a reply's tokens, and routers of its device time, at most this many tokens late.
OBSERVED_TOKENS = 32

log = logging.getLogger(__name__)


@dataclass(eq=False)
class ActiveRequest:
    id: str
    request: GenerateRequest
    ticket: Ticket
    send: Callable[[Output], None] = field(default=lambda _: None)
    """The caller sets this as soon as `submit` returns. It gets every output, up to a last one."""
    timings: Timings | None = None
    cached_tokens: int = 0
    submitted_at: float | None = None
    first_token_at: float | None = None
    ended_at: float = math.inf
    last: Output = field(default_factory=Output)
    """This output says how the request ended, once it has."""
    grammar: GrammarSession | None = None
    fault: RequestError | None = None
    """This is why the agent aborted the request itself, if it did."""
    expected: EngineRequest | None = None
    """This is what the engine has last been told to expect."""
    reply: list[int] = field(default_factory=list)
    observed: int = 0
    """Observers have heard of this many of the reply's tokens."""
    report_at: int = 0
    """The next report is due when the reply has this many tokens."""
    device_time: DeviceTime = field(default_factory=DeviceTime)
    in_engine: bool = False
    left_engine: asyncio.Event = field(default_factory=asyncio.Event)
    is_pausing: bool = False
    is_cancelled: bool = False
    is_resumed: bool = False
    """Whether the engine's prompt ends with the first part of the reply."""

    @property
    def has_ended(self) -> bool:
        return self.ended_at < math.inf

    @property
    def outcome(self) -> str:
        if self.last.failure:
            return self.last.failure.code
        return "aborted" if self.last.finish == "abort" else "ok"


class Observer(Protocol):
    def note_tokens(self, active: ActiveRequest, output: Output) -> None: ...

    def note_end(self, active: ActiveRequest) -> None:
        """This is called once for every request, even one that was refused at once."""


@dataclass(eq=False)
class RequestManager:
    engine: Engine
    pool: AdapterPool
    grammars: GrammarManager
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.observers: list[Observer] = []
        self._active: dict[str, tuple[ActiveRequest, asyncio.Task[None]]] = {}
        self._backlog = PendingLoad()
        self._started: set[ActiveRequest] = set()
        """These requests have reached the engine, though they may be paused now."""
        # Ids are our own, since a router's retry may arrive while its first try is being aborted.
        self._ids = map(str, itertools.count())

    def __len__(self) -> int:
        return len(self._active)

    @property
    def running(self) -> int:
        return sum(active.in_engine or active.has_ended for active in self._started)

    @property
    def waiting(self) -> int:
        return len(self._active) - self.running

    def unfinished(self) -> list[GenerateRequest]:
        return [active.request for active, _ in self._active.values()]

    def load_by_router(self) -> dict[str, Load]:
        started = defaultdict(list)
        for active in self._started:
            started[active.request.router].append(active.ticket.progress)
        queued = self._backlog.by_router
        return queued | {
            router: total_load(own, [queued.get(router, Load())]) for router, own in started.items()
        }

    def submit(self, request: GenerateRequest) -> ActiveRequest:
        arrived = time.monotonic()
        if packed := request.packed_prompt:
            request = replace(request, prompt=token_array(packed), packed_prompt=b"")
        # A prompt that is to be scored runs whole, whatever is cached.
        hits = request.expected_hit_tokens if request.sampling.prompt_logprobs is None else 0
        progress = RequestProgress(len(request.prompt) - hits, request.sampling)
        root = root_key(
            request.model_identity, request.revision, request.tenant, request.salt, request.purge
        )
        ticket = Ticket(
            request.revision,
            arrived,
            progress,
            request.tenant,
            request.prompt,
            root,
            is_resumable=self.engine.can_resume(request.sampling),
            on_pause=lambda: self._pause(active),
            priority=request.priority,
        )
        active: ActiveRequest = ActiveRequest(next(self._ids), request, ticket)
        ticket.timeline.switch_to("queue", arrived)
        try:
            check_request(request, self.engine.info)
            if len(self._active) >= MAX_WAITING:
                self._require_room(active)
        except RequestError as error:
            _end(active, Output(failure=error.failure))
            self._report_end(active)
            raise
        task = spawn(self._run(active))
        task.add_done_callback(lambda _: self._forget(active, task))
        self._active[active.id] = active, task
        self._backlog.add(request, progress)
        self.on_change()
        return active

    def cancel(self, active: ActiveRequest) -> None:
        """Abort the request, unless it has ended."""
        if active.id not in self._active or active.has_ended:
            return
        active.is_cancelled = True
        if active.in_engine:
            # The slot stays leased until the engine lets go. Loading another adapter into it
            # during a step would leave wrong KV in the cache, under this request's keys.
            self.engine.abort(active.id)
        else:
            self._active[active.id][1].cancel()

    def deliver(self, outputs: Iterable[tuple[str, Output]]) -> None:
        for request_id, output in outputs:
            if request_id not in self._active:
                continue  # This happens only while the agent shuts down.
            active, _ = self._active[request_id]
            if is_last := output.is_last:
                active.in_engine = False
                active.left_engine.set()
            # Tokens that the engine made after a pause are dropped, and are made again later.
            if not active.is_pausing or output.failure:
                self._forward(active, output, is_last)
            elif is_last and active.is_cancelled:
                self._forward(active, Output(finish="abort"), is_last)

    def _require_room(self, new: ActiveRequest) -> None:
        """If the queue is full and the tenant has its share, refuse its least urgent request."""
        waiting = self._backlog.by_tenant
        own = waiting[new.request.tenant]
        if waiting.total() < MAX_WAITING or own * len(waiting) < MAX_WAITING:
            return
        error = Overloaded(f"{MAX_WAITING} requests are already waiting on this agent")
        if not self._backlog.has_less_urgent(new.request):
            raise error
        queued = (each for each, _ in self._active.values() if each not in self._started)
        outranked = (e for e in queued if new.ticket.outranks(e.ticket) and not e.is_cancelled)
        last = max(outranked, key=lambda e: (e.ticket.priority, e.ticket.arrived), default=None)
        if last is None:
            raise error
        self._fail(last, error)

    def _forward(self, active: ActiveRequest, output: Output, is_last: bool) -> None:
        if active.is_resumed:
            output = replace(output, cached_tokens=active.cached_tokens, timings=None)
        if output.tokens:
            active.cached_tokens = output.cached_tokens
            active.reply += output.tokens
            generated = len(active.reply)
            active.ticket.progress.generated = generated
            if active.timings is None:
                active.timings = _time_first_token(active, output)
                output = replace(output, timings=active.timings)
            if generated >= active.report_at:
                # A router that cuts a reply short gets no last output, so early reports are closer.
                active.report_at = min(4 * generated, generated + OBSERVED_TOKENS)
                output.device_seconds = active.device_time.seconds
                self._report_tokens(active, None if active.observed else active.timings)
        if is_last:
            output.device_seconds = active.device_time.seconds
            _end(active, Output(failure=active.fault.failure) if active.fault else output)
        else:
            if active.grammar:
                active.grammar.follow(output.tokens)
            active.send(output)

    async def _run(self, active: ActiveRequest) -> None:
        try:
            begin = partial(self._begin, active)
            async with self.pool.lease(active.ticket, active.request.max_wait, begin) as slot:
                if slot is not None:
                    check_tokens(active.request, self.pool.vocab_size_by_slot[slot])
                await self._generate(active, slot)
                while not active.has_ended:
                    self.pool.release_paused(active.ticket)
                    await self._prepare(active)
                    await self._generate(active, await self.pool.resume(active.ticket))
        except RequestError as error:
            _end(active, Output(failure=error.failure))
        finally:
            self._withdraw(active)

    async def _begin(self, active: ActiveRequest, invocation: tuple[int, ...]) -> None:
        """Find where an activated adapter comes on, if it does, and prepare the request."""
        request = active.request
        ticket = active.ticket
        if request.revision and invocation:
            # An invocation in a reply that was moved here turns nothing on.
            prompt = pack_tokens(request.prompt[: len(request.prompt) - request.reply_tokens])
            ticket.root_key = root_key(
                request.model_identity, None, request.tenant, request.salt, request.purge
            )
            ticket.activation = find_activation(request.revision, invocation, prompt)
            if ticket.activation is None:
                ticket.revision = None
            check_tokens(request, self.engine.info.vocab_size)
        await self._prepare(active)

    async def _prepare(self, active: ActiveRequest) -> None:
        """Tell the engine to expect the rest of the request, and get its grammar's first mask."""
        request = active.request
        prompt = request.prompt
        sampling = request.sampling
        if active.reply:
            active.is_resumed = True
            prompt = token_array(prompt) + token_array(active.reply)
            sampling = sampling.after(len(active.reply))
        ticket = active.ticket
        active.expected = EngineRequest(
            active.id,
            prompt,
            sampling,
            ticket.root_key,
            revision=ticket.revision,
            tenant=request.tenant,
            activation=ticket.activation,
            device_time=active.device_time,
            purge=request.purge,
            priority=request.priority,
        )
        active.left_engine.clear()
        self.engine.expect(active.expected)
        if not (sampling.logits_params and sampling.logits_params.grammar):
            return
        on_fault = partial(self._fail, active)
        active.grammar = self.grammars.new(active.request, self.engine.wake, on_fault, active.reply)
        if self.engine.info.takes_masks:
            await active.grammar.begin()
            active.expected = replace(active.expected, masks=active.grammar.masks)
        else:
            sampling = await active.grammar.check_only(active.expected.sampling)
            active.expected = replace(active.expected, sampling=sampling)
            active.grammar = None

    async def _generate(self, active: ActiveRequest, slot: int | None) -> None:
        """Run the request in the engine until it ends or is paused."""
        assert active.expected
        if not active.is_pausing:
            if active not in self._started:
                self._started.add(active)
                self._backlog.remove(active.request, active.ticket.progress)
                active.submitted_at = time.monotonic()
            active.in_engine = True
            self.engine.submit(replace(active.expected, slot=slot))
            self.on_change()
            await active.left_engine.wait()
        if not active.has_ended:
            self._withdraw(active)
            active.is_pausing = False
            self.on_change()

    def _pause(self, active: ActiveRequest) -> None:
        active.is_pausing = True
        if active.in_engine:
            self.engine.abort(active.id)

    def _withdraw(self, active: ActiveRequest) -> None:
        """Close the request's grammar, and tell the engine to stop expecting the request."""
        if active.grammar:
            active.grammar.close()
            active.grammar = None
        if active.expected and not active.left_engine.is_set():
            self.engine.abort(active.id)

    def _fail(self, active: ActiveRequest, error: RequestError) -> None:
        active.fault = error
        self.cancel(active)

    def _forget(self, active: ActiveRequest, task: asyncio.Task[None]) -> None:
        del self._active[active.id]
        if active in self._started:
            self._started.remove(active)
        else:
            self._backlog.remove(active.request, active.ticket.progress)
        if not active.has_ended:
            # However it ended, nobody may be left waiting for more.
            error = active.fault or Unavailable("the agent dropped it")
            _end(active, Output(failure=error.failure))
            if task.cancelled() and not active.fault:
                active.last = Output(finish="abort")
        self.on_change()
        self._report_end(active)

    def _report_tokens(self, active: ActiveRequest, timings: Timings | None = None) -> None:
        output = Output(tuple(active.reply[active.observed :]), timings=timings)
        active.observed = len(active.reply)
        for observer in self.observers:
            observer.note_tokens(active, output)

    def _report_end(self, active: ActiveRequest) -> None:
        if active.observed < len(active.reply):
            self._report_tokens(active)
        request = active.request
        failure = active.last.failure
        ids = {"request_id": request.id, "trace_id": trace_id_of(request.traceparent)}
        if failure is None:
            log.debug("a request has ended: %s", active.outcome, extra=ids)
        else:
            is_routine = isinstance(error_from(failure), BadRequest | Overloaded | UnknownRevision)
            level = logging.INFO if is_routine else logging.WARNING
            log.log(level, "a request failed: %s: %s", failure.code, failure.message, extra=ids)
        for observer in self.observers:
            observer.note_end(active)


def _end(active: ActiveRequest, last: Output) -> None:
    active.last = last
    active.ended_at = time.monotonic()
    active.send(last)


def _time_first_token(active: ActiveRequest, output: Output) -> Timings:
    ticket = active.ticket
    now = time.monotonic()
    hit_tokens = {}
    if isinstance(output.timings, EngineTimings):
        ticket.timeline.end_with(output.timings.spans, now)
        hit_tokens = output.timings.hit_tokens
    seconds = seconds_by_wait(ticket.timeline.until(now))
    active.first_token_at = now
    return Timings(**seconds, adapter_level=ticket.adapter_location, hit_tokens=hit_tokens)
