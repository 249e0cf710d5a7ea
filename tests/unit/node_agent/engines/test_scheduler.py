"""The KV allocator and the scheduler, under any order of arrivals, steps and aborts."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.block_allocator import BlockAllocator
from lorakeet_node_agent.engines.native.scheduler import OVERTAKE_FACTOR
from lorakeet_node_agent.kv.eviction import BlockUse, EvictionPolicy
from support.fake_tier_io import device_only, step

BLOCKS = 7
STEP_TOKENS = 24


class SchedulerMachine(RuleBasedStateMachine):
    """In place of KV, each cell of memory holds all that its KV would depend on."""

    def __init__(self):
        super().__init__()
        self.scheduler = device_only(BLOCKS, STEP_TOKENS)
        self.allocator = self.scheduler.allocator
        self.memory = {}
        self.owed = {}
        self.reported = set()
        self.chains = set()
        self.count = 0

    @rule(
        root=st.sampled_from([b"a", b"b"]),
        shared=st.integers(0, 50),
        tail=st.lists(st.integers(0, 2), min_size=1, max_size=3),
        max_tokens=st.integers(1, 55),
    )
    def arrive(self, root, shared, tail, max_tokens):
        self.count += 1
        name = str(self.count)
        self.owed[name] = max_tokens
        self.scheduler.add(
            EngineRequest(
                name, [0] * shared + tail, SamplingParams(max_tokens), root, tenant=str(root)
            )
        )

    @precondition(lambda self: self.owed)
    @rule(data=st.data())
    def abort(self, data):
        name = data.draw(st.sampled_from(sorted(self.owed)))
        assert self.scheduler.remove(name)
        assert not self.scheduler.remove(name)
        del self.owed[name]

    @rule(steps=st.integers(1, 25))
    def run(self, steps):
        for _ in range(steps):
            if self.scheduler.has_work:
                self.step()
                self.blocks_are_conserved()
                self.reports_are_exact_and_have_no_holes()

    def step(self):
        chunks = self.scheduler.schedule()
        assert chunks, "there is work, so some of it runs"
        assert sum(chunk.size for chunk in chunks if chunk.size > 1) <= STEP_TOKENS
        for chunk in chunks:
            for position in range(chunk.start, chunk.end):
                cell, content = locate(chunk.sequence, position)
                assert cell[0] not in self.allocator._key_of, "a cached block is never written"
                self.memory[cell] = content
        for chunk in chunks:
            for position in range(chunk.end):
                cell, content = locate(chunk.sequence, position)
                assert self.memory[cell] == content
            self.scheduler.commit(chunk)
            self.chains.add(tuple(chunk.sequence.keys))
        for chunk in [chunk for chunk in chunks if chunk.samples]:
            name = chunk.sequence.request.id
            output = self.scheduler.extend(chunk.sequence, 0)
            self.owed[name] -= 1
            assert output.is_last == (self.owed[name] == 0)
            if output.is_last:
                del self.owed[name]

    @invariant()
    def blocks_are_conserved(self):
        allocator = self.allocator
        used = Counter(block for sequence in self.scheduler.running for block in sequence.blocks)
        assert allocator._users == [used[block] for block in range(BLOCKS)]
        assert sorted([*used, *allocator._idle, *allocator._empty]) == list(range(BLOCKS))
        assert not any(sequence.blocks for sequence in self.scheduler.waiting)

    @invariant()
    def reports_are_exact_and_have_no_holes(self):
        for key, cached in self.allocator.take_changes().items():
            (self.reported.add if cached else self.reported.discard)(key)
        assert self.reported == set(self.allocator._block_of)
        for chain in self.chains:
            held = [key in self.reported for key in chain]
            assert held == sorted(held, reverse=True)

    def teardown(self):
        for _ in range(60 * self.count):
            if self.scheduler.has_work:
                self.step()
        assert not self.owed
        assert self.allocator.available == BLOCKS


def locate(sequence, position):
    index, offset = divmod(position, BLOCK_TOKENS)
    content = sequence.request.root_key, tuple(sequence.tokens[: position + 1])
    return (sequence.blocks[index], offset), content


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=80, stateful_step_count=25)


def test_the_least_recently_used_chain_goes_first_from_its_leaf():
    allocator = BlockAllocator(4, EvictionPolicy(idle_after=300))
    for chain in ([b"old-root", b"old-leaf"], [b"new-root", b"new-leaf"]):
        blocks = allocator.acquire([], 2)
        allocator.release(
            [allocator.publish(b, chain, i) for i, b in enumerate(blocks)], BlockUse(None, 0)
        )
    allocator.take_changes()
    allocator.acquire([], 3)
    assert list(allocator.take_changes()) == [b"old-leaf", b"old-root", b"new-leaf"]


def test_a_long_prompt_does_not_pause_a_running_reply():
    scheduler = device_only(100, step_tokens=32)
    scheduler.add(EngineRequest("short", [1], SamplingParams(50), b""))
    scheduler.add(EngineRequest("long", [2] * 100, SamplingParams(1), b""))
    sizes = []
    for _ in range(4):
        chunks = scheduler.schedule()
        sizes.append([chunk.size for chunk in chunks])
        for chunk in chunks:
            scheduler.commit(chunk)
            if chunk.samples:
                scheduler.extend(chunk.sequence, 0)
    assert sizes == [[1, 32], [1, 32], [1, 32], [1, 4]]


def test_a_short_prompt_passes_a_long_one_that_has_begun():
    scheduler = device_only(100, step_tokens=32)
    scheduler.add(EngineRequest("long", [1] * 320, SamplingParams(1), b""))
    step(scheduler)
    scheduler.add(EngineRequest("short", [2] * 20, SamplingParams(1), b""))
    assert step(scheduler) == {"short": 20, "long": 12}


def test_a_prompt_is_as_short_as_what_is_not_cached():
    scheduler = device_only(100, step_tokens=32)
    scheduler.add(EngineRequest("first turn", [1] * 320, SamplingParams(1), b""))
    while scheduler.has_work:
        step(scheduler)
    scheduler.add(EngineRequest("cold", [2] * 100, SamplingParams(1), b""))
    scheduler.add(EngineRequest("second turn", [1] * 352, SamplingParams(1), b""))
    assert step(scheduler) == {"second turn": 32}


def test_short_prompts_without_end_delay_a_long_one_only_so_long():
    scheduler = device_only(100, step_tokens=32)
    scheduler.add(EngineRequest("long", [0] * 96, SamplingParams(1), b""))
    served = []
    for number in range(1, 3 * OVERTAKE_FACTOR + 4):
        scheduler.add(EngineRequest(str(number), [number] * 32, SamplingParams(1), b""))
        served.append(step(scheduler).get("long", 0))
    assert not any(served[:OVERTAKE_FACTOR]) and sum(served) == 96


def test_short_prompts_with_long_replies_do_not_keep_a_long_prompt_from_its_blocks():
    scheduler = device_only(20, step_tokens=512)
    long = 315
    reply = 100
    for number in range(OVERTAKE_FACTOR * long * 32 // 512 + 3 * reply):
        if number % (reply // 2) == 0:
            scheduler.add(EngineRequest(str(number), [number] * 2, SamplingParams(reply), b""))
        if number == 1:
            scheduler.add(EngineRequest("long", [1] * long, SamplingParams(1), b""))
        if "long" in step(scheduler):
            break
    else:
        pytest.fail("the long prompt never started")
    assert number > 2 * reply, "shorter ones should have passed it"


def test_a_shorter_prompt_waits_for_the_prefix_that_another_is_computing():
    scheduler = device_only(100, step_tokens=32)
    scheduler.add(EngineRequest("long", [1] * 160 + [2] * 160, SamplingParams(1), b""))
    computed = Counter(step(scheduler))
    scheduler.add(EngineRequest("short", [1] * 160 + [3] * 8, SamplingParams(1), b""))
    while scheduler.has_work:
        computed.update(step(scheduler))
    assert computed == {"long": 320, "short": 8}


def test_a_short_prompt_does_not_pass_one_of_higher_priority():
    scheduler = device_only(100, step_tokens=32)
    urgent = RevisionId("team/urgent", "digest")
    scheduler._kv_cache.store.policy.ranks = {urgent: 5}
    scheduler.add(EngineRequest("long", [1] * 320, SamplingParams(1), b"", None, urgent))
    step(scheduler)
    scheduler.add(EngineRequest("short", [2] * 20, SamplingParams(1), b""))
    assert step(scheduler) == {"long": 32}


def test_a_priority_orders_only_its_own_tenants_prompts():
    scheduler = device_only(100, 400)
    for tenant, priority, length in [("t", -1, 20), ("t", -9, 90), ("other", 5, 30)]:
        prompt = [length] * length
        scheduler.add(
            EngineRequest(tenant, prompt, SamplingParams(1), b"", tenant=tenant, priority=priority)
        )
    assert [chunk.size for chunk in scheduler.schedule()] == [30, 90, 20]
