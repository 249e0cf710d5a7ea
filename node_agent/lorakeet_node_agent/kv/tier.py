"""What the tiers below the device share: runs of blocks, found by key and ordered for eviction."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, is_landmark
from lorakeet_node_agent.kv.eviction import BlockUse, Chain, EvictionOrder, EvictionPolicy
from lorakeet_node_agent.kv.file_format import MAX_BLOCKS, Header
from lorakeet_node_agent.kv.host_pool import HostBlock, HostPool
from lorakeet_node_agent.kv.io import TierIO
from lorakeet_node_agent.kv.options import TierOptions, aligned
from lorakeet_node_agent.kv.tasks import Lane, Task
from lorakeet_node_agent.stats import MovingRate

# One slow read does not rule a tier out, and one that is ruled out is measured again later.
EVIDENCE_SECONDS = 0.5
FRESH_SECONDS = 60.0
_FADE = 0.97


@dataclass
class Context:
    """The settings and resources that all tiers share."""

    options: TierOptions
    io: TierIO
    policy: EvictionPolicy
    pool: HostPool
    filled_by: dict[HostBlock, Task] = field(default_factory=dict)
    """The copy from the device that is under way into each host block."""

    @property
    def now(self) -> float:
        """The time at which the current tick began."""
        return self.policy.now

    @property
    def stride(self) -> int:
        return aligned(self.io.block_bytes)

    @property
    def read_blocks(self) -> int:
        return self.blocks_in(self.options.read_bytes)

    @property
    def queue_blocks(self) -> int:
        return self.options.queue_bytes // self.stride

    def blocks_in(self, size: float) -> int:
        """Return the blocks in `size` bytes: at least one, and at most what a file may hold."""
        return max(1, min(int(size // self.stride), MAX_BLOCKS))

    def new_lane(self, name: str, width: int = 1) -> Lane:
        return Lane(name, width, self.io, self.pool)

    def copies_into(self, hosts: Sequence[HostBlock]) -> set[Task]:
        return {self.filled_by[host] for host in hosts if host in self.filled_by}


@dataclass(eq=False, slots=True)
class Run:
    """Consecutive blocks of one conversation. Until it has hosts or a file, it is only planned."""

    keys: list[bytes]
    start: int
    parent: bytes | None
    use: BlockUse
    hosts: list[HostBlock] = field(default_factory=list)
    unfilled: int = 0
    """How many reads from the disk above into `hosts` have not ended."""
    file: Header | None = None
    readers: int = 0
    offered_down: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.keys)

    @property
    def is_whole(self) -> bool:
        return bool(self.file or (self.hosts and not self.unfilled))


class RunSpan(NamedTuple):
    """A range of a conversation's blocks, and the run that has them, if any."""

    run: Run | None
    start: int
    end: int


@dataclass
class TierCounters:
    hit_tokens: int = 0
    offloads: int = 0
    written_bytes: int = 0
    read_bytes: int = 0
    restore_seconds: float = 0.0
    drops: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)

    def drop(self, reason: str, blocks: int) -> None:
        if blocks:
            self.drops[reason] += blocks


class RestoreSpeed:
    """A moving average of a tier's seconds to restore one block. It is 0 before any restore."""

    def __init__(self) -> None:
        self.per_block = MovingRate(_FADE)
        self._seconds = 0.0
        self._at = -math.inf

    def proven_seconds_per_block(self, now: float) -> float:
        """Return the average, or 0 if the measurements are too few or too old."""
        is_proven = self._seconds >= EVIDENCE_SECONDS and now - self._at < FRESH_SECONDS
        return self.per_block.value if is_proven else 0.0

    def record(self, task: Task, blocks: int) -> None:
        if task.submitted_at - self._at >= FRESH_SECONDS:
            self.per_block = MovingRate(_FADE)
            self._seconds = 0.0
        # Reads overlap, so each is charged only the time since the one before it ended.
        seconds = max(task.finished_at - max(task.submitted_at, self._at), 0)
        self.per_block.add(seconds, blocks)
        self._seconds += seconds
        self._at = max(self._at, task.finished_at)


class Tier:
    """A tier takes a conversation with all its parent blocks, so that it depends on no other."""

    def __init__(self, name: str, size: int, min_tokens: int, context: Context) -> None:
        self.name = name
        self.size = size
        self.counters = TierCounters()
        self.speed = RestoreSpeed()
        self.runs = EvictionOrder[Run](context.policy, lambda run: run.use)
        self.used = 0
        """The bytes of every run, planned ones too."""
        self.tolerated = 0
        """The bytes that the tier may still use while it shrinks to a lowered limit."""
        self.backlog: dict[Run, None] = {}
        """The planned runs, parents first."""
        self._context = context
        self._min_blocks = min_tokens // context.io.block_tokens
        self._run_of: dict[bytes, Run] = {}
        self._changes: dict[bytes, bool] = {}

    @property
    def is_on(self) -> bool:
        """Whether the tier takes blocks. One that is off is still read until it is empty."""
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

    def span_at(self, keys: Sequence[bytes], start: int) -> RunSpan:
        """Return the longest span from `start` that one run has, or that no run has."""
        if (run := self._run_of.get(keys[start])) is None:
            later = (at for at in range(start, len(keys)) if keys[at] in self._run_of)
            return RunSpan(None, start, next(later, len(keys)))
        span = range(start, min(len(keys), run.end))
        shared = bisect_left(span, True, key=lambda at: keys[at] != run.keys[at - run.start])
        return RunSpan(run, start, start + shared)

    def spans(self, keys: Sequence[bytes]) -> Iterator[RunSpan]:
        start = 0
        while start < len(keys):
            span = self.span_at(keys, start)
            yield span
            start = span.end

    def count_absent(self, keys: Sequence[bytes]) -> int:
        return sum(end - start for run, start, end in self.spans(keys) if run is None)

    def chain(self, leaf: bytes, use: BlockUse) -> Chain | None:
        """Return the conversation that ends at `leaf`, or None if a fault took part of it."""
        parts: list[list[bytes]] = []
        key: bytes | None = leaf
        own = 0
        while key is not None:
            if (run := self._run_of.get(key)) is None:
                return None
            parts.append(run.keys[: run.keys.index(key) + 1])
            own += len(parts[-1]) if run.use is use else 0
            key = run.parent
        return Chain([key for part in reversed(parts) for key in part], use, own)

    def is_too_short(self, blocks: int) -> bool:
        return blocks < self._min_blocks

    def refusal(self, chain: Chain) -> str | None:
        """Return the reason why this tier does not take the chain, or None if it does."""
        return "short" if self.is_too_short(len(chain.keys)) else None

    def plan(self, chain: Chain) -> list[Run]:
        """Return new runs for the blocks that the tier does not have yet."""
        keys = chain.keys
        use = chain.use
        runs = []
        for run, start, end in self.spans(keys):
            while run is None and start < end:
                stop = min(start + self._run_blocks, end)
                if start < use.shared_blocks:
                    stop = min(stop, use.shared_blocks)  # A run has one owner.
                parent = keys[start - 1] if start else None
                runs.append(Run(keys[start:stop], start, parent, use.of_block(start)))
                start = stop
        return runs

    def within_budget(self, runs: list[Run], *, urgent: bool) -> list[Run]:
        """Return the leading runs that the write budget allows."""
        return runs

    def touch(self, keys: Sequence[bytes], use: BlockUse | None = None) -> None:
        if not self._run_of:
            return
        for run, _, _ in reversed(list(self.spans(keys))):
            if run is not None:
                if use and use.at >= run.use.at:
                    self._relabel(run, use.of_block(run.start))
                self.runs.add(run)

    def add(self, run: Run) -> None:
        self._run_of.update(dict.fromkeys(run.keys, run))
        self.runs.add(run)
        self.used += self.bytes_of(run)
        self._announce(run, True)

    def remove(self, run: Run, reason: str | None) -> None:
        """Remove a run. Its blocks count as dropped if there is a reason, or else as offloaded."""
        for key in run.keys:
            del self._run_of[key]
        self.runs.discard(run)
        self.backlog.pop(run, None)
        self.used -= self.bytes_of(run)
        # Taking off half leaves room for new runs, yet no rush of them stops the shrinking.
        self.tolerated = max(self.tolerated - self.bytes_of(run) // 2, 0)
        self._announce(run, False)
        self._release_hosts(run)
        if reason:
            self.counters.drop(reason, len(run.keys))

    def drop_planned(self, root: Run, reason: str) -> None:
        """Remove a planned run with those that continue it, which no request could reach."""
        gone: set[bytes] = set()
        for run in list(self.backlog):
            if run is root or run.parent in gone:
                gone.update(run.keys)
                self.remove(run, reason)

    def staged(self, run: Run) -> None:
        """Note that a planned run has been given its host blocks."""
        del self.backlog[run]

    def take_changes(self) -> dict[bytes, bool]:
        """Return each landmark key that has entered (True) or left (False) since the last call."""
        changes = self._changes
        self._changes = {}
        return changes

    @property
    def _run_blocks(self) -> int:
        """The most blocks in a run. Runs are evicted whole, so a small tier needs small ones."""
        options = self._context.options
        return self._context.blocks_in(min(options.run_bytes, options.queue_bytes, self.size / 8))

    def _resize(self, size: int, min_tokens: int) -> None:
        self.size = size
        self._min_blocks = min_tokens // self._context.io.block_tokens
        self._tolerate_excess()

    def _tolerate_excess(self) -> None:
        self.tolerated = self.used if self.is_over_limit else 0

    def _relabel(self, run: Run, use: BlockUse) -> None:
        run.use = use
        run.offered_down = False

    def _release_hosts(self, run: Run) -> None:
        self._context.pool.release(run.hosts)
        run.hosts = []

    def _announce(self, run: Run, present: bool) -> None:
        # An engine's block may span several keys' tokens, and is known by the last of those keys.
        span = self._context.io.block_tokens // BLOCK_TOKENS
        ends = enumerate(run.keys, run.start + 1)
        self._changes.update((key, present) for end, key in ends if is_landmark(end * span - 1))
