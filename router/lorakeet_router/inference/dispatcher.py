"""Sends a tokenised request to the best agent. If that fails, another goes on where it stopped."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from msgspec import structs

from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import AgentLost, RequestError, Unavailable, UnknownRevision
from lorakeet_core.protocol.block_keys import (
    pack_tokens,
    packed_block_keys,
    root_key,
)
from lorakeet_core.protocol.digests import hash_fields
from lorakeet_core.protocol.generate import (
    DEFAULT_MAX_WAIT_SECONDS,
    GenerateRequest,
    Output,
    SamplingParams,
)
from lorakeet_core.protocol.state_stream import AgentInfo
from lorakeet_router.fleet.directory import Target
from lorakeet_router.fleet.fleet import (
    LOSS_NOTICE_SECONDS,
    MAX_ATTEMPTS,
    MAX_WAITS_FOR_ORDERS,
    Fleet,
)
from lorakeet_router.inference.request_record import Attempt, RequestRecord
from lorakeet_router.inference.suspects import PROOF_TOKENS, Case, Suspects
from lorakeet_router.routing.agent import AgentView, healthy_of
from lorakeet_router.routing.pool import InFlight, PoolView, Work
from lorakeet_router.tenants.auth import Caller
from lorakeet_router.text.prompt_cache import Prompt

# An agent takes a call at once, however long its queue.
ACCEPT_SECONDS = 5.0
# A reply that ran this long on an agent has all its tries again, so it outlasts a rolling upgrade.
STEADY_SECONDS = 30.0


@dataclass
class InferenceJob:
    record: RequestRecord
    target: Target
    caller: Caller
    salt: str | None
    base: AgentInfo
    """That of an agent whose tokenizer made the prompt, and whose identity its keys."""
    prompt: Prompt
    sampling: SamplingParams
    is_recorded: bool = True
    """Of a request's choices, only the first has its attempts in the record."""
    preferred_agent: str = ""
    traceparent: str = ""
    agent: str = ""
    """Set when it is sent, as is the next field."""
    model_identity: str = ""
    generated: list[int] = field(default_factory=list)
    pauses: int = 0
    _keys: dict[str, list[bytes]] = field(default_factory=dict)

    def sibling(self, number: int) -> "InferenceJob":
        """Another choice, for the agent that has this one's prompt."""
        sampling = structs.replace(self.sampling, seed=(self.sampling.seed + number) % 2**64)
        return replace(
            self,
            sampling=sampling,
            is_recorded=False,
            preferred_agent=self.agent,
            generated=[],
            pauses=0,
        )

    def fits(self, agent: AgentInfo) -> bool:
        """A new template or release changes a tokenizer's digest, but not what an id means."""
        if self.generated:
            return agent.model_identity == self.model_identity
        base = self.base
        return agent.tokenizer == base.tokenizer or agent.model_identity == base.model_identity

    def fingerprint(self) -> bytes:
        """The same when its client sends it again, though the router draws another seed."""
        rest = (self.caller.tenant, self.target.revision, structs.replace(self.sampling, seed=0))
        return hash_fields([("prompt", self.prompt.packed), ("rest", repr(rest).encode())])

    def keys(self, model_identity: str) -> list[bytes]:
        if model_identity == self.base.model_identity:
            return self.prompt.keys
        if model_identity not in self._keys:
            root = root_key(model_identity, self.target.revision, self.caller.tenant, self.salt)
            self._keys[model_identity] = packed_block_keys(root, self.prompt.packed)
        return self._keys[model_identity]

    def rest(self) -> tuple[bytes, SamplingParams]:
        """Sampling depends only on the seed and the position, so the reply goes on as it would."""
        if not self.generated:
            return self.prompt.packed, self.sampling
        rest = self.sampling.after(len(self.generated))
        return self.prompt.packed + pack_tokens(self.generated), rest


class Dispatcher:
    def __init__(
        self,
        fleet: Fleet,
        client: AgentClient,
        trace: Callable[[RequestRecord, Attempt], str] | None,
    ) -> None:
        """`trace` gives the `traceparent` of each call."""
        self.failovers = 0
        self._fleet = fleet
        self._client = client
        self._trace = trace
        self._suspects = Suspects(fleet.router_id)

    async def run(self, job: InferenceJob) -> AsyncGenerator[Output, None]:
        """Closing the generator aborts the work."""
        failed: dict[AgentView, RequestError] = {}
        attempts = 0
        suspects = self._suspects
        case = Case(job.record, job.target.pool, job.caller.tenant, job.fingerprint)
        suspects.recall(case, len(self._fleet.pools[case.pool].open))
        while True:
            if case.strikes:
                # Or all would have their turns while no agent is up, and then go together.
                await self._untried_agents(job, failed)
                await suspects.wait_turn(case)
            pool, agents = await self._untried_agents(job, failed)
            flight, attempt, outputs = self._send(job, pool, agents)
            self.failovers += bool(failed)
            suspects.sent(case, flight.agent)
            sent_at = time.monotonic()
            is_accepted = False
            proof = len(job.generated) + PROOF_TOKENS
            try:
                async with aclosing(outputs):
                    async for output in outputs:
                        is_accepted = True
                        if output.tokens or output.finish:
                            pool.advance(flight, len(output.tokens))
                            job.generated += output.tokens
                            if output.finish or len(job.generated) >= proof:
                                suspects.cleared(case)
                            yield output
                return
            except RequestError as error:
                if len(job.generated) >= proof and time.monotonic() - sent_at >= STEADY_SECONDS:
                    failed.clear()
                    attempts = 0
                    job.pauses = 0
                failed[flight.agent] = error
                attempt.failure = str(error)
                if isinstance(error, AgentLost):
                    flight.agent.note_lost_call(time.monotonic())
                    if is_accepted and (verdict := suspects.lost(case, flight.agent)):
                        raise verdict from None
                    error = failed[flight.agent] = Unavailable(str(error))
                # An agent that has no orders yet is idle, so it is asked first, and does no work.
                attempts += not isinstance(error, UnknownRevision)
                if not error.retryable or attempts == MAX_ATTEMPTS:
                    raise error from None
            finally:
                suspects.left(case)
                attempt.ended = time.monotonic()
                pool.land(flight, attempt.ended)

    async def _untried_agents(
        self, job: InferenceJob, failed: dict[AgentView, RequestError]
    ) -> tuple[PoolView, list[AgentView]]:
        for pause in (0, LOSS_NOTICE_SECONDS):
            if pause:
                await asyncio.sleep(pause)
                job.pauses += 1
                for agent, error in list(failed.items()):
                    if isinstance(error, UnknownRevision) and job.pauses <= MAX_WAITS_FOR_ORDERS:
                        del failed[agent]
            pool = await self._fleet.wait_for_agents(job.target.pool)
            if agents := [a for a in pool.open if a not in failed and job.fits(a.state.info)]:
                return pool, agents
        raise next(iter(failed.values()), Unavailable("the pool's tokenizer has changed"))

    def _send(
        self, job: InferenceJob, pool: PoolView, agents: Sequence[AgentView]
    ) -> tuple[InFlight, Attempt, AsyncGenerator[Output, None]]:
        now = time.monotonic()
        caller = job.caller
        revision = job.target.revision
        packed, sampling = job.rest()
        healthy = healthy_of(agents, now)
        work = Work(revision, caller.tenant, len(job.prompt), sampling, job.keys)
        among = healthy or agents
        if job.preferred_agent:
            among = [agent for agent in among if agent.name == job.preferred_agent] or among
        flight = pool.send(work, among, self._fleet.directory.catalog.routing, now)
        attempt = Attempt(flight.question, flight.chosen, now)
        if job.is_recorded:
            job.record.attempts.append(attempt)
            job.traceparent = self._trace(job.record, attempt) if self._trace else ""
        info = flight.agent.state.info
        job.agent = flight.agent.name
        job.model_identity = info.model_identity
        request = GenerateRequest(
            id=job.record.id,
            router=self._fleet.router_id,
            model_identity=job.model_identity,
            revision=revision,
            tenant=caller.tenant,
            salt=job.salt,
            prompt=[],
            sampling=sampling,
            expected_hit_tokens=flight.hit_tokens,
            # Half a reply cannot be sent again as a refused request can.
            max_wait=DEFAULT_MAX_WAIT_SECONDS if job.generated else caller.limits.max_wait,
            packed_prompt=packed,
            traceparent=job.traceparent,
        )
        # With nowhere else to go, there is nothing to gain by giving up early.
        patience = ACCEPT_SECONDS if len(healthy) > 1 else None
        return flight, attempt, self._client.generate(flight.agent.address.url, request, patience)
