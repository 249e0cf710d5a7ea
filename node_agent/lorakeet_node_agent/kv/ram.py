"""The RAM tier, and the compaction that gives its memory back after it has shrunk."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.eviction import BlockUse, Chain
from lorakeet_node_agent.kv.host_pool import HostBlock, Slab
from lorakeet_node_agent.kv.options import RamOptions
from lorakeet_node_agent.kv.tasks import Task, closing
from lorakeet_node_agent.kv.tier import Context, Run, Tier

# The disks' queues get at most this share when memory is scarce.
QUEUES_SHARE = 1 / 4


class RamTier(Tier):
    """A tree of runs, split where conversations fork, so that its leaves count conversations."""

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

    def touch(self, keys: Sequence[bytes], use: BlockUse | None = None) -> None:
        fork = self._split_at_fork(keys)
        super().touch(keys, use)
        # A reply that the next turn left out would take a slot, and never be asked for.
        for run in list(self._children.get(fork, ()) if fork else ()):
            if run.use.superseded and all(part.use.superseded for part in self._branch(run)):
                self.remove_branch(run, "superseded")

    def runs_by_slab(self) -> list[list[Run]]:
        """Group the runs by slab, starting with the slab that eviction would empty first."""
        by_slab: dict[Slab, list[Run]] = {}
        for run in self.runs:
            for slab in {host.slab: None for host in run.hosts}:
                by_slab[slab] = [*by_slab.pop(slab, ()), run]
        return list(by_slab.values())

    def remove_branch(self, root: Run, reason: str) -> None:
        if root in self.runs:
            for run in reversed(self._branch(root)):
                self.remove(run, reason)

    def add(self, run: Run) -> None:
        super().add(run)
        self._link(run)

    def remove(self, run: Run, reason: str | None) -> None:
        super().remove(run, reason)
        self._unlink(run)

    def staged(self, run: Run) -> None:
        super().staged(run)
        self.counters.written_bytes += self.bytes_of(run)

    def _split_at_fork(self, keys: Sequence[bytes]) -> bytes | None:
        """End a run where the conversation leaves it. Return the last key that the tier has."""
        shared = [span for span in self.spans(keys) if span.run] if self.runs else []
        if not shared:
            return None
        tail, _, end = shared[-1]
        assert tail is not None
        if end < tail.end:
            self._split(tail, end - tail.start)
        return keys[end - 1]

    def _split(self, tail: Run, length: int) -> None:
        """Split off a run's head, which the caller must touch. The tail keeps its place."""
        self._unlink(tail)
        head = Run(tail.keys[:length], tail.start, tail.parent, tail.use, tail.hosts[:length])
        tail.keys = tail.keys[length:]
        tail.hosts = tail.hosts[length:]
        tail.start = head.end
        tail.parent = head.keys[-1]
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


class _Held(NamedTuple):
    key: bytes
    position: int
    host: HostBlock


class Compactor:
    """Moves RAM's blocks together, since memory can be given back only in whole slabs."""

    def __init__(self, ram: RamTier, disks: Sequence[DiskTier], context: Context) -> None:
        self._ram = ram
        self._disks = disks
        self._context = context
        self._lane = context.new_lane("kv-compact")
        self._steps: Iterator[None] | None = None

    def start(self) -> None:
        self._steps = self._compact()

    def tick(self) -> None:
        if self._steps is None or self._lane.tasks:
            return
        try:
            next(self._steps)
        except StopIteration:
            self._steps = None
        if slabs := self._context.pool.give_up_empty_slabs():
            self._lane.submit(closing(slabs))

    def _compact(self) -> Iterator[None]:
        """Empty the spare slabs. Each `yield` waits for a later tick."""
        pool = self._context.pool
        options = self._context.options
        while self._ram.is_shrinking:
            yield
        # What has left RAM keeps its memory until a disk has it.
        for run in [run for disk in self._disks for run in disk.unwritten]:
            while run.hosts:
                yield
        pool.vacate_spare_slabs()
        step = self._context.blocks_in(min(options.slab_bytes, options.queue_bytes))
        to_move = self._blocks_to_move()
        while pool.is_vacating:
            if pool.has_room(step) and (some := list(islice(to_move, step))):
                self._move(some)
            yield

    def _blocks_to_move(self) -> Iterator[_Held]:
        # Blocks are looked up by key, since runs are split and evicted meanwhile.
        for keys, start in [(run.keys, run.start) for run in self._ram.runs]:
            for position, key in enumerate(keys, start):
                if (run := self._ram.find(key)) and run.hosts:
                    host = run.hosts[position - run.start]
                    if self._context.pool.is_leaving(host):
                        yield _Held(key, position, host)

    def _move(self, blocks: list[_Held]) -> None:
        pool = self._context.pool
        sources = [block.host for block in blocks]
        targets = [pool.take() for _ in blocks]

        def work(task: Task) -> None:
            task.wait_for_copies()
            self._context.io.copy_within(sources, targets)

        def done(task: Task) -> None:
            for (key, position, source), target in zip(blocks, targets, strict=True):
                if not task.error and (run := self._ram.find(key)) and source in run.hosts:
                    # Whoever is still reading the source has a hold of its own.
                    run.hosts[position - run.start] = target
                    pool.release([source])
                else:
                    pool.release([target])

        self._lane.submit(Task(work, done, sources + targets, self._context.copies_into(sources)))
