"""Takes each request from the queue through the engine, and frees what it held exactly once."""

import asyncio
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from lorakeet_core.block_keys import root_key, unpack_tokens
from lorakeet_core.errors import BadRequest, ContextTooLong, Overloaded, RequestError, Unavailable
from lorakeet_core.load import Progress, total_load
from lorakeet_core.tasks import spawn
from lorakeet_core.wire import MAX_VOCAB_SIZE, GenerateRequest, Load, Output
from lorakeet_node_agent.engine.interface import Engine, EngineInfo, EngineRequest
from lorakeet_node_agent.pool.adapter_pool import AdapterPool
from lorakeet_node_agent.pool.fair_order import Ticket

MAX_WAITING = 1024


@dataclass(eq=False)
class Job:
    id: str
    request: GenerateRequest
    progress: Progress
    outputs: asyncio.Queue[Output] = field(default_factory=asyncio.Queue)
    in_engine: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Jobs:
    def __init__(self, engine: Engine, pool: AdapterPool, on_change: Callable[[], None]) -> None:
        self._engine, self._pool, self._on_change = engine, pool, on_change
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
            shares[job.request.router].append(job.progress)
        return {router: total_load(share) for router, share in shares.items()}

    def submit(self, request: GenerateRequest) -> Job:
        if request.packed_prompt:
            request = replace(
                request, prompt=unpack_tokens(request.packed_prompt), packed_prompt=b""
            )
        _check(request, self._engine.info)
        if len(self._jobs) >= MAX_WAITING:
            self._require_room(request.tenant)
        prefill = len(request.prompt) - request.expected_hit_tokens
        job = Job(next(self._ids), request, Progress(prefill, request.sampling))
        task = spawn(self._run(job))
        task.add_done_callback(lambda _: self._forget(job))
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
            job.progress.generated += len(output.tokens)
            job.outputs.put_nowait(output)
            if output.is_last:
                job.ended.set()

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
        ticket = Ticket(request.revision, time.monotonic(), job.progress, request.tenant)
        self._engine.expect(work)
        try:
            async with self._pool.lease(ticket, request.max_wait) as slot:
                if slot is not None:
                    _check_tokens(request.prompt, self._pool.vocab_sizes[slot])
                job.in_engine = True
                self._engine.submit(replace(work, slot=slot))
                self._on_change()
                await job.ended.wait()
        except RequestError as error:
            job.outputs.put_nowait(Output(failure=error.failure))
        finally:
            if not job.in_engine:
                self._engine.abort(job.id)

    def _forget(self, job: Job) -> None:
        del self._jobs[job.id]
        if not job.ended.is_set():
            # However it ended, nobody may be left waiting for more.
            job.outputs.put_nowait(Output(failure=Unavailable("the agent dropped it").failure))
        self._on_change()


def _check(request: GenerateRequest, engine: EngineInfo) -> None:
    """The engine trusts its input, and one bad request there would stop all the others."""
    prompt, sampling = request.prompt, request.sampling
    if request.model_identity != engine.model_identity:
        raise Unavailable("the agent now runs another base model")
    # An adapter may add tokens, and how many is known once it is in a slot.
    _check_tokens(prompt, MAX_VOCAB_SIZE if request.revision else engine.vocab_size)
    if sampling.max_tokens < 1 or not math.isfinite(sampling.temperature + sampling.top_p):
        raise BadRequest("the sampling settings are out of range")
    if len(prompt) + sampling.max_tokens > engine.max_model_len:
        raise ContextTooLong(f"prompt and reply exceed the {engine.max_model_len}-token context")


def _check_tokens(prompt: list[int], vocab_size: int) -> None:
    if not prompt or min(prompt) < 0 or max(prompt) >= vocab_size:
        raise BadRequest(f"a prompt is one or more token ids from 0 to {vocab_size - 1}")
