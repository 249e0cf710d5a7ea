"""Predicts, in seconds, what a request would cost on an agent."""

from collections.abc import Iterable
from dataclasses import fields
from operator import attrgetter
from statistics import fmean

from msgspec import Struct

from lorakeet_core.protocol.footprint import UNLIMITED
from lorakeet_core.protocol.state_stream import Rates

# A load serves later requests too, so only this much of it counts as added work.
LOAD_CHARGE_LIMIT = 0.3
# A higher limit keeps long prompts further from short ones, which gains no capacity and raises P99.
STALL_WEIGHT_LIMIT = 0.5
# With no slot to spare, not even an adapter of unknown size can be loaded.
NO_SLOT = -1

_each_rate = attrgetter(*(rate.name for rate in fields(Rates)))


# Requests' records keep thousands of these, so the garbage collector is spared them.
class Backlog(Struct, gc=False):
    """What an agent's present work would cost a new request, in seconds."""

    requests: int = 0
    queue: float = 0.0
    slot_wait: float = 0.0
    """A request waits this long if its adapter is not in a slot, and is over `spare_bytes`."""
    passable: int = 0
    """This counts the waiting prompts that a shorter one would pass."""
    passable_seconds: float = 0.0
    """This is their part of `queue`."""
    stall_weight: float = 0.0
    """A stalled reply keeps its place and its KV longer, which matters as the batch fills."""
    spare_bytes: int = NO_SLOT

    def queue_for(self, prefill: float) -> float:
        """Return a prompt's wait. It waits for a passable one only as long as the shorter takes."""
        passed = self.passable_seconds - self.passable * prefill
        return self.queue - passed if passed > 0 else self.queue


class Candidate(Struct, gc=False):
    """An agent that could take a request, and what it holds of that request."""

    agent: str
    backlog: Backlog
    hit_tokens: int = 0
    """These prompt tokens are cached, in any tier."""
    restore: float = 0.0
    """It takes this many seconds to restore the hits that lie below the device."""
    adapter_level: str = "slot"
    """This is slot, ram, disk or absent. The base model counts as in a slot."""
    adapter_bytes: int = 0
    adapter_reads: float = 0.0
    """The reply's steps take this many seconds to read an adapter that no other one there uses."""


class Terms(Struct, gc=False):
    """The parts of a cost, in seconds."""

    queue: float
    slot_wait: float
    adapter_load: float
    restore: float
    prefill: float
    added_work: float

    @property
    def first_token(self) -> float:
        return max(self.queue, self.slot_wait + self.adapter_load, self.restore) + self.prefill


class CostModel:
    """Prices new work at the pool's mean rates, so that noise in timings never outweighs a hit."""

    def __init__(self, measured: Iterable[Rates] = ()) -> None:
        columns = zip(*map(_each_rate, measured), strict=True)
        mean = Rates(*(fmean([rate for rate in column if rate] or [0.0]) for column in columns))
        self.prefill_token = mean.prefill_token
        self.decode_token = mean.decode_token
        self.adapter_byte = mean.adapter_byte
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
        seats: int,
        *,
        spare_bytes: int = UNLIMITED,
        passable: int = 0,
    ) -> Backlog:
        """Price an agent's work. `seats` is how many such requests its batch and its KV hold."""
        steps = decode_tokens / max(requests, 1) * own.step
        # This rate is the small difference of two timings. Taken alone, its noise skews a burst.
        decoding = decode_tokens * (own.decode_token + self.decode_token) / 2
        # A batch with room delays a new request little; a full one, by all the work it holds.
        prefill = prefill_tokens * own.prefill_token
        fullness = requests / seats
        queue = prefill + decoding * min(fullness, 1.0)
        queue += steps * (requests // seats)
        slot_wait = steps + decoding
        stall_weight = min(fullness, STALL_WEIGHT_LIMIT)
        passable_seconds = prefill if passable else 0.0
        return Backlog(
            requests, queue, slot_wait, passable, passable_seconds, stall_weight, spare_bytes
        )

    def cost(self, candidate: Candidate, prompt_tokens: int, added_work_weight: float) -> float:
        """Return the time to the first token, plus a charge for the work that the choice adds.

        Without the charge, hits are given up just when queues grow and prefill is dearest. It
        includes stalls: the work delays every reply there, and the prompts it passes delay its own.
        """
        # This runs for every agent, and calls to `max` would double its time.
        backlog = candidate.backlog
        wait = candidate.restore
        prefill = (prompt_tokens - candidate.hit_tokens) * self.prefill_token
        added = prefill + candidate.adapter_reads
        if (level := candidate.adapter_level) != "slot":
            loaded = self._load[level]
            if candidate.adapter_bytes > backlog.spare_bytes:
                loaded += backlog.slot_wait
            if loaded > wait:
                wait = loaded
            added += self._load_charge[level]
        if (queue := backlog.queue_for(prefill)) > wait:
            wait = queue
        stalls = added * backlog.requests + backlog.queue - queue
        return wait + prefill + added_work_weight * (added + backlog.stall_weight * stalls)

    def terms(self, candidate: Candidate, prompt_tokens: int, added_work_weight: float) -> Terms:
        """Return the parts of `cost`, which is called too often to build them itself."""
        backlog = candidate.backlog
        level = candidate.adapter_level
        prefill = (prompt_tokens - candidate.hit_tokens) * self.prefill_token
        queue = backlog.queue_for(prefill)
        added = prefill + candidate.adapter_reads + self._load_charge.get(level, 0.0)
        lacks_room = level != "slot" and candidate.adapter_bytes > backlog.spare_bytes
        stalls = added * backlog.requests + backlog.queue - queue
        return Terms(
            queue,
            backlog.slot_wait if lacks_room else 0.0,
            self._load.get(level, 0.0),
            candidate.restore,
            prefill,
            added_work_weight * (added + backlog.stall_weight * stalls),
        )
