"""The router's tokenizer cache, and the agent's files behind it."""

import asyncio
import json
import shutil
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from lorakeet_core.errors import ModelNotReady, Unavailable
from lorakeet_core.runtime.worker import Worker
from lorakeet_node_agent.tokenizer import registry, worker_memory
from lorakeet_router.text import tokenizer_cache
from support.memory_cap import memory_cap, resident_bytes
from support.text import encode_text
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
    pipeline.capacity = 3
    pipeline.resident = {a}
    for digest in (a, b, c, b, d):
        await pipeline.load(digest)
    assert list(pipeline.cache.own) == [a, b, d]
    pipeline.capacity = 1
    pipeline.resident = {a, b}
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


async def vocabularies(pipeline, model, folder, count):
    """The digests of tokenizers that each lack one more of the base model's merges."""
    spec = json.loads((model / "tokenizer.json").read_text())
    digests = []
    for _ in range(count):
        spec["model"]["merges"].pop()
        (folder / "tokenizer.json").write_text(json.dumps(spec))
        digests.append((await pipeline.checker.read(folder)).digest)
    return digests


async def test_vocabularies_have_a_bound_and_fair_shares_and_go_with_their_adapters(
    pipeline, tiny_model, tmp_path, monkeypatch
):
    resident, modest, *flood = await vocabularies(pipeline, tiny_model, tmp_path, 12)
    before = set(psutil.Process().children())

    def workers():
        return set(psutil.Process().children()) - before

    pipeline.resident = {resident}
    size = (await pipeline.load(resident, "greedy/resident")).vocabulary.nbytes
    assert 0.8 < size / workers().pop().memory_info().rss < 1.2
    monkeypatch.setattr(tokenizer_cache, "SPARE_VOCABULARY_BYTES", int(3.5 * size))
    # Requests go on holding the tokenizers that are evicted.
    held = await asyncio.gather(*(pipeline.load(d, f"greedy/{d}") for d in flood[:5]))
    assert set(pipeline.cache.own) == {resident, *flood[2:5]}, "alone, it has all the room"
    await pipeline.load(modest, "modest/a")
    await until(lambda: len(workers()) == 4)
    # A new one loads before the old one has gone. Five more would pass this.
    with memory_cap(workers, 3 * resident_bytes(workers()) // 4):
        for digest in flood[5:]:
            held.append(await pipeline.load(digest, f"greedy/{digest}"))
            await until(lambda: len(workers()) == 4)
    assert set(pipeline.cache.own) == {resident, modest, *flood[-2:]}
    assert held[0].decode(await encode_text(held[0], "the fox", 100)) == "the fox"
    await until(lambda: len(workers()) == 4)
    pipeline.cache.keep_only({"modest/a"})
    assert list(pipeline.cache.own) == [modest]
    await until(lambda: len(workers()) == 1)


async def test_a_tenant_over_its_share_of_memory_is_refused_one_more_vocabulary(
    pipeline, tiny_model, tmp_path, monkeypatch
):
    first, second, third, fourth = await vocabularies(pipeline, tiny_model, tmp_path, 4)
    pipeline.resident = {first, second, third, fourth}
    size = (await pipeline.load(first, "greedy/first")).vocabulary.nbytes

    def free_memory():
        return int(5.5 * size) - sum(t.vocabulary.nbytes for t in pipeline.cache.own.values())

    monkeypatch.setattr(tokenizer_cache, "free_memory", free_memory)
    await pipeline.load(second, "greedy/second")
    load = mock.AsyncMock(wraps=tokenizer_cache.OwnVocabulary.load)
    monkeypatch.setattr(tokenizer_cache.OwnVocabulary, "load", load)
    for _ in range(2):
        with pytest.raises(ModelNotReady, match="namespace greedy past its share"):
            await pipeline.load(third, "greedy/third")
    assert load.call_count == 1, "its size is remembered"
    refusal, served = await asyncio.gather(
        pipeline.load(fourth, "greedy/fourth"),
        pipeline.load(fourth, "modest/same-files"),
        return_exceptions=True,
    )
    assert isinstance(refusal, ModelNotReady) and served is pipeline.cache.own[fourth]
    assert set(pipeline.cache.own) == {first, second, fourth}
    pipeline.cache.keep_only({"greedy/third", "modest/same-files"})
    assert await pipeline.load(third, "greedy/third") is pipeline.cache.own[third]


async def test_vocabularies_in_no_slot_give_way_when_memory_is_short(
    pipeline, tiny_model, tmp_path, monkeypatch
):
    old, new = await vocabularies(pipeline, tiny_model, tmp_path, 2)
    for digest in (old, new):
        await pipeline.load(digest)
    monkeypatch.setattr(tokenizer_cache, "free_memory", lambda: 0)
    pipeline.cache.keep_only({"default/a"})
    assert list(pipeline.cache.own) == [new]


async def test_one_tenants_many_tokenizers_do_not_evict_anothers(pipeline, tmp_path):
    modest, *flood = (found.digest for found in await distinct(pipeline, tmp_path, 6))
    pipeline.capacity = 3
    await pipeline.load(modest, "modest/a")
    for digest in flood:
        await pipeline.load(digest, "greedy/a")
    assert list(pipeline.cache.own) == [modest, *flood[-2:]]


async def test_a_tenants_check_does_not_wait_for_all_of_anothers(pipeline, tmp_path, monkeypatch):
    order = []
    call = Worker.call
    is_queued = asyncio.Event()

    async def noting(worker, method, folder, **limits):
        order.append(folder.name)
        await is_queued.wait()
        return await call(worker, method, folder, **limits)

    monkeypatch.setattr(Worker, "call", noting)
    reads = []
    for index, name in enumerate(["greedy-1", "greedy-2", "greedy-3", "modest-1"]):
        (folder := tmp_path / name).mkdir()
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 10 + index}))
        reads.append(asyncio.create_task(pipeline.checker.read(folder, name[:-2])))
    await until(lambda: "modest-1" in order)
    assert len(order) == 2
    is_queued.set()
    await asyncio.gather(*reads)


async def test_a_check_takes_no_more_memory_than_the_agent_has_free(
    pipeline, tmp_path, monkeypatch
):
    monkeypatch.setattr(worker_memory, "free_memory", lambda: 400 * 1024**2)
    (tmp_path / "tokenizer.json").write_text('{"model": [' + "{}," * 6_000_000 + "0]}")
    with pytest.raises(Unavailable, match="takes over 300 MiB"):
        await pipeline.checker.read(tmp_path)


async def test_an_agent_that_never_stops_checking_still_erases(pipeline, tmp_path, monkeypatch):
    (old,) = await distinct(pipeline, tmp_path, 1)
    later = time.monotonic() + registry.IDLE_SECONDS
    monkeypatch.setattr(registry, "time", SimpleNamespace(monotonic=lambda: later))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 99}')
    new = await pipeline.checker.read(tmp_path)
    pipeline.checker.keep_only([])
    assert pipeline.checker.file(new.digest) and not pipeline.checker.file(old.digest)


async def test_a_load_that_hangs_holds_up_no_other(pipeline, tmp_path):
    slow, quick = await distinct(pipeline, tmp_path, 2)
    fetch = pipeline.tokenizer_part
    released = asyncio.Event()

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
    monkeypatch.setattr(registry, "IDLE_SECONDS", 0)
    pipeline.checker.keep_only([kept])
    assert pipeline.checker.file(kept.digest) and not pipeline.checker.file(dropped.digest)
    await until(lambda: set(psutil.Process().children()) <= before)
    assert await pipeline.checker.read(tmp_path) == dropped and pipeline.checker.file(
        dropped.digest
    )
