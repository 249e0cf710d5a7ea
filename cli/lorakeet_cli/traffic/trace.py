"""Traffic without its text, as in Mooncake's traces."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

MAX_REQUESTS, MAX_IDS, MAX_TOKENS = 2_000_000, 50_000_000, 2**24


@dataclass(frozen=True, slots=True)
class Request:
    at: float
    """Seconds after the first."""
    input_length: int
    output_length: int
    blocks: tuple[int, ...]
    """An id for each block of the prompt, the last of which may be part full."""
    adapter: str | None = None


@dataclass(frozen=True)
class Trace:
    requests: list[Request]
    """In order of arrival."""
    block_tokens: int

    @property
    def seconds(self) -> float:
        return self.requests[-1].at

    @property
    def adapters(self) -> list[str]:
        """The busiest first."""
        uses = Counter(each.adapter for each in self.requests if each.adapter)
        return [adapter for adapter, _ in uses.most_common()]

    def sped_up(self, factor: float) -> "Trace":
        return self.of(replace(each, at=each.at / factor) for each in self.requests)

    def part(self, start: int, end: int | None) -> "Trace":
        requests = self.requests[start:end]
        return self.of(replace(each, at=each.at - requests[0].at) for each in requests)

    def of(self, requests: Iterable[Request]) -> "Trace":
        return Trace(list(requests), self.block_tokens)

    def best_hit_rate(self) -> float:
        """The share of prompt tokens that one cache without a limit would serve."""
        seen: dict[tuple[object, int], int] = {}
        numbers, hits = itertools.count(), 0
        for request in self.requests:
            parent: object = request.adapter
            for block in request.blocks[: (request.input_length - 1) // self.block_tokens]:
                hits += (parent, block) in seen
                parent = seen.setdefault((parent, block), next(numbers))
            if len(request.blocks) * self.block_tokens == request.input_length:
                seen.setdefault((parent, request.blocks[-1]), next(numbers))
        return hits * self.block_tokens / sum(each.input_length for each in self.requests)
