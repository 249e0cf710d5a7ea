"""Adapters take their own size, in pages that the KV cache lends them, as they do on a GPU."""

import asyncio
import random
from array import array
from types import SimpleNamespace

import pytest
import torch

from lorakeet_core.errors import Unavailable
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import KnownRevision
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_core.protocol.generate import LogitsParams, SamplingParams
from lorakeet_node_agent.engines.native import memory_plan
from support.models import BLOCK_BYTES, make_adapter, random_prompt
from support.reference import Reference
from support.waiting import until

KV_BLOCKS = 16
ADAPTER_BLOCKS = 40
RANKS = (1, 2, 2, 3, 4, 4, 7, 8, 11, 16)
SHARED = {
    "kv_bytes": None,
    "slots": "auto",
    "kernels": "torch",
    "adapters": {"deviceSize": ADAPTER_BLOCKS * BLOCK_BYTES},
    "kv": {"ram": {"minTokens": 0}, "restore": "always"},
}


@pytest.fixture(scope="module")
def mixed(tiny_model, tmp_path_factory):
    """Each revision, with its reference."""
    made = {}
    for seed, rank in enumerate(RANKS):
        folder = make_adapter(tiny_model, tmp_path_factory.mktemp("ranked"), seed, rank)
        revision = RevisionId(f"t/rank-{rank}-{seed}", revision_digest(folder))
        made[KnownRevision(revision, folder.as_uri())] = Reference(tiny_model, folder)
    return made


@pytest.fixture(autouse=True)
def small_device(monkeypatch):
    monkeypatch.setattr(memory_plan, "DEFAULT_DEVICE_BYTES", KV_BLOCKS * BLOCK_BYTES)


async def assert_equals_peft(one, known, reference, prompt, count, tenant):
    sampling = SamplingParams(count, logits_params=LogitsParams(logprobs=0))
    request = one.request(known, prompt=prompt, sampling=sampling, tenant=tenant)
    outputs = [output async for output in one.outputs(request)]
    reply = [token for output in outputs for token in output.tokens]
    chosen = [each.chosen for output in outputs for each in output.logprobs]
    expected = reference.logits(prompt, reply).log_softmax(-1)[range(count), reply]
    torch.testing.assert_close(torch.tensor(chosen), expected, atol=1e-3, rtol=0)


def watch_loans(one):
    """Return a list that gets the number of lent blocks after each loan."""
    allocator = one.engine.kv_cache.device
    lend = allocator.lend
    lent = []

    def watched_lend(count):
        blocks = lend(count)
        lent.append(KV_BLOCKS + ADAPTER_BLOCKS - allocator.count)
        return blocks

    allocator.lend = watched_lend
    return lent


@pytest.mark.parametrize("seed", range(2))
async def test_any_traffic_stays_in_budget_keeps_pins_equals_peft_and_leaks_nothing(
    start, mixed, seed
):
    rng = random.Random(seed)
    async with start(**SHARED) as one:
        lent = watch_loans(one)
        table = one.agent.pool.admission.slots
        for _ in range(3):
            pins = [known.id for known in rng.sample(list(mixed)[:6], 2)]
            await one.desire(*mixed, pin=tuple(pins))
            await until(lambda pins=pins: list(table.pins) == pins)
            await until(lambda pins=pins: all(map(table.is_resident, pins)))
            pinned = [table.find(pin) for pin in pins]
            asked = [
                (known, mixed[known], random_prompt(rng.choice([3, 40, 170]), rng.randrange(2)))
                for known in rng.choices(list(mixed), k=12)
            ]
            await asyncio.gather(
                *(assert_equals_peft(one, *each, 6, rng.choice("aab")) for each in asked)
            )
            assert [table.find(pin) for pin in pins] == pinned
        assert table.evictions > 5 and ADAPTER_BLOCKS / 2 < max(lent) <= ADAPTER_BLOCKS
        await one.desire()
        allocator = one.engine.kv_cache.device
        await until(lambda: allocator.available == KV_BLOCKS + ADAPTER_BLOCKS)
        assert not any(table.used) and not one.engine.runner.slots.rows


async def test_replies_give_way_to_a_load_and_a_spare_adapter_gives_way_to_replies(
    start, mixed, references
):
    *_, largest = mixed
    async with start(**SHARED) as one:
        await one.desire(largest)
        scheduler = one.engine.scheduler
        lend_blocks = scheduler.lend_blocks
        schedule = scheduler.schedule

        def fill_the_cache():
            have_arrived = len(scheduler.running) + len(scheduler.waiting) == 4
            return schedule() if have_arrived and scheduler.allocator.available > 8 else []

        def lend_and_go_on(count):
            scheduler.schedule = schedule
            return lend_blocks(count)

        scheduler.schedule = fill_the_cache
        scheduler.lend_blocks = lend_and_go_on
        long = [
            asyncio.create_task(
                assert_equals_peft(one, None, references[None], random_prompt(200, seed), 50, "a")
            )
            for seed in range(4)
        ]
        await until(lambda: scheduler.allocator.available <= 8)
        await assert_equals_peft(one, largest, mixed[largest], [5, 6], 2, "a")
        assert scheduler.preemptions
        await asyncio.gather(*long)

        await one.generate(largest, 1)
        table = one.agent.pool.admission.slots
        assert table.is_resident(largest.id)
        scheduler.schedule = list
        prompts = [random_prompt(200, seed) for seed in range(4, 8)]
        long = [asyncio.create_task(one.generate(None, prompt=prompt)) for prompt in prompts]
        await until(lambda: scheduler.allocator.count == KV_BLOCKS + ADAPTER_BLOCKS)
        scheduler.schedule = schedule
        await asyncio.gather(*long)


async def test_pages_change_hands_only_after_the_steps_that_use_them(start, mixed):
    async with start(**SHARED) as one:
        engine = one.engine
        slots = engine.runner.slots
        known = next(iter(mixed))
        await one.desire(known)
        adapter = await one.agent.pool.store(known.id, in_demand=True)
        waits = []

        def leave_running(blocks, slot):
            """Act as a GPU that has not ended a step. Each wait notes which slots are loaded."""
            chunk = SimpleNamespace(sequence=SimpleNamespace(blocks=array("i", blocks)), slot=slot)
            end = SimpleNamespace(wait=lambda: waits.append(set(slots.rows)))
            for chunks in ([], [chunk]):
                engine._running_steps.note(SimpleNamespace(chunks=chunks, end=end))

        async def unload(slot):
            count = engine.kv_cache.device.count
            engine.unload_adapter(slot)
            await until(lambda: engine.kv_cache.device.count > count)

        leave_running(range(KV_BLOCKS + ADAPTER_BLOCKS), None)
        await engine.load_adapter(0, adapter)
        assert waits == [set()]
        leave_running([], 0)
        await engine.load_adapter(1, adapter)
        await unload(1)
        assert waits == [set()], "that step uses neither this slot nor its pages"
        await unload(0)
        assert waits == [set(), {0}]


async def test_a_load_that_fails_gives_its_pages_back(start, mixed, monkeypatch):
    known = next(iter(mixed))
    async with start(**SHARED) as one:
        await one.desire(known)
        lent = watch_loans(one)
        monkeypatch.setattr(torch, "_foreach_copy_", lambda *_, **__: torch.empty(2**60))
        with pytest.raises(Unavailable, match="ran out of memory"):
            await one.generate(known)
        assert lent
        await one.desire()
        await until(lambda: one.engine.kv_cache.device.available == KV_BLOCKS + ADAPTER_BLOCKS)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
async def test_an_adapter_larger_than_the_budget_is_refused_by_name(start, mixed, kernels):
    smallest, *_, largest = mixed
    options = {"kernels": kernels, "adapters": {"deviceSize": "64Ki"}}
    async with start(**SHARED | options) as one:
        await one.desire(smallest, largest)
        cause = r"t/rank-16-9 .* takes 1\d\d KiB, and an agent has 64 KiB .* adapters\.deviceSize"
        with pytest.raises(Unavailable, match=cause):
            await one.generate(largest)
        assert len((await one.generate(smallest))[0]) == 8
