"""The router's tokenizer cache, and the agent's files behind it."""

import asyncio
import json
import shutil

import psutil
import pytest

from lorakeet_core.errors import Unavailable
from lorakeet_node_agent.text import checker
from support.waiting import until


async def distinct(pipeline, folder, count):
    findings = []
    for index in range(count):
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 10 + index}))
        findings.append(await pipeline.checker.read(folder))
    return findings


async def test_files_that_mean_the_same_load_once(pipeline, tiny_model, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    digest = (await pipeline.checker.read(tmp_path)).digest
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    assert (await pipeline.checker.read(tmp_path)).digest == digest
    first, second = await asyncio.gather(pipeline.load(digest), pipeline.load(digest))
    assert first is second is await pipeline.load(digest) and pipeline.cache.loads == 1


async def test_the_least_recently_used_goes_but_never_a_resident(pipeline, tmp_path):
    a, b, c, d, e = (found.digest for found in await distinct(pipeline, tmp_path, 5))
    pipeline.capacity, pipeline.resident = 3, {a}
    for digest in (a, b, c, b, d):
        await pipeline.load(digest)
    assert list(pipeline.cache.own) == [a, b, d]
    pipeline.capacity, pipeline.resident = 1, {a, b}
    assert 14 in (await pipeline.load(e)).stop_tokens
    assert list(pipeline.cache.own) == [a, b] and pipeline.cache.evictions == 3


async def test_a_vocabulary_has_one_process_until_it_is_evicted(pipeline, qwen, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(qwen / name, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    findings = await distinct(pipeline, tmp_path, 2)
    (plain := tmp_path / "plain").mkdir()
    (light,) = await distinct(pipeline, plain, 1)
    before = set(psutil.Process().children())
    await asyncio.gather(*(pipeline.load(found.digest) for found in findings))
    assert len(set(psutil.Process().children()) - before) == 1
    pipeline.capacity = 1
    await pipeline.load(light.digest)
    await until(lambda: set(psutil.Process().children()) <= before)


async def test_a_load_that_hangs_holds_up_no_other(pipeline, tmp_path):
    slow, quick = await distinct(pipeline, tmp_path, 2)
    fetch, released = pipeline.tokenizer_part, asyncio.Event()

    async def hanging(url, digest):
        if digest == slow.digest:
            await released.wait()
        return await fetch(url, digest)

    pipeline.tokenizer_part = hanging
    waiting = asyncio.create_task(pipeline.load(slow.digest))
    assert 11 in (await pipeline.load(quick.digest)).stop_tokens and not waiting.done()
    released.set()
    assert 10 in (await waiting).stop_tokens


async def test_a_damaged_copy_is_not_used(pipeline, tmp_path):
    first, second = await distinct(pipeline, tmp_path, 2)
    shutil.copy(pipeline.checker.file(second.digest), pipeline.checker.file(first.digest))
    with pytest.raises(Unavailable, match="digest is wrong"):
        await pipeline.load(first.digest)


async def test_an_idle_agent_erases_what_no_revision_uses(pipeline, tmp_path, monkeypatch):
    before = set(psutil.Process().children())
    kept, dropped = await distinct(pipeline, tmp_path, 2)
    pipeline.checker.keep_only([kept])
    assert pipeline.checker.file(dropped.digest)
    monkeypatch.setattr(checker, "IDLE_SECONDS", 0)
    pipeline.checker.keep_only([kept])
    assert pipeline.checker.file(kept.digest) and not pipeline.checker.file(dropped.digest)
    await until(lambda: set(psutil.Process().children()) <= before)
    assert await pipeline.checker.read(tmp_path) == dropped and pipeline.checker.file(
        dropped.digest
    )
