"""Counts of requests for the dashboard, which can be added up over time and over routers."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeVar

from lorakeet_core.runtime.batches import batches
from lorakeet_core.types import Json
from lorakeet_router.inference.request_record import RequestRecord

KEPT_SECONDS = 900
# With buckets this fine, a percentile is within 2.2% of a real time.
_BUCKETS_PER_DOUBLING = 16
# Usual times then have the buckets 0 to 256, numbers that take Python no memory.
_BUCKET_ZERO_SECONDS = 0.001

T = TypeVar("T")


@dataclass(slots=True)
class TrafficCounts:
    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    first_tokens: dict[int, int] = field(default_factory=dict)
    """This is a histogram of the time to the first token, in logarithmic buckets."""
    refused: int = 0
    """These got a status below 500 that is not 429. The rest that failed are `errors`."""
    causes: dict[str, int] = field(default_factory=dict)
    """This counts the errors and the refusals by cause."""
    device_seconds: float = 0.0

    def add(self, record: RequestRecord) -> None:
        self.requests += 1
        if status := record.status:
            if status == 429 or status >= 500:
                self.errors += 1
            else:
                self.refused += 1
            self.causes[record.cause] = self.causes.get(record.cause, 0) + 1
        if seconds := record.first_token_seconds:
            self.prompt_tokens += record.usage.prompt_tokens
            self.cached_tokens += record.usage.cached_tokens
            self.output_tokens += record.usage.completion_tokens
            self.device_seconds += record.usage.device_seconds
            bucket = round(math.log2(seconds / _BUCKET_ZERO_SECONDS) * _BUCKETS_PER_DOUBLING)
            self.first_tokens[bucket] = self.first_tokens.get(bucket, 0) + 1

    def include(self, other: "TrafficCounts") -> None:
        self.requests += other.requests
        self.errors += other.errors
        self.refused += other.refused
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.output_tokens += other.output_tokens
        self.device_seconds += other.device_seconds
        _add_counts(self.first_tokens, other.first_tokens)
        _add_counts(self.causes, other.causes)

    def to_json(self) -> Json:
        return {
            "requests": self.requests,
            "errors": self.errors,
            "refused": self.refused,
            "causes": dict(self.causes),
            "promptTokens": self.prompt_tokens,
            "cachedTokens": self.cached_tokens,
            "outputTokens": self.output_tokens,
            "deviceSeconds": round(self.device_seconds, 6),
            "hitRate": self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None,
            "firstToken": self._percentiles() if self.first_tokens else None,
        }

    def _percentiles(self) -> dict[str, float]:
        buckets = sorted(self.first_tokens)
        cumulative = list(accumulate(self.first_tokens[bucket] for bucket in buckets))
        found = {}
        for percent in (50, 90, 99):
            bucket = buckets[bisect_left(cumulative, percent * cumulative[-1] / 100)]
            found[f"p{percent}"] = round(
                _BUCKET_ZERO_SECONDS * 2 ** (bucket / _BUCKETS_PER_DOUBLING), 6
            )
        return found


def _add_counts(counts: dict[T, int], more: dict[T, int]) -> None:
    if not counts:
        counts.update(more)
        return
    for key, count in more.items():
        counts[key] = counts.get(key, 0) + count


def total(parts: Iterable[TrafficCounts]) -> TrafficCounts:
    whole = TrafficCounts()
    for part in parts:
        whole.include(part)
    return whole


Steps = dict[int, dict[str, TrafficCounts]]
"""Maps the time at which each step begins to its counts by key."""


async def totals_by_key(steps: Steps) -> dict[str, TrafficCounts]:
    totals: dict[str, TrafficCounts] = defaultdict(TrafficCounts)
    async for (step,) in batches(steps.values(), 1):
        for key, counts in step.items():
            totals[key].include(counts)
    return totals


class TrafficTimeline:
    """Keeps `KEPT_SECONDS` of counts in steps of the wall clock, on which all routers agree."""

    def __init__(self, step_seconds: int) -> None:
        self._step_seconds = step_seconds
        self._steps: Steps = {}

    def counts(self, key: str, now: float) -> TrafficCounts:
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
