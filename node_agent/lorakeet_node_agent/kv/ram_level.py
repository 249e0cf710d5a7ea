"""The RAM tier. Its runs are split where conversations part, so that its leaves can be counted."""

from collections.abc import Sequence

from lorakeet_node_agent.kv.level import Context, Level, Run
from lorakeet_node_agent.kv.options import RamOptions
from lorakeet_node_agent.kv.recency import Chain, Use

# When the machine has less to spare than the tier's size, the rest is left to the disks' queues.
SHARE_OF_SCARCE_MEMORY = 3 / 4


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
        affordable = self._context.pool.affordable * self._context.stride
        return max(0, min(self.size, int(affordable * SHARE_OF_SCARCE_MEMORY)))

    @property
    def is_overfull(self) -> bool:
        return super().is_overfull or self.conversations > self._slots

    def plan(self, chain: Chain) -> list[Run]:
        self._split_at_fork(chain.keys)
        return super().plan(chain)

    def touch(self, keys: Sequence[bytes], use: Use | None = None) -> None:
        fork = self._split_at_fork(keys)
        super().touch(keys, use)
        # A reply that the next turn left out would take a slot, and never be asked for.
        for run in list(self._children.get(fork, ()) if fork else ()):
            if run.use.superseded:
                self._remove_branch(run)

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

    def _remove_branch(self, root: Run) -> None:
        branch = [root]
        for run in branch:
            branch += self._children.get(run.keys[-1], ())
        if all(run.use.superseded for run in branch):
            for run in reversed(branch):
                self.remove(run, "superseded")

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
