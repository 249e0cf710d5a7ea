"""Offloading: which lower tier takes a conversation, and how its data gets there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.purges import Purges, Tenancy
from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.eviction import Chain
from lorakeet_node_agent.kv.host_pool import HostBlock
from lorakeet_node_agent.kv.tasks import Task
from lorakeet_node_agent.kv.tier import Context, Run, Tier

# What lies in this last share of a tier is copied down ahead of its eviction.
HEADROOM = 1 / 8
MAX_HEADROOM_BYTES = 64 * 1024**3

FindOnDevice = Callable[[bytes], int | None]
"""Returns the number of a device block that has a key's content, if there is one."""


class _File(NamedTuple):
    disk: DiskTier
    run: Run


_Source = HostBlock | int | _File
"""Where a block's data lies. An int is a block of the device."""


class Stager:
    """Gets the data of a tier's planned runs into host memory, from wherever it lies above."""

    def __init__(
        self, find_on_device: FindOnDevice, tiers: Sequence[Tier], context: Context
    ) -> None:
        self.lane = context.new_lane("kv-copy-out")
        self._find_on_device = find_on_device
        self._tiers = tiers
        self._context = context
        self._disks = [tier for tier in tiers if isinstance(tier, DiskTier)]
        self._copy_of: dict[int, Task] = {}

    def copies_from(self, blocks: Sequence[int]) -> set[Task]:
        """Return the copies that must end before these device blocks are overwritten."""
        return {self._copy_of[block] for block in blocks if block in self._copy_of}

    def stage(self, tier: Tier) -> None:
        """Start to fill as many of the tier's planned runs as there is memory for."""
        above = self._tiers[: self._tiers.index(tier)]
        copies: list[tuple[Task, list[int]]] = []
        while tier.backlog:
            run = next(iter(tier.backlog))
            found = (self._find(above, key, at) for at, key in enumerate(run.keys, run.start))
            sources = [source for source in found if source is not None]
            if len(sources) < len(run.keys):
                tier.drop_planned(run, "queue")  # It was overwritten while it waited for room.
            elif self._make_room(tier, sum(not isinstance(s, HostBlock) for s in sources)):
                copies += self._fill(tier, run, sources)
                tier.staged(run)
            elif any(disk.writer.queued_blocks for disk in self._disks):
                break
            else:
                tier.drop_planned(run, "memory")
        # Leaves are copied first, since the device overwrites those first.
        for task, blocks in reversed(copies):
            self._copy_of.update(dict.fromkeys(blocks, self.lane.submit(task)))
        if isinstance(tier, DiskTier):
            tier.writer.advance()

    def _find(self, above: Sequence[Tier], key: bytes, position: int) -> _Source | None:
        file = None
        for tier in above:
            if (run := tier.find(key)) is None:
                continue
            if run.hosts:
                return run.hosts[position - run.start]
            if run.file and tier.is_readable and isinstance(tier, DiskTier):
                file = _File(tier, run)
        block = self._find_on_device(key)
        return file if block is None else block

    def _make_room(self, tier: Tier, blocks: int) -> bool:
        pool = self._context.pool
        if not blocks:
            return True
        if isinstance(tier, DiskTier):
            queued = tier.writer.queued_blocks
            most = self._context.queue_blocks
            return pool.has_room(blocks) and (not queued or queued + blocks <= most)
        if not pool.has_room(blocks):
            # What waits for a slow disk must not crowd out the RAM tier.
            for disk in reversed(self._disks):
                for run in reversed(disk.unwritten):
                    if not pool.has_room(blocks) and _holds_memory_alone(run):
                        disk.remove(run, "queue")
        return pool.has_room(blocks)

    def _fill(self, tier: Tier, run: Run, sources: list[_Source]) -> list[tuple[Task, list[int]]]:
        pool = self._context.pool
        pool.hold(source for source in sources if isinstance(source, HostBlock))
        run.hosts = [s if isinstance(s, HostBlock) else pool.take() for s in sources]
        start = run.start
        for source, same in groupby(sources):
            end = start + len(list(same))
            if isinstance(source, _File):
                self._read(source, tier, run, start, end)
            start = end
        pairs = [(s, host) for s, host in zip(sources, run.hosts, strict=True) if type(s) is int]
        step = self._context.blocks_in(self._context.options.slab_bytes)
        return [self._copy(pairs[at : at + step]) for at in range(0, len(pairs), step)]

    def _copy(self, pairs: list[tuple[int, HostBlock]]) -> tuple[Task, list[int]]:
        blocks = [block for block, _ in pairs]
        hosts = [host for _, host in pairs]

        def done(task: Task) -> None:
            for block, host in pairs:
                self._context.filled_by.pop(host, None)
                if self._copy_of.get(block) is task:
                    del self._copy_of[block]

        task = Task(lambda _: self._context.io.copy_out(blocks, hosts), done, hosts)
        self._context.filled_by.update(dict.fromkeys(hosts, task))
        return task, blocks

    def _read(self, source: _File, tier: Tier, run: Run, start: int, end: int) -> None:
        def done(wanted: int, good: int) -> None:
            run.unfilled -= 1
            if good < wanted and run in tier.runs:
                tier.remove(run, "damaged")

        step = self._context.read_blocks
        for at in range(start, end, step):
            hosts = run.hosts[at - run.start : min(at + step, end) - run.start]
            run.unfilled += 1
            source.disk.reader.to_hosts(source.run, at, hosts, partial(done, len(hosts)))


def _holds_memory_alone(run: Run) -> bool:
    """Return whether some block is held by nothing but the run and its own write."""
    return any(host.users <= 2 for host in run.hosts)


@dataclass(eq=False)
class Offloader:
    """Admits a conversation to a tier's accounting at once. Its data follows as queues allow."""

    tiers: Sequence[Tier]
    stager: Stager
    context: Context
    is_wanted: Callable[[RevisionId | None], bool] = lambda _: True
    purges: Purges = field(default_factory=Purges)

    def offer(self, chain: Chain, tiers: Sequence[Tier], *, urgent: bool = False) -> None:
        """Give the chain to the first of the tiers that takes it, or count it as dropped."""
        reason = self._drop_reason(chain)
        if not reason and (taker := next((t for t in tiers if not t.refusal(chain)), None)):
            self._admit(taker, chain, urgent)
            return
        absent = tiers[0].count_absent(chain.keys)
        tiers[0].counters.drop(reason or str(tiers[0].refusal(chain)), min(absent, chain.own))

    def make_room(self, tier: Tier) -> None:
        while tier.is_overfull:
            if isinstance(tier, DiskTier) and tier.foreign_files:
                tier.remove_oldest_foreign()
            else:
                self.evict(tier, next(iter(tier.runs)), "full")

    def evict(self, tier: Tier, run: Run, reason: str) -> None:
        """Offload and remove a run. It is dropped for `reason` only if no tier is below."""
        if run.use.superseded:
            tier.remove(run, "superseded")
            return
        offered_down = self.offer_down(tier, run)
        for lower in self.below(tier):
            self.stager.stage(lower)
        tier.remove(run, None if offered_down else reason)

    def offer_down(self, tier: Tier, run: Run) -> bool:
        """Offer the run's conversation to the tiers below, once. Return whether it was offered."""
        below = self.below(tier)
        if below and not run.offered_down and (chain := tier.chain(run.keys[-1], run.use)):
            for part, _, _ in tier.spans(chain.keys):
                if part and part.use is run.use:
                    part.offered_down = True
            self.offer(chain, below)
        return run.offered_down

    def below(self, tier: Tier | None) -> list[Tier]:
        """Return the tiers below this one that are on. None stands for the device."""
        first = self.tiers.index(tier) + 1 if tier else 0
        return [lower for lower in self.tiers[first:] if lower.is_on]

    def may_keep(self, owner: RevisionId | None, tenancy: Tenancy | None) -> bool:
        return self.is_wanted(owner) and not self.purges.covers(tenancy)

    def can_take(self, tiers: Sequence[Tier]) -> bool:
        """Return whether to offer early. A chain is offered only once, so trouble is waited out."""
        return bool(tiers) and not tiers[0].is_failing and self.context.pool.headroom >= 0

    def _drop_reason(self, chain: Chain) -> str | None:
        if not self.may_keep(chain.use.owner, chain.use.tenancy):
            return "deleted"
        if chain.use.superseded:
            return "superseded"
        return "memory" if self.context.pool.headroom < 0 else None

    def _admit(self, tier: Tier, chain: Chain, urgent: bool) -> None:
        planned = tier.plan(chain)
        runs = tier.within_budget(planned, urgent=urgent)
        tier.counters.drop("budget", sum(len(run.keys) for run in planned[len(runs) :]))
        tier.counters.offloads += bool(runs)
        for run in runs:
            tier.add(run)
            tier.backlog[run] = None
        tier.touch(chain.keys, chain.use)
        self.make_room(tier)
        self.stager.stage(tier)
        if not urgent:
            self._work_ahead(tier)

    def _work_ahead(self, tier: Tier) -> None:
        if tier.is_shrinking or not self.can_take(self.below(tier)):
            return
        excess = tier.used - tier.limit + min(tier.limit * HEADROOM, MAX_HEADROOM_BYTES)
        if isinstance(tier, DiskTier):
            excess -= sum(file.size for file in tier.foreign_files.values())
        next_to_go = []
        for run in tier.runs:
            if excess <= 0:
                break
            next_to_go.append(run)
            excess -= tier.bytes_of(run)
        for run in next_to_go:
            if not run.use.superseded:
                self.offer_down(tier, run)
