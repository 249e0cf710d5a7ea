"""Loads a prefix from the tiers into device blocks, while the batch runs on."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from lorakeet_node_agent.kv.disk.io import READ_DEADLINE_SECONDS, OnRead
from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.host_pool import HostBlock
from lorakeet_node_agent.kv.offload import Stager
from lorakeet_node_agent.kv.tasks import Task, last_of
from lorakeet_node_agent.kv.tier import Context, Run, Tier

# After a fault, another tier may have the same blocks, so a request may start this many loads.
MAX_ATTEMPTS = 3
# This many pieces keep every reader busy. Each one costs the store's thread some work.
PIECES = 32


@dataclass(eq=False)
class _Piece:
    """The part of a load that one task reads. `good` counts its leading intact blocks."""

    tier: Tier
    run: Run
    start: int
    end: int
    hosts: list[HostBlock]
    task: Task | None = None
    good: int = 0

    def __len__(self) -> int:
        return self.end - self.start


@dataclass(eq=False)
class Load:
    """The blocks from `start` to `end` of a chain of keys, and where the tiers have them."""

    keys: Sequence[bytes]
    pieces: list[_Piece]
    loaded_by_tier: Counter[str] = field(default_factory=Counter)
    """Once it has ended: the leading blocks that arrived intact, counted by the tier's name."""
    is_late: bool = False
    """Whether it was cancelled for missing its deadline, so that another try is not worth it."""
    deadline: float = math.inf
    pending: int = 0

    @property
    def start(self) -> int:
        return self.pieces[0].start

    @property
    def end(self) -> int:
        return self.pieces[-1].end

    @property
    def tasks(self) -> list[Task]:
        return [piece.task for piece in self.pieces if piece.task]

    def cancel(self) -> None:
        """End the load now. No device block is written after this returns."""
        # Cancelling waits for a copy under way, so the queued ones go first, or each would start.
        for task in reversed(self.tasks):
            task.cancel()


class Loader:
    def __init__(self, tiers: Sequence[Tier], stager: Stager, context: Context) -> None:
        self.prefill_seconds_per_token = 0.0
        self._tiers = tiers
        self._stager = stager
        self._context = context
        self._lane = context.new_lane("kv-copy-in", 2)
        self._running: dict[Load, Callable[[], None]] = {}
        """Each load that is under way, with what to call at its end."""
        self._blocks_ahead: Counter[Tier] = Counter()
        self._charged_until = dict.fromkeys(tiers, -math.inf)

    def is_worth_reading(self, tier: Tier) -> bool:
        return tier.is_readable and self._block_seconds(tier) < self._seconds_saved(1)

    def plan(self, keys: Sequence[bytes], start: int) -> Load | None:
        """Plan to read each span from the nearest tier with it, unless recomputing is faster."""
        tiers = [tier for tier in self._tiers if self.is_worth_reading(tier)]
        pieces: list[_Piece] = []
        reads = max((len(keys) - start) // self._context.read_blocks // PIECES, 1)
        while start < len(keys):
            tier = next((t for t in tiers if (run := t.find(keys[start])) and run.is_whole), None)
            if tier is None:
                break
            run, _, end = tier.span_at(keys, start)
            assert run is not None
            step = len(run.keys) if run.hosts else reads * self._context.read_blocks
            for at in range(start, end, step):
                last = min(at + step, end)
                hosts = run.hosts[at - run.start : last - run.start]
                pieces.append(_Piece(tier, run, at, last, hosts))
            start = end
        return Load(keys, pieces) if pieces and self._beats_recomputing(pieces) else None

    def start(
        self, load: Load, take_blocks: Callable[[], Sequence[int]], on_done: Callable[[], None]
    ) -> None:
        pool = self._context.pool
        # Making room on the device pushes blocks down, which may push these very ones out.
        for tier in self._tiers:
            tier.touch(load.keys)
        for piece in load.pieces:
            pool.hold(piece.hosts)
            piece.run.readers += 1
        blocks = take_blocks()
        self._running[load] = on_done
        load.pending = len(load.pieces)
        # A disk that has become slow costs at most this much more than recomputing would have.
        saved = self._seconds_saved(load.end - load.start)
        load.deadline = self._context.now + READ_DEADLINE_SECONDS + saved
        is_last = last_of(len(load.pieces))
        for piece in load.pieces:
            self._blocks_ahead[piece.tier] += len(piece)
            targets = blocks[piece.start - load.start : piece.end - load.start]
            piece.task = self._submit(load, piece, targets, is_last)
            pool.release(piece.hosts)
            piece.run.readers -= 1

    def tick(self) -> None:
        now = self._context.now
        for load in [load for load in self._running if load.deadline < now]:
            load.is_late = True
            next(p for p in load.pieces if p.good < len(p)).tier.counters.faults["slow"] += 1
            load.cancel()

    def _beats_recomputing(self, pieces: list[_Piece]) -> bool:
        blocks = Counter(self._blocks_ahead)
        for piece in pieces:
            blocks[piece.tier] += len(piece)
        seconds = max(blocks[piece.tier] * self._block_seconds(piece.tier) for piece in pieces)
        return seconds < self._seconds_saved(sum(map(len, pieces)))

    def _block_seconds(self, tier: Tier) -> float:
        return tier.speed.proven_seconds_per_block(self._context.now)

    def _seconds_saved(self, blocks: int) -> float:
        """Return the time to recompute the blocks, or infinity if loading always wins."""
        if self._context.options.always_restore or not self.prefill_seconds_per_token:
            return math.inf
        return blocks * self._context.io.block_tokens * self.prefill_seconds_per_token

    def _submit(
        self, load: Load, piece: _Piece, blocks: Sequence[int], is_last: Callable[[], bool]
    ) -> Task:
        on_done = partial(self._arrived, load, piece)
        if piece.hosts:
            lane = self._lane
            task = self._from_hosts(piece, blocks, on_done)
        else:
            assert isinstance(piece.tier, DiskTier)
            reader = piece.tier.reader
            lane = reader.restores
            task = reader.to_device(piece.run, piece.start, blocks, on_done)
        task.after = self._stager.copies_from(blocks) | self._context.copies_into(piece.hosts)
        task.is_last = is_last
        return lane.submit(task)

    def _from_hosts(self, piece: _Piece, blocks: Sequence[int], on_done: OnRead) -> Task:
        def work(task: Task) -> None:
            task.unless_cancelled(lambda: self._context.io.copy_in(piece.hosts, blocks))

        def done(task: Task) -> None:
            if not task.cancelled and not isinstance(piece.tier, DiskTier):
                piece.tier.speed.record(task, len(blocks))
            on_done(0 if task.cancelled or task.error else len(blocks))

        return Task(work, done, piece.hosts)

    def _arrived(self, load: Load, piece: _Piece, good: int) -> None:
        # Pieces after a bad one are still read, so that one load finds every damaged file.
        piece.good = good
        self._blocks_ahead[piece.tier] -= len(piece)
        self._charge(piece)
        load.pending -= 1
        if not load.pending:
            self._finish(load)

    def _charge(self, piece: _Piece) -> None:
        """Count a piece's time, even if it failed. Time in which reads overlap counts once."""
        task = piece.task
        tier = piece.tier
        assert task is not None
        end = task.finished_at if task.finished.is_set() else self._context.io.now()
        start = max(task.submitted_at, self._charged_until[tier])
        if end > start:
            tier.counters.restore_seconds += end - start
            self._charged_until[tier] = end

    def _finish(self, load: Load) -> None:
        end = load.start
        for piece in load.pieces:
            if piece.start == end and piece.good:
                end += piece.good
                load.loaded_by_tier[piece.tier.name] += piece.good
                piece.tier.counters.hit_tokens += piece.good * self._context.io.block_tokens
                piece.tier.counters.read_bytes += piece.good * self._context.stride
        self._running.pop(load)()
