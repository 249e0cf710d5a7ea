"""The tiers below the device, as either engine sees them: look up, load, save and poll."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.block_keys import Activation, RevisionId
from lorakeet_core.protocol.purges import Purges, Tenancy
from lorakeet_core.protocol.state_stream import TierStats
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.kv.disk.io import SETUP_ERRORS
from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.eviction import BlockUse, Chain, EvictionPolicy, History
from lorakeet_node_agent.kv.host_pool import HostPool
from lorakeet_node_agent.kv.io import TierIO
from lorakeet_node_agent.kv.load import Load, Loader
from lorakeet_node_agent.kv.maintenance import Demoter, Flush, Leaf, Sweeper
from lorakeet_node_agent.kv.offload import FindOnDevice, Offloader, Stager
from lorakeet_node_agent.kv.options import TierOptions, aligned
from lorakeet_node_agent.kv.ram import Compactor, RamTier
from lorakeet_node_agent.kv.stoppage import stopped_because
from lorakeet_node_agent.kv.tier import Context, Tier

# An agent's start waits this long for its disks. A slow or failing one joins when it can.
DISK_OPEN_SECONDS = 10.0

log = logging.getLogger(__name__)


class TierStore:
    """Owns RAM and the disks, and all that moves blocks. One thread calls it, and it never blocks.

    A block is opaque, and `io` gives its bytes and tokens. The device's blocks are only numbers
    here: the engine says where a load goes, and `find_on_device` says where a save comes from.
    """

    def __init__(self, options: TierOptions, io: TierIO, find_on_device: FindOnDevice) -> None:
        self.policy = EvictionPolicy(options.idle_after, io.now())
        self.has_pending_work = False
        """Whether the next poll has work to do even if no task ends before it."""
        stride = aligned(io.block_bytes)
        capacity = _capacity(options.ram.size, len(options.disks), options, stride)
        self.pool = HostPool(capacity, options.slab_bytes // stride, io.new_slab)
        context = Context(options, io, self.policy, self.pool)
        self._context = context
        self.ram = RamTier(options.ram, context)
        self.disks = [DiskTier(disk, context) for disk in options.disks]
        self.tiers: list[Tier] = [self.ram, *self.disks]
        self.stager = Stager(find_on_device, self.tiers, context)
        self.loader = Loader(self.tiers, self.stager, context)
        self._offloader = Offloader(self.tiers, self.stager, context)
        self._sweeper = Sweeper(self._offloader, self.ram, self.disks)
        self._demoter = Demoter(self._offloader)
        self._compactor = Compactor(self.ram, self.disks, context)
        self._history = History(io.block_tokens)
        self._flushes: list[Flush] = []
        self._warn_of_tiny(self.tiers)

    @property
    def options(self) -> TierOptions:
        return self._context.options

    @property
    def purges(self) -> Purges:
        return self._offloader.purges

    @property
    def is_on(self) -> bool:
        return any(tier.is_on for tier in self.tiers)

    @property
    def is_healthy(self) -> bool:
        """Whether the first tier that is on works, and the host has memory to spare."""
        return self._offloader.can_take(self._offloader.below(None))

    @property
    def has_backlog(self) -> bool:
        """Whether some saved blocks still wait for host memory, and so for their copy."""
        return any(tier.backlog for tier in self._offloader.below(None))

    @property
    def is_busy(self) -> bool:
        """Whether saves that can wait should, so as to leave the queues to those that cannot."""
        is_crowded = any(map(self._demoter.is_occupied, self._offloader.below(None)))
        return bool(self._flushes or self.stager.lane.tasks) or is_crowded

    def open_disks(self, settle: Callable[[], object]) -> None:
        """Wait for the disks to be listed. `settle` waits a moment, and settles ended tasks."""
        now = self._context.io.now
        deadline = now() + DISK_OPEN_SECONDS
        disks = [disk for disk in self.disks if disk.is_on]
        self.poll()
        while now() < deadline and not all(disk.is_open or disk.open_error for disk in disks):
            settle()
        for disk in disks:
            if isinstance(error := disk.open_error, SETUP_ERRORS):
                raise SetupError(
                    f"kv.{disk.name}.path: cannot use {disk.options.folder}: {error.strerror}"
                )

    def look_up(self, keys: Sequence[bytes], start: int) -> Load | None:
        """Plan a load of the blocks from `start` on. It is valid until the store next changes."""
        return self.loader.plan(keys, start)

    def is_between_disks(self, key: bytes) -> bool:
        """Return whether a block that cannot be looked up now can be in a moment."""
        return any((run := tier.find(key)) and run.unfilled for tier in self.tiers)

    def load(
        self, load: Load, take_blocks: Callable[[], Sequence[int]], on_done: Callable[[], None]
    ) -> None:
        """Start a load into the device blocks that `take_blocks` gives, which may save others."""
        self.loader.start(load, take_blocks, on_done)

    def save(self, chain: Chain) -> None:
        """Copy a conversation to the first tier that takes it, or count it as dropped."""
        if tiers := self._offloader.below(None):
            self._offloader.offer(chain, tiers)

    def note_use(
        self,
        keys: Sequence[bytes],
        prompt: Sequence[int],
        owner: RevisionId | None,
        activation: Activation | None = None,
        tenancy: Tenancy | None = None,
    ) -> BlockUse:
        """Note that a request has ended with these blocks, which renews the tiers' copies."""
        shared = activation.shared_blocks(self._context.io.block_tokens) if activation else 0
        use = self._history.record(keys, prompt, owner, self.policy.now, shared, tenancy)
        for tier in self.tiers:
            tier.touch(keys, use)
        self._offloader.make_room(self.ram)
        return use

    def configure(self, options: TierOptions) -> None:
        """Apply new limits. They hold for new blocks at once, and an excess goes later."""
        context = self._context
        before = context.options
        sizes = {tier: tier.size for tier in self.tiers}
        context.options = options
        self.policy.now = context.io.now()
        self.ram.configure(options.ram)
        for disk, own in zip(self.disks, options.disks, strict=True):
            disk.configure(own)
        self._warn_of_tiny([tier for tier in self.tiers if tier.size != sizes[tier]])
        if options.ram.size < before.ram.size or options.ram.slots < before.ram.slots:
            self._compactor.start()
        if (options.ram, options.disks) != (before.ram, before.disks):
            # A tier may now take what it turned away, or lose what was offloaded to it early.
            for tier in self.tiers:
                for run in tier.runs:
                    run.offered_down = False
        self._sweeper.sweep()
        self._fit_pool()

    def set_policy(
        self, ranks: Mapping[RevisionId, int], is_wanted: Callable[[RevisionId | None], bool]
    ) -> None:
        """Set the eviction ranks. Unwanted owners' blocks leave RAM and the disks, and stay out."""
        if ranks != self.policy.ranks:
            self.policy.ranks = ranks
        self._offloader.is_wanted = is_wanted
        self._sweeper.erase_unwanted()

    def purge(self, purges: Purges) -> str | None:
        """Erase what the purges cover, and keep it out. Return what a disk still waits for."""
        self._history.purge(purges)
        if purges != self.purges:
            self._offloader.purges = purges
            self._sweeper.erase_unwanted()
        causes = [disk.purger.advance(purges, is_listed=disk.is_open) for disk in self.disks]
        return next(filter(None, causes), None)

    def flush(self, on_done: Callable[[], None], on_device: Iterable[Leaf] = ()) -> None:
        """Write RAM's conversations, and those on the device, to the disks."""
        self._flushes.append(Flush(self._offloader, self.ram, self.disks, on_device, on_done))

    def poll(self) -> None:
        """Advance background work. Call it before each step, after settling, and every second."""
        self.policy.now = self._context.io.now()
        self._sweeper.tick()
        self.loader.tick()
        for disk in self.disks:
            disk.tick(self._sweeper.erase_unwanted)
            if disk.writer.has_failed:
                disk.writer.has_failed = False
                for run in reversed(disk.unwritten):
                    self._offloader.evict(disk, run, "failing")
            self._offloader.make_room(disk)
        for tier in self.tiers:
            self.stager.stage(tier)
        self._flushes = [flush for flush in self._flushes if not flush.advance()]
        # A flush goes first, since a shutdown has little time to save what would be lost.
        self.has_pending_work = not self._flushes and self._demoter.advance()
        self._compactor.tick()
        self._fit_pool()

    def stats(self) -> dict[str, TierStats]:
        return {tier.name: self._stats_of(tier) for tier in self.tiers}

    def take_landmarks(self) -> dict[str, dict[bytes, bool]]:
        return {tier.name: changes for tier in self.tiers if (changes := tier.take_changes())}

    def _stats_of(self, tier: Tier) -> TierStats:
        counters = tier.counters
        disk = tier if isinstance(tier, DiskTier) else None
        is_read = (tier.is_on or tier.used) and self.loader.is_worth_reading(tier)
        token_seconds = tier.speed.per_block.value / self._context.io.block_tokens
        return TierStats(
            bytes=tier.stored_bytes,
            hit_tokens=counters.hit_tokens,
            written_bytes=counters.written_bytes,
            dropped=counters.drops.total(),
            size=tier.size,
            spills=counters.offloads,
            read_bytes=counters.read_bytes,
            drops=dict(counters.drops),
            faults=dict(counters.faults),
            failing=tier.is_on and tier.is_failing and not (disk and disk.is_opening),
            stopped_because=stopped_because(tier, self._context),
            restore_token=token_seconds if is_read else None,
            budget_left=disk.budget_left if disk else None,
            restore_seconds=counters.restore_seconds,
            block_bytes=self._context.io.block_bytes,
        )

    def _fit_pool(self) -> None:
        ram_bytes = max(self.ram.size, self.ram.tolerated)
        queues = sum(bool(disk.is_on or disk.used) for disk in self.disks)
        context = self._context
        self.pool.capacity = _capacity(ram_bytes, queues, context.options, context.stride)

    def _warn_of_tiny(self, tiers: Sequence[Tier]) -> None:
        for tier in tiers:
            if 0 < tier.size < self._context.stride:
                block = format_size(self._context.stride)
                log.warning("kv.%s.size is less than one block, which is %s", tier.name, block)


def _capacity(ram_bytes: int, queues: int, options: TierOptions, stride: int) -> int:
    # One more queue's worth is for blocks that have left RAM and are still being restored.
    return (ram_bytes + (queues + 1) * max(options.queue_bytes, stride)) // stride
