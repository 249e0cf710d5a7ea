"""Files that kill the agent which reads them are found out, and no others with them."""

import asyncio
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lorakeet_core.errors import AdapterRefused, ModelNotReady
from lorakeet_core.protocol.desired_state import ResolveRequest
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER
from lorakeet_node_agent.adapters import crash_log
from lorakeet_node_agent.adapters.crash_log import CrashLog
from lorakeet_node_agent.engines.native.engine import NativeEngine
from lorakeet_node_agent.tokenizer import registry
from support.waiting import until

BAD = "sha256:" + "b" * 64
GOOD = "sha256:" + "a" * 64


def as_a_kill_leaves(folder):
    return shutil.copytree(folder, folder.with_name(folder.name + "+"))


async def test_a_source_that_kills_an_agent_twice_is_refused_there_and_elsewhere(
    start, known, tmp_path, monkeypatch
):
    bad = ResolveRequest("bad", known["d"].uri, name="careless/d")
    good = replace(known["a"], holders=("one",))
    read_adapter = NativeEngine.read_adapter
    fatal_reads = []

    async def read(engine, folder):
        if '"r": 1,' in (folder / "adapter_config.json").read_text():
            fatal_reads.append(folder)
            await asyncio.Event().wait()
        return await read_adapter(engine, folder)

    monkeypatch.setattr(NativeEngine, "read_adapter", read)
    for deaths in (1, 2):
        async with start() as one:
            await one.desire(resolve=(bad,))
            await until(lambda deaths=deaths: len(fatal_reads) == deaths)
            await until(lambda: one.state.gauges.checking_for == ("careless",))
            killed = as_a_kill_leaves(tmp_path / "one")
        shutil.rmtree(tmp_path / "one")
        killed.rename(tmp_path / "one")
    async with start() as one, start("two") as two:
        for agent in (one, two):
            await agent.desire(good, resolve=(bad,), fatal_files=one.state.info.fatal_files)
            await until(lambda agent=agent: agent.state.resolutions)
            failure = agent.state.resolutions["bad"].failure
            assert failure.code == "KillsAgents" and "adapter_model.safetensors" in failure.message
            await agent.generate(good)
    assert len(fatal_reads) == 2


async def test_what_was_read_beside_a_killer_is_read_alone_and_cleared(tmp_path):
    first = CrashLog(folder := tmp_path / "store")
    async with first.watch(BAD, "it"), first.watch(GOOD, "it"):
        folder = as_a_kill_leaves(folder)
    second = CrashLog(folder)

    async def read_good():
        async with second.watch(GOOD, "it"):
            pass

    async with second.watch(BAD, "it"):
        waiting = asyncio.create_task(read_good())
        await asyncio.sleep(0)  # The read awaits nothing else, so it ends now or is blocked.
        assert not waiting.done()
        folder = as_a_kill_leaves(folder)
    await waiting
    for _ in range(2):
        third = CrashLog(folder)
        assert [digest for digest, _ in third.fatal_files] == [BAD]
        async with third.watch(GOOD, "it"):
            pass
    async with third.watch(GOOD, "it"):
        folder = as_a_kill_leaves(folder)
    assert GOOD not in dict(CrashLog(folder).fatal_files), "only deaths in a row count"


async def test_a_refusal_lapses_and_spares_an_agent_that_has_read_the_files(tmp_path, monkeypatch):
    agent = CrashLog(tmp_path)
    agent.adopt([(BAD, time.time() + 60)])
    agent.adopt([])
    with pytest.raises(AdapterRefused, match="died twice"):
        async with agent.watch(BAD, "it"):
            pass
    async with agent.watch(BAD, "it", is_new=False):
        assert not agent.checking_for
    monkeypatch.setattr(crash_log, "time", SimpleNamespace(time=lambda: time.time() + 60))
    async with agent.watch(BAD, "it", "careless"):
        assert agent.checking_for == ("careless",)
    assert not agent.checking_for


async def test_a_tokenizer_that_killed_agents_is_read_again_when_its_refusal_lapses(
    start, known, tmp_path, monkeypatch
):
    folder = tmp_path / "sources" / "a"
    (folder / "generation_config.json").write_text('{"eos_token_id": 10}')
    revision = replace(known["a"], id=replace(known["a"].id, digest=revision_digest(folder)))
    fatal_files = ((registry._digest_of_files(folder), time.time() + 60),)
    async with start() as one:
        await one.desire(revision, fatal_files=fatal_files)
        with pytest.raises(ModelNotReady, match="died twice"):
            await one.agent.tokenizers.find(revision.id)
        held = one.agent.tokenizers.holdings()[revision.id]
        assert held.tokenizer_failure.code == "KillsAgents"
        monkeypatch.setattr(crash_log, "time", SimpleNamespace(time=lambda: time.time() + 60))
        one.agent.tokenizers.sync([revision.id])
        assert await one.agent.tokenizers.find(revision.id) != BASE_TOKENIZER
