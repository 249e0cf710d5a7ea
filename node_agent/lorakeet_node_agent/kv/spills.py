"""Moves conversations down: which level takes one, and what makes room for it."""

from collections.abc import Callable, Sequence

from lorakeet_core.block_keys import RevisionId
from lorakeet_node_agent.kv.device import BlockAllocator
from lorakeet_node_agent.kv.disk_level import DiskLevel
from lorakeet_node_agent.kv.level import Context, Level, Run
from lorakeet_node_agent.kv.recency import Chain
from lorakeet_node_agent.kv.staging import Stager

# What lies in this last share of a level is copied down ahead of its eviction.
HEADROOM = 1 / 8
MOST_HEADROOM_BYTES = 64 * 1024**3


class Spiller:
    """A level takes a conversation on paper at once, and its data follows as the queues allow."""

    def __init__(
        self, device: BlockAllocator, levels: Sequence[Level], stager: Stager, context: Context
    ) -> None:
        self.is_wanted: Callable[[RevisionId | None], bool] = lambda _: True
        self._device, self._levels, self._stager, self._context = device, levels, stager, context

    def leave_device(self, blocks: int, *, ahead: bool = False) -> None:
        """Offer every conversation that has some of the next `blocks` to be evicted."""
        if not (levels := self.below(None)) or (ahead and not self._can_take(levels)):
            return
        for leaf, use in list(self._device.idle_leaves(blocks)):
            if not use.left_device and (chain := self._device.chain(leaf, use)):
                use.left_device = True
                self.offer(chain, levels)

    def offer(self, chain: Chain, levels: Sequence[Level], *, urgent: bool = False) -> None:
        """To the first of the levels that takes it."""
        reason = self._objection(chain)
        if not reason and (taker := next((v for v in levels if not v.refusal(chain)), None)):
            self._admit(taker, chain, urgent)
            return
        absent = levels[0].count_absent(chain.keys)
        levels[0].tally.drop(reason or str(levels[0].refusal(chain)), min(absent, chain.own))

    def make_room(self, level: Level) -> None:
        while level.is_overfull:
            if isinstance(level, DiskLevel) and level.leftovers:
                level.remove_oldest_leftover()
            else:
                self.evict(level, next(iter(level.runs)), "full")

    def evict(self, level: Level, run: Run, reason: str) -> None:
        """The reason counts only if there is no level below to offer the run to."""
        if run.use.superseded:
            level.remove(run, "superseded")
            return
        handed_down = self.hand_down(level, run)
        for lower in self.below(level):
            self._stager.stage(lower)
        level.remove(run, None if handed_down else reason)

    def hand_down(self, level: Level, run: Run) -> bool:
        below = self.below(level)
        if below and not run.handed_down and (chain := level.chain(run.keys[-1], run.use)):
            for part, _, _ in level.stretches(chain.keys):
                if part and part.use is run.use:
                    part.handed_down = True
            self.offer(chain, below)
        return run.handed_down

    def below(self, level: Level | None) -> list[Level]:
        """Those that are on. None is the device."""
        first = self._levels.index(level) + 1 if level else 0
        return [lower for lower in self._levels[first:] if lower.is_on]

    def _can_take(self, levels: Sequence[Level]) -> bool:
        """A conversation is offered once, so an offer that can wait does, while trouble lasts."""
        return bool(levels) and not levels[0].is_failing and self._context.pool.headroom >= 0

    def _objection(self, chain: Chain) -> str | None:
        if not self.is_wanted(chain.use.owner):
            return "deleted"
        if chain.use.superseded:
            return "superseded"
        return "memory" if self._context.pool.headroom < 0 else None

    def _admit(self, level: Level, chain: Chain, urgent: bool) -> None:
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

    def _work_ahead(self, level: Level) -> None:
        if level.is_shrinking or not self._can_take(self.below(level)):
            return
        excess = level.used - level.limit + min(level.limit * HEADROOM, MOST_HEADROOM_BYTES)
        if isinstance(level, DiskLevel):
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
