"""Brings a waiting request's prefix back to the device, while the batch runs on."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_node_agent.kv.block_allocator import BlockAllocator
from lorakeet_node_agent.kv.disk.io import READ_DEADLINE_SECONDS, Then
from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.eviction import BlockUse
from lorakeet_node_agent.kv.io import HostBlock, Lane, Task, copies_into, last_of
from lorakeet_node_agent.kv.offload import Stager
from lorakeet_node_agent.kv.tier import Context, Run, Tier

# After a fault, another level may have the same blocks.
MAX_ATTEMPTS = 3
# Enough to keep every reader busy. Each is work for the deciding thread.
PIECES = 32


@dataclass(eq=False)
class _Piece:
    level: Tier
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
    """A waiting request's hold on its prefix."""

    keys: Sequence[bytes]
    owner: RevisionId | None
    blocks: list[int] = field(default_factory=list)
    restored_by_tier: Counter[str] = field(default_factory=Counter)
    """Blocks, by the name of the level that they came from."""
    attempts: int = 0
    pieces: list[_Piece] = field(default_factory=list)
    """Of the restore under way, if there is one."""
    pending: int = 0
    deadline: float = math.inf
    patient_until: float = math.inf

    @property
    def restored(self) -> int:
        return self.restored_by_tier.total()


class Restorer:
    def __init__(
        self, device: BlockAllocator, levels: Sequence[Tier], stager: Stager, context: Context
    ) -> None:
        self.prefill_seconds_per_token = 0.0
        self._device = device
        self._levels = levels
        self._stager = stager
        self._context = context
        self._lane = Lane("kv-copy-in", 2, context.machine, context.pool)
        self._restoring: dict[bytes, PrefixHold] = {}
        """By the first key that is on its way. Whoever else needs that one waits."""
        self._blocks_ahead: Counter[Tier] = Counter()
        self._charged_until = dict.fromkeys(levels, -math.inf)

    def is_worth_reading(self, level: Tier) -> bool:
        recompute = self.prefill_seconds_per_token * BLOCK_TOKENS or math.inf
        always = self._context.options.always_restore
        return level.is_readable and (always or self._block_seconds(level) < recompute)

    def pursue(self, claim: PrefixHold) -> bool:
        """Start a restore if one would help. Returns whether the request should wait."""
        if claim.pieces or claim.attempts >= MAX_ATTEMPTS:
            return bool(claim.pieces)
        keys = claim.keys
        now = self._context.standing.now
        if (start := self._device.count_cached(keys)) == len(keys):
            return False
        if keys[start] in self._restoring:
            return True
        if len(keys) - start > self._device.available:
            return False
        if pieces := self._plan(keys, start):
            return self._start(claim, pieces)
        # The blocks may be between two disks for a moment.
        if any((run := level.find(keys[start])) and run.unfilled for level in self._levels):
            claim.patient_until = min(claim.patient_until, now + READ_DEADLINE_SECONDS)
            return now < claim.patient_until
        return False

    def let_go(self, claim: PrefixHold) -> None:
        """What has arrived stays cached."""
        self._cancel(claim)
        self._device.release(claim.blocks, BlockUse(claim.owner, self._context.standing.now))
        claim.blocks = []

    def tick(self) -> None:
        now = self._context.standing.now
        for claim in [claim for claim in self._restoring.values() if claim.deadline < now]:
            claim.attempts = MAX_ATTEMPTS
            next(p for p in claim.pieces if p.good < len(p)).level.tally.faults["slow"] += 1
            self._cancel(claim)

    def _plan(self, keys: Sequence[bytes], start: int) -> list[_Piece]:
        """Each stretch from the nearest level that has it."""
        levels = [level for level in self._levels if self.is_worth_reading(level)]
        pieces: list[_Piece] = []
        reads = max((len(keys) - start) // self._context.read_blocks // PIECES, 1)
        while start < len(keys):
            level = next((v for v in levels if (run := v.find(keys[start])) and run.is_whole), None)
            if level is None:
                break
            run, _, end = level.stretch_at(keys, start)
            assert run is not None
            step = len(run.keys) if run.hosts else reads * self._context.read_blocks
            for at in range(start, end, step):
                last = min(at + step, end)
                pieces.append(
                    _Piece(level, run, at, last, run.hosts[at - run.start : last - run.start])
                )
            start = end
        return pieces if pieces and self._beats_recomputing(pieces) else []

    def _beats_recomputing(self, pieces: list[_Piece]) -> bool:
        blocks = Counter(self._blocks_ahead)
        for piece in pieces:
            blocks[piece.level] += len(piece)
        seconds = max(blocks[piece.level] * self._block_seconds(piece.level) for piece in pieces)
        return seconds < self._seconds_saved(pieces)

    def _block_seconds(self, level: Tier) -> float:
        return level.speed.proven_seconds_per_block(self._context.standing.now)

    def _seconds_saved(self, pieces: list[_Piece]) -> float:
        if self._context.options.always_restore:
            return math.inf
        return sum(map(len, pieces)) * BLOCK_TOKENS * self.prefill_seconds_per_token or math.inf

    def _start(self, claim: PrefixHold, pieces: list[_Piece]) -> bool:
        device = self._device
        pool = self._context.pool
        cached = device.match(claim.keys)
        fresh = sum(map(len, pieces))
        if not device.has_room(cached, fresh):
            return False
        # Making room on the device pushes blocks down, which may push these very ones out.
        for level in self._levels:
            level.touch(claim.keys)
        for piece in pieces:
            pool.hold(piece.hosts)
            piece.run.readers += 1
        blocks = device.acquire(cached, fresh)
        assert blocks is not None
        self.let_go(claim)
        claim.blocks = blocks
        claim.pieces = pieces
        claim.pending = len(pieces)
        claim.attempts += 1
        # A disk that has become slow costs at most this much more than recomputing would have.
        patience = READ_DEADLINE_SECONDS + self._seconds_saved(pieces)
        claim.deadline = self._context.standing.now + patience
        self._restoring[claim.keys[pieces[0].start]] = claim
        is_last = last_of(len(pieces))
        for piece in pieces:
            self._blocks_ahead[piece.level] += len(piece)
            piece.task = self._submit(claim, piece, is_last)
            pool.release(piece.hosts)
            piece.run.readers -= 1
        return True

    def _submit(self, claim: PrefixHold, piece: _Piece, is_last: Callable[[], bool]) -> Task:
        blocks = claim.blocks[piece.start : piece.end]
        then = partial(self._arrived, claim, piece)
        if piece.hosts:
            lane = self._lane
            task = self._from_hosts(piece, blocks, then)
        else:
            assert isinstance(piece.level, DiskTier)
            reader = piece.level.reader
            lane = reader.restores
            task = reader.to_device(piece.run, piece.start, blocks, then)
        task.after = self._stager.before_overwriting(blocks) | copies_into(piece.hosts)
        task.is_last = is_last
        return lane.submit(task)

    def _from_hosts(self, piece: _Piece, blocks: list[int], then: Then) -> Task:
        def work(task: Task) -> None:
            task.unless_cancelled(lambda: self._context.machine.copy_in(piece.hosts, blocks))

        def done(task: Task) -> None:
            if not task.cancelled and not isinstance(piece.level, DiskTier):
                piece.level.speed.record(task, len(blocks))
            then(0 if task.cancelled or task.error else len(blocks))

        return Task(work, done, piece.hosts)

    def _arrived(self, claim: PrefixHold, piece: _Piece, good: int) -> None:
        # Pieces after a bad one are still read, so that one restore finds every damaged file.
        piece.good = good
        self._blocks_ahead[piece.level] -= len(piece)
        self._charge(piece)
        claim.pending -= 1
        if not claim.pending:
            self._finish(claim)

    def _charge(self, piece: _Piece) -> None:
        """Whether or not it came to anything. Time in which reads overlap counts once."""
        task = piece.task
        level = piece.level
        assert task is not None
        end = task.finished_at if task.finished.is_set() else self._context.machine.now()
        start = max(task.submitted_at, self._charged_until[level])
        if end > start:
            level.tally.restore_seconds += end - start
            self._charged_until[level] = end

    def _finish(self, claim: PrefixHold) -> None:
        start = end = claim.pieces[0].start
        for piece in claim.pieces:
            if piece.start == end and piece.good:
                end += piece.good
                claim.restored_by_tier[piece.level.name] += piece.good
                piece.level.tally.hit_tokens += piece.good * BLOCK_TOKENS
                piece.level.tally.read_bytes += piece.good * self._context.stride
        for index in range(start, end):
            claim.blocks[index] = self._device.publish(claim.blocks[index], claim.keys, index)
        self._device.release(claim.blocks[end:], BlockUse(claim.owner, self._context.standing.now))
        del claim.blocks[end:], self._restoring[claim.keys[start]]
        claim.pieces = []

    def _cancel(self, claim: PrefixHold) -> None:
        for piece in claim.pieces:
            assert piece.task is not None
            piece.task.cancel()
