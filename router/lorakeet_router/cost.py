"""Predicts, in seconds, what a request would cost on each agent, and takes the least."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from lorakeet_core.wire import Load, Rates

# A choice is charged for the work it adds as well as for the wait, or hits are given up just when
# queues grow and prefill is dearest.
ADDED_WORK_WEIGHT = 1.0
# A load serves later requests too, so only this much of it counts as added work.
LOAD_CHARGE_LIMIT = 0.3


@dataclass(frozen=True)
class Restore:
    tokens: int
    seconds_per_token: float


@dataclass(frozen=True)
class Candidate:
    agent: str
    rates: Rates
    load: Load
    max_seqs: int
    hit_tokens: int
    """In any tier."""
    adapter_level: str = "slot"
    """Where the adapter is: slot, ram, disk or absent. The base model counts as in a slot."""
    has_spare_slot: bool = True
    restores: tuple[Restore, ...] = ()
    """Those of the hits that lie below the device."""


@dataclass(frozen=True)
class Cost:
    candidate: Candidate
    queue: float
    slot_wait: float
    adapter_load: float
    restore: float
    prefill: float

    @property
    def first_token(self) -> float:
        return max(self.queue, self.slot_wait + self.adapter_load, self.restore) + self.prefill

    @property
    def total(self) -> float:
        added = self.prefill + min(self.adapter_load, LOAD_CHARGE_LIMIT)
        return self.first_token + ADDED_WORK_WEIGHT * added


def rank(candidates: Sequence[Candidate], prompt_tokens: int) -> list[Cost]:
    """Cheapest first. A tie keeps the order given."""
    typical = _typical_rates(candidates)
    costs = (_cost(candidate, prompt_tokens, typical) for candidate in candidates)
    return sorted(costs, key=lambda cost: (cost.total, cost.candidate.load.requests))


def _cost(candidate: Candidate, prompt_tokens: int, typical: Rates) -> Cost:
    load, own = candidate.load, candidate.rates
    steps_left = load.decode_tokens / max(load.requests, 1)
    # This rate is the small difference of two timings. Taken alone, its noise skews a burst.
    decoding = load.decode_tokens * (own.decode_token + typical.decode_token) / 2
    # A batch with free seats delays a newcomer little; a full one, by all the work it holds.
    queue = load.prefill_tokens * own.prefill_token
    queue += decoding * min(load.requests / candidate.max_seqs, 1.0)
    queue += steps_left * own.step * (load.requests // candidate.max_seqs)
    needs_slot = candidate.adapter_level != "slot" and not candidate.has_spare_slot
    adapter_load = {
        "slot": 0.0,
        "ram": typical.copy,
        "disk": typical.copy + typical.read,
        "absent": typical.copy + typical.read + typical.fetch,
    }[candidate.adapter_level]
    return Cost(
        candidate,
        queue=queue,
        slot_wait=steps_left * own.step + decoding if needs_slot else 0.0,
        adapter_load=adapter_load,
        # Capped, so that a pool which always restores sends a prompt to where it lies.
        restore=sum(
            restore.tokens * min(restore.seconds_per_token, typical.prefill_token)
            for restore in candidate.restores
        ),
        prefill=(prompt_tokens - candidate.hit_tokens) * typical.prefill_token,
    )


def _typical_rates(candidates: Sequence[Candidate]) -> Rates:
    """New work is priced alike everywhere, so that noise in two timings never outweighs a hit."""
    columns = zip(*(vars(candidate.rates).values() for candidate in candidates), strict=True)
    return Rates(*(fmean([rate for rate in column if rate] or [0.0]) for column in columns))
