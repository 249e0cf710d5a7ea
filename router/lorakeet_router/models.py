"""The tokenizer and the limits of each model, from what agents report."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.agent_state import AgentState
from lorakeet_core.block_keys import RevisionId
from lorakeet_core.catalog import AgentAddress
from lorakeet_core.errors import RequestError, Unavailable, UnknownRevision
from lorakeet_core.wire import BASE_TOKENIZER, MAX_VOCAB_SIZE, AgentInfo
from lorakeet_router.fleet import (
    LOSS_NOTICE_SECONDS,
    MAX_ATTEMPTS,
    MAX_WAITS_FOR_ORDERS,
    Fleet,
    Target,
)
from lorakeet_router.text.cache import TokenizerCache
from lorakeet_router.text.tokenizer import Tokenizer

PRELOAD_SECONDS = 0.25

Agents = Mapping[AgentAddress, AgentState]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    base: AgentInfo
    tokenizer: Tokenizer
    vocab_size: int


class Models:
    def __init__(self, fleet: Fleet, client: AgentClient) -> None:
        self.cache = TokenizerCache(client, self._capacity, self._residents)
        self._fleet, self._client = fleet, client

    async def get(self, target: Target) -> Model:
        pauses = 0
        while True:
            agents = await self._fleet.wait_for_agents(target.pool)
            try:
                return await self._model(target, agents)
            except Unavailable as error:
                pauses += 1
                if pauses > (MAX_WAITS_FOR_ORDERS if isinstance(error, UnknownRevision) else 1):
                    raise
            await asyncio.sleep(LOSS_NOTICE_SECONDS)

    async def run(self) -> None:
        """Loads the tokenizers of base models and of resident adapters ahead of their requests."""
        await asyncio.gather(_repeat(self._preload_bases), _repeat(self._preload_residents))

    def not_ready_because(self) -> str | None:
        for agent, state in self._fleet.live.items():
            if state.info.tokenizer not in self.cache.bases:
                return f"the tokenizer of pool {agent.pool} is loading"
        return None

    async def _model(self, target: Target, agents: Agents) -> Model:
        # While a pool is upgraded, its agents may differ. The tokenizer comes from one kind.
        info = max((state.info for state in agents.values()), key=lambda i: i.serves_own_tokenizers)
        agents = {a: state for a, state in agents.items() if state.info.tokenizer == info.tokenizer}
        tokenizer = await self.cache.of_base(info.tokenizer, [agent.url for agent in agents])
        if (revision := target.revision) is None:
            return Model(info, tokenizer, info.vocab_size)
        if target.needs_own_tokenizer and not info.serves_own_tokenizers:
            raise Unavailable(f"no agent that is up is new enough for {revision.name}'s tokenizer")
        if target.own_tokenizer and info.serves_own_tokenizers:
            digest, urls = _reported(revision, agents) or await self._ask(revision, agents)
            if digest != BASE_TOKENIZER:
                tokenizer = await self.cache.of_adapter(digest, tokenizer, target.owner, urls)
        sizes = (held.vocab_size for s in agents.values() if (held := s.holdings.get(revision)))
        # If no agent has read the adapter yet, the one that does checks the prompt.
        return Model(info, tokenizer, next(filter(None, sizes), MAX_VOCAB_SIZE))

    async def _ask(self, revision: RevisionId, agents: Agents) -> tuple[str, list[str]]:
        errors = []
        for agent in sorted(agents, key=lambda a: agents[a].holding(revision).level == "absent"):
            try:
                return await self._client.tokenizer_of(agent.url, revision), [agent.url]
            except RequestError as error:
                errors.append(error)
            if len(errors) == MAX_ATTEMPTS:
                break
        raise errors[0]

    def _capacity(self) -> int:
        """Every slot and every running request may have another."""
        return sum(max(s.info.slots, s.info.max_seqs) for s in self._fleet.live.values())

    def _kinds(self) -> dict[tuple[str, str], Agents]:
        """The live agents, by pool and base tokenizer."""
        kinds: dict[tuple[str, str], dict[AgentAddress, AgentState]] = {}
        for agent, state in self._fleet.live.items():
            kinds.setdefault((agent.pool, state.info.tokenizer), {})[agent] = state
        return dict(kinds)

    def _residents(self) -> dict[str, tuple[Target, Agents]]:
        """By its tokenizer's digest, an adapter in a slot that has one of its own."""
        entries = self._fleet.catalog.adapters if self._fleet.catalog else {}
        residents = {}
        for (pool, _), agents in self._kinds().items():
            for revision in set().union(*(state.resident for state in agents.values())):
                entry = entries.get(revision.name)
                digest, _ = _reported(revision, agents) or (BASE_TOKENIZER, [])
                if digest != BASE_TOKENIZER and entry and entry.tokenizer == "adapter":
                    residents[digest] = Target(pool, revision, own_tokenizer=True), agents
        return residents

    async def _preload_bases(self) -> None:
        for (pool, digest), agents in self._kinds().items():
            if digest not in self.cache.bases:
                with suppress(Unavailable):
                    await self._model(Target(pool, None), agents)
                    self._fleet.changed.notify()
        if self._fleet.catalog and len(self._fleet.live) == len(self._fleet.catalog.agents):
            self.cache.keep_bases({state.info.tokenizer for state in self._fleet.live.values()})

    async def _preload_residents(self) -> None:
        for digest, (target, agents) in self._residents().items():
            if digest not in self.cache.own:
                with suppress(RequestError):
                    await self._model(target, agents)


async def _repeat(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except Exception:
            log.exception("loading a tokenizer ahead of demand failed")
        await asyncio.sleep(PRELOAD_SECONDS)


def _reported(revision: RevisionId, agents: Agents) -> tuple[str, list[str]] | None:
    """The digest of its tokenizer, and where to fetch it."""
    found: dict[str, list[str]] = {}
    for agent, state in agents.items():
        if (held := state.holdings.get(revision)) and held.tokenizer is not None:
            found.setdefault(held.tokenizer, []).append(agent.url)
    return next(iter(found.items()), None)
