"""Synthetic traffic. Requests arrive at random, whether or not the earlier ones have ended."""
# MERGED Gives synthetic adapters to traffic that has none.
# MERGED One way to take percentiles, so that measured and simulated figures compare.

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from lorakeet_cli.traffic.traces import Request, Trace
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS

DEFAULT_ZIPF = 1.0

Blocks = tuple[int, ...]
Prompts = Iterator[tuple[str | None, Blocks]]


class Popularity:
    """The n-th adapter is drawn 1 / n^zipf times as often as the first."""

    def __init__(self, adapters: Sequence[str], zipf: float, rng: random.Random) -> None:
        self._adapters = adapters
        self._rng = rng
        weights = (rank**-zipf for rank in range(1, len(adapters) + 1))
        self._cumulative = list(itertools.accumulate(weights))

    def draw(self) -> str | None:
        if not self._adapters:
            return None
        return self._rng.choices(self._adapters, cum_weights=self._cumulative)[0]


def with_adapters(trace: Trace, adapters: Sequence[str], zipf: float, seed: int) -> Trace:
    """A conversation keeps its adapter. It is known by its first block that most others lack."""
    popularity = Popularity(adapters, zipf, random.Random(seed))
    uses = Counter(block for each in trace.requests for block in set(each.blocks))
    most = len(trace.requests) / 2
    chosen: dict[int, str | None] = {}
    requests = []
    for each in trace.requests:
        own = next((block for block in each.blocks if uses[block] <= most), each.blocks[-1])
        if own not in chosen:
            chosen[own] = popularity.draw()
        requests.append(replace(each, adapter=chosen[own]))
    return trace.of(requests)


@dataclass(frozen=True)
class Shape:
    """Prompts are made of whole blocks, so their parts are rounded up to those."""

    requests: int = 200
    rate: float = 1.0
    """Requests a second."""
    adapters: Sequence[str] = ()
    """The most popular first."""
    zipf: float = DEFAULT_ZIPF
    conversations: int = 32
    """Chats that are open at a time, or documents."""
    turns: int = 6
    context_tokens: int = 512
    """A chat's own opening, a document, or the body of a unique prompt."""
    question_tokens: int = 32
    reply_tokens: int = 32
    seed: int = 0


class _Writer:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.rng = random.Random(f"prompts {shape.seed}")
        self._popularity = Popularity(shape.adapters, shape.zipf, self.rng)
        self._ids = itertools.count()

    def text(self, tokens: int) -> Blocks:
        return tuple(itertools.islice(self._ids, -(-tokens // BLOCK_TOKENS)))

    def opening(self) -> tuple[str | None, Blocks]:
        return self._popularity.draw(), self.text(self.shape.context_tokens)

    def question(self) -> Blocks:
        return self.text(self.shape.question_tokens)


def _chats(writer: _Writer) -> Prompts:
    """A turn repeats the chat so far, with a scripted reply in place of the model's."""
    shape = writer.shape
    rng = writer.rng
    # The first chats are cut short at random, so that they do not all end together.
    chats = [(*writer.opening(), rng.randint(1, shape.turns)) for _ in range(shape.conversations)]
    while True:
        # Among the half that has waited longest, so that its last turn has had time to end.
        adapter, blocks, turns = chats.pop(rng.randrange(-(-len(chats) // 2)))
        yield adapter, (blocks := blocks + writer.question())
        if turns > 1:
            chats.append((adapter, blocks + writer.text(shape.reply_tokens), turns - 1))
        else:
            chats.append((*writer.opening(), shape.turns))


def _documents(writer: _Writer) -> Prompts:
    documents = [writer.opening() for _ in range(writer.shape.conversations)]
    while True:
        for adapter, blocks in documents:
            yield adapter, blocks + writer.question()
        writer.rng.shuffle(documents)


def _unique(writer: _Writer) -> Prompts:
    while True:
        adapter, blocks = writer.opening()
        yield adapter, blocks + writer.question()


WORKLOADS: dict[str, Callable[[_Writer], Prompts]] = {
    "chat": _chats,
    "documents": _documents,
    "unique": _unique,
}


def make_trace(workload: str, shape: Shape) -> Trace:
    """Another rate gives the same requests in the same order."""
    rng = random.Random(f"arrivals {shape.seed}")
    at = 0.0
    requests = []
    for adapter, blocks in itertools.islice(WORKLOADS[workload](_Writer(shape)), shape.requests):
        tokens = len(blocks) * BLOCK_TOKENS
        requests.append(Request(at, tokens, shape.reply_tokens, blocks, adapter))
        at += rng.expovariate(shape.rate)
    return Trace(requests, BLOCK_TOKENS)


def percentiles(values: Iterable[float]) -> dict[str, float | None]:
    """By nearest rank. With no values, each is None."""
    ranked = sorted(values)
    return {
        f"p{percent}": ranked[math.ceil(percent * len(ranked) / 100) - 1] if ranked else None
        for percent in (50, 90, 99)
    }
