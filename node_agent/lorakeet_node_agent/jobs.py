"""Takes each request from the queue through the engine, and frees what it held exactly once."""

import asyncio
import itertools
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from lorakeet_core.block_keys import root_key, unpack_tokens
from lorakeet_core.errors import (
    BadRequest,
    Overloaded,
    RequestError,
    Unavailable,
    UnknownRevision,
    error_from,
)
from lorakeet_core.load import Progress, total_load
from lorakeet_core.tasks import spawn
from lorakeet_core.tracing import trace_id_of
from lorakeet_core.wire import GenerateRequest, Load, Output, Timings
from lorakeet_node_agent.engine.interface import Engine, EngineRequest
from lorakeet_node_agent.grammar.guides import Guide, Guides
from lorakeet_node_agent.pool.adapter_pool import AdapterPool
from lorakeet_node_agent.pool.fair_order import Ticket
from lorakeet_node_agent.request_checks import check_request, check_tokens
from lorakeet_node_agent.timeline import EngineTimings, seconds_by_wait

MAX_WAITING = 1024

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    id: str
    request: GenerateRequest
    ticket: Ticket
    outputs: asyncio.Queue[Output] = field(default_factory=asyncio.Queue)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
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

    @property
    def in_engine(self) -> bool:
        return self.submitted_at is not None

    @property
    def outcome(self) -> str:
        if self.last.failure:
            return self.last.failure.code
        return "aborted" if self.last.finish == "abort" else "ok"


class Observer(Protocol):
    def note_tokens(self, job: Job, output: Output) -> None: ...

    def note_end(self, job: Job) -> None:
        """Once for every request, even one that was refused at once."""


class Jobs:
    def __init__(
        self, engine: Engine, pool: AdapterPool, guides: Guides, on_change: Callable[[], None]
    ) -> None:
        self.observers: list[Observer] = []
        self._engine, self._pool, self._on_change = engine, pool, on_change
        self._guides = guides
        self._jobs: dict[str, tuple[Job, asyncio.Task[None]]] = {}
        # Our own ids, since a router's retry may arrive while its first try is being aborted.
        self._ids = map(str, itertools.count())

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def running(self) -> int:
        return sum(job.in_engine for job, _ in self._jobs.values())

    @property
    def waiting(self) -> int:
        return len(self._jobs) - self.running

    def load_by_router(self) -> dict[str, Load]:
        shares = defaultdict(list)
        for job, _ in self._jobs.values():
            shares[job.request.router].append(job.ticket.progress)
        return {router: total_load(share) for router, share in shares.items()}

    def submit(self, request: GenerateRequest) -> Job:
        arrived = time.monotonic()
        if request.packed_prompt:
            request = replace(
                request, prompt=unpack_tokens(request.packed_prompt), packed_prompt=b""
            )
        progress = Progress(len(request.prompt) - request.expected_hit_tokens, request.sampling)
        ticket = Ticket(request.revision, arrived, progress, request.tenant)
        ticket.timeline.turn_to("queue", arrived)
        job = Job(next(self._ids), request, ticket)
        try:
            check_request(request, self._engine.info)
            if len(self._jobs) >= MAX_WAITING:
                self._require_room(request.tenant)
        except RequestError as error:
            _end(job, Output(failure=error.failure))
            self._report_end(job)
            raise
        task = spawn(self._run(job))
        task.add_done_callback(lambda _: self._forget(job, task))
        self._jobs[job.id] = job, task
        self._on_change()
        return job

    def cancel(self, job: Job) -> None:
        """Harmless if the job has ended."""
        if job.id not in self._jobs or job.ended.is_set():
            return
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
            if output.tokens:
                if job.timings is None:
                    output = replace(output, timings=_time_first_token(job, output))
                job.cached_tokens = output.cached_tokens
                job.ticket.progress.generated += len(output.tokens)
                for observer in self.observers:
                    observer.note_tokens(job, output)
            if output.is_last:
                _end(job, Output(failure=job.fault.failure) if job.fault else output)
            else:
                if job.guide:
                    job.guide.follow(output.tokens)
                job.outputs.put_nowait(output)

    def send_heartbeats(self) -> None:
        for job, _ in self._jobs.values():
            if job.outputs.empty():
                job.outputs.put_nowait(Output())

    def _require_room(self, tenant: str) -> None:
        """A full queue still takes a tenant that has less than its share of it."""
        waiting = Counter(job.request.tenant for job, _ in self._jobs.values() if not job.in_engine)
        if waiting.total() >= MAX_WAITING and waiting[tenant] * len(waiting) >= MAX_WAITING:
            raise Overloaded(f"{MAX_WAITING} requests are already waiting on this agent")

    async def _run(self, job: Job) -> None:
        request = job.request
        root = root_key(request.model_identity, request.revision, request.tenant, request.salt)
        work = EngineRequest(
            job.id, request.prompt, request.sampling, root, None, request.revision, request.tenant
        )
        try:
            self._engine.expect(work)
            if request.sampling.steering and request.sampling.steering.grammar:
                job.guide = self._guides.new(request, self._engine.wake, partial(self._fail, job))
                if self._engine.info.takes_masks:
                    await job.guide.begin()
                    work = replace(work, masks=job.guide.masks)
                else:
                    await job.guide.check_only()
                    job.guide = None
            async with self._pool.lease(job.ticket, request.max_wait) as slot:
                if slot is not None:
                    check_tokens(request, self._pool.vocab_sizes[slot])
                job.submitted_at = time.monotonic()
                self._engine.submit(replace(work, slot=slot))
                self._on_change()
                await job.ended.wait()
        except RequestError as error:
            _end(job, Output(failure=error.failure))
        finally:
            if job.guide:
                job.guide.close()
            if not job.in_engine:
                self._engine.abort(job.id)

    def _fail(self, job: Job, error: RequestError) -> None:
        job.fault = error
        self.cancel(job)

    def _forget(self, job: Job, task: asyncio.Task[None]) -> None:
        del self._jobs[job.id]
        if not job.ended.is_set():
            # However it ended, nobody may be left waiting for more.
            _end(job, Output(failure=Unavailable("the agent dropped it").failure))
            if task.cancelled():
                job.last = Output(finish="abort")
        self._on_change()
        self._report_end(job)

    def _report_end(self, job: Job) -> None:
        request, failure = job.request, job.last.failure
        ids = {"request_id": request.id, "trace_id": trace_id_of(request.traceparent)}
        if failure is None:
            log.debug("a request has ended: %s", job.outcome, extra=ids)
        else:
            is_routine = isinstance(error_from(failure), BadRequest | Overloaded | UnknownRevision)
            level = logging.INFO if is_routine else logging.WARNING
            log.log(level, "a request failed: %s: %s", failure.code, failure.message, extra=ids)
        for observer in self.observers:
            observer.note_end(job)


def _end(job: Job, last: Output) -> None:
    job.last, job.ended_at = last, time.monotonic()
    job.outputs.put_nowait(last)
    job.ended.set()


def _time_first_token(job: Job, output: Output) -> Timings:
    timeline, now = job.ticket.timeline, time.monotonic()
    hit_tokens = {}
    if isinstance(output.timings, EngineTimings):
        timeline.end_with(output.timings.stretches, now)
        hit_tokens = output.timings.hit_tokens
    seconds = seconds_by_wait(timeline.until(now))
    job.first_token_at = now
    job.timings = Timings(**seconds, adapter_level=job.ticket.adapter_level, hit_tokens=hit_tokens)
    return job.timings
