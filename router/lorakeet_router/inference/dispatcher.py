"""Sends a tokenised request to the best agent. If that fails, another resumes where it stopped."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from lorakeet_core.client.agent import AgentClient
from lorakeet_core.client.generate import Receiver, Wait
from lorakeet_core.errors import AgentLost, RequestError, Unavailable, UnknownRevision
from lorakeet_core.protocol.block_keys import pack_tokens, packed_block_keys, root_key
from lorakeet_core.protocol.digests import hash_fields
from lorakeet_core.protocol.generate import (
    DEFAULT_MAX_WAIT_SECONDS,
    GenerateRequest,
    Output,
    SamplingParams,
)
from lorakeet_core.protocol.state_stream import AgentInfo
from lorakeet_router.fleet.directory import Target
from lorakeet_router.fleet.fleet import LOSS_NOTICE_SECONDS, MAX_ATTEMPTS, MAX_SYNC_WAITS, Fleet
from lorakeet_router.inference.request_record import Attempt, DeviceReports, RequestRecord
from lorakeet_router.inference.suspects import PROOF_TOKENS, Suspect, SuspectTracker
from lorakeet_router.routing.agent import AgentView, healthy_of
from lorakeet_router.routing.pool import InFlight, PoolView, Work
from lorakeet_router.tenants.auth import Caller
from lorakeet_router.text.prompt_cache import Prompt

# An agent accepts a call at once, however long its queue, so one that takes this long is hung.
ACCEPT_SECONDS = 5.0
# A reply that ran this long on an agent has all its tries again, so it outlasts a rolling upgrade.
STEADY_SECONDS = 30.0
# Once a reply is under way, its agent's load is brought up to date after this many tokens.
LOAD_TOKENS = 16

Trace = Callable[[RequestRecord, Attempt], str]


@dataclass
class InferenceJob:
    """One choice of a request, from its prompt to its last token, on however many agents."""

    record: RequestRecord
    target: Target
    caller: Caller
    salt: str | None
    base: AgentInfo
    """The prompt was made with this agent's tokenizer, and its keys with this model identity."""
    prompt: Prompt
    sampling: SamplingParams
    priority: int = 0
    is_activated: bool = False
    """Whether the target is an activated adapter, whose keys start from the base model's root."""
    is_recorded: bool = True
    """Of a request's choices, only the first has its attempts in the record."""
    purge: str = ""
    """The id of the tenant's last purge, which the prompt's keys cover."""
    preferred_agent: str = ""
    traceparent: str = ""
    agent: str = ""
    """This and the next field describe the agent that the job was last sent to."""
    model_identity: str = ""
    generated: list[int] = field(default_factory=list)
    agent_waits: int = 0
    _keys: dict[str, list[bytes]] = field(default_factory=dict)

    def sibling(self, number: int) -> "InferenceJob":
        """Return another choice of the same prompt, which prefers the agent that has its KV."""
        seed = (self.sampling.seed + number) % 2**64
        params = self.sampling.logits_params
        # The first choice has scored the prompt.
        unscored = replace(params, prompt_logprobs=None) if params else None
        sampling = structs.replace(self.sampling, seed=seed, logits_params=unscored)
        return replace(
            self,
            sampling=sampling,
            is_recorded=False,
            preferred_agent=self.agent,
            generated=[],
            agent_waits=0,
        )

    @property
    def max_wait(self) -> float:
        # A client can retry a refused request but not half a reply, so that one waits longer.
        return DEFAULT_MAX_WAIT_SECONDS if self.generated else self.caller.limits.max_wait

    def fits(self, agent: AgentInfo) -> bool:
        """Return whether the job's token ids mean the same on `agent`."""
        if self.generated:
            return agent.model_identity == self.model_identity
        # A new template or release changes a tokenizer's digest, but not what an id means.
        base = self.base
        return agent.tokenizer == base.tokenizer or agent.model_identity == base.model_identity

    def fingerprint(self) -> bytes:
        """Return a hash that is the same when the client retries, though the seed is drawn anew."""
        rest = (self.caller.tenant, self.target.revision, structs.replace(self.sampling, seed=0))
        return hash_fields([("prompt", self.prompt.packed), ("rest", repr(rest).encode())])

    def keys(self, model_identity: str) -> list[bytes]:
        if model_identity == self.base.model_identity:
            return self.prompt.keys
        if model_identity not in self._keys:
            owner = None if self.is_activated else self.target.revision
            root = root_key(model_identity, owner, self.caller.tenant, self.salt, self.purge)
            prompt = self.prompt
            self._keys[model_identity] = packed_block_keys(root, prompt.packed, prompt.activation)
        return self._keys[model_identity]

    def remaining_work(self) -> Work:
        """Return what routing needs to know of the tokens that are still to come."""
        # Sampling depends only on the seed and the position, so a resumed reply is the same.
        sampling = self.sampling.after(len(self.generated)) if self.generated else self.sampling
        # An activated adapter that the prompt does not invoke needs no slot.
        is_off = self.is_activated and self.prompt.activation is None
        revision = None if is_off else self.target.revision
        return Work(revision, self.caller.tenant, len(self.prompt), sampling, self.keys)


@dataclass(slots=True, eq=False)
class _Relay:
    """Passes on the outputs of one call, and notes how far they have brought its job."""

    generated: list[int]
    pool: PoolView
    call: InFlight
    suspects: SuspectTracker
    suspect: Suspect
    pass_on: Receiver
    is_accepted: bool = False
    is_proven: bool = False
    _device: DeviceReports = field(default_factory=DeviceReports)
    _tokens: int = 0
    _next_note: int = 0

    @property
    def device_seconds(self) -> float:
        return self._device.seconds_at(self._tokens)

    def receive(self, output: Output) -> Wait | None:
        self.generated += output.tokens
        self._tokens += len(output.tokens)
        if output.device_seconds:
            self._device.note(output.device_seconds, self._tokens)
        if self._tokens >= self._next_note or output.finish:
            self.is_accepted = True
            if not (output.tokens or output.finish):
                return None
            self._note_progress(output)
        return self.pass_on(output)

    def _note_progress(self, output: Output) -> None:
        self.pool.advance(self.call, self._tokens - self.call.progress.generated)
        self.is_proven = self._tokens >= PROOF_TOKENS
        if self.is_proven or output.finish:
            self.suspects.note_progress(self.suspect)
            self._next_note = self._tokens + LOAD_TOKENS


class Dispatcher:
    """Runs jobs on agents. `trace` starts the span of a call, and returns its `traceparent`."""

    def __init__(self, fleet: Fleet, client: AgentClient, trace: Trace | None) -> None:
        self.failovers = 0
        self._fleet = fleet
        self._client = client
        self._trace = trace
        self._suspects = SuspectTracker(fleet.router_id)

    async def run(self, job: InferenceJob, receive: Receiver) -> None:
        """Give `receive` a job's outputs, failing over as needed. Cancelling aborts the work."""
        failed: dict[AgentView, RequestError] = {}
        attempts = 0
        pool = self._fleet.pools[job.target.pool]
        suspect = Suspect(job.record, job.target.pool, job.caller.tenant, job.fingerprint)
        self._suspects.admit(suspect, len(pool.open))
        while True:
            if suspect.strikes:
                # Wait for an agent first, or all suspects would be retried at once.
                await self._untried_agents(job, failed)
                await self._suspects.wait_turn(suspect)
            agents = await self._untried_agents(job, failed)
            call, accept_seconds = self._pick(job, pool, agents)
            attempt = self._record_attempt(job, call)
            request = self._request(job, call)
            if failed:
                self.failovers += 1
            self._suspects.note_sent(suspect, call.agent)
            relay = _Relay(job.generated, pool, call, self._suspects, suspect, receive)
            try:
                url = call.agent.address.url
                await self._client.generate(url, request, relay.receive, accept_seconds)
                return
            except RequestError as error:
                now = time.monotonic()
                if relay.is_proven and now - attempt.sent >= STEADY_SECONDS:
                    failed.clear()
                    attempts = 0
                    job.agent_waits = 0
                attempt.failure = str(error)
                if isinstance(error, AgentLost):
                    call.agent.note_lost_call(now)
                    verdict = relay.is_accepted and self._suspects.judge_loss(suspect, call.agent)
                    if verdict:
                        raise verdict from None
                    error = Unavailable(str(error))
                failed[call.agent] = error
                # A new agent looks idle but knows no revisions, so that attempt does not count.
                if not isinstance(error, UnknownRevision):
                    attempts += 1
                if not error.retryable or attempts == MAX_ATTEMPTS:
                    raise error from None
            finally:
                self._suspects.note_ended(suspect)
                attempt.ended = time.monotonic()
                job.record.note_device_time(relay.device_seconds)
                pool.release(call, attempt.ended)

    async def _untried_agents(
        self, job: InferenceJob, failed: dict[AgentView, RequestError]
    ) -> list[AgentView]:
        """Return the agents that may take the job. If there are none, pause once and look again."""
        for pause in (0, LOSS_NOTICE_SECONDS):
            if pause:
                await asyncio.sleep(pause)
                job.agent_waits += 1
                for agent, error in list(failed.items()):
                    if isinstance(error, UnknownRevision) and job.agent_waits <= MAX_SYNC_WAITS:
                        del failed[agent]
            up = await self._fleet.wait_for_agents(job.target.pool, job.max_wait)
            if agents := [a for a in up if a not in failed and job.fits(a.state.info)]:
                return agents
        raise next(iter(failed.values()), Unavailable("the pool's tokenizer has changed"))

    def _pick(
        self, job: InferenceJob, pool: PoolView, agents: Sequence[AgentView]
    ) -> tuple[InFlight, float | None]:
        """Assign the job to one of `agents`, and say how long that one has to accept the call."""
        now = time.monotonic()
        healthy = healthy_of(agents, now)
        among = healthy or agents
        if job.preferred_agent:
            among = [agent for agent in among if agent.name == job.preferred_agent] or among
        call = pool.assign(job.remaining_work(), among, self._fleet.directory.catalog.routing, now)
        job.agent = call.agent.name
        job.model_identity = call.agent.state.info.model_identity
        # With nowhere else to go, there is nothing to gain by giving up early.
        return call, ACCEPT_SECONDS if len(healthy) > 1 else None

    def _record_attempt(self, job: InferenceJob, call: InFlight) -> Attempt:
        attempt = Attempt(call.context, call.chosen, time.monotonic())
        if job.is_recorded:
            job.record.note_attempt(attempt)
            job.traceparent = self._trace(job.record, attempt) if self._trace else ""
        return attempt

    def _request(self, job: InferenceJob, call: InFlight) -> GenerateRequest:
        """Return the message for the agent. A resumed job's prompt includes its reply so far."""
        return GenerateRequest(
            id=job.record.id,
            router=self._fleet.router_id,
            model_identity=job.model_identity,
            revision=job.target.revision,
            tenant=job.caller.tenant,
            salt=job.salt,
            purge=job.purge,
            prompt=[],
            sampling=call.work.sampling,
            expected_hit_tokens=call.hit_tokens,
            max_wait=job.max_wait,
            packed_prompt=job.prompt.packed + pack_tokens(job.generated),
            traceparent=job.traceparent,
            reply_tokens=len(job.generated),
            priority=job.priority,
        )
