"""A real engine on disks that fail: each fault is a miss, and is counted."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from unittest import mock

import pytest

from lorakeet_node_agent.kv.disk import io
from lorakeet_node_agent.kv.disk.directory import Folder
from support.models import BLOCK_BYTES, random_prompt
from support.tiers import (
    CACHED,
    PROMPT,
    ask,
    bytes_in,
    crowd,
    files_in,
    holders,
    keys_of,
    tiered,
    wait_for_writes,
)

# They share their first block, as the conversations of one chat template do.
SHORT = PROMPT[:65]
OTHER = PROMPT[:16] + random_prompt(49, seed=1)
THIRD_BLOCK = 4096 + 2 * BLOCK_BYTES


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(io, "FIRST_PAUSE_SECONDS", 0.3)
    monkeypatch.setattr(io, "LONGEST_PAUSE_SECONDS", 0.3)


def failing(call, number, only=""):
    real = getattr(os, call)

    def fail(file, *arguments):
        if only in os.readlink(f"/proc/self/fd/{file}"):  # noqa: PTH115
            raise OSError(number, os.strerror(number))
        return real(file, *arguments)

    return mock.patch.object(os, call, fail)


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def replace_by_pipe(file):
    file.unlink()
    os.mkfifo(file)


DAMAGE = {
    "flipped": (lambda file, _: flip(file, THIRD_BLOCK + 77), "damaged", 32),
    "truncated": (lambda file, _: os.truncate(file, THIRD_BLOCK + 100), "damaged", 32),
    "emptied": (lambda file, _: file.write_bytes(b""), "damaged", 0),
    "swapped": (lambda file, other: shutil.copy(other, file), "damaged", 0),
    "vanished": (lambda file, _: file.unlink(), "missing", 0),
    "a pipe": (lambda file, _: replace_by_pipe(file), "read", 0),
    "unreadable": (lambda file, _: None, "read", 0),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_costs_only_its_own_blocks(tiny_model, references, tmp_path, kind):
    spoil, fault, intact = DAMAGE[kind]
    with tiered(tiny_model, tmp_path, ["fast"]) as driver:
        ask(driver, SHORT, 1)
        driver.flush()
        (file,) = files_in(tmp_path)
        ask(driver, OTHER, 1)
        driver.flush()
        (other,) = set(files_in(tmp_path)) - {file}
        crowd(driver)
        spoil(file, other)
        with failing("preadv", errno.EIO, file.name if kind == "unreadable" else "no file"):
            results = [ask(driver, SHORT), ask(driver, OTHER)]
        assert [result.cached for result in results] == [intact, 64]
        assert driver.tiers["fast"].faults == {fault: 1}
        crowd(driver)
        results.append(ask(driver, SHORT))
        assert results[-1].cached == 64, "it has been written anew"
    for result in results:
        result.assert_matches(references[None])


@pytest.mark.parametrize("at", [0, 13, 20, 200, "cut", "renamed"])
def test_a_damaged_header_is_found_at_the_start(tiny_model, tmp_path, at):
    with tiered(tiny_model, tmp_path, ["fast"]) as driver:
        ask(driver)
        driver.flush()
    (file,) = files_in(tmp_path)
    if at == "cut":
        os.truncate(file, THIRD_BLOCK)
    elif at == "renamed":
        file.rename(file.with_stem("0" * 32))
    else:
        flip(file, at)
    with tiered(tiny_model, tmp_path, ["fast"]) as driver:
        assert files_in(tmp_path) == []
        assert ask(driver).cached == 0
        assert driver.tiers["fast"].faults == {"damaged": 1}


def test_the_cold_disk_makes_up_for_damage_on_the_fast_one(tiny_model, references, tmp_path):
    for name in ("fast", "cold"):
        with tiered(tiny_model, tmp_path, [name]) as driver:
            ask(driver)
            driver.flush()
    flip(files_in(tmp_path / "fast")[0], THIRD_BLOCK)
    with tiered(tiny_model, tmp_path, ["fast", "cold"]) as driver:
        result = ask(driver)
        assert [driver.tiers[name].hit_tokens for name in ("fast", "cold")] == [32, CACHED - 32]
    result.assert_matches(references[None])


def test_a_folder_that_is_removed_is_made_again(tiny_model, tmp_path):
    with tiered(tiny_model, tmp_path, ["fast"]) as driver:
        ask(driver)
        crowd(driver)
        shutil.rmtree(tmp_path / "fast")
        assert ask(driver).cached == 0
        crowd(driver)
        assert ask(driver).cached == CACHED


def test_a_spent_budget_outlives_its_folder(tiny_model, tmp_path):
    budget = {"fast": {"daily_write_budget": 40 * BLOCK_BYTES}}
    with tiered(tiny_model, tmp_path, ["fast"], **budget) as driver:
        crowd(driver, 4)
        shutil.rmtree(tmp_path / "fast")
        driver.flush()
    with tiered(tiny_model, tmp_path, ["fast"], **budget) as driver:
        crowd(driver, 2)
        assert files_in(tmp_path) == [] and driver.tiers["fast"].drops["budget"]


def test_the_size_holds_with_ten_times_as_much_sent(tiny_model, tmp_path):
    size = 40 * BLOCK_BYTES
    peaks = []
    real = os.pwritev

    def measured(file, *arguments):
        written = real(file, *arguments)
        draft = os.readlink(f"/proc/self/fd/{file}")  # noqa: PTH115
        peaks.append(bytes_in(tmp_path / draft.split("/")[-2]))
        return written

    limits = {"fast": {"size": size}, "cold": {"size": size, "daily_write_budget": 2**40}}
    with (
        mock.patch("os.pwritev", measured),
        tiered(tiny_model, tmp_path, ["fast", "cold"], **limits) as driver,
    ):
        crowd(driver, 40)
        assert driver.tiers["cold"].written_bytes > 9 * size
    assert size * 0.8 < max(peaks) <= size


@pytest.mark.parametrize(
    ("number", "fault"),
    [(errno.ENOSPC, "no_space"), (errno.EROFS, "read_only"), (errno.EIO, "write")],
)
def test_a_disk_that_takes_no_writes_is_passed_by_still_read_and_tried_again(
    tiny_model, references, tmp_path, number, fault
):
    with tiered(tiny_model, tmp_path, ["fast", "cold"]) as driver:
        crowd(driver, 8)
        ask(driver, OTHER)
        crowd(driver)
        with failing("pwritev", number, "/fast/"):
            ask(driver, fresh := random_prompt(165, seed=2))
            crowd(driver)
            driver.until(lambda: driver.tiers["fast"].faults.get(fault))
            assert holders(driver, keys_of(fresh)[0]) == ["cold"]
            results = [ask(driver, OTHER), ask(driver, fresh)]
            assert [result.cached for result in results] == [64, CACHED]
        driver.until(lambda: not driver.tiers["fast"].failing)
        written = driver.tiers["fast"].written_bytes
        while driver.tiers["fast"].written_bytes == written:
            crowd(driver)
        assert not list(tmp_path.rglob("*-draft"))
    for result in results:
        result.assert_matches(references[None])


def test_a_disk_that_fills_before_its_limit_makes_room(tiny_model, tmp_path):
    real = os.pwritev

    def small_disk(file, buffers, offset):
        if bytes_in(tmp_path) + sum(map(len, buffers)) > 140 * BLOCK_BYTES:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(file, buffers, offset)

    with mock.patch("os.pwritev", small_disk), tiered(tiny_model, tmp_path, ["fast"]) as driver:
        crowd(driver, 14)
        driver.until(lambda: driver.tiers["fast"].faults and not driver.tiers["fast"].failing)
        # Each write that was already queued fails too.
        refused = driver.tiers["fast"].faults["no_space"]
        ask(driver)
        crowd(driver, 2)
        assert ask(driver).cached == CACHED
        assert driver.tiers["fast"].faults == {"no_space": refused}


def test_a_disk_that_fails_at_the_start_joins_later(tiny_model, tmp_path):
    read_only = OSError(errno.EROFS, "Read-only file system")
    with mock.patch.object(Folder, "_hold_lock", side_effect=read_only):
        running = tiered(tiny_model, tmp_path, ["fast"])
    with running as driver:
        driver.until(lambda: driver.tiers and not driver.tiers["fast"].failing)
        assert driver.tiers["fast"].faults == {"read_only": 1}
        ask(driver)
        crowd(driver)
        assert ask(driver).cached == CACHED


class Hang:
    """Calls wait until the end of the block, and then go ahead."""

    def __init__(self, call):
        self.entered = threading.Event()
        self._release = threading.Event()
        self._real = getattr(os, call)
        self._patch = mock.patch.object(os, call, self._call)

    def _call(self, *arguments):
        self.entered.set()
        self._release.wait()
        return self._real(*arguments)

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *_):
        self._patch.stop()
        self._release.set()


def test_a_read_that_hangs_delays_nobody_else_and_changes_nothing_when_it_returns(
    tiny_model, references, tmp_path, monkeypatch
):
    monkeypatch.setattr(io, "READ_DEADLINE_SECONDS", 1e9)
    with tiered(tiny_model, tmp_path, ["cold"], device_blocks=24) as driver:
        ask(driver)
        crowd(driver, 3)
        with Hang("preadv") as hang:
            stuck = driver.submit(driver.request(PROMPT, 8))
            assert hang.entered.wait(60)
            others = driver.run(*(driver.request([seed] * 20, 4) for seed in range(10)))
            assert not stuck.tokens
            monkeypatch.setattr(io, "READ_DEADLINE_SECONDS", 0)
            driver.until(lambda: stuck.last)
            monkeypatch.setattr(io, "READ_DEADLINE_SECONDS", 1e9)
            assert (stuck.cached, driver.tiers["cold"].faults) == (0, {"timeout": 1})
            # It takes the whole device, and so the blocks that the read was meant for.
            whole = random_prompt(380, seed=3)
            ask(driver, whole, 1)
        restores = driver.engine.kv_cache.store.disks[0].reader.restores
        driver.until(lambda: not restores.tasks and not driver.tiers["cold"].failing)
        later = [ask(driver, whole, 1), ask(driver)]
        assert [result.cached for result in later] == [368, CACHED]
    for result in (stuck, *others, *later):
        result.assert_matches(references[None])


def test_a_write_that_hangs_delays_nobody_and_its_queue_is_bounded(
    tiny_model, references, tmp_path, monkeypatch
):
    with tiered(tiny_model, tmp_path, ["fast"], queue_bytes=24 * BLOCK_BYTES) as driver:
        with Hang("pwritev"):
            ask(driver)
            for seed in range(1, 6):
                ask(driver, random_prompt(165, seed))
            assert driver.engine.kv_cache.store.pool.in_use <= 24
            assert driver.tiers["fast"].drops["queue"] >= 30
            queued = ask(driver)
            assert queued.cached == CACHED, "what waits to be written can be read"
            monkeypatch.setattr(io, "WRITE_DEADLINE_SECONDS", 0)
            driver.until(lambda: driver.tiers["fast"].faults.get("timeout"))
            monkeypatch.setattr(io, "WRITE_DEADLINE_SECONDS", 30)
            driver.flush()
        driver.until(lambda: not driver.tiers["fast"].failing)
        wait_for_writes(driver)
        assert (files_in(tmp_path), driver.engine.kv_cache.store.pool.in_use) == ([], 0)
    queued.assert_matches(references[None])


def test_a_kill_during_a_write_leaves_no_file(tmp_path):
    script = """
import mmap, os, pathlib, sys
from lorakeet_node_agent.kv.file_format import Header
from lorakeet_node_agent.kv.disk.directory import Folder

def half_then_die(file, buffers, offset, write=os.pwritev):
    write(file, buffers[:2], offset)
    os.kill(os.getpid(), 9)

folder, block = Folder(pathlib.Path(sys.argv[1])), memoryview(mmap.mmap(-1, 4096))
folder.write(Header("m", None, 4096, 0, None, 1, [b"a" * 32]), [block], None)
os.pwritev = half_then_die
folder.write(Header("m", None, 4096, 1, b"a" * 32, 1, [b"b" * 32, b"c" * 32]), [block] * 2, None)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    assert len(list(tmp_path.glob("*.lkv-draft"))) == 1
    contents = (folder := Folder(tmp_path)).open()
    folder.close()
    assert ([file.header.keys for file in contents.files], contents.damaged) == ([[b"a" * 32]], 0)
    assert [*tmp_path.glob("*.lkv*")] == [tmp_path / contents.files[0].name]
