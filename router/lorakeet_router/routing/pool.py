"""One pool as a router sees it: its agents, what they hold, and what it has sent them."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId, reusable_blocks
from lorakeet_core.protocol.catalog import AgentAddress, Routing
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_core.protocol.load import TYPICAL_REPLY_TOKENS, RequestProgress
from lorakeet_core.protocol.state_stream import RevisionState, StateUpdate
from lorakeet_router.routing.agent import AgentView
from lorakeet_router.routing.cost import Candidate, CostModel
from lorakeet_router.routing.policies import RoutingContext, choose
from lorakeet_router.routing.prefix_index import PrefixIndex

# A reply's last token may overtake the report of its blocks, so they stay provisional this long.
PROVISIONAL_SECONDS = 0.25


class Work(Struct):
    """What routing needs to know of a request."""

    revision: RevisionId | None
    tenant: str
    prompt_tokens: int
    sampling: SamplingParams
    keys: Callable[[str], Sequence[bytes]]
    """This returns the prompt's block keys under a model identity."""


class InFlight(Struct):
    """Work that counts as an agent's load, until the pool is told that it has ended."""

    work: Work
    agent: AgentView
    context: RoutingContext
    chosen: Candidate
    progress: RequestProgress
    provisional_keys: Sequence[bytes]

    @property
    def hit_tokens(self) -> int:
        return self.chosen.hit_tokens


class PoolView:
    def __init__(self, router: str, rng: random.Random) -> None:
        self.agents: dict[str, AgentView] = {}
        self.open: list[AgentView] = []
        """These agents take requests. The list is replaced, never changed."""
        self.prefix_index = PrefixIndex()
        self.costs = CostModel()
        self._router = router
        self._rng = rng
        self._turns = itertools.count()
        self._numbered: dict[int, AgentView] = {}
        self._identities: dict[str, int] = {}
        self._unswept = 0
        self._holdings: dict[RevisionId, dict[AgentView, RevisionState]] = {}
        self._sent_to: dict[RevisionId, set[AgentView]] = {}
        self._expiring: deque[tuple[float, Sequence[bytes], AgentView]] = deque()

    def holders(self, revision: RevisionId) -> Mapping[AgentView, RevisionState]:
        return self._holdings.get(revision, {})

    def apply(
        self, address: AgentAddress, state: AgentState, update: StateUpdate, now: float
    ) -> None:
        """Apply an update from an agent's state stream, which `state` already includes."""
        if update.info:
            self.remove(address.name)
            taken = self._unswept | sum(agent.bit for agent in self.agents.values())
            number = (~taken & (taken + 1)).bit_length() - 1  # This is the lowest free bit.
            self._numbered[number] = AgentView(address, state, number)
            self.agents[address.name] = self._numbered[number]
            self.costs = CostModel(agent.state.gauges.rates for agent in self.agents.values())
        agent = self.agents[address.name]
        if update.info or update.gauges.closed:
            self._list_agents()
        for revision in update.dropped_holdings:
            self._drop_holding(revision, agent)
            agent.note_holding(RevisionState(revision))
        for holding in update.holdings:
            agent.note_holding(holding)
            self._holdings.setdefault(holding.id, {})[agent] = holding
        self.prefix_index.apply(update, agent)
        agent.note_report(self._router, self.costs, now)
        agent.update_backlog(self.costs)

    def remove(self, name: str) -> None:
        """Remove an agent. Its blocks stop counting at once, and a `sweep` frees its bit."""
        if agent := self.agents.pop(name, None):
            del self._numbered[agent.number]
            self._unswept |= agent.bit
            self.prefix_index.clear_provisional(agent)
            for revision in agent.state.holdings:
                self._drop_holding(revision, agent)
            self._list_agents()

    def sweep(self) -> Iterator[None]:
        """Drop removed agents' blocks from the index, yielding after each short step."""
        if gone := self._unswept:
            yield from self.prefix_index.sweep(gone)
            self._unswept ^= gone

    def tick(self, now: float) -> None:
        self._expire_provisional(now)
        self.costs = CostModel(agent.state.gauges.rates for agent in self.agents.values())
        for agent in self.agents.values():
            agent.update_backlog(self.costs)

    def assign(
        self, work: Work, agents: Sequence[AgentView], routing: Routing, now: float
    ) -> InFlight:
        """Pick one of `agents`, and count the work as its load until `release`."""
        self._expire_provisional(now)
        revision = work.revision
        model = revision.name if revision else f"{work.tenant}:base"
        candidates = self._candidates(work, agents)
        turn = next(self._turns)
        context = RoutingContext(candidates, work.prompt_tokens, model, turn, self.costs, routing)
        best = choose(context)
        agent = self.agents[best.agent]
        keys = work.keys(agent.state.info.model_identity)
        provisional = self.prefix_index.add_provisional(
            keys, agent, best.hit_tokens // BLOCK_TOKENS
        )
        progress = RequestProgress(work.prompt_tokens - best.hit_tokens, work.sampling)
        agent.requests += 1
        agent.by_tenant.setdefault(work.tenant, set()).add(progress)
        agent.prompts += 1
        agent.prefill_tokens += progress.prefill_tokens
        agent.decode_tokens += progress.likely_tokens_left
        if revision and agent.note_sent(revision, best.adapter_bytes):
            self._sent_to.setdefault(revision, set()).add(agent)
        agent.update_backlog(self.costs)
        return InFlight(work, agent, context, best, progress, provisional)

    def advance(self, call: InFlight, tokens: int) -> None:
        """Note that the agent has generated more tokens."""
        agent = call.agent
        progress = call.progress
        left = progress.likely_tokens_left
        is_first = not progress.generated
        progress.generated += tokens
        agent.decode_tokens += progress.likely_tokens_left - left
        if is_first and tokens:
            agent.prompts -= 1
            agent.prefill_tokens -= progress.prefill_tokens
            agent.note_answer()
            agent.update_backlog(self.costs)

    def release(self, call: InFlight, now: float) -> None:
        """Stop counting the work as the agent's load."""
        agent = call.agent
        progress = call.progress
        revision = call.work.revision
        tenant = call.work.tenant
        agent.requests -= 1
        agent.by_tenant[tenant].remove(progress)
        if not agent.by_tenant[tenant]:
            del agent.by_tenant[tenant]
        agent.decode_tokens -= progress.likely_tokens_left
        if progress.generated:
            self._expiring.append((now + PROVISIONAL_SECONDS, call.provisional_keys, agent))
        else:
            agent.prompts -= 1
            agent.prefill_tokens -= progress.prefill_tokens
            self.prefix_index.remove_provisional(call.provisional_keys, agent)
        if revision and agent.note_ended(revision):
            self._sent_to[revision].remove(agent)
            if not self._sent_to[revision]:
                del self._sent_to[revision]
        agent.update_backlog(self.costs)

    def _candidates(self, work: Work, agents: Sequence[AgentView]) -> list[Candidate]:
        blocks: dict[int, int] = {}
        restores: dict[int, float] = {}
        reusable = reusable_blocks(work.prompt_tokens)
        for identity, among in self._identities.items():
            hits, seconds = self.prefix_index.match(
                work.keys(identity), reusable, among, self._numbered
            )
            blocks |= hits
            restores |= seconds
        levels: dict[AgentView, str] = {}
        sent_to: Collection[AgentView] = ()
        name = ""
        size = 0
        if revision := work.revision:
            name = revision.name
            holders = self.holders(revision)
            sent_to = self._sent_to.get(revision, ())
            unable = set()
            for agent, held in holders.items():
                levels[agent] = held.level
                # An agent that has not read its files yet does not know its size.
                size = size or held.footprint.lora_bytes
                if held.failure:
                    unable.add(agent)
            # An adapter that we have just asked for there is as good as loaded.
            for agent in sent_to:
                levels[agent] = "slot"
            if unable:
                agents = [agent for agent in agents if agent not in unable] or agents
        otherwise = "absent" if revision else "slot"
        steps = min(work.sampling.max_tokens, TYPICAL_REPLY_TOKENS)
        reads = steps * size * self.costs.adapter_byte
        # The list starts at random, so that ties spread new conversations over the agents' caches.
        start = self._rng.randrange(len(agents))
        candidates = []
        for agent in (*agents[start:], *agents[:start]):
            backlog = agent.backlog
            if not agent.has_room:
                backlog = agent.backlog_for(work.tenant, self.costs)
            tokens = blocks.get(agent.number, 0) * BLOCK_TOKENS
            tokens -= tokens % agent.block_tokens
            restore = restores.get(agent.number, 0.0)
            level = levels.get(agent, otherwise)
            # A step reads an adapter once, however many of its sequences use it.
            is_read = level == "slot" and (agent in sent_to or name in agent.in_use)
            added = 0.0 if is_read else reads
            candidates.append(Candidate(agent.name, backlog, tokens, restore, level, size, added))
        return candidates

    def _expire_provisional(self, now: float) -> None:
        while self._expiring and self._expiring[0][0] <= now:
            _, keys, agent = self._expiring.popleft()
            self.prefix_index.remove_provisional(keys, agent)

    def _list_agents(self) -> None:
        self.open = [agent for agent in self.agents.values() if not agent.state.gauges.closed]
        self._identities = {}
        for agent in self.open:
            identity = agent.state.info.model_identity
            self._identities[identity] = self._identities.get(identity, 0) | agent.bit

    def _drop_holding(self, revision: RevisionId, agent: AgentView) -> None:
        if holders := self._holdings.get(revision):
            holders.pop(agent, None)
            if not holders:
                del self._holdings[revision]
