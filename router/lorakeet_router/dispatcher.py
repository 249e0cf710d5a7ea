"""Sends a tokenised request to the best agent, and to the next best if that one fails to start."""

import asyncio
import random
import secrets
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.agent_state import AgentState
from lorakeet_core.block_keys import BLOCK_TOKENS, block_keys, reusable_blocks, root_key
from lorakeet_core.catalog import AgentAddress
from lorakeet_core.errors import RequestError, Unavailable, UnknownRevision
from lorakeet_core.load import Progress, total_load
from lorakeet_core.wire import AgentInfo, GenerateRequest, Output, Sampling
from lorakeet_router.cost import Candidate, rank
from lorakeet_router.fleet import (
    LOSS_NOTICE_SECONDS,
    MAX_ATTEMPTS,
    MAX_WAITS_FOR_ORDERS,
    Fleet,
    Target,
)
from lorakeet_router.reach import restores


@dataclass
class Job:
    id: str
    target: Target
    tenant: str
    salt: str | None
    base: AgentInfo
    """That of an agent whose tokenizer made the prompt."""
    prompt: list[int]
    sampling: Sampling
    agent: str = ""
    """Set when it is sent, as is the next field."""
    model_identity: str = ""
    pauses: int = 0
    _keys: dict[str, list[bytes]] = field(default_factory=dict)

    def fits(self, agent: AgentInfo) -> bool:
        """A new template or release changes a tokenizer's digest, but not what an id means."""
        base = self.base
        return agent.tokenizer == base.tokenizer or agent.model_identity == base.model_identity

    def keys(self, model_identity: str) -> list[bytes]:
        if model_identity not in self._keys:
            root = root_key(model_identity, self.target.revision, self.tenant, self.salt)
            self._keys[model_identity] = block_keys(root, self.prompt)
        return self._keys[model_identity]


class Dispatcher:
    def __init__(self, fleet: Fleet, client: AgentClient) -> None:
        self._fleet, self._client = fleet, client
        self._router_id = secrets.token_hex(8)

    async def run(self, job: Job) -> AsyncGenerator[Output, None]:
        """Closing the generator aborts the work."""
        failed: dict[AgentAddress, RequestError] = {}
        attempts = 0
        while True:
            agents = await self._untried_agents(job, failed)
            agent, candidate = self._choose(job, agents)
            job.agent, job.model_identity = agent.name, agents[agent].info.model_identity
            progress = Progress(len(job.prompt) - candidate.hit_tokens, job.sampling)
            outputs = self._client.generate(agent.url, self._request(job, candidate))
            keys = job.keys(job.model_identity)
            try:
                with self._fleet.dispatches[agent].track(progress, job.target.revision, keys):
                    async with aclosing(outputs):
                        async for output in outputs:
                            progress.generated += len(output.tokens)
                            yield output
                return
            except RequestError as error:
                failed[agent] = error
                # An agent that has no orders yet is idle, so it is asked first, and does no work.
                attempts += not isinstance(error, UnknownRevision)
                if progress.generated or not error.retryable or attempts == MAX_ATTEMPTS:
                    raise

    async def _untried_agents(
        self, job: Job, failed: dict[AgentAddress, RequestError]
    ) -> dict[AgentAddress, AgentState]:
        for pause in (0, LOSS_NOTICE_SECONDS):
            if pause:
                await asyncio.sleep(pause)
                job.pauses += 1
                for agent, error in list(failed.items()):
                    if isinstance(error, UnknownRevision) and job.pauses <= MAX_WAITS_FOR_ORDERS:
                        del failed[agent]
            if agents := {
                agent: state
                for agent, state in (await self._fleet.wait_for_agents(job.target.pool)).items()
                if agent not in failed and job.fits(state.info)
            }:
                return agents
        raise next(iter(failed.values()), Unavailable("the pool's tokenizer has changed"))

    def _choose(
        self, job: Job, agents: Mapping[AgentAddress, AgentState]
    ) -> tuple[AgentAddress, Candidate]:
        if revision := job.target.revision:
            able = {a: state for a, state in agents.items() if not state.holding(revision).failure}
            agents = able or agents
        # Shuffled, so that ties spread new conversations over the agents' caches.
        shuffled = {agent.name: agent for agent in random.sample(list(agents), len(agents))}
        candidates = [self._candidate(job, agent, agents[agent]) for agent in shuffled.values()]
        best = rank(candidates, len(job.prompt))[0].candidate
        return shuffled[best.agent], best

    def _candidate(self, job: Job, agent: AgentAddress, state: AgentState) -> Candidate:
        ours, revision = self._fleet.dispatches[agent], job.target.revision
        theirs = (load for router, load in state.gauges.load.items() if router != self._router_id)
        keys = job.keys(state.info.model_identity)
        cached = min(ours.cached_blocks(keys, state.blocks), reusable_blocks(len(job.prompt)))
        below = restores(keys, len(job.prompt), cached, state)
        # An adapter that we have just asked for there is as good as loaded.
        level = (
            state.holding(revision).level if revision and not ours.revisions[revision] else "slot"
        )
        unplaced = sum(1 for sent in ours.revisions if sent and state.holding(sent).level != "slot")
        return Candidate(
            agent.name,
            state.gauges.rates,
            total_load(ours.in_flight, theirs),
            state.info.max_seqs,
            hit_tokens=cached * BLOCK_TOKENS + sum(restore.tokens for restore in below),
            adapter_level=level,
            has_spare_slot=state.gauges.spare_slots > unplaced,
            restores=below,
        )

    def _request(self, job: Job, candidate: Candidate) -> GenerateRequest:
        return GenerateRequest(
            id=job.id,
            router=self._router_id,
            model_identity=job.model_identity,
            revision=job.target.revision,
            tenant=job.tenant,
            salt=job.salt,
            prompt=job.prompt,
            sampling=job.sampling,
            expected_hit_tokens=candidate.hit_tokens,
        )
