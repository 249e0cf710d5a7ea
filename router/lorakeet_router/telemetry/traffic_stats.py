"""Counts of requests that can be added up, over time and over routers."""
# MERGED Tallies in steps of the wall clock, on which all routers agree.

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from lorakeet_core.types import Json
from lorakeet_router.inference.request_record import RequestRecord

# So a percentile is within 2.2% of a real time.
_BUCKETS_A_DOUBLING = 16
_PERCENTILES = (50, 90, 99)


KEPT_SECONDS = 900


@dataclass(slots=True)
class TrafficCounts:
    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    first_tokens: dict[int, int] = field(default_factory=dict)
    """How many came in each bucket of time."""

    def count(self, record: RequestRecord) -> None:
        self.requests += 1
        self.errors += record.status == 429 or record.status >= 500
        if seconds := record.first_token_seconds:
            usage = record.usage
            bucket = round(math.log2(seconds) * _BUCKETS_A_DOUBLING)
            self.prompt_tokens += usage.prompt_tokens
            self.cached_tokens += usage.cached_tokens
            self.output_tokens += usage.completion_tokens
            self.first_tokens[bucket] = self.first_tokens.get(bucket, 0) + 1

    def to_json(self) -> Json:
        return {
            "requests": self.requests,
            "errors": self.errors,
            "promptTokens": self.prompt_tokens,
            "cachedTokens": self.cached_tokens,
            "outputTokens": self.output_tokens,
            "hitRate": self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None,
            "firstToken": self._percentiles() or None,
        }

    def _percentiles(self) -> dict[str, float]:
        found: dict[str, float] = {}
        seen = 0
        count = sum(self.first_tokens.values())
        for bucket in sorted(self.first_tokens):
            seen += self.first_tokens[bucket]
            while len(found) < len(_PERCENTILES) and 100 * seen >= _PERCENTILES[len(found)] * count:
                found[f"p{_PERCENTILES[len(found)]}"] = round(
                    2 ** (bucket / _BUCKETS_A_DOUBLING), 6
                )
        return found


def total(tallies: Iterable[TrafficCounts]) -> TrafficCounts:
    whole = TrafficCounts()
    buckets = whole.first_tokens
    for tally in tallies:
        whole.requests += tally.requests
        whole.errors += tally.errors
        whole.prompt_tokens += tally.prompt_tokens
        whole.cached_tokens += tally.cached_tokens
        whole.output_tokens += tally.output_tokens
        for bucket, count in tally.first_tokens.items():
            buckets[bucket] = buckets.get(bucket, 0) + count
    return whole


Steps = dict[int, dict[str, TrafficCounts]]
"""By the time at which each begins."""


class TrafficTimeline:
    def __init__(self, step_seconds: int) -> None:
        self._step_seconds = step_seconds
        self._steps: Steps = {}

    def tally(self, key: str, now: float) -> TrafficCounts:
        if (start := self._start_of(now)) not in self._steps:
            self._steps = self.since(0, now) | {start: defaultdict(TrafficCounts)}
        return self._steps[start][key]

    def oldest(self, now: float) -> int:
        return self._start_of(now) - KEPT_SECONDS + self._step_seconds

    def since(self, time: float, now: float) -> Steps:
        first = max(self._start_of(time), self.oldest(now))
        return {start: step for start, step in self._steps.items() if start >= first}

    def _start_of(self, time: float) -> int:
        return int(time) // self._step_seconds * self._step_seconds
