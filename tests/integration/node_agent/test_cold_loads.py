"""A cold load repeats no check, yet finds damage, and is reported at little cost."""

import contextlib
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from lorakeet_core.errors import Unavailable
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_node_agent.adapters import store
from lorakeet_node_agent.adapters.holdings import HoldingsCache
from lorakeet_node_agent.reconcile import state_stream
from support.agents import PROMPT
from support.waiting import until


async def test_a_checked_revision_is_loaded_again_without_the_checks(start, known, references):
    async with start(adapters={"ramSize": 0}) as one:
        await one.desire(*known.values())
        for name in "abc":
            await one.generate(known[name])
        with (
            mock.patch.object(one.engine, "read_adapter", side_effect=AssertionError),
            mock.patch.object(store, "revision_digest", side_effect=AssertionError),
        ):
            reply, _ = await one.generate(known["a"], salt="cold")
        assert reply == references["a"].greedy(PROMPT, 8)
        assert one.agent.pool.loads_by_origin["disk"] == 1


async def test_the_store_finds_damage_after_it_has_found_a_copy_sound(start, known):
    async with start() as one:
        await one.desire(known["a"])
        await one.generate(known["a"])
        files = one.agent.store
        digest = known["a"].id.digest
        assert await files.verify(digest)
        with mock.patch.object(store, "revision_digest", side_effect=AssertionError):
            assert await files.verify(digest)
        config = files.path(digest) / "adapter_config.json"
        config.write_bytes(config.read_bytes().replace(b'"r"', b'"s"'))
        assert not await files.verify(digest)
        assert digest not in files


async def test_holdings_follow_each_change_and_describe_only_what_it_moved(start, known):
    twin = replace(known["a"], id=RevisionId("t/twin", known["a"].id.digest))
    lost = replace(known["d"], uri="file:///nowhere")
    revisions = (known["a"], known["b"], known["c"], twin, lost)
    async with start() as one:
        pool = one.agent.pool

        def assert_up_to_date():
            with mock.patch.object(pool, "_holdings", HoldingsCache()):
                fresh = pool.holdings()
            assert one.agent.tokenizers.holdings() == fresh

        await one.desire(*revisions)
        for each in revisions[:-1]:
            await one.generate(each)
            assert_up_to_date()
        with pytest.raises(Unavailable):
            await one.generate(lost)
        assert_up_to_date()
        await one.desire(*revisions, pin=(twin.id,))
        await until(lambda: twin.id in pool.admission.slots.pins)
        assert_up_to_date()
        for change in (pool.loader.ram.remove, one.agent.store.remove):
            before = pool.holdings()
            change(known["b"].id.digest)
            after = pool.holdings()
            assert [id_ for id_ in before if after.get(id_) is not before[id_]] == [known["b"].id]
            assert_up_to_date()
        pool.note_warmed(known["c"].id)
        assert_up_to_date()
        pool.loader.checked.pop(known["a"].id.digest)
        assert_up_to_date()


async def test_with_many_adapters_the_operator_hears_of_moves_later(start, known, monkeypatch):
    monkeypatch.setattr(state_stream, "MANY_ADAPTERS", 2)
    monkeypatch.setattr(state_stream, "MOVES_WAIT_SECONDS", 1e6)
    a, b, c = (known[name].id for name in "abc")
    async with start() as one, contextlib.aclosing(one.agent.feed.updates(serving=False)) as feed:

        async def news():
            one.agent.feed.send_heartbeats()
            return {held.id: held.level for held in (await anext(feed)).holdings}

        await one.desire(*known.values())
        await news()
        for revision in (a, b):
            await one.agent.pool.store(revision, in_demand=True)
        assert await news() == {a: "ram", b: "ram"}
        await one.generate(known["a"])
        await until(lambda: one.state.holding(a).level == "slot")
        assert await news() == {}
        await one.agent.pool.store(c, in_demand=True)
        assert await news() == {a: "slot", c: "ram"}
        await one.generate(known["b"])
        assert await news() == {}
        later = SimpleNamespace(
            monotonic=lambda: time.monotonic() + 2e6, thread_time=time.thread_time
        )
        monkeypatch.setattr(state_stream, "time", later)
        assert await news() == {b: "slot"}
