"""The connector and the agent's side of it, against a stand-in for the rest of vLLM."""

import asyncio
import os
import socket
from pathlib import Path

import httpx
import pytest

from lorakeet_connector.messages import DESCRIBE, STORED_TOKENS, TICKET
from lorakeet_core.errors import EngineLost
from support.vllm.stand_in import BLOCK_BYTES, open_stand_in, stand_in_vllm
from support.vllm.tiers import NO_RAM, PROMPT, STORED, Rig, ask, be_patient, device_hit, hits, stats
from support.waiting import until


@pytest.fixture(scope="module")
def server():
    with stand_in_vllm() as server:
        yield server


@pytest.fixture
def rig(server, model, tmp_path, monkeypatch):
    be_patient(monkeypatch)
    rig = Rig(model, tmp_path, server.url, open_stand_in)
    post(rig, "/restart", {})
    return rig


def post(rig, path, body):
    return httpx.post(rig.url + path, json=body, trust_env=False, timeout=120).raise_for_status()


def maps_shared_memory(pid):
    return "lorakeet-kv" in Path(f"/proc/{pid}/maps").read_text()


@pytest.mark.parametrize(
    "shape",
    [
        {"ranks": 1, "order": "LBNHC", "kernel_blocks": 2},
        {"ranks": 4, "order": "LHBNC"},
        {"order": "BLHNC"},
        {"order": "BLNHC"},
        {"order": "BHLNC"},
    ],
    ids=str,
)
async def test_blocks_come_back_whole_in_each_of_vllms_layouts(rig, shape):
    post(rig, "/restart", shape)
    async with rig.agent() as driver:
        expected = await device_hit(driver)
        await rig.flood(driver)
        reply = await ask(driver)
        assert (hits(reply), reply.logprobs) == ({"ram": STORED}, expected.logprobs)
        assert stats(driver, "ram").block_bytes == BLOCK_BYTES


@pytest.mark.parametrize(
    ("shape", "cached"),
    [
        ({"max_model_len": 999}, STORED),
        ({"ranks": 1}, 0),
        ({"order": "LBNHC"}, 0),
        ({"backend": "ANOTHER"}, 0),
        ({"rope": "longrope"}, 0),
    ],
    ids=str,
)
async def test_files_are_loaded_only_under_the_layout_that_wrote_them(rig, shape, cached):
    async with rig.agent(fast={}) as driver:
        await ask(driver)
        await driver.engine.flush()
    post(rig, "/restart", shape)
    async with rig.agent(fast={}) as driver:
        assert (await ask(driver)).last.cached_tokens == cached


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"has_connector": False}, "run `lorakeet connector FOLDER`"),
        ({"managers": ["FullAttentionManager", "MambaManager"]}, "state-space"),
        (
            {"managers": ["FullAttentionManager", "SlidingWindowManager"]},
            "--disable-hybrid-kv-cache",
        ),
        ({"managers": ["SlidingWindowManager"]}, "every token's KV in its SlidingWindowManager"),
        ({"managers": ["RSWAManager"]}, "every token's KV in its RSWAManager"),
        ({"on_failure": "fail"}, "--kv-transfer-config is not as"),
        ({"hides_a_layer": True}, "a loaded block moved log-probabilities"),
    ],
)
async def test_where_tiers_cannot_work_it_serves_without_them_and_says_why(
    rig, shape, cause, caplog
):
    post(rig, "/restart", shape)
    async with rig.agent(fast={}) as driver:
        assert cause in driver.engine.info.no_tiers_because
        assert cause in caplog.text
        await device_hit(driver)
        await driver.engine.flush()
        assert (list(driver.reports[-1].tiers), rig.files()) == (["device"], [])


async def test_a_load_that_fails_from_its_first_block_is_not_tried_again(rig):
    async with rig.agent(ram=NO_RAM, fast={}) as driver:
        await ask(driver)
        await rig.flood(driver)
        await driver.engine.flush()
        rig.files()[0].unlink()
        before = rig.metric("loads")
        assert (await ask(driver)).last.cached_tokens == 0
        assert rig.metric("loads") == before + 1


async def test_another_client_of_vllm_can_neither_load_nor_save(rig):
    async with rig.agent() as driver:
        claims = [
            ("guess", STORED),
            ("guess", 10**6),
            ("guess", "all"),
            (7, STORED),
            (None, STORED),
        ]
        for salt, (ticket, tokens) in enumerate(claims):
            params = {TICKET: ticket, STORED_TOKENS: tokens}
            body = {"prompt": PROMPT, "max_tokens": 1, "cache_salt": f"other-{salt}"}
            await asyncio.to_thread(
                post, rig, "/v1/completions", body | {"kv_transfer_params": params}
            )
        await rig.until_no_block_is_held(driver)
        await driver.engine.flush()
        assert (stats(driver, "ram").bytes, driver.crashes) == (0, [])
        body |= {"kv_transfer_params": {DESCRIBE: True}}
        paths = post(rig, "/v1/completions", body).json()["kv_transfer_params"][DESCRIBE]["sockets"]
        assert {os.stat(path).st_mode & 0o777 for path in paths} == {0o600}  # noqa: PTH116


@pytest.mark.parametrize("copy", ["save", "load"])
async def test_an_agent_that_goes_during_a_copy_leaves_nothing_behind(rig, server, copy):
    async with rig.agent() as driver:
        expected = await device_hit(driver)
        await rig.flood(driver)
        assert maps_shared_memory(server.process.pid)
        post(rig, "/copies", False)
        driver.submit(PROMPT, 1, root="root" if copy == "load" else "new")
        await until(lambda: rig.metric("held_copies"))
        # This is all that vLLM sees of a process that is killed.
        for rank in driver.engine._tiers._ranks._ranks:
            rank.channel.socket.shutdown(socket.SHUT_RDWR)
    post(rig, "/copies", True)
    await rig.until_no_block_is_held(driver)
    async with rig.agent() as driver:
        assert (await device_hit(driver)).logprobs == expected.logprobs


async def test_a_gone_agents_memory_is_unmapped_and_a_killed_vllm_spoils_no_file(
    model, tmp_path, monkeypatch
):
    be_patient(monkeypatch)
    with stand_in_vllm() as server:
        rig = Rig(model, tmp_path, server.url, open_stand_in)
        async with rig.agent() as driver:
            await ask(driver)
            assert maps_shared_memory(server.process.pid)
        await until(lambda: not maps_shared_memory(server.process.pid))

        # A vLLM that is killed during a save leaves host blocks that were never filled.
        async with rig.agent(ram=NO_RAM, fast={}) as driver:
            post(rig, "/copies", False)
            await ask(driver)
            await until(lambda: rig.metric("held_copies"))
            server.process.kill()
            await until(lambda: driver.crashes)
            assert isinstance(driver.crashes[0], EngineLost)
        assert not rig.files()
