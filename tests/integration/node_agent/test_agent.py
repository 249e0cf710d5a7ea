"""Real agents in this process, called over their own protocol."""

import asyncio
import contextlib
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import (
    BadRequest,
    ContextTooLong,
    Overloaded,
    StaleDesiredState,
    Unauthorized,
    Unavailable,
    WaitedTooLong,
)
from lorakeet_core.protocol.block_keys import RevisionId, block_keys, root_key
from lorakeet_core.protocol.codec import decode
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_core.protocol.generate import Grammar, LogitsParams, SamplingParams
from lorakeet_core.protocol.tokenizer import AdapterTokenizer
from lorakeet_node_agent import agent
from lorakeet_node_agent.adapters.pool import RETIRED_GRACE_SECONDS
from lorakeet_node_agent.adapters.store import folder_size
from lorakeet_node_agent.engines import watchdog
from lorakeet_node_agent.requests import manager
from support.agents import PROMPT
from support.models import random_prompt
from support.waiting import until

LETTERS = Grammar('%llguidance {"no_forcing": true}\nstart: /[a-d]+/', (1,))


async def test_only_the_token_and_the_newest_desired_state_are_accepted(start):
    async with start() as one, contextlib.aclosing(AgentClient("wrong")) as stranger:
        with pytest.raises(Unauthorized):
            await stranger.put_desired(one.url, DesiredState())
        await one.desire(stamp=Stamp(2, 1))
        with pytest.raises(StaleDesiredState):
            await one.desire(stamp=Stamp(1, 99))


async def test_requests_that_would_break_the_engine_are_refused(start, known):
    async with start() as one:
        for changes, error in [
            ({"prompt": []}, BadRequest),
            ({"prompt": [384]}, BadRequest),
            ({"prompt": [-1]}, BadRequest),
            ({"sampling": SamplingParams(0)}, BadRequest),
            ({"sampling": SamplingParams(20_000)}, ContextTooLong),
            ({"model_identity": "other"}, Unavailable),
            ({"revision": known["a"].id}, Unavailable),
        ]:
            with pytest.raises(error):
                await one.generate(None, **changes)
        assert len((await one.generate(None))[0]) == 8


async def test_another_name_revision_tenant_or_salt_shares_no_block(start, known, references):
    a = known["a"]
    renamed = replace(a, id=RevisionId("other/a", a.id.digest))
    retrained = replace(known["b"], id=RevisionId(a.id.name, known["b"].id.digest))
    async with start() as one:
        await one.desire(a, renamed, retrained)
        for revision, weights, changes in [
            (a, "a", {}),
            (renamed, "a", {}),
            (retrained, "b", {}),
            (None, None, {}),
            (a, "a", {"tenant": "other"}),
            (a, "a", {"salt": "pepper"}),
        ]:
            expected = references[weights].greedy(PROMPT, 8)
            assert await one.generate(revision, **changes) == (expected, 0)
            assert await one.generate(revision, **changes) == (expected, 32)


async def test_the_stream_mirrors_the_cache_through_evictions(start):
    async with start(kv_bytes=10 * 8192) as one:
        for seed in range(6):
            prompt = random_prompt(50, seed)
            reply, _ = await one.generate(None, 20, prompt=prompt)
        allocator = one.engine.scheduler.allocator
        await until(lambda: one.blocks == set(allocator._block_of))
        root = root_key(one.agent.info.model_identity, None, "t")
        assert one.blocks >= set(block_keys(root, prompt + reply))
        assert allocator.evictions > 0
        updates = one.client.state(one.url, serving=True)
        async with contextlib.aclosing(updates):
            assert set((await anext(updates)).blocks) == one.blocks


async def test_requests_dropped_at_every_stage_leave_nothing_held(start, known, references):
    async with start(maxSeqs=4) as one:
        await one.desire(*known.values())
        for pause in (0.0, 0.002, 0.005, 0.02, 0.2):
            tasks = [
                asyncio.create_task(one.generate(known[name], 5000, prompt=random_prompt(700, i)))
                for i, name in enumerate("aaaaaaaabc")
            ]
            await asyncio.sleep(pause)
            for task in tasks:
                task.cancel()
        for name in "bcd":
            assert (await one.generate(known[name]))[0] == references[name].greedy(PROMPT, 8)
        await one.desire()
        await until(lambda: not one.state.gauges.load and one.state.gauges.spare_slots == 2)
        await until(lambda: all(held.level != "slot" for held in one.state.holdings.values()))
        assert (one.state.gauges.running, one.state.gauges.waiting) == (0, 0)
        allocator = one.engine.scheduler.allocator
        assert allocator.available == allocator.count
        assert allocator.stores < 4 * 5000 // 16, "one batch of whole replies would store more"


async def test_a_full_queue_and_a_long_wait_both_end_in_an_error(start, monkeypatch):
    monkeypatch.setattr(manager, "MAX_WAITING", 1)
    async with start(maxSeqs=1) as one:
        running = asyncio.create_task(one.generate(None, 16000))
        await until(lambda: one.state.gauges.running)
        waiting = asyncio.create_task(one.generate(None))
        await until(lambda: one.state.gauges.waiting)
        with pytest.raises(Overloaded):
            await one.generate(None)
        with pytest.raises(WaitedTooLong):
            await one.generate(None, tenant="another, for whom there is room", max_wait=0.01)
        waiting.cancel()
        running.cancel()


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        (LogitsParams(allowed_tokens=(4, 384)), "allowed_token_ids: token ids must be from 0 to"),
        (LogitsParams(bad_sequences=((4, -1),)), "bad_words: token ids must be from 0 to"),
        (LogitsParams(bad_sequences=((),)), "out of range"),
        (LogitsParams(bad_sequences=((4,) * 257,) * 256), "at most 65536 tokens"),
        (LogitsParams(prompt_logprobs=-1), "out of range"),
        (LogitsParams(allowed_tokens=(4,), bad_sequences=((4, 4, 4),)), "no token to go on with"),
        (LogitsParams(allowed_tokens=(1,), min_tokens=2), "no token to go on with"),
        (LogitsParams(allowed_tokens=(2,), grammar=LETTERS), "no token to go"),
    ],
)
async def test_bans_that_cannot_be_kept_fail_their_own_request(start, references, params, cause):
    sampling = SamplingParams(8, stop_tokens=(1,), logits_params=params)
    async with start() as one:
        other = asyncio.create_task(one.generate(None, 40))
        with pytest.raises(BadRequest, match=cause):
            await one.generate(None, sampling=sampling)
        references[None].assert_greedy(PROMPT, (await other)[0])


async def test_compiling_a_grammar_is_no_wait_for_a_turn(start):
    sampling = SamplingParams(1, logits_params=LogitsParams(grammar=LETTERS))
    async with start() as one:
        tokens, _ = await one.generate(None, sampling=sampling, max_wait=1e-6)
    assert len(tokens) == 1


async def test_a_revision_comes_from_a_peer_and_never_from_an_overwritten_source(
    start, known, tiny_adapters, references, tmp_path
):
    a = replace(known["a"], holders=("one",))
    async with start() as one, start("two") as two:
        await one.desire(a)
        await until(lambda: one.state.holding(a.id).level == "ram")
        shutil.copytree(tiny_adapters["b"], tmp_path / "sources/a", dirs_exist_ok=True)
        await two.desire(a)
        with pytest.raises(Unavailable, match="no agent has revision"):
            await two.generate(a)
        await until(lambda: two.state.holding(a.id).failure)
        await two.desire(a, peers={"one": one.url})
        assert (await two.generate(a))[0] == references["a"].greedy(PROMPT, 8)


async def test_a_damaged_copy_in_the_store_is_fetched_again(start, known, references):
    async with start(adapters={"ramSize": 0}) as one:
        await one.desire(*known.values())
        for name in "abc":
            await one.generate(known[name])
        weights = one.agent.store.path(known["a"].id.digest) / "adapter_model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-4000] + bytes(4000))
        reply, _ = await one.generate(known["a"], salt="cold")
        assert reply == references["a"].greedy(PROMPT, 8)


@pytest.mark.parametrize("damage", [lambda file: file.write_bytes(b"cut"), Path.unlink])
async def test_a_copy_that_is_damaged_after_its_check_is_fetched_again(
    start, known, references, monkeypatch, damage
):
    async def verify_and_damage(digest):
        monkeypatch.undo()
        assert await store.verify(digest)
        damage(store.path(digest) / "adapter_model.safetensors")
        damaged.append(digest)
        return True

    damaged = []
    async with start() as one:
        store = one.agent.store
        await one.desire(*known.values())
        for name in "abc":
            await one.generate(known[name])
        one.agent.pool.loader.invalidate(known["a"].id.digest)
        monkeypatch.setattr(store, "verify", verify_and_damage)
        reply, _ = await one.generate(known["a"], salt="cold")
        assert damaged == [known["a"].id.digest]
        assert reply == references["a"].greedy(PROMPT, 8)


async def test_a_full_store_drops_spare_copies_but_not_those_it_must_keep(
    start, known, tiny_adapters
):
    a = replace(known["a"], holders=("one",))
    room = 2 * folder_size(tiny_adapters["a"]) + 100
    async with start(adapters={"diskSize": room}) as one:
        await one.desire(a, known["b"], known["c"], known["d"])
        await until(lambda: a.id.digest in one.agent.store)
        for name in "db":
            await one.generate(known[name])
        assert set(one.agent.store.digests()) == {a.id.digest, known["b"].id.digest}
        with pytest.raises(Unavailable, match=r"adapters\.diskSize"):
            await one.generate(known["c"])


async def test_a_retired_revision_is_accepted_for_a_while_and_then_erased(start, known, clock):
    async with start() as one:
        await one.desire(known["a"])
        await one.desire()
        assert len((await one.generate(known["a"]))[0]) == 8
        folder = one.agent.store.path(known["a"].id.digest)
        await one.sweep()
        assert folder.exists()
        clock.ahead += RETIRED_GRACE_SECONDS
        await until(lambda: not folder.exists() and not one.state.holdings)
        assert one.agent.pool.loader.ram.bytes == 0
        with pytest.raises(Unavailable, match="does not know"):
            await one.generate(known["a"])


async def test_pins_come_back_after_a_restart_with_no_operator_and_no_source(
    start, known, tmp_path
):
    a = known["a"]
    async with start() as one:
        await one.desire(a, known["b"], pin=(a.id, known["b"].id))
        await until(lambda: one.state.holding(a.id).pinned)
        assert not one.state.holding(known["b"].id).pinned, "maxPinned is 1"
    shutil.rmtree(tmp_path / "sources")
    async with start() as one:
        await until(lambda: one.state.holding(a.id).pinned)


@pytest.mark.parametrize("step", ["read_adapter", "load_adapter"])
async def test_an_unforeseen_fault_is_reported_and_tried_again(start, known, step):
    a = known["a"]
    async with start() as one:
        with mock.patch.object(one.engine, step, side_effect=MemoryError):
            await one.desire(a, pin=(a.id,))
            await until(lambda: one.state.holding(a.id).failure)
        await until(lambda: one.state.holding(a.id).pinned)


async def test_an_agent_checks_token_ids_against_the_adapters_rows(start, known):
    async with start() as running:
        await running.desire(known["a"])
        with pytest.raises(BadRequest, match="from 0 to 383"):
            await running.generate(known["a"], prompt=[384])
        assert len((await running.generate(known["a"], prompt=[383]))[0]) == 8


async def test_an_agent_reads_a_tokenizer_ahead_if_it_is_a_holder_and_else_when_asked(
    start, known, tmp_path
):
    revisions = []
    for name, holders in (("a", ("one",)), ("b", ())):
        (folder := tmp_path / "sources" / name).joinpath("chat_template.jinja").write_text(
            "{{ 1 }}" + name
        )
        revision = replace(known[name].id, digest=revision_digest(folder))
        revisions.append(replace(known[name], id=revision, holders=holders))
    held, other = revisions
    async with start() as running:
        await running.desire(held, other)
        await running.generate(other)
        await until(lambda: running.state.holding(held.id).tokenizer)
        assert running.state.holding(other.id).tokenizer is None
        digest = await running.client.tokenizer_of(running.url, other.id)
        part = await running.client.tokenizer_part(running.url, digest)
        assert decode(AdapterTokenizer, part).chat_template == "{{ 1 }}b"
        await until(lambda: running.state.holding(other.id).tokenizer == digest)


async def test_an_agent_whose_engine_hangs_exits_and_an_idle_one_does_not(start, monkeypatch):
    exits = []
    release = threading.Event()
    monkeypatch.setattr(agent, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "_STEP_TOKENS", 0)
    monkeypatch.setattr(agent.os, "_exit", exits.append)
    async with start() as one:
        # The test counts the beats itself: twenty in all, of which sixteen in a row are too many.
        dog = one.agent._watchdog
        note_beat = dog.note_beat
        dog.note_beat = lambda: None
        for _ in range(2):
            await until(lambda: dog.silent_seconds == 0)
            for _ in range(10):
                note_beat()
        await until(lambda: dog.silent_seconds == 0)
        assert not exits
        dog.note_beat = note_beat
        one.engine._commands.put(release.wait)
        try:
            await until(lambda: exits)
        finally:
            release.set()


@pytest.mark.parametrize(("slots", "is_auto"), [("auto", True), (3, False)])
async def test_it_tells_routers_whether_it_chose_its_slots(start, slots, is_auto):
    async with start(slots=slots) as one:
        await until(lambda: one.state.info)
        assert one.state.info.auto_slots is is_auto
