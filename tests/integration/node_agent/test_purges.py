"""A purge on a real agent, with requests from before it and after it."""

import asyncio
import contextlib
import threading

from lorakeet_core.client.watch import AgentWatch
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.generate import Grammar, LogitsParams, SamplingParams
from lorakeet_core.protocol.purges import Purges
from support.waiting import until

PURGES = Purges({"t": "1"})


@contextlib.asynccontextmanager
async def operators_view(one):
    """Yield a function that returns the agent's status, as its stream tells the operator."""
    address = AgentAddress("one", "default", one.url)
    watch = AgentWatch(one.client, lambda *_: None, serving=False)
    watch.follow([address])
    try:
        await until(lambda: watch.live)
        yield lambda: watch.live[address].purging
    finally:
        watch.follow(())


async def test_an_agent_that_has_not_heard_of_a_purge_gives_no_hit_from_before_it(start):
    async with start() as one:
        await one.generate(None)
        assert (await one.generate(None))[1] == 32
        assert (await one.generate(None, purge="1"))[1] == 0


async def test_a_running_reply_ends_whole_and_only_then_is_the_purge_confirmed(start, monkeypatch):
    async with start() as one, operators_view(one) as status:
        expected, _ = await one.generate(None, 40, tenant="other")
        await until(lambda: len(one.blocks) == 4)
        others = set(one.blocks)
        may_go_on = threading.Event()
        schedule = one.engine.scheduler.schedule
        held = lambda: schedule() if may_go_on.is_set() else []  # noqa: E731
        monkeypatch.setattr(one.engine.scheduler, "schedule", held)
        reply = asyncio.create_task(one.generate(None, 40))
        await until(lambda: one.agent.requests.running)
        await one.desire(purges=PURGES)
        await until(lambda: "requests from before" in status().waits_for)
        assert status().done == Purges()
        may_go_on.set()
        assert (await reply)[0] == expected
        await until(lambda: status().done == PURGES)
        assert one.engine.kv_cache.device.occupied == 4
        await until(lambda: one.blocks == others)

        # A router that is behind sends one more, while the operator cannot read its record.
        await one.desire()
        await one.generate(None)
        await until(lambda: one.engine.kv_cache.device.occupied == 4)


async def test_a_deleted_adapter_leaves_the_store_ram_and_its_slot_with_no_grace(start, known):
    gone = known["a"]
    kept = known["b"]
    purges = Purges({"default": "1"})
    async with start() as one, operators_view(one) as status:
        await one.desire(gone, kept)
        for each in (gone, kept):
            await one.generate(each)
        await one.desire(kept, purges=purges)
        await until(lambda: status().done == purges)
        loader = one.agent.pool.loader
        assert loader.store.digests() == loader.ram.digests() == [kept.id.digest]
        assert [slot.revision for slot in one.agent.pool.admission.slots] == [kept.id]


async def test_only_the_tenants_compiled_grammars_go(start):
    sampling = SamplingParams(2, logits_params=LogitsParams(grammar=Grammar("start: /.+/", (1,))))
    async with start() as one, operators_view(one) as status:
        for tenant in ("t", "other"):
            await one.generate(None, tenant=tenant, sampling=sampling)
        await one.desire(purges=PURGES)
        await until(lambda: status().done == PURGES)
        worker = one.agent.requests.grammars._workers[0]._worker
        compiled = await worker.call("__getattribute__", "_compiled_order", cpu_seconds=10)
        assert [rules.tenant for rules in compiled] == ["other"]
