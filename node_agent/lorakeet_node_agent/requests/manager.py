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
from lorakeet_core.protocol.block_keys import root_key, unpack_tokens
from lorakeet_core.protocol.generate import GenerateRequest, Output, Timings
from lorakeet_core.protocol.load import Progress, total_load
from lorakeet_core.protocol.state_stream import Load
from lorakeet_core.runtime.tasks import spawn
from lorakeet_core.telemetry.tracing import trace_id_of
from lorakeet_node_agent.adapters.pool import AdapterPool
from lorakeet_node_agent.admission.ticket import Ticket
from lorakeet_node_agent.engines.base import Engine, EngineRequest
from lorakeet_node_agent.requests.backlog import PendingLoad
from lorakeet_node_agent.requests.grammar import Guide, Guides
from lorakeet_node_agent.requests.validation import check_request, check_tokens
from lorakeet_node_agent.stats import EngineTimings, seconds_by_wait

MAX_WAITING = 1024

log = logging.getLogger(__name__)


@dataclass(eq=False)
class ActiveRequest:
    id: str
    request: GenerateRequest
    ticket: Ticket
    outputs: asyncio.Queue[Output] = field(default_factory=asyncio.Queue)
    timings: Timings | None = None
    cached_tokens: int = 0
    submitted_at: float | None = None
    first_token_at: float | None = None
    ended_at: float = math.inf
    last: Output = field(default_factory=Output)
    """How it ended, once it has."""
    guide: Guide | None = None
    fault: RequestError | None = None
    """Why we aborted it ourselves."""
    reply: list[int] = field(default_factory=list)
    in_engine: bool = False
    left_engine: asyncio.Event = field(default_factory=asyncio.Event)
    is_pausing: bool = False
    is_cancelled: bool = False
    is_resumed: bool = False
    """The engine's prompt has the start of the reply at its end."""

    @property
    def has_ended(self) -> bool:
        return self.ended_at < math.inf

    @property
    def outcome(self) -> str:
        if self.last.failure:
            return self.last.failure.code
        return "aborted" if self.last.finish == "abort" else "ok"


class Observer(Protocol):
    def note_tokens(self, job: ActiveRequest, output: Output) -> None: ...

    def note_end(self, job: ActiveRequest) -> None:
        """Once for every request, even one that was refused at once."""


class RequestManager:
    def __init__(
        self, engine: Engine, pool: AdapterPool, guides: Guides, on_change: Callable[[], None]
    ) -> None:
        self.observers: list[Observer] = []
        self._engine = engine
        self._pool = pool
        self._on_change = on_change
        self._guides = guides
        self._jobs: dict[str, tuple[ActiveRequest, asyncio.Task[None]]] = {}
        self._backlog = PendingLoad()
        self._started: set[ActiveRequest] = set()
        """Those that have reached the engine, though they may be paused now."""
        # Our own ids, since a router's retry may arrive while its first try is being aborted.
        self._ids = map(str, itertools.count())

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def running(self) -> int:
        return sum(job.in_engine or job.has_ended for job in self._started)

    @property
    def waiting(self) -> int:
        return len(self._jobs) - self.running

    def load_by_router(self) -> dict[str, Load]:
        started = defaultdict(list)
        for job in self._started:
            started[job.request.router].append(job.ticket.progress)
        queued = self._backlog.by_router
        return queued | {
            router: total_load(own, [queued.get(router, Load())]) for router, own in started.items()
        }

    def submit(self, request: GenerateRequest) -> ActiveRequest:
        arrived = time.monotonic()
        if request.packed_prompt:
            request = replace(
                request, prompt=unpack_tokens(request.packed_prompt), packed_prompt=b""
            )
        progress = Progress(len(request.prompt) - request.expected_hit_tokens, request.sampling)
        root = root_key(request.model_identity, request.revision, request.tenant, request.salt)
        is_resumable = self._engine.can_resume(request.sampling)
        ticket = Ticket(
            request.revision, arrived, progress, request.tenant, request.prompt, root, is_resumable
        )
        ticket.timeline.turn_to("queue", arrived)
        job = ActiveRequest(next(self._ids), request, ticket)
        try:
            check_request(request, self._engine.info)
            if len(self._jobs) >= MAX_WAITING:
                self._require_room(request.tenant)
        except RequestError as error:
            _end(job, Output(failure=error.failure))
            self._report_end(job)
            raise
        ticket.on_pause = partial(self._pause, job)
        task = spawn(self._run(job))
        task.add_done_callback(lambda _: self._forget(job, task))
        self._jobs[job.id] = job, task
        self._backlog.add(request, progress)
        self._on_change()
        return job

    def cancel(self, job: ActiveRequest) -> None:
        """Harmless if the job has ended."""
        if job.id not in self._jobs or job.has_ended:
            return
        job.is_cancelled = True
        if job.in_engine:
            # The slot stays leased until the engine lets go. Loading another adapter into it
            # during a step would leave wrong KV in the cache, under this request's keys.
            self._engine.abort(job.id)
        else:
            self._jobs[job.id][1].cancel()

    def deliver(self, outputs: Iterable[tuple[str, Output]]) -> None:
        for job_id, output in outputs:
            if job_id not in self._jobs:
                continue  # Only while the agent shuts down.
            job, _ = self._jobs[job_id]
            if output.is_last:
                job.in_engine = False
                job.left_engine.set()
            # Tokens that the engine made after a pause are dropped, and are made again later.
            if not job.is_pausing or output.failure:
                self._pass_on(job, output)
            elif output.is_last and job.is_cancelled:
                self._pass_on(job, Output(finish="abort"))

    def send_heartbeats(self) -> None:
        for job, _ in self._jobs.values():
            if job.outputs.empty():
                job.outputs.put_nowait(Output())

    def _require_room(self, tenant: str) -> None:
        """A full queue still takes a tenant that has less than its share of it."""
        waiting = self._backlog.by_tenant
        if waiting.total() >= MAX_WAITING and waiting[tenant] * len(waiting) >= MAX_WAITING:
            raise Overloaded(f"{MAX_WAITING} requests are already waiting on this agent")

    def _pass_on(self, job: ActiveRequest, output: Output) -> None:
        if job.is_resumed:
            output = replace(output, cached_tokens=job.cached_tokens, timings=None)
        if output.tokens:
            if job.timings is None:
                output = replace(output, timings=_time_first_token(job, output))
            job.cached_tokens = output.cached_tokens
            job.reply += output.tokens
            job.ticket.progress.generated += len(output.tokens)
            for observer in self.observers:
                observer.note_tokens(job, output)
        if output.is_last:
            _end(job, Output(failure=job.fault.failure) if job.fault else output)
        else:
            if job.guide:
                job.guide.follow(output.tokens)
            job.outputs.put_nowait(output)

    async def _run(self, job: ActiveRequest) -> None:
        try:
            work = await self._prepare(job)
            async with self._pool.lease(job.ticket, job.request.max_wait) as slot:
                if slot is not None:
                    check_tokens(job.request, self._pool.vocab_sizes[slot])
                await self._generate(job, replace(work, slot=slot))
                while not job.has_ended:
                    self._pool.step_aside(job.ticket)
                    work = await self._prepare(job)
                    slot = await self._pool.resume(job.ticket)
                    await self._generate(job, replace(work, slot=slot))
        except RequestError as error:
            _end(job, Output(failure=error.failure))
        finally:
            self._withdraw(job)

    async def _prepare(self, job: ActiveRequest) -> EngineRequest:
        """What is left of the request, with the first mask of its grammar."""
        request = job.request
        if job.reply:
            job.is_resumed = True
            rest = request.sampling.after(len(job.reply))
            request = replace(request, prompt=request.prompt + job.reply, sampling=rest)
        work = EngineRequest(
            job.id,
            request.prompt,
            request.sampling,
            job.ticket.root_key,
            None,
            request.revision,
            request.tenant,
        )
        job.left_engine.clear()
        self._engine.expect(work)
        if not (request.sampling.logits_params and request.sampling.logits_params.grammar):
            return work
        job.guide = self._guides.new(request, self._engine.wake, partial(self._fail, job))
        if self._engine.info.takes_masks:
            await job.guide.begin()
            return replace(work, masks=job.guide.masks)
        await job.guide.check_only()
        job.guide = None
        return work

    async def _generate(self, job: ActiveRequest, work: EngineRequest) -> None:
        """Until it has ended, or has been paused."""
        if not job.is_pausing:
            if job not in self._started:
                self._started.add(job)
                self._backlog.remove(job.request, job.ticket.progress)
                job.submitted_at = time.monotonic()
            job.in_engine = True
            self._engine.submit(work)
            self._on_change()
            await job.left_engine.wait()
        if not job.has_ended:
            self._withdraw(job)
            job.is_pausing = False
            self._on_change()

    def _pause(self, job: ActiveRequest) -> None:
        job.is_pausing = True
        if job.in_engine:
            self._engine.abort(job.id)

    def _withdraw(self, job: ActiveRequest) -> None:
        """The engine may be expecting it, and a worker following its grammar."""
        if job.guide:
            job.guide.close()
            job.guide = None
        if not job.left_engine.is_set():
            self._engine.abort(job.id)

    def _fail(self, job: ActiveRequest, error: RequestError) -> None:
        job.fault = error
        self.cancel(job)

    def _forget(self, job: ActiveRequest, task: asyncio.Task[None]) -> None:
        del self._jobs[job.id]
        if job in self._started:
            self._started.remove(job)
        else:
            self._backlog.remove(job.request, job.ticket.progress)
        if not job.has_ended:
            # However it ended, nobody may be left waiting for more.
            _end(job, Output(failure=(job.fault or Unavailable("the agent dropped it")).failure))
            if task.cancelled() and not job.fault:
                job.last = Output(finish="abort")
        self._on_change()
        self._report_end(job)

    def _report_end(self, job: ActiveRequest) -> None:
        request = job.request
        failure = job.last.failure
        ids = {"request_id": request.id, "trace_id": trace_id_of(request.traceparent)}
        if failure is None:
            log.debug("a request has ended: %s", job.outcome, extra=ids)
        else:
            is_routine = isinstance(error_from(failure), BadRequest | Overloaded | UnknownRevision)
            level = logging.INFO if is_routine else logging.WARNING
            log.log(level, "a request failed: %s: %s", failure.code, failure.message, extra=ids)
        for observer in self.observers:
            observer.note_end(job)


def _end(job: ActiveRequest, last: Output) -> None:
    job.last = last
    job.ended_at = time.monotonic()
    job.outputs.put_nowait(last)


def _time_first_token(job: ActiveRequest, output: Output) -> Timings:
    timeline = job.ticket.timeline
    now = time.monotonic()
    hit_tokens = {}
    if isinstance(output.timings, EngineTimings):
        timeline.end_with(output.timings.stretches, now)
        hit_tokens = output.timings.hit_tokens
    seconds = seconds_by_wait(timeline.until(now))
    job.first_token_at = now
    job.timings = Timings(**seconds, adapter_level=job.ticket.adapter_level, hit_tokens=hit_tokens)
    return job.timings
