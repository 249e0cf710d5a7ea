"""What the KV tiers promise, on either engine. Under `make test-vllm`, vLLM is no stand-in.

Wrong KV often gives the same tokens, so these compare log-probabilities.
"""

import asyncio
import contextlib
import io
import threading

import pytest

from lorakeet_core.protocol.block_keys import RevisionId, block_keys, landmarks
from lorakeet_core.protocol.purges import Purges
from lorakeet_node_agent.engines.base import CachePolicy
from lorakeet_node_agent.engines.native import last_blocks
from lorakeet_node_agent.kv.disk.directory import Folder
from lorakeet_node_agent.kv.file_format import file_name, read_header
from support.vllm.activated import assert_scores_match, invoking, judge, load_judges
from support.vllm.driver import DEVICE_SIZE, SETTINGS, root_of
from support.vllm.models import prompt_of
from support.vllm.server import PYTHON, QUICK_ARGUMENT, real_vllm
from support.vllm.stand_in import open_stand_in, stand_in_vllm
from support.vllm.tiers import NO_RAM, PROMPT, STORED, Rig, ask, be_patient, device_hit, hits, stats
from support.waiting import until

ENGINES = ["torch", "vllm", "vllm with two ranks"] if PYTHON else ["torch", "stand-in"]
KEPT = RevisionId("default/kept", "sha256:1")
OTHER = RevisionId("default/other", "sha256:2")
READ_DEADLINE = "lorakeet_node_agent.kv.disk.io.READ_DEADLINE_SECONDS"


@pytest.fixture(scope="module", params=ENGINES)
def engine(request, model):
    if request.param == "torch":
        yield {}
    elif request.param == "stand-in":
        with stand_in_vllm() as server:
            yield {"url": server.url, "open_engine": open_stand_in}
    else:
        settings = SETTINGS | DEVICE_SIZE
        if request.param == "vllm with two ranks":
            settings |= {"vllm": {"tensorParallelSize": 2}, "kv": {"device": {"size": "768Ki"}}}
        with real_vllm(model, settings, QUICK_ARGUMENT) as url:
            yield {"url": url}


@pytest.fixture
def rig(engine, model, tmp_path, monkeypatch):
    be_patient(monkeypatch)
    # Replies are compared bit for bit, so each must run as many of its prompt's tokens.
    monkeypatch.setattr(last_blocks, "_MAX_BLOCKS", 0)
    return Rig(model, tmp_path, **engine)


@contextlib.contextmanager
def hanging_reads(monkeypatch):
    """Yield the reads that have begun. They end after the block."""
    begun = []
    may_end = threading.Event()
    read = Folder.read

    def hang(*arguments):
        begun.append(arguments)
        may_end.wait()
        return read(*arguments)

    monkeypatch.setattr(Folder, "read", hang)
    try:
        yield begun
    finally:
        may_end.set()


def assert_close(reply, expected):
    """A prefix that is computed in other pieces gives nearly the same numbers."""
    assert reply.tokens == expected.tokens
    chosen = [scores.chosen for scores in expected.logprobs]
    assert [scores.chosen for scores in reply.logprobs] == pytest.approx(chosen, abs=1e-3)


@pytest.mark.parametrize("tier", ["ram", "fast", "cold"])
async def test_a_hit_in_each_tier_equals_a_hit_on_the_device(rig, tier):
    tiers = {} if tier == "ram" else {"ram": NO_RAM, tier: {}}
    async with rig.agent(**tiers) as driver:
        expected = await device_hit(driver)
        await rig.flood(driver)
        await driver.engine.flush()
        keys = block_keys(root_of("root"), PROMPT)
        span = driver.engine.info.block_tokens // 16
        marked = {keys[at] for at in landmarks(STORED // 16, span)}
        await until(lambda: driver.blocks[tier] == marked)
        reply = await ask(driver)
        assert (hits(reply), reply.last.cached_tokens) == ({tier: STORED}, STORED)
        assert reply.logprobs == expected.logprobs
        await until(lambda: stats(driver, tier).hit_tokens == STORED)
        assert (await ask(driver, root="another tenant")).last.cached_tokens == 0
        await rig.until_no_block_is_held(driver)
        assert not driver.crashes


async def test_a_prompt_that_ends_with_a_block_runs_at_least_its_last_token(rig):
    async with rig.agent() as driver:
        expected = await ask(driver, PROMPT[:STORED])
        await rig.flood(driver)
        reply = await ask(driver, PROMPT[:STORED])
        assert hits(reply) == {"ram": STORED - (1 if rig.url else 16)}
        assert_close(reply, expected)
        assert "ram" not in hits(await ask(driver, PROMPT[:STORED]))


async def test_a_conversation_and_its_reply_outlive_a_restart(rig):
    async with rig.agent(fast={}) as driver:
        opening = PROMPT[:370]
        first = await driver.run(opening, 15)
        turn = [*opening, *first.tokens, *prompt_of(5)]
        expected = await ask(driver, turn)
        assert expected.last.cached_tokens == STORED
        await driver.engine.flush()
    async with rig.agent(fast={}) as driver:
        reply = await ask(driver, turn)
        assert (hits(reply), reply.logprobs) == ({"fast": STORED}, expected.logprobs)


@pytest.mark.parametrize("fault", ["last byte", "first block", "short", "missing"])
async def test_a_bad_file_is_a_miss_and_is_counted_as_one(rig, fault):
    async with rig.agent(ram=NO_RAM, fast={}) as driver:
        expected = await device_hit(driver)
        await rig.flood(driver)
        await driver.engine.flush()
        (file,) = rig.files()
        data = bytearray(file.read_bytes())
        # The end of a block is the last rank's part alone.
        data[4096 if fault == "first block" else -1] ^= 1
        file.write_bytes(data[:-4096] if fault == "short" else data)
        if fault == "missing":
            file.unlink()
        reply = await ask(driver)
        step = driver.engine.info.block_tokens
        intact = STORED - step if fault in ("last byte", "short") else 0
        assert reply.last.cached_tokens == sum(hits(reply).values()) == intact
        assert_close(reply, expected)
        await until(lambda: sum(stats(driver, "fast").faults.values()) == 1)
        await rig.until_no_block_is_held(driver)


@pytest.mark.parametrize("damaged", [None, "first", "last"])
async def test_an_activated_adapter_loads_the_base_models_kv_or_computes_it_as_that_model(
    rig, adapters, reference, damaged
):
    prompt = invoking(STORED + 5)
    async with rig.agent(ram=NO_RAM, fast={}) as driver:
        await load_judges(driver, adapters)
        await judge(driver, "judge", prompt, "shared")
        await rig.flood(driver)
        await driver.engine.flush()
        (file,) = rig.files()
        data = bytearray(file.read_bytes())
        if damaged:
            data[4096 if damaged == "first" else -1] ^= 1
            file.write_bytes(data)
        reply = await judge(driver, "critic", prompt, "shared")
        step = driver.engine.info.block_tokens
        assert (
            reply.last.cached_tokens == {None: STORED, "first": 0, "last": STORED - step}[damaged]
        )
        base = await ask(driver, prompt, root="shared")
        assert base.last.cached_tokens == STORED
        assert_close(base, await ask(driver, prompt, root="base alone"))
        assert_close(reply, await judge(driver, "critic", prompt, "critic alone"))
        assert reply.logprobs[0].chosen != pytest.approx(base.logprobs[0].chosen, abs=1e-2)
        if rig.open_engine is not open_stand_in:
            assert_scores_match(reply, prompt, reference("critic"))


async def test_blocks_from_the_invocation_on_are_loaded_only_for_their_adapter(rig, adapters):
    prompt = invoking(200, after=175)
    async with rig.agent() as driver:
        await load_judges(driver, adapters)
        first = await judge(driver, "judge", prompt, "own", count=10)
        expected = await judge(driver, "judge", prompt, "own", reply=first.tokens)
        await rig.flood(driver)
        other = await judge(driver, "critic", prompt, "own")
        assert hits(other) == {"ram": 200 - 200 % driver.engine.info.block_tokens}
        await rig.flood(driver)
        reply = await judge(driver, "judge", prompt, "own", reply=first.tokens)
        assert (hits(reply), reply.logprobs) == ({"ram": STORED}, expected.logprobs)


async def test_the_cold_disk_makes_up_for_a_bad_file_on_the_fast_one(rig):
    async with rig.agent(ram=NO_RAM, fast={"enabled": False}, cold={}) as driver:
        expected = await device_hit(driver)
        await driver.engine.flush()
    (file,) = rig.files("cold")
    copy = file.parent.with_name("fast") / file.name
    copy.parent.mkdir(exist_ok=True)
    copy.write_bytes(file.read_bytes()[:-1] + b"?")
    async with rig.agent(ram=NO_RAM, fast={}, cold={}) as driver:
        reply = await ask(driver)
        step = driver.engine.info.block_tokens
        assert hits(reply) == {"fast": STORED - step, "cold": step}
        assert reply.logprobs == expected.logprobs


async def test_a_disk_that_hangs_holds_up_nobody_else_and_ends_as_a_miss(rig, monkeypatch):
    async with rig.agent(ram=NO_RAM, fast={}) as driver:
        expected = await device_hit(driver)
        await rig.flood(driver)
        await driver.engine.flush()
        with hanging_reads(monkeypatch) as begun:
            waiting = asyncio.create_task(ask(driver))
            await until(lambda: begun)
            await driver.run(prompt_of(20), 2)
            assert not waiting.done()
            monkeypatch.setattr(READ_DEADLINE, 0)
            reply = await waiting
            assert (reply.last.cached_tokens, len(begun)) == (0, 1)
            assert_close(reply, expected)
        await until(lambda: stats(driver, "fast").faults == {"timeout": 1})
        # The read has returned late, and must have written nothing to the device.
        assert_close(await ask(driver), expected)
        await rig.until_no_block_is_held(driver)


async def test_an_abort_during_a_load_frees_its_blocks(rig, monkeypatch):
    async with rig.agent(ram=NO_RAM, fast={}) as driver:
        expected = await device_hit(driver)
        await rig.flood(driver)
        await driver.engine.flush()
        with hanging_reads(monkeypatch) as begun:
            aborted = driver.submit(PROMPT, 100)
            await until(lambda: begun)
            driver.engine.abort(aborted.id)
            await until(lambda: aborted.last)
            await rig.until_no_block_is_held(driver)
        assert_close(await ask(driver), expected)
        assert not driver.crashes


async def test_requests_that_overflow_the_device_together_get_the_right_kv(rig):
    async with rig.agent() as driver:
        prompts = [prompt_of(380, seed) for seed in range(6)]
        expected = [await driver.run(prompt, 8) for prompt in prompts]
        await rig.flood(driver)
        # Each needs a fourth block on its way, for which vLLM preempts another.
        replies = await asyncio.gather(*(driver.run(prompt, 8) for prompt in prompts))
        assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
        assert any("ram" in hits(reply) for reply in replies)
        await rig.until_no_block_is_held(driver)


async def test_no_more_is_written_than_the_budget_allows(rig):
    async with rig.agent(ram=NO_RAM, fast={"dailyWriteBudget": "2Mi"}) as driver:
        for seed in range(8):
            await driver.run(prompt_of(390, seed), 1)
        await driver.engine.flush()
        await until(lambda: stats(driver, "fast").drops.get("budget"))
        assert 0 < sum(file.stat().st_size for file in rig.files()) <= 2 * 1024**2


async def test_a_file_leaves_once_its_ttl_has_passed(rig):
    async with rig.agent(fast={}) as driver:
        await ask(driver)
        await driver.engine.flush()
        assert rig.files()
        await driver.engine.set_tiers(rig.options(fast={"ttl": 0.01}))
        await until(lambda: not rig.files() and stats(driver, "fast").drops.get("expired"))


async def test_a_higher_priority_outlasts_newer_conversations(rig):
    async with rig.agent(ram={"slots": 2}) as driver:
        driver.engine.set_cache_policy(CachePolicy({KEPT: 1}))
        await ask(driver, root="low", revision=OTHER)
        await ask(driver, root="high", revision=KEPT)
        # The built-in engine would keep it on the device, so more of its own push it off.
        for _ in range(14):
            await driver.run(prompt_of(230), 1, root=f"short {_}", revision=KEPT)
        for seed in range(6):
            await ask(driver, prompt_of(390, seed), revision=OTHER)
        await rig.flood(driver)
        assert hits(await ask(driver, root="high", revision=KEPT)) == {"ram": STORED}
        assert (await ask(driver, root="low", revision=OTHER)).last.cached_tokens == 0


async def test_a_deleted_revisions_blocks_are_erased(rig):
    async with rig.agent(fast={}) as driver:
        for revision in (KEPT, OTHER):
            await ask(driver, root=revision.name, revision=revision)
        await rig.flood(driver)
        await driver.engine.flush()
        driver.engine.set_cache_policy(CachePolicy(known=frozenset([KEPT])))
        span = driver.engine.info.block_tokens // 16
        kept = file_name(block_keys(root_of(KEPT.name), PROMPT)[span - 1])
        await until(lambda: [file.name for file in rig.files()] == [kept])
        assert (await ask(driver, root=OTHER.name, revision=OTHER)).last.cached_tokens == 0
        assert hits(await ask(driver, root=KEPT.name, revision=KEPT)) == {"ram": STORED}


async def test_ram_that_is_switched_off_moves_to_a_disk_that_is_switched_on(rig):
    async with rig.agent(fast={"enabled": False}) as driver:
        expected = await device_hit(driver)
        await rig.flood(driver)
        await driver.engine.set_tiers(rig.options(ram=NO_RAM, fast={}))
        await until(lambda: stats(driver, "fast").bytes and not stats(driver, "ram").bytes)
        reply = await ask(driver)
        assert (hits(reply), reply.logprobs) == ({"fast": STORED}, expected.logprobs)


async def test_a_purge_empties_every_tier_of_one_tenant_and_spares_its_newer_kv(rig):
    purges = Purges({"gone": "1"})
    # The root stays the same, so a miss shows that blocks are erased and not just out of reach.
    gone = {"root": "gone", "tenancy": ("gone", "")}
    kept = {"root": "kept", "tenancy": ("kept", "")}
    newer = {"root": "newer", "tenancy": ("gone", "1")}

    async def purge(driver):
        while await driver.engine.purge(purges, set()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def labels():
        headers = (read_header(io.BytesIO(path.read_bytes()).read) for path in rig.files())
        return {header.tenancy for header in headers}

    async with rig.agent(fast={}) as driver:
        for caller in (newer, kept, gone):
            await ask(driver, **caller)
        await driver.engine.flush()
        assert labels() == {("gone", ""), ("kept", ""), ("gone", "1")}
        await purge(driver)
        assert labels() == {("kept", ""), ("gone", "1")}
        reply = await ask(driver, **kept)
        assert reply.last.cached_tokens == STORED and set(hits(reply)) <= {"device"}
        assert (await ask(driver, **gone)).last.cached_tokens == 0
        # That request was from before the purge, so its blocks get no further than the device.
        await rig.flood(driver)
        await driver.engine.flush()
        assert labels() == {("kept", ""), ("gone", "1")}
    async with rig.agent(fast={}) as driver:
        await purge(driver)
        for caller in (kept, newer):
            assert hits(await ask(driver, **caller)) == {"fast": STORED}
        assert (await ask(driver, **gone)).last.cached_tokens == 0
        assert not driver.crashes
