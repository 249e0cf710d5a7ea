"""A disk tier's accounting: which files it has, and which it should write or delete."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate

from lorakeet_node_agent.kv.disk.io import DiskReader, DiskWriter
from lorakeet_node_agent.kv.disk.purge import DiskPurger
from lorakeet_node_agent.kv.disk.write_budget import WriteBudget
from lorakeet_node_agent.kv.eviction import BlockUse, Chain
from lorakeet_node_agent.kv.file_format import Contents, FoundFile, file_bytes, file_name
from lorakeet_node_agent.kv.options import DiskOptions
from lorakeet_node_agent.kv.tier import Context, Run, Tier

# This much of the size limit is kept for the budget's state file and its draft.
BUDGET_STATE_BYTES = 8192
TIDY_SECONDS = 10.0
RUNS_CHECKED_A_SECOND = 1000
# A disk that fills before its limit is kept at this share of what it held then, for this long.
SQUEEZE = 0.9
SQUEEZE_SECONDS = 3600.0
# What is demoted to a disk that has just been switched on waits this long for it to be listed.
OPENING_SECONDS = 30.0

log = logging.getLogger(__name__)


class DiskTier(Tier):
    def __init__(self, options: DiskOptions, context: Context) -> None:
        super().__init__(options.name, options.size, options.min_tokens, context)
        self.options = options
        self._disk = context.io.disk(options)
        now = context.now
        self.reader = DiskReader(self, self._disk, context)
        self.writer = DiskWriter(self, self._disk, context, self._written, self._squeeze)
        self.purger = DiskPurger(options.name, self._disk, self.writer, context)
        self.is_open = False
        self.open_error: Exception | None = None
        self.foreign_files: dict[str, FoundFile] = {}
        """The files of another model or format, oldest first."""
        self.oldest_use = math.inf
        """The oldest use of any file. Once that has expired, it is time to look for files."""
        self.budget = WriteBudget(options.daily_write_budget, now)
        self.budget_left: int | None = None
        """What the budget has left. It is computed once a sweep, since every step reports it."""
        self._expired: deque[Run | FoundFile] = deque()
        self._found_bytes = 0
        self._opening_until = now + OPENING_SECONDS
        self._planned_at: dict[Run, float] = {}
        """When each run that has no file yet was planned."""
        self._touched: set[Run] = set()
        self._tidied_at = now
        self._ceiling = 0
        self._squeezed_until = -math.inf

    @property
    def limit(self) -> int:
        spared = self._found_bytes if self._context.options.is_provisional else 0
        limit = max(self.size - BUDGET_STATE_BYTES, spared)
        is_squeezed = self._context.now < self._squeezed_until
        return min(limit, self._ceiling) if is_squeezed else limit

    @property
    def stored_bytes(self) -> int:
        return self.used - sum(map(self.bytes_of, self._planned_at))

    @property
    def is_readable(self) -> bool:
        return not self.reader.breaker.is_open

    @property
    def is_failing(self) -> bool:
        return not self.is_open or self.reader.breaker.is_open or self.writer.breaker.is_open

    @property
    def is_opening(self) -> bool:
        return not self.is_open and self._context.now < self._opening_until

    @property
    def unwritten(self) -> list[Run]:
        """The runs that have no file yet, parents first."""
        return list(self._planned_at)

    def configure(self, options: DiskOptions) -> None:
        if options.size and not self.is_on:
            self._opening_until = self._context.now + OPENING_SECONDS
        if options.ttl != self.options.ttl:
            self.writer.submit(partial(self._disk.set_ttl, options.ttl))
            self.oldest_use = -math.inf
        self.options = options
        self.budget.daily = options.daily_write_budget
        self._resize(options.size, options.min_tokens)

    def bytes_of(self, run: Run) -> int:
        return file_bytes(len(run.keys), self._context.stride)

    def bytes_for(self, blocks: int) -> int:
        whole, rest = divmod(blocks, self._run_blocks)
        last = file_bytes(rest, self._context.stride) if rest else 0
        return whole * file_bytes(self._run_blocks, self._context.stride) + last

    def has_expired(self, last_used: float) -> bool:
        return self._context.now - last_used >= self.options.ttl

    def find_expired(self) -> None:
        if self._expired or not self.has_expired(self.oldest_use):
            return
        self._expired.extend(filter(self._is_expired, [*self.foreign_files.values(), *self.runs]))
        times = [file.last_used for file in self.foreign_files.values()]
        times += (run.use.at for run in self.runs)
        oldest = min((at for at in times if not self.has_expired(at)), default=math.inf)
        # A large disk is gone through less often, since the batch waits meanwhile.
        pause = len(self.runs) / RUNS_CHECKED_A_SECOND
        self.oldest_use = max(oldest, self._context.now - self.options.ttl + pause)

    def next_expired(self) -> Run | FoundFile | None:
        """Return the next expired file, skipping any that a use or a longer ttl has renewed."""
        while self._expired and not self._is_expired(self._expired[0]):
            self._expired.popleft()
        return self._expired[0] if self._expired else None

    def refusal(self, chain: Chain) -> str | None:
        if self.has_expired(chain.use.at):
            return "expired"
        return super().refusal(chain) or ("failing" if self.is_failing else None)

    def within_budget(self, runs: list[Run], *, urgent: bool) -> list[Run]:
        if not runs:
            return runs
        totals = list(accumulate(map(self.bytes_of, runs)))
        promise = math.inf if urgent else runs[0].use.promise
        allowed = self.budget.allowance(promise, totals[-1], self._context.now)
        if allowed >= totals[-1]:
            return runs
        afforded = [run for run, total in zip(runs, totals, strict=True) if total <= allowed]
        return afforded if afforded and afforded[-1].end >= self._min_blocks else []

    def add(self, run: Run) -> None:
        super().add(run)
        self.oldest_use = min(self.oldest_use, run.use.at)
        if run.file is None:
            self._planned_at[run] = self._context.now
            self.budget.charge(self.bytes_of(run), self._context.now)
            if same_name := self.foreign_files.get(file_name(run.keys[0])):
                self.remove_foreign(same_name, "other_model")

    def staged(self, run: Run) -> None:
        super().staged(run)
        # With no budget to hold, it is enough that `save_metadata` saves its state.
        self.writer.write(run, None if self.budget.daily is None else self.budget.state())

    def remove(self, run: Run, reason: str | None) -> None:
        super().remove(run, reason)
        self._touched.discard(run)
        if run.file:
            self.writer.delete(run.file, run)
            return
        planned_at = self._planned_at.pop(run)
        if self.writer.withdraw(run):
            self.budget.charge(-self.bytes_of(run), planned_at)

    def remove_foreign(self, file: FoundFile, reason: str) -> None:
        del self.foreign_files[file.name]
        self.used -= file.size
        self.counters.drop(reason, len(file.header.keys) if file.header else 1)
        self.writer.delete(file)

    def remove_oldest_foreign(self) -> None:
        self.remove_foreign(next(iter(self.foreign_files.values())), "other_model")

    def tick(self, on_open: Callable[[], None]) -> None:
        self.reader.tick()
        self.writer.tick()
        if not self.writer.is_idle or self.writer.breaker.is_open:
            return
        if not self.is_open and self.is_on:
            self.writer.open(partial(self._opened, on_open), is_first=not self.open_error)
        elif self.is_open and self._context.now - self._tidied_at >= TIDY_SECONDS:
            self.save_metadata()

    def save_metadata(self) -> None:
        self._tidied_at = self._context.now
        last_used = {run.file.name: run.use.at for run in self._touched if run.file}
        self.writer.submit(partial(self._disk.save_metadata, last_used, self.budget.state()))
        self._touched = set()

    @property
    def _run_blocks(self) -> int:
        budget = self.options.daily_write_budget or self.size
        return min(super()._run_blocks, self._context.blocks_in(budget / 8))

    def _is_expired(self, held: Run | FoundFile) -> bool:
        if isinstance(held, FoundFile):
            return held.name in self.foreign_files and self.has_expired(held.last_used)
        return held in self.runs and self.has_expired(held.use.at)

    def _relabel(self, run: Run, use: BlockUse) -> None:
        super()._relabel(run, use)
        self.oldest_use = min(self.oldest_use, use.at)
        self._touched.add(run)

    def _written(self, run: Run) -> None:
        del self._planned_at[run]
        self._release_hosts(run)
        self._touched.add(run)
        self.counters.written_bytes += self.bytes_of(run)

    def _squeeze(self) -> None:
        """Lower the limit of a full disk, or its oldest files would keep all new ones out."""
        if self.stored_bytes:
            self._ceiling = min(int(self.stored_bytes * SQUEEZE), self.limit)
            self._squeezed_until = self._context.now + SQUEEZE_SECONDS

    def _opened(self, on_open: Callable[[], None], contents: Contents | Exception) -> None:
        self._opening_until = -math.inf
        if isinstance(contents, Exception):
            self.open_error = contents
            return
        self.is_open = True
        self.writer.breaker.succeed()
        self.counters.faults += Counter(damaged=contents.damaged)
        now = self._context.now
        if contents.budget_state and not self.budget.resume(contents.budget_state, now):
            log.warning("the %s KV disk's record of its budget is damaged", self.name)
            self.counters.faults["damaged"] += 1
        for file in sorted(contents.files, key=lambda file: file.last_used):
            self._adopt(file, min(file.last_used, now))
        deepest_first = sorted(self.runs, key=lambda run: -run.start)
        # An activated adapter's files are known by the base model's that they hang from.
        for run in reversed(deepest_first):
            if run.parent and (parent := self.find(run.parent)):
                is_fork = run.use.owner != parent.use.owner
                run.use.shared_blocks = run.start if is_fork else parent.use.shared_blocks
                # A conversation has one tenant, though its files of version 1 do not name it.
                run.use.tenancy = run.use.tenancy or parent.use.tenancy
        # A crash may have left a parent looking older than its children.
        for run in deepest_first:
            if run.parent and (parent := self.find(run.parent)) and parent.use.at <= run.use.at:
                parent.use = run.use.of_block(parent.start)
        for run in sorted(deepest_first, key=lambda run: run.use.at):
            self.runs.add(run)
        self._found_bytes = self.used
        self._tolerate_excess()
        on_open()

    def _adopt(self, file: FoundFile, last_used: float) -> None:
        """Add a file that was found on the disk to the accounting."""
        header = file.header
        context = self._context
        ours = context.io.model_identity, context.stride
        if header is None or (header.model, header.stride) != ours:
            self.foreign_files[file.name] = replace(file, last_used=last_used)
            self.used += file.size
            self.oldest_use = min(self.oldest_use, last_used)
        elif any(map(self.find, header.keys)):
            self.writer.delete(file)  # A crash undid its deletion.
        else:
            use = BlockUse(header.owner, last_used, header.promise, tenancy=header.tenancy)
            self.add(Run(header.keys, header.start, header.parent, use, file=header))
