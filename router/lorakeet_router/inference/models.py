"""The tokenizer and the limits of each model, from what agents report."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import RequestError, Unavailable, UnknownRevision
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.common import MAX_VOCAB_SIZE
from lorakeet_core.protocol.state_stream import AgentInfo, RevisionState
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER
from lorakeet_core.text.template_sandbox import TemplateSandbox
from lorakeet_router.fleet.directory import Target
from lorakeet_router.fleet.fleet import (
    LOSS_NOTICE_SECONDS,
    MAX_ATTEMPTS,
    MAX_WAITS_FOR_ORDERS,
    Fleet,
)
from lorakeet_router.routing.agent import AgentView
from lorakeet_router.text.tokenizer import Tokenizer
from lorakeet_router.text.tokenizer_cache import TokenizerCache

PRELOAD_SECONDS = 0.25

Agents = Sequence[AgentView]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    base: AgentInfo
    tokenizer: Tokenizer
    vocab_size: int
    sandbox: TemplateSandbox


class Models:
    def __init__(self, fleet: Fleet, client: AgentClient) -> None:
        self.cache = TokenizerCache(client, self._capacity, self._residents)
        self._fleet = fleet
        self._client = client

    async def get(self, target: Target) -> ServedModel:
        pauses = 0
        while True:
            agents = (await self._fleet.wait_for_agents(target.pool)).open
            try:
                return await self._model(target, agents)
            except Unavailable as error:
                pauses += 1
                if pauses > (MAX_WAITS_FOR_ORDERS if isinstance(error, UnknownRevision) else 1):
                    raise
            await asyncio.sleep(LOSS_NOTICE_SECONDS)

    async def run(self) -> None:
        """Loads the tokenizers of base models and of resident adapters ahead of their requests."""
        chores = (self._preload_bases, self._preload_residents, self._free_unwanted)
        await asyncio.gather(*map(_repeat, chores))

    def not_ready_because(self) -> str | None:
        for agent, state in self._fleet.live.items():
            if state.info.tokenizer not in self.cache.bases:
                return f"the tokenizer of pool {agent.pool} is loading"
        return None

    async def _model(self, target: Target, agents: Agents) -> ServedModel:
        # While a pool is upgraded, its agents may differ. The tokenizer comes from one kind.
        info = agents[0].state.info
        tokenizer = self.cache.bases.get(info.tokenizer) or await self.cache.of_base(
            info.tokenizer, [agent.address.url for agent in _of_kind(agents, info.tokenizer)]
        )
        if (revision := target.revision) is None:
            return ServedModel(info, tokenizer, info.vocab_size, self.cache.sandbox)
        if target.own_tokenizer:
            reported = _reported(self._holdings(target.pool, revision, info.tokenizer))
            digest, urls = reported or await self._ask(revision, _of_kind(agents, info.tokenizer))
            if digest != BASE_TOKENIZER:
                tokenizer = await self.cache.of_adapter(digest, tokenizer, revision.name, urls)
        holdings = self._holdings(target.pool, revision, info.tokenizer)
        sizes = (held.vocab_size for held in holdings.values())
        # If no agent has read the adapter yet, the one that does checks the prompt.
        return ServedModel(
            info, tokenizer, next(filter(None, sizes), MAX_VOCAB_SIZE), self.cache.sandbox
        )

    async def _ask(self, revision: RevisionId, agents: Agents) -> tuple[str, list[str]]:
        errors = []
        for agent in sorted(agents, key=lambda a: a.state.holding(revision).level == "absent"):
            try:
                url = agent.address.url
                return await self._client.tokenizer_of(url, revision), [url]
            except RequestError as error:
                errors.append(error)
            if len(errors) == MAX_ATTEMPTS:
                break
        raise errors[0]

    def _holdings(
        self, pool: str, revision: RevisionId, kind: str
    ) -> dict[AgentView, RevisionState]:
        holders = self._fleet.pools[pool].holders(revision)
        return {a: held for a, held in holders.items() if a.state.info.tokenizer == kind}

    def _capacity(self) -> int:
        """Every slot and every running request may have another."""
        return sum(max(s.info.slots, s.info.max_seqs) for s in self._fleet.live.values())

    def _kinds(self) -> dict[tuple[str, str], Agents]:
        """The live agents, by pool and base tokenizer."""
        kinds: dict[tuple[str, str], list[AgentView]] = {}
        for name, pool in self._fleet.pools.items():
            for agent in pool.agents.values():
                kinds.setdefault((name, agent.state.info.tokenizer), []).append(agent)
        return dict(kinds)

    def _residents(self) -> dict[str, tuple[Target, Agents]]:
        """By its tokenizer's digest, an adapter in a slot that has one of its own."""
        entries = self._fleet.catalog.adapters if self._fleet.catalog else {}
        residents = {}
        for (pool, kind), agents in self._kinds().items():
            for revision in set().union(*(agent.state.resident for agent in agents)):
                entry = entries.get(revision.name)
                digest, _ = _reported(self._holdings(pool, revision, kind)) or (BASE_TOKENIZER, [])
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

    async def _free_unwanted(self) -> None:
        if self._fleet.catalog:
            self.cache.keep_only(self._fleet.catalog.adapters)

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


def _of_kind(agents: Agents, base_tokenizer: str) -> Agents:
    return [agent for agent in agents if agent.state.info.tokenizer == base_tokenizer]


def _reported(holdings: Mapping[AgentView, RevisionState]) -> tuple[str, list[str]] | None:
    """The digest of a revision's tokenizer, and where to fetch it."""
    found: dict[str, list[str]] = {}
    for agent, held in holdings.items():
        if held.tokenizer is not None:
            found.setdefault(held.tokenizer, []).append(agent.address.url)
    return next(iter(found.items()), None)
