"""The scheduler and every tier, on real files, under any order of work, faults and settings."""

import errno
import math
import mmap
import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, Activation, RevisionId, is_landmark
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.prefix_cache import TieredKVCache
from lorakeet_node_agent.engines.native.scheduler import Scheduler
from lorakeet_node_agent.kv.disk.directory import Folder
from lorakeet_node_agent.kv.disk.tier import BUDGET_STATE_BYTES
from lorakeet_node_agent.kv.options import DiskOptions, RamOptions, TierOptions
from support.fake_tier_io import START, PaperTierIO

BLOCKS = 14
BLOCK_BYTES = 96
PAGE = 4096
JUDGES = [RevisionId("a/judge", "1"), RevisionId("a/other-judge", "1")]
OWNERS = [None, RevisionId("a/a", "1"), RevisionId("a/b", "1"), *JUDGES]
# Activated adapters come on at these in turn, which include a first block and a block's start.
POSITIONS = [40, 5, 96, 149, 70]
TOTALS = ("hit_tokens", "written_bytes", "read_bytes", "spills", "dropped")
SEEN = Counter()


def content(key):
    """In place of KV, a block holds all that its KV would depend on."""
    return key * 3


class Slab:
    def __init__(self, blocks):
        self.memory = mmap.mmap(-1, blocks * PAGE)

    def view(self, index):
        return memoryview(self.memory)[index * PAGE : (index + 1) * PAGE]

    def close(self):
        self.memory = None


class FaultyFolder(Folder):
    error = None

    def _transfer(self, *arguments):
        if self.error:
            raise OSError(self.error, "injected")
        return super()._transfer(*arguments)


class FileTierIO(PaperTierIO):
    def __init__(self, identity, clock):
        super().__init__(BLOCK_BYTES)
        self.model_identity = identity
        self.clock = clock
        self.device = [b""] * BLOCKS
        self.folders = []

    def disk(self, options):
        self.folders.append(FaultyFolder(options.folder))
        return self.folders[-1]

    def new_slab(self, blocks):
        return Slab(blocks)

    def copy_out(self, blocks, hosts):
        for block, host in zip(blocks, hosts, strict=True):
            host.view[:BLOCK_BYTES] = self.device[block]

    def copy_in(self, hosts, blocks):
        for block, host in zip(blocks, hosts, strict=True):
            self.device[block] = bytes(host.view[:BLOCK_BYTES])

    def copy_within(self, sources, targets):
        SEEN["compacted"] += 1
        for source, target in zip(sources, targets, strict=True):
            target.view[:] = source.view

    def run(self, name, task):
        if not task.started:
            return super().run(name, task)
        # It was left hanging, and goes on whether or not it has been cancelled since.
        self.queues[name].remove(task)
        try:
            task.result = task.work(task)
        except OSError as error:
            task.error = error
        task.at_disk_since = None
        task.finished_at = self.clock
        task.finished.set()
        return self.finished.append(task)


rams = st.builds(
    RamOptions,
    size=st.sampled_from([3 * PAGE, 12 * PAGE, 40 * PAGE]),
    min_tokens=st.sampled_from([0, 48]),
    slots=st.sampled_from([1, 3, 99]),
)
disks = st.fixed_dictionaries(
    {
        "size": st.sampled_from([14 * PAGE, 40 * PAGE, 200 * PAGE]),
        "min_tokens": st.sampled_from([0, 64]),
        "daily_write_budget": st.sampled_from([None, None, 60 * PAGE]),
        "ttl": st.sampled_from([1e9, 1000]),
    }
)


def mostly(strategy):
    return st.one_of(strategy, strategy, strategy, st.none())


class Tiers(RuleBasedStateMachine):
    @initialize(ram=mostly(rams), fast=mostly(disks), cold=mostly(disks), queue=st.integers(2, 20))
    def configure(self, ram, fast, cold, queue):
        self.root = Path(tempfile.mkdtemp())
        self.options = TierOptions(
            ram or RamOptions(),
            (self.disk_options("fast", fast), self.disk_options("cold", cold)),
            always_restore=True,
            queue_bytes=queue * PAGE,
            run_bytes=4 * PAGE,
            read_bytes=2 * PAGE,
            slab_bytes=4 * PAGE,
        )
        self.count = 0
        self.owner_of = {}
        self.written = Counter()
        self.laggard = None
        self.has_done_harm = False
        self.room = {disk.name: disk.size for disk in self.options.disks}
        self.budgets = {disk.name: 0 for disk in self.options.disks}
        self.start("model", START)

    def disk_options(self, name, fields):
        return DiskOptions(name, self.root / name, **fields or {"size": 0})

    def start(self, identity, clock):
        self.io = FileTierIO(identity, clock)
        self.kv_cache = TieredKVCache(BLOCKS, self.options, self.io)
        self.scheduler = Scheduler(self.kv_cache, step_tokens=80)
        self.requests = {}
        self.announced = {tier.name: set() for tier in self.kv_cache.store.tiers}
        self.counts = Counter()
        self.memory = self.kv_cache.store.pool.capacity
        self.io.finish(self.kv_cache)

    @rule(
        owner=st.sampled_from(OWNERS),
        parts=st.lists(st.integers(0, 1), min_size=1, max_size=3),
        reply=st.sampled_from([1, 1, 20]),
        how=st.sampled_from(["served", "served", "served", "added", "expected"]),
    )
    def arrive(self, owner, parts, reply, how):
        self.count += 1
        prompt = [part for part in parts for _ in range(50)]
        position = min(POSITIONS[self.count % len(POSITIONS)], len(prompt) - 1)
        activation = Activation(owner, position) if owner in JUDGES else None
        root = f"{self.io.model_identity} {None if activation else owner}".encode()
        request = EngineRequest(
            str(self.count), prompt, SamplingParams(reply), root, None, owner, activation=activation
        )
        self.requests[request.id] = request
        self.scheduler.expect(request)
        if how != "expected":
            self.scheduler.add(request)
        if how == "served":
            self.serve()

    @rule(
        owner=st.sampled_from(OWNERS),
        hows=st.lists(st.sampled_from(["served", "expected", "aborted"]), min_size=3, max_size=3),
        laggard=st.sampled_from([None, "kv-copy-out", "fast-offload", "fast-write", "fast-read"]),
    )
    def cycle_through_conversations(self, owner, hows, laggard):
        """The laggard's tasks run only when nothing else can go on."""
        self.laggard = laggard
        conversations = [
            [0, 0, 1],
            [1, 0, 0],
            [1, 1, 1],
            [0, 1, 0],
            [1, 0, 0],
            [0, 1, 0],
            [0, 0, 1],
        ]
        for parts, how in zip(conversations, ["served"] * 4 + hows, strict=True):
            self.arrive(owner, parts, 1, "served" if how == "served" else "expected")
            self.serve()
            if how == "aborted":
                self.admit_or_abort(-1, aborted=True)
        self.laggard = None

    @rule(which=st.integers(0, 9), aborted=st.booleans())
    def admit_or_abort(self, which, aborted):
        if not self.requests:
            return
        name = [*self.requests][which % len(self.requests)]
        if aborted:
            self.scheduler.remove(name)
            del self.requests[name]
        elif name in self.scheduler.expected:
            self.scheduler.add(self.requests[name])

    @rule(picks=st.lists(st.integers(0, 30), max_size=8))
    def work_a_little(self, picks):
        self.step()
        for pick in picks:
            if runnable := self.io.runnable():
                self.io.run(*runnable[pick % len(runnable)])
                self.disks_are_within_their_size()
        self.step()

    @rule(seconds=st.sampled_from([4, 40, 2000]), hang=st.booleans())
    def pass_time(self, seconds, hang):
        for name, task in self.io.runnable() if hang else ():
            if name.startswith(("fast", "cold")) and not task.cancelled:
                self.has_done_harm = True
                task.started = True
                task.at_disk_since = self.io.clock
        self.io.clock += seconds
        self.step()

    @rule(which=st.integers(0, 30), how=st.sampled_from(["flip", "cut", "remove", "swap"]))
    def damage_a_file(self, which, how):
        if not (files := sorted(self.root.glob("*/*.lkv"))):
            return
        self.has_done_harm = True
        file = files[which % len(files)]
        data = bytearray(file.read_bytes())
        if how == "flip" and len(data) > PAGE:
            data[-PAGE] ^= 1
        elif how == "swap":
            data = files[(which + 1) % len(files)].read_bytes()[: len(data)]
        file.write_bytes(data[: len(data) // 2] if how == "cut" else data)
        if how == "remove":
            file.unlink()

    @rule(which=st.integers(0, 1), error=st.sampled_from([None, errno.EIO, errno.ENOSPC]))
    def break_or_mend_a_disk(self, which, error):
        for folder in self.io.folders[which : which + 1]:
            folder.error = error
            self.has_done_harm = True

    @rule(free=st.sampled_from([-6 * PAGE, 5 * PAGE, 2**40]))
    def change_free_memory(self, free):
        self.io.free = free
        self.io.clock += 1
        self.step()

    @rule(
        ranked=st.sampled_from(OWNERS[1:]),
        rank=st.sampled_from([5, -5]),
        deleted=st.sampled_from([(), OWNERS[2:3], JUDGES[:1], OWNERS[2:]]),
    )
    def change_policy(self, ranked, rank, deleted):
        store = self.kv_cache.store

        def held():
            return {(tier, key) for tier in store.tiers for run in tier.runs for key in run.keys}

        before = held()
        store.set_policy({ranked: rank}, lambda owner: owner not in deleted)
        erased = {(tier, key) for tier, key in before if self.owner_of[key] in deleted}
        assert held() == before - erased
        SEEN.update(f"{tier.name} lost a judge" for tier, k in erased if self.owner_of[k] in JUDGES)

    @rule(owners=st.permutations([None, *JUDGES]), rank=st.sampled_from([5, -5]))
    def share_contexts_and_delete_a_judge(self, owners, rank):
        self.change_policy(JUDGES[0], rank, ())
        for parts in ([0, 0, 1], [1, 0, 0]):
            for owner in owners:
                self.arrive(owner, parts, 1, "served")
                self.no_parent_goes_before_its_child()
        self.change_policy(JUDGES[0], rank, JUDGES[1:])

    @rule(ram=mostly(rams), waits=st.booleans())
    def change_ram(self, ram, waits):
        self.retune(waits, ram=ram or RamOptions())

    @rule(owner=st.sampled_from(OWNERS), slots=st.sampled_from([1, 2]), waits=st.booleans())
    def fill_ram_and_shrink_it(self, owner, slots, waits):
        """Short conversations that grow in turn share slabs, which leaves memory to compact."""
        self.retune(True, ram=RamOptions(40 * PAGE))
        for parts in ([0], [1], [0, 0], [1, 1], [0, 0, 1]):
            self.arrive(owner, parts, 1, "served")
        self.retune(waits, ram=RamOptions(40 * PAGE, slots=slots))

    @rule(which=st.integers(0, 1), disk=mostly(disks), waits=st.booleans())
    def change_a_disk(self, which, disk, waits):
        both = list(self.options.disks)
        both[which] = self.disk_options(both[which].name, disk)
        self.retune(waits, disks=tuple(both))

    @rule(blocks=st.sampled_from([0, 5, BLOCKS]), waits=st.booleans())
    def cap_the_device(self, blocks, waits):
        self.retune(waits, device_size=blocks * BLOCK_BYTES)

    def retune(self, waits, **changes):
        self.options = replace(self.options, **changes)
        for disk in self.options.disks:
            self.room[disk.name] = max(self.room[disk.name], disk.size)
        self.kv_cache.configure(self.options)
        SEEN.update(f"{v.name} shrank" for v in self.kv_cache.store.tiers if v.is_shrinking)
        if waits:
            self.io.finish(self.kv_cache)

    @rule(
        graceful=st.booleans(),
        identity=st.sampled_from(["model", "model", "other"]),
        loses_a_disk=st.sampled_from([False, False, False, True]),
    )
    def restart(self, graceful, identity, loses_a_disk):
        if graceful:
            flushed = []
            self.kv_cache.flush(lambda: flushed.append(True))
            if loses_a_disk:
                self.retune(False, disks=(self.disk_options("fast", None), self.options.disks[1]))
            self.io.finish(self.kv_cache)
            assert flushed == [True]
        self.stop()
        self.start(identity, self.io.clock + 1)

    def stop(self):
        for name, stats in self.kv_cache.store.stats().items():
            self.written[name] += stats.written_bytes
            SEEN.update([f"{name} hit"] * bool(stats.hit_tokens), **stats.drops | stats.faults)
        for folder in self.io.folders:
            folder.close()

    def serve(self):
        for _ in range(60 * len(self.requests) + 1):
            is_stuck = not self.step() and self.scheduler.has_work
            has_worked = self.io.finish(self.kv_cache, but=self.laggard)
            if is_stuck and not has_worked:
                self.io.finish(self.kv_cache)
            if not self.scheduler.has_work:
                return
        raise AssertionError("requests are stuck")

    def step(self):
        io = self.io
        scheduler = self.scheduler
        io.settle()
        self.kv_cache.tick()
        chunks = scheduler.schedule()
        written = [block for chunk in chunks for block in chunk.written_blocks]
        for copy in self.kv_cache.before_overwriting(written):
            while not copy.finished.is_set():
                io.run("kv-copy-out", io.queues["kv-copy-out"][0])
        for chunk in chunks:
            sequence = chunk.sequence
            for index, block in enumerate(chunk.written_blocks, chunk.start // BLOCK_TOKENS):
                is_full = index < chunk.end // BLOCK_TOKENS
                io.device[block] = content(sequence.keys[index] if is_full else bytes(32))
        for chunk in chunks:
            sequence = chunk.sequence
            full = chunk.end // BLOCK_TOKENS
            found = [io.device[block] for block in sequence.blocks[:full]]
            assert found == [content(key) for key in sequence.keys[:full]]
            scheduler.commit(chunk)
            for index, key in enumerate(sequence.keys[:full]):
                is_base = (index + 1) * BLOCK_TOKENS <= sequence.adapter_start
                self.owner_of[key] = None if is_base else sequence.request.revision
        for chunk in [chunk for chunk in chunks if chunk.samples]:
            if scheduler.extend(chunk.sequence, 2).is_last:
                del self.requests[chunk.sequence.request.id]
        return chunks

    @invariant()
    def a_sound_disk_has_no_faults(self):
        for disk in self.kv_cache.store.disks if not self.has_done_harm else ():
            assert not (disk.counters.faults or disk.counters.drops["damaged"])

    @invariant()
    def every_cached_block_is_right(self):
        for key, block in self.kv_cache.device._block_of.items():
            assert self.io.device[block] == content(key)

    @invariant()
    def every_block_is_labelled_with_its_owner(self):
        device = self.kv_cache.device
        for block in device._idle:
            assert device._use_of[block].owner == self.owner_of[device._key_of[block]]
        for tier in self.kv_cache.store.tiers:
            for run in tier.runs:
                owners = {run.use.owner, run.file.owner} if run.file else {run.use.owner}
                assert owners == {self.owner_of[key] for key in run.keys}

    @invariant()
    def no_parent_goes_before_its_child(self):
        device = self.kv_cache.device
        gone = set()
        for key in map(device._key_of.get, device._idle):
            assert device._parent_of[key] not in gone
            gone.add(key)
        for tier in self.kv_cache.store.tiers:
            gone = set()
            for run in tier.runs:
                assert run.parent not in gone
                gone.update(run.keys)

    @invariant()
    def disks_are_within_their_size(self):
        """One that is shrinking is within what it had."""
        for disk, folder in zip(self.kv_cache.store.disks, self.io.folders, strict=True):
            is_at_rest = disk.is_open and disk.writer.is_idle and not folder._undeleted
            if is_at_rest and not disk.is_shrinking:
                self.room[disk.name] = disk.size
            taken = sum(file.stat().st_size for file in disk.options.folder.glob("*"))
            assert taken <= max(self.room[disk.name], BUDGET_STATE_BYTES)

    @invariant()
    def memory_and_budgets_are_within_their_limits(self):
        kv_cache = self.kv_cache
        ram = self.kv_cache.store.ram
        # What is in flight when the capacity falls keeps its memory until it ends.
        self.memory = max(
            kv_cache.store.pool.capacity, min(self.memory, kv_cache.store.pool.in_use)
        )
        assert kv_cache.store.pool.in_use <= self.memory
        keys = {key for run in ram.runs for key in run.keys}
        parents = {run.parent for run in ram.runs} - {None}
        leaves = [run for run in ram.runs if run.keys[-1] not in parents]
        assert parents <= keys and len(keys) * PAGE == ram.used
        assert len(leaves) == ram.conversations
        is_within = ram.used <= self.options.ram.size and len(leaves) <= self.options.ram.slots
        assert is_within or ram.used <= ram.tolerated
        for disk in kv_cache.store.disks:
            budget = disk.is_on and (disk.options.daily_write_budget or math.inf)
            self.budgets[disk.name] = most = max(self.budgets[disk.name], budget)
            if self.io.clock - START < 86_400:
                assert self.written[disk.name] + disk.counters.written_bytes <= most

    @invariant()
    def no_count_goes_back(self):
        counts = Counter()
        for name, stats in self.kv_cache.store.stats().items():
            totals = {total: getattr(stats, total) for total in TOTALS}
            # Both the drops and the faults have a count that is called damaged.
            for kind, each in enumerate((totals, stats.drops, stats.faults)):
                counts.update({(name, kind, key): count for key, count in each.items()})
        assert counts >= self.counts
        self.counts = counts

    @invariant()
    def landmarks_are_exact(self):
        for name, changes in self.kv_cache.store.take_landmarks().items():
            self.announced[name] |= {key for key, present in changes.items() if present}
            self.announced[name] -= {key for key, present in changes.items() if not present}
        for tier in self.kv_cache.store.tiers:
            held = [pair for run in tier.runs for pair in enumerate(run.keys, run.start)]
            assert self.announced[tier.name] == {key for at, key in held if is_landmark(at)}

    @invariant()
    def every_hold_has_a_holder(self):
        scheduler = self.scheduler
        kv_cache = self.kv_cache
        sequences = [*scheduler.running, *scheduler.waiting, *scheduler.expected.values()]
        used = Counter(block for s in sequences for block in (*s.blocks, *s.prefix_hold.blocks))
        assert kv_cache.device._users == [used[block] for block in range(BLOCKS)]
        assert kv_cache.device.available == BLOCKS - len(used)
        tasks = [*self.io.finished, *(t for q in self.io.queues.values() for t in q)]
        holders = [task for task in tasks if task in task.lane.tasks]
        holders += [run for tier in kv_cache.store.tiers for run in tier.runs]
        held = Counter(host for holder in holders for host in holder.hosts)
        for task in kv_cache.store._compactor._lane.tasks:  # It holds its targets for RAM as well.
            held.update(task.hosts[len(task.hosts) // 2 :])
        assert len(held) == kv_cache.store.pool.in_use
        assert all(host.users == count for host, count in held.items())

    def teardown(self):
        try:
            for name in list(self.scheduler.expected):
                self.scheduler.add(self.requests[name])
            for folder in self.io.folders:
                folder.error = None
            self.io.clock += 400
            self.serve()
            self.io.finish(self.kv_cache)
            self.nothing_has_leaked()
        finally:
            self.stop()
            shutil.rmtree(self.root)

    def nothing_has_leaked(self):
        kv_cache = self.kv_cache
        assert kv_cache.device.available == BLOCKS and not self.requests
        assert kv_cache.store.pool.in_use * PAGE == kv_cache.store.ram.used
        assert not (kv_cache.device.excess or kv_cache.store.pool.is_vacating)
        assert not any(tier.is_shrinking for tier in kv_cache.store.tiers)
        for disk in [disk for disk in kv_cache.store.disks if disk.is_open]:
            indexed = {run.file.name for run in disk.runs} | set(disk.foreign_files)
            assert {file.name for file in disk.options.folder.glob("*.lkv*")} <= indexed
            assert not disk.writer.queued_blocks and not any(run.readers for run in disk.runs)


def test_no_limit_is_exceeded_no_block_is_wrong_and_nothing_leaks():
    Tiers.TestCase.settings = settings(max_examples=150, stateful_step_count=30)
    Tiers.TestCase().runTest()
    reached = {"ram hit", "fast hit", "cold hit", "queue", "budget", "damaged", "timeout", "memory"}
    reached |= {"ram shrank", "fast shrank", "cold shrank", "compacted"}
    reached |= {"ram lost a judge", "fast lost a judge"}
    assert reached <= set(SEEN)


def test_a_file_is_not_deleted_before_the_next_disk_has_its_blocks():
    tiers = Tiers()
    tiers.configure(None, {"size": 20 * PAGE}, {"size": 200 * PAGE}, queue=50)
    tiers.cycle_through_conversations(None, ["served"] * 3, laggard="fast-offload")
    tiers.io.finish(tiers.kv_cache)
    tiers.a_sound_disk_has_no_faults()
    assert tiers.kv_cache.store.stats()["cold"].hit_tokens
    tiers.teardown()


def test_a_restore_waits_for_blocks_that_are_still_on_their_way_to_ram():
    tiers = Tiers()
    tiers.configure(RamOptions(40 * PAGE), None, None, queue=50)
    tiers.arrive(None, [0, 0, 1], 1, "served")
    # Taken and given back unused, as by a request that is aborted before its first step.
    tiers.kv_cache.release([], tiers.kv_cache.device.acquire([], BLOCKS), [], None)
    tiers.laggard = "kv-copy-out"
    tiers.arrive(None, [0, 0, 1], 1, "served")
    assert tiers.kv_cache.store.stats()["ram"].hit_tokens == 144
    tiers.teardown()


@pytest.mark.parametrize("rank", [5, -5])
def test_after_a_restart_a_judges_files_keep_their_place_and_go_alone(rank):
    tiers = Tiers()
    tiers.configure(None, {"size": 200 * PAGE}, None, queue=50)
    for judge in JUDGES * 3:
        tiers.io.clock += 1
        tiers.arrive(judge, [0, 0, 1], 1, "served")
    tiers.restart(graceful=True, identity="model", loses_a_disk=False)
    (fast, _) = tiers.kv_cache.store.disks
    tiers.change_policy(JUDGES[1], rank, ())
    tiers.no_parent_goes_before_its_child()
    tiers.every_block_is_labelled_with_its_owner()
    assert {run.use.owner for run in fast.runs} == {None, *JUDGES}
    tiers.change_policy(JUDGES[0], rank, JUDGES[1:])
    tiers.restart(graceful=True, identity="model", loses_a_disk=False)
    (fast, _) = tiers.kv_cache.store.disks
    assert {run.use.owner for run in fast.runs} == {None, JUDGES[0]}
    tiers.arrive(None, [0, 0, 1], 1, "served")
    assert fast.counters.hit_tokens == 144
    tiers.teardown()


def test_a_restore_ahead_of_its_turn_preempts_nobody():
    tiers = Tiers()
    tiers.configure(None, {"size": 200 * PAGE}, None, queue=50)
    for parts in ([0, 0, 1], [1, 1, 1], [1, 0, 0]):
        tiers.arrive(None, parts, 1, "served")
    tiers.arrive(OWNERS[1], [0], 60, "added")
    tiers.step()
    tiers.arrive(None, [0, 0, 1], 1, "expected")
    (waiting,) = tiers.scheduler.expected.values()
    assert tiers.kv_cache.restorer.start_restore(waiting.prefix_hold)
    assert all(tiers.step() for _ in range(59)) and not tiers.scheduler.preemptions
    tiers.teardown()
