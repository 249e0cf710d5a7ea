"""Brings a waiting request's prefix back to the device, while the batch runs on."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_node_agent.kv.block_allocator import BlockAllocator
from lorakeet_node_agent.kv.disk.io import READ_DEADLINE_SECONDS, OnRead
from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.eviction import BlockUse
from lorakeet_node_agent.kv.host_pool import HostBlock
from lorakeet_node_agent.kv.offload import Stager
from lorakeet_node_agent.kv.tasks import Task, last_of
from lorakeet_node_agent.kv.tier import Context, Run, Tier

# After a fault, another tier may have the same blocks.
MAX_ATTEMPTS = 3
# This many pieces keep every reader busy. Each one costs the engine's thread some work.
PIECES = 32


@dataclass(eq=False)
class _Piece:
    """The part of a restore that one task reads. `good` counts its leading intact blocks."""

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
class PrefixHold:
    """A waiting request's hold on the device blocks of its prefix."""

    keys: Sequence[bytes]
    owner: RevisionId | None
    blocks: list[int] = field(default_factory=list)
    restored_by_tier: Counter[str] = field(default_factory=Counter)
    """How many blocks came from each tier, by its name."""
    attempts: int = 0
    pieces: list[_Piece] = field(default_factory=list)
    """The pieces of the restore that is under way, if there is one."""
    pending: int = 0
    deadline: float = math.inf
    wait_until: float = math.inf

    @property
    def restored(self) -> int:
        return self.restored_by_tier.total()


class Restorer:
    def __init__(
        self, device: BlockAllocator, tiers: Sequence[Tier], stager: Stager, context: Context
    ) -> None:
        self.prefill_seconds_per_token = 0.0
        self._device = device
        self._tiers = tiers
        self._stager = stager
        self._context = context
        self._lane = context.new_lane("kv-copy-in", 2)
        self._restoring: dict[bytes, PrefixHold] = {}
        """The restores under way, by their first key. Another request for that key waits."""
        self._blocks_ahead: Counter[Tier] = Counter()
        self._charged_until = dict.fromkeys(tiers, -math.inf)

    def is_worth_reading(self, tier: Tier) -> bool:
        return tier.is_readable and self._block_seconds(tier) < self._seconds_saved(1)

    def start_restore(self, hold: PrefixHold) -> bool:
        """Start a restore if one would help. Return whether the request should wait."""
        if hold.pieces or hold.attempts >= MAX_ATTEMPTS:
            return bool(hold.pieces)
        keys = hold.keys
        now = self._context.now
        if (start := self._device.count_cached(keys)) == len(keys):
            return False
        if keys[start] in self._restoring:
            return True
        if len(keys) - start > self._device.available:
            return False
        if pieces := self._plan(keys, start):
            return self._start(hold, pieces)
        # The blocks may be between two disks for a moment.
        if any((run := tier.find(keys[start])) and run.unfilled for tier in self._tiers):
            hold.wait_until = min(hold.wait_until, now + READ_DEADLINE_SECONDS)
            return now < hold.wait_until
        return False

    def release_hold(self, hold: PrefixHold) -> None:
        """Cancel any restore, and release the hold's blocks. What has arrived stays cached."""
        self._cancel(hold)
        self._device.release(hold.blocks, BlockUse(hold.owner, self._context.now))
        hold.blocks = []

    def tick(self) -> None:
        now = self._context.now
        for hold in [hold for hold in self._restoring.values() if hold.deadline < now]:
            hold.attempts = MAX_ATTEMPTS
            next(p for p in hold.pieces if p.good < len(p)).tier.counters.faults["slow"] += 1
            self._cancel(hold)

    def _plan(self, keys: Sequence[bytes], start: int) -> list[_Piece]:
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
        return pieces if pieces and self._beats_recomputing(pieces) else []

    def _beats_recomputing(self, pieces: list[_Piece]) -> bool:
        blocks = Counter(self._blocks_ahead)
        for piece in pieces:
            blocks[piece.tier] += len(piece)
        seconds = max(blocks[piece.tier] * self._block_seconds(piece.tier) for piece in pieces)
        return seconds < self._seconds_saved(sum(map(len, pieces)))

    def _block_seconds(self, tier: Tier) -> float:
        return tier.speed.proven_seconds_per_block(self._context.now)

    def _seconds_saved(self, blocks: int) -> float:
        """Return the time to recompute the blocks, or infinity if restoring always wins."""
        if self._context.options.always_restore or not self.prefill_seconds_per_token:
            return math.inf
        return blocks * BLOCK_TOKENS * self.prefill_seconds_per_token

    def _start(self, hold: PrefixHold, pieces: list[_Piece]) -> bool:
        device = self._device
        pool = self._context.pool
        cached = device.match(hold.keys)
        fresh = sum(map(len, pieces))
        if not device.has_room(cached, fresh):
            return False
        # Making room on the device pushes blocks down, which may push these very ones out.
        for tier in self._tiers:
            tier.touch(hold.keys)
        for piece in pieces:
            pool.hold(piece.hosts)
            piece.run.readers += 1
        blocks = device.acquire(cached, fresh)
        assert blocks is not None
        self.release_hold(hold)
        hold.blocks = blocks
        hold.pieces = pieces
        hold.pending = len(pieces)
        hold.attempts += 1
        # A disk that has become slow costs at most this much more than recomputing would have.
        hold.deadline = self._context.now + READ_DEADLINE_SECONDS + self._seconds_saved(fresh)
        self._restoring[hold.keys[pieces[0].start]] = hold
        is_last = last_of(len(pieces))
        for piece in pieces:
            self._blocks_ahead[piece.tier] += len(piece)
            piece.task = self._submit(hold, piece, is_last)
            pool.release(piece.hosts)
            piece.run.readers -= 1
        return True

    def _submit(self, hold: PrefixHold, piece: _Piece, is_last: Callable[[], bool]) -> Task:
        blocks = hold.blocks[piece.start : piece.end]
        on_done = partial(self._arrived, hold, piece)
        if piece.hosts:
            lane = self._lane
            task = self._from_hosts(piece, blocks, on_done)
        else:
            assert isinstance(piece.tier, DiskTier)
            reader = piece.tier.reader
            lane = reader.restores
            task = reader.to_device(piece.run, piece.start, blocks, on_done)
        task.after = self._stager.before_overwriting(blocks) | self._context.copies_into(
            piece.hosts
        )
        task.is_last = is_last
        return lane.submit(task)

    def _from_hosts(self, piece: _Piece, blocks: list[int], on_done: OnRead) -> Task:
        def work(task: Task) -> None:
            task.unless_cancelled(lambda: self._context.io.copy_in(piece.hosts, blocks))

        def done(task: Task) -> None:
            if not task.cancelled and not isinstance(piece.tier, DiskTier):
                piece.tier.speed.record(task, len(blocks))
            on_done(0 if task.cancelled or task.error else len(blocks))

        return Task(work, done, piece.hosts)

    def _arrived(self, hold: PrefixHold, piece: _Piece, good: int) -> None:
        # Pieces after a bad one are still read, so that one restore finds every damaged file.
        piece.good = good
        self._blocks_ahead[piece.tier] -= len(piece)
        self._charge(piece)
        hold.pending -= 1
        if not hold.pending:
            self._finish(hold)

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

    def _finish(self, hold: PrefixHold) -> None:
        start = hold.pieces[0].start
        end = start
        for piece in hold.pieces:
            if piece.start == end and piece.good:
                end += piece.good
                hold.restored_by_tier[piece.tier.name] += piece.good
                piece.tier.counters.hit_tokens += piece.good * BLOCK_TOKENS
                piece.tier.counters.read_bytes += piece.good * self._context.stride
        for index in range(start, end):
            hold.blocks[index] = self._device.publish(hold.blocks[index], hold.keys, index)
        self._device.release(hold.blocks[end:], BlockUse(hold.owner, self._context.now))
        del hold.blocks[end:], self._restoring[hold.keys[start]]
        hold.pieces = []

    def _cancel(self, hold: PrefixHold) -> None:
        for piece in hold.pieces:
            assert piece.task is not None
            piece.task.cancel()
