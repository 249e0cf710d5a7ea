"""A level below the device: runs of blocks, found by key and kept in order of eviction."""
# MERGED How fast a level restores.

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, is_landmark
from lorakeet_node_agent.kv.eviction import BlockUse, Chain, EvictionOrder, Standing
from lorakeet_node_agent.kv.file_format import MAX_BLOCKS, Header
from lorakeet_node_agent.kv.io import HostBlock, HostPool, Task, TierIO
from lorakeet_node_agent.kv.options import TierOptions, aligned
from lorakeet_node_agent.stats import MovingRate

# A level is not given up for a hiccup, and one that is given up is measured again after a while.
EVIDENCE_SECONDS = 0.5
FRESH_SECONDS = 60.0
_FADE = 0.97


class RestoreSpeed:
    def __init__(self) -> None:
        self._rate = MovingRate(_FADE)
        self._seconds = 0.0
        self._at = -math.inf

    @property
    def seconds_per_block(self) -> float:
        """0 before the first restore."""
        return self._rate.value

    def proven_seconds_per_block(self, now: float) -> float:
        """0 if the evidence is slight or old."""
        is_proven = self._seconds >= EVIDENCE_SECONDS and now - self._at < FRESH_SECONDS
        return self._rate.value if is_proven else 0.0

    def record(self, task: Task, blocks: int) -> None:
        if task.submitted_at - self._at >= FRESH_SECONDS:
            self._rate = MovingRate(_FADE)
            self._seconds = 0.0
        # Reads overlap, so each is charged only the time since the one before it ended.
        seconds = max(task.finished_at - max(task.submitted_at, self._at), 0)
        self._rate.add(seconds, blocks)
        self._seconds += seconds
        self._at = max(self._at, task.finished_at)


@dataclass
class Context:
    """What the levels share."""

    options: TierOptions
    machine: TierIO
    standing: Standing
    pool: HostPool

    @property
    def stride(self) -> int:
        return aligned(self.machine.block_bytes)

    @property
    def read_blocks(self) -> int:
        return self.blocks_in(self.options.read_bytes)

    @property
    def queue_blocks(self) -> int:
        return self.options.queue_bytes // self.stride

    def blocks_in(self, size: float) -> int:
        """For the size of a piece: at least one block, and no more than a file may hold."""
        return max(1, min(int(size // self.stride), MAX_BLOCKS))


@dataclass(eq=False, slots=True)
class Run:
    """Consecutive blocks of one conversation. Until it has hosts or a file, it is only planned."""

    keys: list[bytes]
    start: int
    parent: bytes | None
    use: BlockUse
    hosts: list[HostBlock] = field(default_factory=list)
    unfilled: int = 0
    """Reads from the disk above into `hosts` that have not ended."""
    file: Header | None = None
    readers: int = 0
    handed_down: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.keys)

    @property
    def is_whole(self) -> bool:
        return bool(self.file or (self.hosts and not self.unfilled))


class RunSpan(NamedTuple):
    """Positions of a conversation, and the run that has them."""

    run: Run | None
    start: int
    end: int


@dataclass
class TierCounters:
    hit_tokens: int = 0
    spills: int = 0
    written_bytes: int = 0
    read_bytes: int = 0
    restore_seconds: float = 0.0
    drops: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)

    def drop(self, reason: str, blocks: int) -> None:
        if blocks:
            self.drops[reason] += blocks


class Tier:
    """A level takes a conversation with all its parents, so that it depends on no other level."""

    def __init__(self, name: str, size: int, min_tokens: int, context: Context) -> None:
        self.name = name
        self.size = size
        self.tally = TierCounters()
        self.speed = RestoreSpeed()
        self.runs = EvictionOrder[Run](context.standing, lambda run: run.use)
        self.used = 0
        """Bytes of every run, planned ones too."""
        self.tolerated = 0
        """What it may still use while it works down to a lowered limit."""
        self.backlog: dict[Run, None] = {}
        """The planned runs, parents first."""
        self._context = context
        self._min_blocks = min_tokens // BLOCK_TOKENS
        self._run_of: dict[bytes, Run] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def is_on(self) -> bool:
        """One that is off takes nothing, and is read until it is empty."""
        return self.size > 0

    @property
    def limit(self) -> int:
        return self.size

    @property
    def stored_bytes(self) -> int:
        return self.used - sum(map(self.bytes_of, self.backlog))

    @property
    def is_readable(self) -> bool:
        return True

    @property
    def is_failing(self) -> bool:
        return False

    @property
    def is_over_limit(self) -> bool:
        return self.used > self.limit

    @property
    def is_overfull(self) -> bool:
        return self.used > self.tolerated and self.is_over_limit

    @property
    def is_shrinking(self) -> bool:
        return self.tolerated > 0 and self.is_over_limit

    def bytes_of(self, run: Run) -> int:
        return len(run.keys) * self._context.stride

    def find(self, key: bytes) -> Run | None:
        return self._run_of.get(key)

    def stretch_at(self, keys: Sequence[bytes], start: int) -> RunSpan:
        """As far as one run has the conversation from `start` on, or as none has."""
        if (run := self._run_of.get(keys[start])) is None:
            later = (at for at in range(start, len(keys)) if keys[at] in self._run_of)
            return RunSpan(None, start, next(later, len(keys)))
        span = range(start, min(len(keys), run.end))
        shared = bisect_left(span, True, key=lambda at: keys[at] != run.keys[at - run.start])
        return RunSpan(run, start, start + shared)

    def stretches(self, keys: Sequence[bytes]) -> Iterator[RunSpan]:
        start = 0
        while start < len(keys):
            yield (stretch := self.stretch_at(keys, start))
            start = stretch.end

    def count_absent(self, keys: Sequence[bytes]) -> int:
        return sum(end - start for run, start, end in self.stretches(keys) if run is None)

    def chain(self, leaf: bytes, use: BlockUse) -> Chain | None:
        """None if a fault took the leaf or one of its parents."""
        parts: list[list[bytes]] = []
        key: bytes | None = leaf
        own = 0
        while key is not None:
            if (run := self._run_of.get(key)) is None:
                return None
            parts.append(run.keys[: run.keys.index(key) + 1])
            own += len(parts[-1]) * (run.use is use)
            key = run.parent
        return Chain([key for part in reversed(parts) for key in part], use, own)

    def refusal(self, chain: Chain) -> str | None:
        """Why the chain should pass this level by."""
        return "short" if len(chain.keys) < self._min_blocks else None

    def plan(self, chain: Chain) -> list[Run]:
        """Runs for the blocks that are not here yet."""
        keys = chain.keys
        most = self._run_blocks
        return [
            Run(keys[at : min(at + most, end)], at, keys[at - 1] if at else None, chain.use)
            for run, start, end in self.stretches(keys)
            if run is None
            for at in range(start, end, most)
        ]

    def afford(self, runs: list[Run], *, urgent: bool) -> list[Run]:
        """The leading runs that may be written."""
        return runs

    def touch(self, keys: Sequence[bytes], use: BlockUse | None = None) -> None:
        if not self._run_of:
            return
        for run, _, _ in reversed(list(self.stretches(keys))):
            if run is not None:
                if use and use.at >= run.use.at:
                    self._relabel(run, use)
                self.runs.add(run)

    def add(self, run: Run) -> None:
        self._run_of.update(dict.fromkeys(run.keys, run))
        self.runs.add(run)
        self.used += self.bytes_of(run)
        self._announce(run, True)

    def remove(self, run: Run, reason: str | None) -> None:
        """With a reason, its blocks count as dropped. Without, they have moved down."""
        for key in run.keys:
            del self._run_of[key]
        self.runs.discard(run)
        self.backlog.pop(run, None)
        self.used -= self.bytes_of(run)
        # Half, so that there is room for new runs, and yet no rush of them keeps it from shrinking.
        self.tolerated = max(self.tolerated - self.bytes_of(run) // 2, 0)
        self._announce(run, False)
        self._release_hosts(run)
        if reason:
            self.tally.drop(reason, len(run.keys))

    def staged(self, run: Run) -> None:
        """The run has been given its hosts."""
        del self.backlog[run]

    def take_changes(self) -> dict[bytes, bool]:
        changes = self._changes
        self._changes = {}
        return changes

    @property
    def _run_blocks(self) -> int:
        """Runs are evicted whole, so a small level needs small ones."""
        options = self._context.options
        return self._context.blocks_in(min(options.run_bytes, options.queue_bytes, self.size / 8))

    def _resize(self, size: int, min_tokens: int) -> None:
        self.size = size
        self._min_blocks = min_tokens // BLOCK_TOKENS
        self._tolerate_excess()

    def _tolerate_excess(self) -> None:
        self.tolerated = self.used if self.is_over_limit else 0

    def _relabel(self, run: Run, use: BlockUse) -> None:
        run.use = use
        run.handed_down = False

    def _release_hosts(self, run: Run) -> None:
        self._context.pool.release(run.hosts)
        run.hosts = []

    def _announce(self, run: Run, present: bool) -> None:
        positions = enumerate(run.keys, run.start)
        self._changes.update((key, present) for at, key in positions if is_landmark(at))
