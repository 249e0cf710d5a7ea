"""One pool as a router sees it: its agents, what they hold, and what it has sent them."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId, reusable_blocks
from lorakeet_core.protocol.catalog import AgentAddress, Routing
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_core.protocol.load import Progress
from lorakeet_core.protocol.state_stream import RevisionState, StateUpdate
from lorakeet_router.routing.agent import AgentView
from lorakeet_router.routing.cost import Candidate, Prices
from lorakeet_router.routing.policies import RoutingContext, choose
from lorakeet_router.routing.prefix_index import Reach

# The last word of a reply may overtake the state stream's news of its blocks.
PROMISE_SECONDS = 0.25


@dataclass(slots=True)
class Work:
    revision: RevisionId | None
    tenant: str
    prompt_tokens: int
    sampling: SamplingParams
    keys: Callable[[str], Sequence[bytes]]
    """Under a model identity."""


@dataclass(slots=True)
class InFlight:
    agent: AgentView
    revision: RevisionId | None
    question: RoutingContext
    chosen: Candidate
    progress: Progress
    promised: Sequence[bytes]
    tenant: str

    @property
    def hit_tokens(self) -> int:
        return self.chosen.hit_tokens


class PoolView:
    def __init__(self, router: str, rng: random.Random) -> None:
        self.agents: dict[str, AgentView] = {}
        self.open: list[AgentView] = []
        """Those that take requests. It is replaced, never changed."""
        self.reach = Reach()
        self.prices = Prices()
        self._router = router
        self._rng = rng
        self._turns = itertools.count()
        self._numbered: dict[int, AgentView] = {}
        self._identities: dict[str, int] = {}
        self._unswept = 0
        self._holdings: dict[RevisionId, dict[AgentView, RevisionState]] = {}
        self._sent_to: dict[RevisionId, set[AgentView]] = {}
        self._lapsing: deque[tuple[float, InFlight]] = deque()

    def holders(self, revision: RevisionId) -> Mapping[AgentView, RevisionState]:
        return self._holdings.get(revision, {})

    def apply(
        self, address: AgentAddress, state: AgentState, update: StateUpdate, now: float
    ) -> None:
        """`state` has the update already."""
        if update.info:
            self.remove(address.name)
            taken = self._unswept | sum(agent.bit for agent in self.agents.values())
            number = (~taken & (taken + 1)).bit_length() - 1
            self.agents[address.name] = self._numbered[number] = AgentView(address, state, number)
            self.prices = Prices(agent.state.gauges.rates for agent in self.agents.values())
        agent = self.agents[address.name]
        if update.info or update.gauges.closed:
            self._list_agents()
        for revision in update.dropped_holdings:
            self._drop_holding(revision, agent)
        for holding in update.holdings:
            self._holdings.setdefault(holding.id, {})[agent] = holding
        self.reach.apply(update, agent)
        agent.note_report(self._router, self.prices, now)
        agent.reprice(self.prices)

    def remove(self, name: str) -> None:
        """Its blocks count for nothing at once, and its bit is used again after a `sweep`."""
        if agent := self.agents.pop(name, None):
            del self._numbered[agent.number]
            self._unswept |= agent.bit
            self.reach.forget_promises(agent)
            for revision in agent.state.holdings:
                self._drop_holding(revision, agent)
            self._list_agents()

    def sweep(self) -> Iterator[None]:
        """In short steps."""
        if gone := self._unswept:
            yield from self.reach.sweep(gone)
            self._unswept ^= gone

    def tick(self, now: float) -> None:
        self._withdraw_lapsed(now)
        self.prices = Prices(agent.state.gauges.rates for agent in self.agents.values())
        for agent in self.agents.values():
            agent.reprice(self.prices)

    def send(
        self, work: Work, agents: Sequence[AgentView], routing: Routing, now: float
    ) -> InFlight:
        """Chooses one of `agents`, and counts the work as its own until `land`."""
        self._withdraw_lapsed(now)
        revision = work.revision
        model = revision.name if revision else f"{work.tenant}:base"
        candidates = self._candidates(work, agents)
        turn = next(self._turns)
        question = RoutingContext(candidates, work.prompt_tokens, model, turn, self.prices, routing)
        best = choose(question)
        agent = self.agents[best.agent]
        promised = self.reach.promise(
            work.keys(agent.state.info.model_identity), agent, best.hit_tokens // BLOCK_TOKENS
        )
        progress = Progress(work.prompt_tokens - best.hit_tokens, work.sampling)
        agent.requests += 1
        agent.by_tenant.setdefault(work.tenant, set()).add(progress)
        agent.prompts += 1
        agent.prefill_tokens += progress.prefill_tokens
        agent.decode_tokens += progress.likely_tokens_left
        if revision:
            agent.revisions[revision] = agent.revisions.get(revision, 0) + 1
            self._sent_to.setdefault(revision, set()).add(agent)
        agent.reprice(self.prices)
        return InFlight(agent, revision, question, best, progress, promised, work.tenant)

    def advance(self, flight: InFlight, tokens: int) -> None:
        agent = flight.agent
        progress = flight.progress
        left = progress.likely_tokens_left
        is_first = not progress.generated
        progress.generated += tokens
        agent.decode_tokens += progress.likely_tokens_left - left
        if is_first and tokens:
            agent.prompts -= 1
            agent.prefill_tokens -= progress.prefill_tokens
            agent.note_answer()
            agent.reprice(self.prices)

    def land(self, flight: InFlight, now: float) -> None:
        agent = flight.agent
        progress = flight.progress
        revision = flight.revision
        agent.requests -= 1
        agent.by_tenant[flight.tenant].remove(progress)
        if not agent.by_tenant[flight.tenant]:
            del agent.by_tenant[flight.tenant]
        agent.decode_tokens -= progress.likely_tokens_left
        if progress.generated:
            self._lapsing.append((now + PROMISE_SECONDS, flight))
        else:
            agent.prompts -= 1
            agent.prefill_tokens -= progress.prefill_tokens
            self.reach.withdraw(flight.promised, agent)
        if revision and (others := agent.revisions.pop(revision) - 1):
            agent.revisions[revision] = others
        elif revision:
            self._sent_to[revision].remove(agent)
            if not self._sent_to[revision]:
                del self._sent_to[revision]
        agent.reprice(self.prices)

    def _candidates(self, work: Work, agents: Sequence[AgentView]) -> list[Candidate]:
        blocks: dict[int, int] = {}
        restores: dict[int, float] = {}
        reusable = reusable_blocks(work.prompt_tokens)
        for identity, among in self._identities.items():
            keys = work.keys(identity)
            found = self.reach.measure(keys, reusable, among, self._numbered)
            blocks |= found[0]
            restores |= found[1]
        levels: dict[AgentView, str] = {}
        if revision := work.revision:
            holders = self.holders(revision)
            levels = {agent: held.level for agent, held in holders.items()}
            # An adapter that we have just asked for there is as good as loaded.
            levels |= dict.fromkeys(self._sent_to.get(revision, ()), "slot")
            if unable := {agent for agent, held in holders.items() if held.failure}:
                agents = [agent for agent in agents if agent not in unable] or agents
        otherwise = "absent" if revision else "slot"
        # From any start, so that ties spread new conversations over the agents' caches.
        start = self._rng.randrange(len(agents))
        return [
            Candidate(
                agent.name,
                agent.backlog if agent.has_seats else agent.backlog_for(work.tenant, self.prices),
                (hits := blocks.get(agent.number, 0) * BLOCK_TOKENS) - hits % agent.block_tokens,
                restores.get(agent.number, 0.0),
                levels.get(agent, otherwise),
            )
            for agent in (*agents[start:], *agents[:start])
        ]

    def _withdraw_lapsed(self, now: float) -> None:
        while self._lapsing and self._lapsing[0][0] <= now:
            _, flight = self._lapsing.popleft()
            self.reach.withdraw(flight.promised, flight.agent)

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
