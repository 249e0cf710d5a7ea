"""Predicts, in seconds, what a request would cost on an agent."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from lorakeet_core.protocol.state_stream import Rates

# A load serves later requests too, so only this much of it counts as added work.
LOAD_CHARGE_LIMIT = 0.3
# More keeps long prompts further from short ones, which gains no capacity and raises P99.
STALL_WEIGHT_LIMIT = 0.5


@dataclass(slots=True)
class Backlog:
    """What an agent's present work would cost any newcomer."""

    requests: int = 0
    queue: float = 0.0
    slot_wait: float = 0.0
    """For one whose adapter is not in a slot."""
    passable: int = 0
    """The waiting prompts that a shorter one would pass."""
    passable_seconds: float = 0.0
    """Their part of `queue`."""
    stall_weight: float = 0.0
    """A stalled reply keeps its seat and blocks longer, which matters as the batch fills."""

    def queue_for(self, prefill: float) -> float:
        """Of two prompts, one waits for the other: for as long as the shorter takes."""
        passed = self.passable_seconds - self.passable * prefill
        return self.queue - passed if passed > 0 else self.queue


@dataclass(slots=True)
class Candidate:
    agent: str
    backlog: Backlog
    hit_tokens: int = 0
    """In any tier."""
    restore: float = 0.0
    """Seconds, for those of the hits that lie below the device."""
    adapter_level: str = "slot"
    """Where the adapter is: slot, ram, disk or absent. The base model counts as in a slot."""


@dataclass(slots=True)
class Terms:
    """A cost, taken apart."""

    queue: float
    slot_wait: float
    adapter_load: float
    restore: float
    prefill: float
    added_work: float

    @property
    def first_token(self) -> float:
        return max(self.queue, self.slot_wait + self.adapter_load, self.restore) + self.prefill


class Prices:
    """New work is priced alike everywhere, so that noise in two timings never outweighs a hit."""

    def __init__(self, measured: Iterable[Rates] = ()) -> None:
        columns = zip(*(vars(rates).values() for rates in measured), strict=True)
        mean = Rates(*(fmean([rate for rate in column if rate] or [0.0]) for column in columns))
        self.prefill_token = mean.prefill_token
        self.decode_token = mean.decode_token
        self._load = {
            "ram": mean.copy,
            "disk": mean.copy + mean.read,
            "absent": mean.copy + mean.read + mean.fetch,
        }
        self._load_charge = {at: min(load, LOAD_CHARGE_LIMIT) for at, load in self._load.items()}

    def backlog(
        self,
        requests: int,
        prefill_tokens: int,
        decode_tokens: int,
        own: Rates,
        max_seqs: int,
        *,
        has_spare_slot: bool,
        passable: int = 0,
    ) -> Backlog:
        steps = decode_tokens / max(requests, 1) * own.step
        # This rate is the small difference of two timings. Taken alone, its noise skews a burst.
        decoding = decode_tokens * (own.decode_token + self.decode_token) / 2
        # A batch with free seats delays a newcomer little; a full one, by all the work it holds.
        prefill = prefill_tokens * own.prefill_token
        fullness = requests / max_seqs
        queue = prefill + decoding * min(fullness, 1.0)
        queue += steps * (requests // max_seqs)
        slot_wait = 0.0 if has_spare_slot else steps + decoding
        stall_weight = min(fullness, STALL_WEIGHT_LIMIT)
        return Backlog(requests, queue, slot_wait, passable, prefill * bool(passable), stall_weight)

    def cost(self, candidate: Candidate, prompt_tokens: int, added_work_weight: float) -> float:
        """The first token's time, and a charge for the work that the choice adds.

        Without that, hits are given up just when queues grow and prefill is dearest. The charge
        includes stalls: the work holds up every reply there, and the prompts it passes its own.
        """
        # Without `max`, since this runs for every agent, and a call would double its time.
        backlog = candidate.backlog
        wait = candidate.restore
        added = prefill = (prompt_tokens - candidate.hit_tokens) * self.prefill_token
        if (level := candidate.adapter_level) != "slot":
            if (loaded := backlog.slot_wait + self._load[level]) > wait:
                wait = loaded
            added += self._load_charge[level]
        if (queue := backlog.queue_for(prefill)) > wait:
            wait = queue
        stalls = added * backlog.requests + backlog.queue - queue
        return wait + prefill + added_work_weight * (added + backlog.stall_weight * stalls)

    def terms(self, candidate: Candidate, prompt_tokens: int, added_work_weight: float) -> Terms:
        """Those of `cost`, which is too often called to build them."""
        backlog = candidate.backlog
        level = candidate.adapter_level
        prefill = (prompt_tokens - candidate.hit_tokens) * self.prefill_token
        queue = backlog.queue_for(prefill)
        added = prefill + self._load_charge.get(level, 0.0)
        stalls = added * backlog.requests + backlog.queue - queue
        return Terms(
            queue,
            0.0 if level == "slot" else backlog.slot_wait,
            self._load.get(level, 0.0),
            candidate.restore,
            prefill,
            added_work_weight * (added + backlog.stall_weight * stalls),
        )
