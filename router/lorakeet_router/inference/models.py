"""Finds each model's tokenizer, limits and sampling defaults, from what agents report."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from lorakeet_core.client.agent import AgentClient
from lorakeet_core.client.link import SILENT
from lorakeet_core.errors import RequestError, Unavailable, UnknownRevision
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.common import MAX_VOCAB_SIZE
from lorakeet_core.protocol.state_stream import AgentInfo, RevisionState
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER, SamplingDefaults
from lorakeet_core.text.template_sandbox import TemplateSandbox
from lorakeet_router.fleet.directory import Target
from lorakeet_router.fleet.fleet import LOSS_NOTICE_SECONDS, MAX_ATTEMPTS, MAX_SYNC_WAITS, Fleet
from lorakeet_router.inference.own_tokenizers import OwnTokenizerIndex
from lorakeet_router.routing.agent import AgentView
from lorakeet_router.text.tokenizer import Tokenizer
from lorakeet_router.text.tokenizer_cache import TokenizerCache
from lorakeet_router.text.vocabulary import Vocabulary

PRELOAD_SECONDS = 0.25
_NO_DEFAULTS = SamplingDefaults()

Agents = Sequence[AgentView]
Holdings = Mapping[AgentView, RevisionState]

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    """All that is needed to tokenise a request for a target, and to check it."""

    target: Target
    base: AgentInfo
    base_vocabulary: Vocabulary
    tokenizer: Tokenizer
    vocab_size: int
    sandbox: TemplateSandbox
    invocation: tuple[int, ...] = ()
    """The tokens that turn on an activated adapter. They are known once any agent has read it."""
    sampling_defaults: SamplingDefaults = _NO_DEFAULTS


class Models:
    def __init__(self, fleet: Fleet, client: AgentClient) -> None:
        self.cache = TokenizerCache(client, self._capacity, self._residents)
        self._fleet = fleet
        self._client = client
        self._own_tokenizers = OwnTokenizerIndex()
        fleet.observers.append(self._own_tokenizers.apply)

    async def get(self, target: Target, deadline: float = math.inf) -> ServedModel:
        """Until `deadline`, wait for the pool to have an agent, and for that to get the adapter."""
        pauses = 0
        while True:
            agents = await self._fleet.wait_for_agents(target.pool, deadline - time.monotonic())
            try:
                return await self._model(target, agents)
            except Unavailable as error:
                is_unknown = isinstance(error, UnknownRevision)
                # A new agent must hear from the operator, and is then silent while it fetches.
                is_early = is_unknown or str(error) == SILENT
                is_coming = is_early and self._fleet.directory.is_unplaced(target)
                if not is_coming or time.monotonic() >= deadline:
                    pauses += 1
                if pauses > (MAX_SYNC_WAITS if is_unknown else 1):
                    raise
            await asyncio.sleep(LOSS_NOTICE_SECONDS)

    async def run(self) -> None:
        """Load the tokenizers of base models and of resident adapters ahead of their requests."""
        jobs = self._preload_bases, self._preload_residents, self._free_deleted
        await asyncio.gather(*map(_repeat, jobs))

    def not_ready_because(self) -> str | None:
        for agent, state in self._fleet.live.items():
            if state.info.tokenizer not in self.cache.bases:
                return f"the tokenizer of pool {agent.pool} is loading"
        return None

    async def _model(self, target: Target, agents: Agents) -> ServedModel:
        # While a pool is upgraded, its agents' base tokenizers may differ. The first one's is used.
        info = agents[0].state.info
        alike = [agent for agent in agents if agent.state.info.tokenizer == info.tokenizer]
        tokenizer = await self.cache.of_base(info.tokenizer, [agent.address.url for agent in alike])
        served = partial(ServedModel, target, info, tokenizer.vocabulary)
        if (revision := target.revision) is None:
            defaults = info.sampling_defaults or _NO_DEFAULTS
            return served(tokenizer, info.vocab_size, self.cache.sandbox, (), defaults)
        if target.own_tokenizer:
            reported = _reported(self._holdings(target.pool, revision, info.tokenizer))
            digest, urls = reported or await _ask(self._client.tokenizer_of, revision, alike)
            if digest != BASE_TOKENIZER:
                tokenizer = await self.cache.of_adapter(digest, tokenizer, revision.name, urls)
        holdings = self._holdings(target.pool, revision, info.tokenizer)
        defaults = _reported_defaults(holdings) or await self._ask_for_defaults(revision, alike)
        sizes = (held.vocab_size for held in holdings.values() if held.vocab_size)
        # If no agent has read the adapter yet, the one that does checks the prompt's ids.
        vocab_size = next(sizes, MAX_VOCAB_SIZE)
        everywhere = self._fleet.pools[target.pool].holders(revision).values()
        invocation = next((held.invocation for held in everywhere if held.invocation), ())
        return served(tokenizer, vocab_size, self.cache.sandbox, invocation, defaults)

    async def _ask_for_defaults(self, revision: RevisionId, agents: Agents) -> SamplingDefaults:
        if not (able := [agent for agent in agents if agent.state.info.sampling_defaults]):
            return _NO_DEFAULTS
        defaults, _ = await _ask(self._client.sampling_defaults, revision, able)
        return defaults

    def _holdings(self, pool: str, revision: RevisionId, base_tokenizer: str) -> Holdings:
        holders = self._fleet.pools[pool].holders(revision)
        return {a: held for a, held in holders.items() if a.state.info.tokenizer == base_tokenizer}

    def _capacity(self) -> int:
        """Return how many tokenizers to keep: one for each resident adapter or running request."""
        return sum(max(len(s.resident), s.info.max_seqs) for s in self._fleet.live.values())

    def _groups(self) -> Mapping[tuple[str, str], Agents]:
        """Return the live agents, by pool and base tokenizer."""
        groups: dict[tuple[str, str], list[AgentView]] = {}
        for name, pool in self._fleet.pools.items():
            for agent in pool.agents.values():
                groups.setdefault((name, agent.state.info.tokenizer), []).append(agent)
        return groups

    def _residents(self) -> dict[str, tuple[Target, Agents]]:
        """Map the digest of each tokenizer that stays loaded to a way of loading it."""
        entries = self._fleet.catalog.adapters if self._fleet.catalog else {}
        groups = self._groups()
        residents = {}
        for agent, state in self._fleet.live.items():
            pool = agent.pool
            base = state.info.tokenizer
            for revision in self._own_tokenizers.to_keep(agent, state):
                entry = entries.get(revision.name)
                if not entry or entry.tokenizer != "adapter":
                    continue
                # Another agent may have read the tokenizer, though this one has not.
                reported = _reported(self._holdings(pool, revision, base))
                if reported and (digest := reported[0]) != BASE_TOKENIZER:
                    target = Target(pool, revision, own_tokenizer=True)
                    residents[digest] = target, groups[pool, base]
        return residents

    async def _preload_bases(self) -> None:
        for (pool, digest), agents in self._groups().items():
            if digest not in self.cache.bases:
                with suppress(Unavailable):
                    await self._model(Target(pool, None), agents)
                    self._fleet.changed.notify()
        if self._fleet.catalog and len(self._fleet.live) == len(self._fleet.catalog.agents):
            self.cache.keep_bases({state.info.tokenizer for state in self._fleet.live.values()})

    async def _free_deleted(self) -> None:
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


async def _ask(
    call: Callable[[str, RevisionId], Awaitable[T]], revision: RevisionId, agents: Agents
) -> tuple[T, list[str]]:
    """Ask for what no agent has reported of a revision. Also return the URL that answered."""
    errors = []
    for agent in sorted(agents, key=lambda a: a.state.holding(revision).level == "absent"):
        try:
            url = agent.address.url
            return await call(url, revision), [url]
        except RequestError as error:
            errors.append(error)
        if len(errors) == MAX_ATTEMPTS:
            break
    raise errors[0]


def _reported_defaults(holdings: Holdings) -> SamplingDefaults | None:
    for agent, held in holdings.items():
        if held.vocab_size and (of_base := agent.state.info.sampling_defaults):
            return held.sampling_defaults or of_base
    return None


def _reported(holdings: Holdings) -> tuple[str, list[str]] | None:
    """Return the digest of a revision's tokenizer and the agents that have it, if any knows it."""
    found: dict[str, list[str]] = {}
    for agent, held in holdings.items():
        if held.tokenizer is not None:
            found.setdefault(held.tokenizer, []).append(agent.address.url)
    return next(iter(found.items()), None)
