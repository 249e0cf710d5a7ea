"""The routing policies. Each picks one candidate, and the first of any that tie."""

import math
from collections.abc import Callable, Sequence
from hashlib import sha256

from msgspec import Struct

from lorakeet_core.protocol.catalog import Routing
from lorakeet_router.routing.cost import Candidate, CostModel, Terms


class RoutingContext(Struct):
    """All that a policy knows when it picks an agent. It is kept to explain the choice."""

    candidates: Sequence[Candidate]
    prompt_tokens: int
    model: str
    """This is the adapter's name, or else a name for the tenant's use of the base model."""
    turn: int
    """This counts the pool's decisions so far."""
    costs: CostModel
    routing: Routing

    def terms(self, candidate: Candidate) -> Terms:
        return self.costs.terms(candidate, self.prompt_tokens, self.routing.added_work_weight)


def choose(context: RoutingContext) -> Candidate:
    return _POLICIES[context.routing.policy](context)


def _least_cost(context: RoutingContext) -> Candidate:
    cost = context.costs.cost
    tokens = context.prompt_tokens
    weight = context.routing.added_work_weight
    best = context.candidates[0]
    least = math.inf
    for candidate in context.candidates:
        backlog = candidate.backlog
        if backlog.queue - backlog.passable_seconds > least:
            continue  # No cost is below this wait.
        own = cost(candidate, tokens, weight)
        if own < least or (own == least and backlog.requests < best.backlog.requests):
            best = candidate
            least = own
    return best


def _round_robin(context: RoutingContext) -> Candidate:
    by_name = sorted(context.candidates, key=lambda candidate: candidate.agent)
    return by_name[context.turn % len(by_name)]


def _least_loaded(context: RoutingContext) -> Candidate:
    return min(context.candidates, key=_load)


def _consistent_hash(context: RoutingContext) -> Candidate:
    """Pick by rendezvous hashing, among the agents whose load is within a bound."""
    candidates = context.candidates
    model = context.model
    mean = sum(candidate.backlog.queue for candidate in candidates) / len(candidates)
    # The bound has room for this request, or an idle pool would allow no agent.
    own = context.prompt_tokens * context.costs.prefill_token
    bound = context.routing.load_factor * mean + own
    within = [candidate for candidate in candidates if candidate.backlog.queue <= bound]
    return min(within or candidates, key=lambda c: sha256(f"{model} {c.agent}".encode()).digest())


def _longest_prefix(context: RoutingContext) -> Candidate:
    bound = _least_loaded(context).backlog.queue + context.routing.max_imbalance
    within = (candidate for candidate in context.candidates if candidate.backlog.queue <= bound)
    return min(within, key=lambda candidate: (-candidate.hit_tokens, _load(candidate)))


def _load(candidate: Candidate) -> tuple[float, int]:
    return candidate.backlog.queue, candidate.backlog.requests


_POLICIES: dict[str, Callable[[RoutingContext], Candidate]] = {
    "lorakeet": _least_cost,
    "round-robin": _round_robin,
    "least-loaded": _least_loaded,
    "consistent-hash": _consistent_hash,
    "longest-prefix": _longest_prefix,
}
