"""Moves conversations down: which level takes one, and what makes room for it."""
# MERGED Gets the data of a level's planned runs into host memory, from wherever it lies above.

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_node_agent.kv.block_allocator import BlockAllocator
from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.eviction import Chain
from lorakeet_node_agent.kv.io import HostBlock, Lane, Task
from lorakeet_node_agent.kv.tier import Context, Run, Tier

# What lies in this last share of a level is copied down ahead of its eviction.
HEADROOM = 1 / 8
MOST_HEADROOM_BYTES = 64 * 1024**3


class _File(NamedTuple):
    disk: DiskTier
    run: Run


_Source = HostBlock | int | _File
"""An int is a block of the device."""


class Stager:
    def __init__(self, device: BlockAllocator, levels: Sequence[Tier], context: Context) -> None:
        self.lane = Lane("kv-copy-out", 1, context.machine, context.pool)
        self._device = device
        self._levels = levels
        self._context = context
        self._disks = [level for level in levels if isinstance(level, DiskTier)]
        self._copy_of: dict[int, Task] = {}

    def before_overwriting(self, blocks: Sequence[int]) -> set[Task]:
        """No more is copied from these device blocks. Returns the copies that must end first."""
        self._device.overwrite(blocks)
        return {self._copy_of[block] for block in blocks if block in self._copy_of}

    def stage(self, level: Tier) -> None:
        """As much of its backlog as there is room for."""
        above = self._levels[: self._levels.index(level)]
        copies: list[tuple[Task, list[int]]] = []
        while level.backlog:
            run = next(iter(level.backlog))
            found = (self._find(above, key, at) for at, key in enumerate(run.keys, run.start))
            sources = [source for source in found if source is not None]
            if len(sources) < len(run.keys):
                level.remove(run, "queue")  # It was overwritten while it waited for room.
            elif self._make_room(level, sum(not isinstance(s, HostBlock) for s in sources)):
                copies += self._fill(level, run, sources)
                level.staged(run)
            elif any(disk.writer.queued_blocks for disk in self._disks):
                break
            else:
                level.remove(run, "memory")
        # Leaves first, since the device overwrites those first.
        for task, blocks in reversed(copies):
            self._copy_of.update(dict.fromkeys(blocks, self.lane.submit(task)))
        if isinstance(level, DiskTier):
            level.writer.advance()

    def _find(self, above: Sequence[Tier], key: bytes, position: int) -> _Source | None:
        file = None
        for level in above:
            if (run := level.find(key)) is None:
                continue
            if run.hosts:
                return run.hosts[position - run.start]
            if run.file and level.is_readable and isinstance(level, DiskTier):
                file = _File(level, run)
        block = self._device.find_remains(key)
        return file if block is None else block

    def _make_room(self, level: Tier, blocks: int) -> bool:
        pool = self._context.pool
        if not blocks:
            return True
        if isinstance(level, DiskTier):
            queued = level.writer.queued_blocks
            most = self._context.queue_blocks
            return pool.has_room(blocks) and (not queued or queued + blocks <= most)
        if not pool.has_room(blocks):
            # What waits for a slow disk must not crowd out the RAM tier.
            for disk in reversed(self._disks):
                for run in reversed(disk.unwritten):
                    if not pool.has_room(blocks) and _holds_memory_alone(run):
                        disk.remove(run, "queue")
        return pool.has_room(blocks)

    def _fill(self, level: Tier, run: Run, sources: list[_Source]) -> list[tuple[Task, list[int]]]:
        pool = self._context.pool
        pool.hold(source for source in sources if isinstance(source, HostBlock))
        run.hosts = [s if isinstance(s, HostBlock) else pool.take() for s in sources]
        start = run.start
        for source, same in groupby(sources):
            end = start + len(list(same))
            if isinstance(source, _File):
                self._read(source, level, run, start, end)
            start = end
        pairs = [(s, host) for s, host in zip(sources, run.hosts, strict=True) if type(s) is int]
        step = self._context.blocks_in(self._context.options.slab_bytes)
        return [self._copy(pairs[at : at + step]) for at in range(0, len(pairs), step)]

    def _copy(self, pairs: list[tuple[int, HostBlock]]) -> tuple[Task, list[int]]:
        blocks = [block for block, _ in pairs]
        hosts = [host for _, host in pairs]

        def done(task: Task) -> None:
            for block, host in pairs:
                host.filled_by = None
                if self._copy_of.get(block) is task:
                    del self._copy_of[block]

        task = Task(lambda _: self._context.machine.copy_out(blocks, hosts), done, hosts)
        for host in hosts:
            host.filled_by = task
        return task, blocks

    def _read(self, source: _File, level: Tier, run: Run, start: int, end: int) -> None:
        def done(wanted: int, good: int) -> None:
            run.unfilled -= 1
            if good < wanted and run in level.runs:
                level.remove(run, "damaged")

        step = self._context.read_blocks
        for at in range(start, end, step):
            hosts = run.hosts[at - run.start : min(at + step, end) - run.start]
            run.unfilled += 1
            source.disk.reader.to_hosts(source.run, at, hosts, partial(done, len(hosts)))


def _holds_memory_alone(run: Run) -> bool:
    """But for its own write."""
    return any(host.users <= 2 for host in run.hosts)


class Offloader:
    """A level takes a conversation on paper at once, and its data follows as the queues allow."""

    def __init__(
        self, device: BlockAllocator, levels: Sequence[Tier], stager: Stager, context: Context
    ) -> None:
        self.is_wanted: Callable[[RevisionId | None], bool] = lambda _: True
        self._device = device
        self._levels = levels
        self._stager = stager
        self._context = context

    def leave_device(self, blocks: int, *, ahead: bool = False) -> None:
        """Offer every conversation that has some of the next `blocks` to be evicted."""
        if not (levels := self.below(None)) or (ahead and not self._can_take(levels)):
            return
        for leaf, use in list(self._device.idle_leaves(blocks)):
            if not use.left_device and (chain := self._device.chain(leaf, use)):
                use.left_device = True
                self.offer(chain, levels)

    def offer(self, chain: Chain, levels: Sequence[Tier], *, urgent: bool = False) -> None:
        """To the first of the levels that takes it."""
        reason = self._objection(chain)
        if not reason and (taker := next((v for v in levels if not v.refusal(chain)), None)):
            self._admit(taker, chain, urgent)
            return
        absent = levels[0].count_absent(chain.keys)
        levels[0].tally.drop(reason or str(levels[0].refusal(chain)), min(absent, chain.own))

    def make_room(self, level: Tier) -> None:
        while level.is_overfull:
            if isinstance(level, DiskTier) and level.leftovers:
                level.remove_oldest_leftover()
            else:
                self.evict(level, next(iter(level.runs)), "full")

    def evict(self, level: Tier, run: Run, reason: str) -> None:
        """The reason counts only if there is no level below to offer the run to."""
        if run.use.superseded:
            level.remove(run, "superseded")
            return
        handed_down = self.hand_down(level, run)
        for lower in self.below(level):
            self._stager.stage(lower)
        level.remove(run, None if handed_down else reason)

    def hand_down(self, level: Tier, run: Run) -> bool:
        below = self.below(level)
        if below and not run.handed_down and (chain := level.chain(run.keys[-1], run.use)):
            for part, _, _ in level.stretches(chain.keys):
                if part and part.use is run.use:
                    part.handed_down = True
            self.offer(chain, below)
        return run.handed_down

    def below(self, level: Tier | None) -> list[Tier]:
        """Those that are on. None is the device."""
        first = self._levels.index(level) + 1 if level else 0
        return [lower for lower in self._levels[first:] if lower.is_on]

    def _can_take(self, levels: Sequence[Tier]) -> bool:
        """A conversation is offered once, so an offer that can wait does, while trouble lasts."""
        return bool(levels) and not levels[0].is_failing and self._context.pool.headroom >= 0

    def _objection(self, chain: Chain) -> str | None:
        if not self.is_wanted(chain.use.owner):
            return "deleted"
        if chain.use.superseded:
            return "superseded"
        return "memory" if self._context.pool.headroom < 0 else None

    def _admit(self, level: Tier, chain: Chain, urgent: bool) -> None:
        planned = level.plan(chain)
        runs = level.afford(planned, urgent=urgent)
        level.tally.drop("budget", sum(len(run.keys) for run in planned[len(runs) :]))
        level.tally.spills += bool(runs)
        for run in runs:
            level.add(run)
            level.backlog[run] = None
        level.touch(chain.keys, chain.use)
        self.make_room(level)
        self._stager.stage(level)
        if not urgent:
            self._work_ahead(level)

    def _work_ahead(self, level: Tier) -> None:
        if level.is_shrinking or not self._can_take(self.below(level)):
            return
        excess = level.used - level.limit + min(level.limit * HEADROOM, MOST_HEADROOM_BYTES)
        if isinstance(level, DiskTier):
            excess -= sum(file.size for file in level.leftovers.values())
        next_to_go = []
        for run in level.runs:
            if excess <= 0:
                break
            next_to_go.append(run)
            excess -= level.bytes_of(run)
        for run in next_to_go:
            if not run.use.superseded:
                self.hand_down(level, run)
