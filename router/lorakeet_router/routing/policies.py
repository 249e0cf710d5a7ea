"""The ways to choose among candidates. Of equals, each takes the first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256

from lorakeet_core.protocol.catalog import Routing
from lorakeet_router.routing.cost import Candidate, Prices, Terms


@dataclass(slots=True)
class RoutingContext:
    candidates: Sequence[Candidate]
    prompt_tokens: int
    model: str
    """The adapter's name, or else one for a tenant's use of the base model."""
    turn: int
    """How many decisions the pool has had."""
    prices: Prices
    routing: Routing

    def terms(self, candidate: Candidate) -> Terms:
        return self.prices.terms(candidate, self.prompt_tokens, self.routing.added_work_weight)


def choose(question: RoutingContext) -> Candidate:
    return _POLICIES[question.routing.policy](question)


def _least_cost(question: RoutingContext) -> Candidate:
    cost = question.prices.cost
    tokens = question.prompt_tokens
    weight = question.routing.added_work_weight
    best = question.candidates[0]
    least = math.inf
    for candidate in question.candidates:
        backlog = candidate.backlog
        floor = backlog.queue - backlog.passable_seconds
        if floor <= least and (own := cost(candidate, tokens, weight)) <= least:
            is_better = own < least or backlog.requests < best.backlog.requests
            best = candidate if is_better else best
            least = own
    return best


def _round_robin(question: RoutingContext) -> Candidate:
    by_name = sorted(question.candidates, key=lambda candidate: candidate.agent)
    return by_name[question.turn % len(by_name)]


def _least_loaded(question: RoutingContext) -> Candidate:
    return min(question.candidates, key=_load)


def _consistent_hash(question: RoutingContext) -> Candidate:
    """Rendezvous hashing. The bound has room for this request, or an idle pool would allow none."""
    candidates = question.candidates
    model = question.model
    mean = sum(candidate.backlog.queue for candidate in candidates) / len(candidates)
    own = question.prompt_tokens * question.prices.prefill_token
    bound = question.routing.load_factor * mean + own
    within = [candidate for candidate in candidates if candidate.backlog.queue <= bound]
    return min(within or candidates, key=lambda c: sha256(f"{model} {c.agent}".encode()).digest())


def _longest_prefix(question: RoutingContext) -> Candidate:
    bound = _least_loaded(question).backlog.queue + question.routing.max_imbalance
    within = (candidate for candidate in question.candidates if candidate.backlog.queue <= bound)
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
