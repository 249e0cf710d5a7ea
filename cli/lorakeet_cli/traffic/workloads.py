"""Makes synthetic traffic with Poisson arrivals, and gives traffic its adapters."""

import itertools
import math
import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from lorakeet_cli.traffic.traces import Request, Trace
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS

DEFAULT_ZIPF = 1.0

Blocks = tuple[int, ...]
Prompts = Iterator[tuple[str | None, Blocks]]


def _zipf_draws(adapters: Sequence[str], zipf: float, rng: random.Random) -> Iterator[str | None]:
    """Draw adapters for ever, the n-th of them 1 / n^zipf times as often as the first."""
    weights = list(itertools.accumulate(rank**-zipf for rank in range(1, len(adapters) + 1)))
    while True:
        yield rng.choices(adapters, cum_weights=weights)[0] if adapters else None


def with_adapters(trace: Trace, adapters: Sequence[str], zipf: float, seed: int) -> Trace:
    """Draw an adapter for each conversation, which is known by its first uncommon block."""
    draws = _zipf_draws(adapters, zipf, random.Random(seed))
    uses = Counter(block for each in trace.requests for block in set(each.blocks))
    most = len(trace.requests) / 2
    chosen: dict[int, str | None] = {}
    requests = []
    for each in trace.requests:
        own = next((block for block in each.blocks if uses[block] <= most), each.blocks[-1])
        if own not in chosen:
            chosen[own] = next(draws)
        requests.append(replace(each, adapter=chosen[own]))
    return replace(trace, requests=requests, ranks={})


def with_adapters_by_turn(trace: Trace, adapters: Sequence[str], zipf: float, seed: int) -> Trace:
    """Draw an adapter for each request, so that a conversation moves between them."""
    draws = _zipf_draws(adapters, zipf, random.Random(seed))
    requests = [replace(each, adapter=next(draws)) for each in trace.requests]
    return replace(trace, requests=requests, ranks={})


def with_ranks(trace: Trace, ranks: Sequence[int], seed: int) -> Trace:
    """Draw one of the ranks for each adapter."""
    rng = random.Random(f"ranks {seed}")
    return replace(trace, ranks={name: rng.choice(ranks) for name in sorted(trace.adapters)})


def with_activation(trace: Trace, tokens: int) -> Trace:
    """Make every adapter an activated one, which comes on for a prompt's last tokens."""
    requests = [
        replace(each, invocation_start=max(each.input_length - tokens, 0)) if each.adapter else each
        for each in trace.requests
    ]
    return replace(trace, requests=requests)


@dataclass(frozen=True)
class Shape:
    """The parameters of a workload. Each part of a prompt is rounded up to whole blocks."""

    requests: int = 200
    rate: float = 1.0
    """The mean number of requests a second."""
    adapters: Sequence[str] = ()
    """The adapters to call, with the most popular first."""
    zipf: float = DEFAULT_ZIPF
    conversations: int = 32
    """The number of chats that are open at a time, or of documents."""
    turns: int = 6
    context_tokens: int = 512
    """The length of a chat's opening, of a document, or of the body of a unique prompt."""
    question_tokens: int = 32
    reply_tokens: int = 32
    seed: int = 0


class _Writer:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.rng = random.Random(f"prompts {shape.seed}")
        self._draws = _zipf_draws(shape.adapters, shape.zipf, self.rng)
        self._ids = itertools.count()

    def text(self, tokens: int) -> Blocks:
        return tuple(itertools.islice(self._ids, -(-tokens // BLOCK_TOKENS)))

    def opening(self) -> tuple[str | None, Blocks]:
        return next(self._draws), self.text(self.shape.context_tokens)

    def question(self) -> Blocks:
        return self.text(self.shape.question_tokens)


def _chats(writer: _Writer) -> Prompts:
    """Yield turns, each of which repeats its chat so far, with scripted replies."""
    shape = writer.shape
    rng = writer.rng
    # The first chats are cut short at random, so that they do not all end together.
    chats = [(*writer.opening(), rng.randint(1, shape.turns)) for _ in range(shape.conversations)]
    while True:
        # A chat from the half that has waited longest has had time to finish its last turn.
        adapter, blocks, turns = chats.pop(rng.randrange(-(-len(chats) // 2)))
        blocks += writer.question()
        yield adapter, blocks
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
    """Make a workload's trace. Another rate gives the same requests in the same order."""
    rng = random.Random(f"arrivals {shape.seed}")
    at = 0.0
    requests = []
    for adapter, blocks in itertools.islice(WORKLOADS[workload](_Writer(shape)), shape.requests):
        tokens = len(blocks) * BLOCK_TOKENS
        requests.append(Request(at, tokens, shape.reply_tokens, blocks, adapter))
        at += rng.expovariate(shape.rate)
    return Trace(requests, BLOCK_TOKENS)


def percentiles(values: Iterable[float]) -> dict[str, float | None]:
    """Return P50, P90 and P99 by nearest rank, for measured and simulated figures alike."""
    return percentiles_of_counts(Counter(values))


def percentiles_of_counts(counts: Mapping[float, int]) -> dict[str, float | None]:
    """Return the same for values that each come as often as their count says."""
    ranked = sorted(value for value, count in counts.items() if count)
    totals = list(itertools.accumulate(counts[value] for value in ranked))

    def at(percent: int) -> float:
        return ranked[bisect_left(totals, math.ceil(percent * totals[-1] / 100))]

    return {f"p{percent}": at(percent) if ranked else None for percent in (50, 90, 99)}
