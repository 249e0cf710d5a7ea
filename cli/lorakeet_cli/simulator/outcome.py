"""What a simulation comes to."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lorakeet_cli.simulator.job import Job
from lorakeet_cli.traffic.percentiles import percentiles
from lorakeet_core.wire import TIERS


@dataclass
class Outcome:
    requests: int
    too_long: int = 0
    pins_without_slot: int = 0
    prompt_tokens: int = 0
    hit_tokens: Counter[str] = field(default_factory=Counter)
    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    """The mean of each reply."""

    def note_first_token(self, job: Job, overhead: float) -> None:
        self.first_tokens.append(job.first_token_at - job.sent_at + overhead)
        self.prompt_tokens += job.request.input_length
        self.hit_tokens.update(job.hit_tokens)

    def note_end(self, job: Job, now: float) -> None:
        if job.generated > 1:
            self.gaps.append((now - job.first_token_at) / (job.generated - 1))

    def as_json(self) -> dict[str, Any]:
        tokens = self.prompt_tokens or 1
        return {
            "requests": self.requests,
            "tooLong": self.too_long,
            "pinsWithoutSlot": self.pins_without_slot,
            "hitRate": self.hit_tokens.total() / tokens,
            "hitRateByTier": {tier: self.hit_tokens[tier] / tokens for tier in TIERS},
            "ttft": percentiles(self.first_tokens),
            "tpot": percentiles(self.gaps),
        }
