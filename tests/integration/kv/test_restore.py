"""A real engine, threads and files: prefixes go down and come back. With a GPU, these run on it."""

import asyncio
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_node_agent.engines.base import CachePolicy
from lorakeet_node_agent.kv.file_format import FORMAT_VERSION, MAGIC
from support.models import BLOCK_BYTES, make_tiny_model, random_prompt
from support.tiers import (
    CACHED,
    DEVICE_BLOCKS,
    PROMPT,
    ask,
    bytes_in,
    changed,
    crowd,
    files_in,
    holders,
    keys_of,
    push_down_to,
    tiered,
    wait_for_writes,
)

LEVELS = ("ram", "fast", "cold")
COMBINATIONS = [c for count in (1, 2, 3) for c in itertools.combinations(LEVELS, count)]
TWO_PROMPTS = {"size": 36 * BLOCK_BYTES}


def kv_bits(driver, slot):
    blocks = driver.engine.kv_cache.device.match(keys_of(slot=slot))
    assert len(blocks) * 16 == CACHED
    return driver.engine.runner.blocks[blocks].view(torch.uint8).cpu()


@pytest.mark.parametrize(
    ("names", "dtype"), [*((c, "float32") for c in COMBINATIONS), (LEVELS, "bfloat16")]
)
def test_from_every_tier_kv_and_replies_are_those_of_a_device_hit(
    tiny_model, tiny_adapters, tmp_path, names, dtype
):
    small = dict.fromkeys(names[:-1], TWO_PROMPTS)
    with tiered(tiny_model, tmp_path, names, dtype, **small) as driver:
        driver.load(0, tiny_adapters["a"])
        ask(driver, slot=0)
        bits = kv_bits(driver, 0)
        samplings = [{}, {"temperature": 0.7, "seed": 11}]
        hits = [ask(driver, count=20, slot=0, **sampling) for sampling in samplings]
        assert hits[0].tokens != hits[1].tokens
        for name, (sampling, hit) in itertools.product(names, zip(samplings, hits, strict=True)):
            push_down_to(driver, name, slot=0)
            before = driver.tiers[name].hit_tokens
            restored = ask(driver, count=20, slot=0, **sampling)
            assert restored.cached == driver.tiers[name].hit_tokens - before == CACHED
            assert torch.equal(kv_bits(driver, 0), bits)
            assert torch.equal(torch.stack(restored.logits), torch.stack(hit.logits))
            assert restored.tokens == hit.tokens
        assert driver.tiers["device"].hit_tokens == 2 * CACHED
        assert not any(tier.faults for tier in driver.tiers.values())


@pytest.mark.parametrize("name", ["ram", "fast"])
def test_kv_comes_back_bit_for_bit_while_others_decode_and_adapters_load(
    tiny_model, tiny_adapters, references, tmp_path, name
):
    stop = threading.Event()

    def keep_loading():
        for folder in itertools.cycle(tiny_adapters.values()):
            driver.load(2, folder)
            if stop.is_set():
                return

    with (
        tiered(tiny_model, tmp_path, [name], device_blocks=DEVICE_BLOCKS + 6) as driver,
        ThreadPoolExecutor(1) as loader,
    ):
        driver.load(0, tiny_adapters["a"])
        driver.load(1, tiny_adapters["b"])
        ask(driver, slot=0)
        bits = kv_bits(driver, 0)
        loading = loader.submit(keep_loading)
        try:
            for seed in range(3):
                push_down_to(driver, name, slot=0)
                other = driver.submit(driver.request(random_prompt(5, seed), 85, 1))
                restored = ask(driver, slot=0)
                driver.until(lambda other=other: other.last)
                assert restored.cached == CACHED and torch.equal(kv_bits(driver, 0), bits)
                restored.assert_matches(references["a"])
                other.assert_matches(references["b"])
        finally:
            stop.set()
        loading.result()
        assert driver.tiers[name].hit_tokens == 3 * CACHED


@pytest.mark.parametrize("name", LEVELS)
def test_no_tier_serves_another_adapters_blocks(
    tiny_model, tiny_adapters, references, tmp_path, name
):
    with tiered(tiny_model, tmp_path, [name]) as driver:
        driver.load(0, tiny_adapters["a"])
        driver.load(1, tiny_adapters["b"])
        ask(driver, slot=0)
        push_down_to(driver, name, slot=0)
        for slot, adapter, cached in [(1, "b", 0), (None, None, 0), (0, "a", CACHED)]:
            result = ask(driver, slot=slot)
            assert result.cached == cached
            result.assert_matches(references[adapter])


def test_one_prefix_spans_every_tier(tiny_model, references, tmp_path):
    for name, length in [("cold", 165), ("fast", 129)]:
        with tiered(tiny_model, tmp_path, [name]) as driver:
            ask(driver, PROMPT[:length], 1)
            driver.flush()
    with tiered(tiny_model, tmp_path, LEVELS) as driver:
        ask(driver, PROMPT[:81], 1)
        crowd(driver)
        ask(driver, PROMPT[:33], 1)
        before = driver.tiers
        result = ask(driver)
        hits = {name: t.hit_tokens - before[name].hit_tokens for name, t in driver.tiers.items()}
    assert hits == {"device": 32, "ram": 48, "fast": 48, "cold": 32}
    result.assert_matches(references[None])


def test_a_crowd_of_conversations_swaps_through_small_tiers(tiny_model, references, tmp_path):
    prompts = [random_prompt(100, seed) for seed in range(12)]
    small = {"ram": TWO_PROMPTS, "fast": TWO_PROMPTS, "device_blocks": 30}
    with tiered(tiny_model, tmp_path, LEVELS, **small) as driver:
        for turn in range(4):
            results = driver.run(*(driver.request(prompt, 12) for prompt in prompts))
            for prompt, result in zip(prompts, results, strict=True):
                result.assert_matches(references[None])
                assert result.cached == bool(turn) * ((len(prompt) - 6) // 16 * 16)
            prompts = [[*r.prompt, *r.tokens, 5, 6, 7, 8, 9] for r in results]
        assert driver.tiers["cold"].hit_tokens


def test_tiers_that_shrink_under_load_change_no_reply_and_lose_no_prefix(
    tiny_model, references, tmp_path
):
    prompts = [random_prompt(100, seed) for seed in range(6)]
    sizes = {"cold": {"size": 0}, "slab_bytes": 4 * BLOCK_BYTES, "queue_bytes": 16 * BLOCK_BYTES}
    steps = [
        ("ram", {"device_size": 0}),
        ("ram", {"ram": {"slots": 3}}),
        ("fast", {"ram": {"size": 0}}),
        ("cold", {"fast": {"size": 0}, "cold": {"size": 2**24}}),
    ]
    with tiered(tiny_model, tmp_path, LEVELS, device_blocks=80, **sizes) as driver:
        engine = driver.engine
        kv_cache = driver.engine.kv_cache
        options = kv_cache.store._context.options
        replies = [r.tokens for r in driver.run(*(driver.request(p, 8) for p in prompts))]
        for seed, (name, change) in enumerate(steps):
            running = driver.submit(driver.request(random_prompt(10, seed), 40))
            asyncio.run(engine.set_tiers(options := changed(options, **change)))
            driver.until(lambda running=running: running.last)
            running.assert_matches(references[None])
            driver.until(lambda: not (kv_cache.device.occupied or kv_cache.store.pool.is_vacating))
            driver.until(lambda: not any(tier.is_shrinking for tier in kv_cache.store.tiers))
            before = driver.tiers[name].hit_tokens
            again = driver.run(*(driver.request(prompt, 8) for prompt in prompts))
            assert [(r.tokens, r.cached) for r in again] == [(reply, 96) for reply in replies]
            assert driver.tiers[name].hit_tokens > before
        driver.until(lambda: not files_in(tmp_path / "fast"))
        assert (driver.tiers["ram"].bytes, driver.tiers["device"].size) == (0, 0)


def test_blocks_that_are_moved_together_in_ram_are_unchanged(tiny_model, references, tmp_path):
    prompts = [random_prompt(33, seed) for seed in range(12)]
    kept = prompts[::4]
    with tiered(tiny_model, tmp_path, ["ram"], device_size=0, slab_bytes=8 * BLOCK_BYTES) as driver:
        engine = driver.engine
        kv_cache = driver.engine.kv_cache
        for prompt in (*prompts, *kept):
            ask(driver, prompt, 1)
        driver.until(lambda: not kv_cache.device.occupied)
        assert kv_cache.store.pool.committed == 24
        asyncio.run(engine.set_tiers(changed(kv_cache.store._context.options, ram={"slots": 3})))
        driver.until(lambda: kv_cache.store.pool.committed == 8)
        for prompt in kept:
            result = ask(driver, prompt, 1)
            assert result.cached == 32
            result.assert_matches(references[None])


def test_a_growing_conversation_writes_only_its_new_blocks(tiny_model, tmp_path):
    with tiered(tiny_model, tmp_path, ["fast"], fast={"min_tokens": 32}) as driver:
        for length in (65, 129, 161, 161):
            ask(driver, PROMPT[:length], 1)
            driver.flush()
            sizes = sorted(file.stat().st_size for file in files_in(tmp_path))
        assert sizes == [4096 + blocks * BLOCK_BYTES for blocks in (2, 4, 4)]
        driver.until(lambda: driver.tiers["fast"].bytes == sum(sizes))
        assert driver.tiers["fast"].written_bytes == sum(sizes)


def test_a_restore_starts_while_the_request_waits_for_its_slot(tiny_model, tmp_path):
    with tiered(tiny_model, tmp_path, ["fast"]) as driver:
        ask(driver)
        crowd(driver)
        request = driver.request(PROMPT, 1)
        driver.engine.expect(request)
        driver.until(lambda: driver.tiers["fast"].hit_tokens == CACHED)
        assert driver.run(request)[0].cached == driver.tiers["fast"].hit_tokens


@pytest.mark.parametrize("refused", [False, True])
def test_files_are_read_directly_unless_the_file_system_refuses(tiny_model, tmp_path, refused):
    opened = []
    real = os.open

    def spy(path, flags, *more, **named):
        if ".lkv" in str(path):
            if flags & os.O_DIRECT and refused:
                raise OSError(22, "Invalid argument")
            opened.append((flags & os.O_ACCMODE, bool(flags & os.O_DIRECT)))
        return real(path, flags, *more, **named)

    with mock.patch("os.open", spy), tiered(tiny_model, tmp_path, ["fast"]) as driver:
        ask(driver)
        crowd(driver)
        assert ask(driver).cached == CACHED
    assert set(opened) == {(os.O_RDONLY, not refused), (os.O_WRONLY, not refused)}


@pytest.fixture
def saved(tiny_model, tmp_path):
    """A folder in which an earlier run has left the prompt."""
    with tiered(tiny_model, tmp_path, ["fast"]) as driver:
        ask(driver)
        driver.flush()
    return tmp_path / "fast"


def test_a_restart_reads_no_data_and_writes_nothing_twice(tiny_model, references, saved):
    before = {file: file.stat().st_ino for file in files_in(saved)}
    sizes = []
    real = os.read
    with mock.patch("os.read", lambda file, size: sizes.append(size) or real(file, size)):
        running = tiered(tiny_model, saved.parent, ["ram", "fast"])
    assert 0 < sum(sizes) < 4096
    with running as driver:
        result = ask(driver)
        driver.flush()
    assert result.cached == CACHED
    result.assert_matches(references[None])
    assert {file: file.stat().st_ino for file in files_in(saved)} == before


@pytest.mark.parametrize("change", ["weights", "dtype", "format"])
def test_another_models_files_are_never_read_and_give_up_their_room_first(
    tiny_model, tmp_path, saved, change
):
    (old,) = files_in(saved)
    model = make_tiny_model(tmp_path / "other", seed=1) if change == "weights" else tiny_model
    if change == "format":
        old.write_bytes(MAGIC + bytes([FORMAT_VERSION + 1]) + old.read_bytes()[9:])
        old = old.rename(old.with_stem("0" * 32))
    dtype = "bfloat16" if change == "dtype" else "float32"
    with tiered(model, tmp_path, ["fast"], dtype) as driver:
        # Its keys are even the same, which those of a real request would not be.
        assert holders(driver, keys_of()[0]) == []
        ask(driver, random_prompt(165, seed=1))
        driver.flush()
    (own,) = set(files_in(saved)) - {old}
    os.utime(own, (0, old.stat().st_mtime - 60))
    with tiered(model, tmp_path, ["fast"], dtype, fast={"size": bytes_in(saved)}) as driver:
        driver.until(lambda: not old.exists() and driver.tiers)
        assert own.exists() and set(driver.tiers["fast"].drops) == {"other_model"}


@pytest.mark.parametrize("limit", [{"size": 6 * BLOCK_BYTES}, {"ttl": 3600}])
def test_limits_hold_for_what_earlier_runs_left_and_only_for_that(tiny_model, saved, limit):
    (old,) = files_in(saved)
    os.utime(old, (0, old.stat().st_mtime - 7200))
    shutil.copy(old, old.with_suffix(".lkv-draft"))
    theirs = [saved / "notes.txt", saved / "x.lkv", saved.parent / old.name]
    for path in theirs:
        path.write_text("not ours")
    (link := saved / f"{'1' * 32}.lkv").symlink_to(theirs[0])
    (folder := saved / f"{'2' * 32}.lkv").mkdir()
    with tiered(tiny_model, saved.parent, ["fast"], fast=limit) as driver:
        driver.until(lambda: not old.exists())
    assert not list(saved.glob("*-draft"))
    assert all(path.exists() for path in (*theirs, link, folder))


def test_the_files_of_an_agent_that_is_gone_expire_by_its_own_ttl(tiny_model, tmp_path):
    def agent(name, ttl):
        return tiered(tiny_model, tmp_path / name, ["cold"], cold={"ttl": ttl})

    for name, ttl in [("gone", 3600), ("patient", 10_000), ("alive", 3600)]:
        with agent(name, ttl) as driver:
            ask(driver)
            driver.flush()
    with agent("alive", 3600), agent("me", 1) as driver:
        for file in files_in(tmp_path):
            os.utime(file, (0, file.stat().st_mtime - 7200))
        driver.flush()
    assert [file.parts[-3] for file in files_in(tmp_path)] == ["alive", "patient"]


def test_what_an_earlier_run_wrote_with_no_budget_counts_against_one(tiny_model, saved):
    left = 2**30 - sum(file.stat().st_size for file in files_in(saved))
    with tiered(tiny_model, saved.parent, ["fast"], fast={"daily_write_budget": 2**30}) as driver:
        driver.until(lambda: driver.tiers and driver.tiers["fast"].budget_left == left)


def test_a_files_time_is_its_last_use(tiny_model, saved):
    (file,) = files_in(saved)
    os.utime(file, (0, (written := file.stat().st_mtime) - 7200))
    with tiered(tiny_model, saved.parent, ["fast"]) as driver:
        ask(driver)
        driver.flush()
    assert file.stat().st_mtime >= written


def test_two_agents_cannot_share_a_folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("lorakeet_node_agent.kv.disk.directory.LOCK_WAIT_SECONDS", 0)
    with (
        tiered(tiny_model, tmp_path, ["cold"]),
        pytest.raises(SetupError, match=r"kv\.cold\.path: .*another agent is using it"),
    ):
        tiered(tiny_model, tmp_path, ["cold"])


@pytest.mark.parametrize("make", [Path.touch, lambda path: path.symlink_to("nowhere")])
def test_a_path_that_is_no_folder_is_refused(tiny_model, tmp_path, caplog, make):
    make(tmp_path / "kv")
    with pytest.raises(SetupError, match=r"kv\.fast\.path: .*Not a directory"):
        tiered(tiny_model, tmp_path / "kv", ["fast"])
    assert "tried again" not in caplog.text


def test_a_deleted_adapters_blocks_are_erased_and_stay_out(tiny_model, tmp_path):
    kept = RevisionId("team/kept", "1")
    deleted = RevisionId("team/deleted", "1")
    with tiered(tiny_model, tmp_path, ["ram", "fast"]) as driver:
        ask(driver, root=b"kept", revision=kept)
        driver.flush()
        files = files_in(tmp_path)
        size = bytes_in(tmp_path)
        ask(driver, root=b"deleted", revision=deleted)
        driver.flush()
        assert bytes_in(tmp_path) > size
        ask(driver, random_prompt(100), root=b"deleted", revision=deleted)
        driver.engine.set_cache_policy(CachePolicy(known=frozenset([kept])))
        driver.flush()
        wait_for_writes(driver)
        assert files_in(tmp_path) == files
        crowd(driver)
        assert ask(driver, root=b"kept", revision=kept).cached == CACHED
        assert ask(driver, root=b"deleted", revision=deleted).cached == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_cuda_copies_use_pinned_memory_and_a_side_stream(tiny_model, tmp_path):
    copies = []
    real = torch._foreach_copy_

    def spy(targets, sources, **options):
        host = sources[0] if targets[0].is_cuda else targets[0]
        is_aside = torch.cuda.current_stream() != torch.cuda.default_stream()
        copies.append((targets[0].is_cuda, host.is_pinned(), is_aside))
        return real(targets, sources, **options)

    with mock.patch("torch._foreach_copy_", spy):
        for name in ("ram", "fast"):
            with tiered(tiny_model, tmp_path, [name]) as driver:
                ask(driver)
                crowd(driver)
                assert ask(driver).cached == CACHED
    assert set(copies) == {(True, True, True), (False, True, True)}
