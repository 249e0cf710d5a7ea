"""The RAM tier. Its runs are split where conversations part, so that its leaves can be counted."""

from collections.abc import Sequence

from lorakeet_node_agent.kv.level import Context, Level, Run
from lorakeet_node_agent.kv.machine import Slab
from lorakeet_node_agent.kv.options import RamOptions
from lorakeet_node_agent.kv.recency import Chain, Use

# The most that the disks' queues get when memory is scarce.
QUEUES_SHARE = 1 / 4


class RamLevel(Level):
    def __init__(self, options: RamOptions, context: Context) -> None:
        super().__init__("ram", options.size, options.min_tokens, context)
        self._slots = options.slots
        self._children: dict[bytes | None, dict[Run, None]] = {}
        self._leaves: set[Run] = set()

    @property
    def conversations(self) -> int:
        return len(self._leaves)

    @property
    def limit(self) -> int:
        options = self._context.options
        affordable = self._context.pool.affordable * self._context.stride
        disks = sum(disk.size > 0 for disk in options.disks)
        queues = min(disks * options.queue_bytes, int(affordable * QUEUES_SHARE))
        return max(0, min(self.size, affordable - queues))

    @property
    def is_over_limit(self) -> bool:
        return super().is_over_limit or self.conversations > self._slots

    def configure(self, options: RamOptions) -> None:
        self._slots = options.slots
        self._resize(options.size, options.min_tokens)

    def plan(self, chain: Chain) -> list[Run]:
        self._split_at_fork(chain.keys)
        return super().plan(chain)

    def touch(self, keys: Sequence[bytes], use: Use | None = None) -> None:
        fork = self._split_at_fork(keys)
        super().touch(keys, use)
        # A reply that the next turn left out would take a slot, and never be asked for.
        for run in list(self._children.get(fork, ()) if fork else ()):
            if run.use.superseded and all(part.use.superseded for part in self._branch(run)):
                self.remove_branch(run, "superseded")

    def runs_by_slab(self) -> list[list[Run]]:
        """Memory goes back by the slab. The first is the one that eviction would empty first."""
        by_slab: dict[Slab, list[Run]] = {}
        for run in self.runs:
            for slab in {host.slab: None for host in run.hosts}:
                by_slab[slab] = [*by_slab.pop(slab, ()), run]
        return list(by_slab.values())

    def remove_branch(self, root: Run, reason: str) -> None:
        for run in reversed(self._branch(root)) if root in self.runs else ():
            self.remove(run, reason)

    def add(self, run: Run) -> None:
        super().add(run)
        self._link(run)

    def remove(self, run: Run, reason: str | None) -> None:
        super().remove(run, reason)
        self._unlink(run)

    def staged(self, run: Run) -> None:
        super().staged(run)
        self.tally.written_bytes += self.bytes_of(run)

    def _split_at_fork(self, keys: Sequence[bytes]) -> bytes | None:
        """End a run where the conversation leaves it. Returns the last key that is here."""
        shared = [stretch for stretch in self.stretches(keys) if stretch.run] if self.runs else []
        if not shared:
            return None
        tail, _, end = shared[-1]
        assert tail is not None
        if end < tail.end:
            self._split(tail, end - tail.start)
        return keys[end - 1]

    def _split(self, tail: Run, length: int) -> None:
        """The tail keeps its place in the order. The caller touches the head, and its parents."""
        self._unlink(tail)
        head = Run(tail.keys[:length], tail.start, tail.parent, tail.use, tail.hosts[:length])
        tail.keys, tail.hosts = tail.keys[length:], tail.hosts[length:]
        tail.start, tail.parent = head.end, head.keys[-1]
        self._run_of.update(dict.fromkeys(head.keys, head))
        self.runs.add(head)
        if tail in self.backlog:
            waiting = [*self.backlog]
            waiting.insert(waiting.index(tail), head)
            self.backlog = dict.fromkeys(waiting)
        self._link(head)
        self._link(tail)

    def _branch(self, root: Run) -> list[Run]:
        branch = [root]
        for run in branch:
            branch += self._children.get(run.keys[-1], ())
        return branch

    def _link(self, run: Run) -> None:
        self._children.setdefault(run.parent, {})[run] = None
        if run.parent and (parent := self.find(run.parent)):
            self._leaves.discard(parent)
        if run.keys[-1] not in self._children:
            self._leaves.add(run)

    def _unlink(self, run: Run) -> None:
        self._leaves.discard(run)
        del self._children[run.parent][run]
        if not self._children[run.parent]:
            del self._children[run.parent]
            if run.parent and (parent := self.find(run.parent)):
                self._leaves.add(parent)
