"""The measures in which Lorakeet meets its peers.

The mixed batch is 16 greedy requests at once over 8 adapters, with 256 tokens in and 64 out. Its
time includes prefill. The first token is that of a 1,024-token prompt on an adapter. When that is
cached, Lorakeet and llama.cpp each run its last token again. Decoding follows 256 tokens of prompt.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

from contestants.contestant import Contestant
from limits import Limits
from race_table import Table
from roofline import Roofline
from workload import ADAPTERS, LONG_PROMPT, REQUESTS, TOKENS_IN, TOKENS_OUT, Request, new_request

WARM_UP_TOKENS_IN = 32
WARM_UP_TOKENS_OUT = 4


class Race(ABC):
    """A round's seed gives every contestant the same new prompts."""

    name: str
    tables: list[Table]

    def __init__(self, adapters: list[str]) -> None:
        self._adapters = adapters

    @abstractmethod
    def requests(self, seed: int) -> list[Request]: ...

    @abstractmethod
    def run(self, contestant: Contestant, seed: int) -> None: ...

    @abstractmethod
    def derive_limits(self, roofline: Roofline, limits: Limits) -> None: ...

    @abstractmethod
    def warm_up(self, contestant: Contestant) -> None: ...


class MixedBatch(Race):
    name = "mixed"

    def __init__(self, adapters: list[str]) -> None:
        super().__init__(adapters)
        title = f"{REQUESTS} requests over {ADAPTERS} adapters, {TOKENS_IN} in and {TOKENS_OUT} out"
        self.tables = [Table(title, REQUESTS * TOKENS_OUT)]

    def requests(self, seed: int) -> list[Request]:
        # Those of one adapter are neighbours, which is the kindest order for llama.cpp.
        names = [name for name in self._adapters for _ in range(REQUESTS // ADAPTERS)]
        return [new_request(name, f"mixed {seed} {n}") for n, name in enumerate(names)]

    def run(self, contestant: Contestant, seed: int) -> None:
        replies = contestant.generate(self.requests(seed))
        self.tables[0].add(contestant.name, max(reply.arrivals[-1] for reply in replies), replies)

    def derive_limits(self, roofline: Roofline, limits: Limits) -> None:
        requests = self.requests(0)
        least = roofline.prefill(limits, requests) + roofline.decoding(limits, requests)
        self.tables[0].least_seconds.append(least)

    def warm_up(self, contestant: Contestant) -> None:
        contestant.generate(list(map(_shortened, self.requests(-1))))


class FirstToken(Race):
    name = "first-token"

    def __init__(self, adapters: list[str]) -> None:
        super().__init__(adapters)
        title = f"First token of a {LONG_PROMPT}-token prompt on an adapter"
        self.tables = [Table(f"{title}, cold"), Table(f"{title}, cached")]

    def requests(self, seed: int) -> list[Request]:
        return [new_request(self._adapters[0], f"long {seed}", LONG_PROMPT, 1)]

    def run(self, contestant: Contestant, seed: int) -> None:
        for table in self.tables if contestant.has_cache else self.tables[:1]:
            replies = contestant.generate(self.requests(seed))
            table.add(contestant.name, replies[0].arrivals[0], replies)

    def derive_limits(self, roofline: Roofline, limits: Limits) -> None:
        cold, cached = self.tables
        cold.least_seconds.append(roofline.prefill(limits, self.requests(0)))
        cached.least_seconds.append(roofline.cached_prefill(limits, self.requests(0)))

    def warm_up(self, contestant: Contestant) -> None:
        """At full length, since kernels and buffers are made for each shape."""
        contestant.generate(self.requests(-1))


class Decoding(Race):
    name = "decode"

    def __init__(self, adapters: list[str]) -> None:
        super().__init__(adapters)
        title = f"Decoding one sequence after {TOKENS_IN} tokens, on"
        self.tables = [Table(f"{title} {on}", TOKENS_OUT - 1) for on in ("an adapter", "the base")]

    def requests(self, seed: int) -> list[Request]:
        return [new_request(name, f"decode {seed} {name}") for name in (self._adapters[0], None)]

    def run(self, contestant: Contestant, seed: int) -> None:
        for table, request in zip(self.tables, self.requests(seed), strict=True):
            (reply,) = contestant.generate([request])
            table.add(contestant.name, reply.arrivals[-1] - reply.arrivals[0], [reply])

    def derive_limits(self, roofline: Roofline, limits: Limits) -> None:
        for table, request in zip(self.tables, self.requests(0), strict=True):
            table.least_seconds.append(roofline.decoding(limits, [request]))

    def warm_up(self, contestant: Contestant) -> None:
        for request in self.requests(-1):
            contestant.generate([_shortened(request)])


def _shortened(request: Request) -> Request:
    return replace(request, prompt=request.prompt[:WARM_UP_TOKENS_IN], count=WARM_UP_TOKENS_OUT)


RACES = {race.name: race for race in (MixedBatch, FirstToken, Decoding)}
