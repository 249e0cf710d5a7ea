"""How an agent starts its vLLM, and what it leaves for the liveness probe of one that hangs."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import EngineHung, EngineLost, SetupError
from lorakeet_node_agent.engines.vllm import launch, probe
from lorakeet_node_agent.engines.vllm.arguments import connector_argument, server_arguments
from lorakeet_node_agent.engines.vllm.client import VllmClient
from lorakeet_node_agent.engines.vllm.engine import VllmEngine
from lorakeet_node_agent.engines.vllm.tiers import trial
from lorakeet_node_agent.launch import Launch
from lorakeet_node_agent.main import open_engine
from support.vllm.driver import DEVICE_SIZE, SETTINGS
from support.vllm.tapes import Player

PLATFORM = """
class current_platform:
    device_type = {kind!r}
    device_count = lambda: {count}

print("INFO vLLM logs to standard output")
"""
SERVER = """
import json, os, sys, lorakeet_connector

with open(os.environ["TOLD"], "w") as told:
    json.dump([sys.argv[1:], dict(os.environ), lorakeet_connector.__file__], told)
sys.exit("RuntimeError: that is all")
"""


async def failure(model, state_dir, settings, **options):
    pool = PoolSettings.model_validate({"model": str(model), "engine": "vllm"} | settings)
    own = Launch("one", {}, str(model), str(state_dir), "token", threads=3, **options)
    with pytest.raises(SetupError) as caught:
        async with open_engine(pool, own):
            pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("python", "cause"),
    [
        (None, "vLLM is not installed"),
        ("/no/python", "there is no program '/no/python'"),
        (sys.executable, "vLLM exited with code 1: ModuleNotFoundError: No module named 'vllm'"),
    ],
)
async def test_a_vllm_that_cannot_start_is_named(model, tmp_path, monkeypatch, python, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cause in await failure(model, tmp_path, {"vllm": {"python": python}})


@pytest.fixture
def start(model, tmp_path, monkeypatch):
    """Starts a stand-in for vLLM on the user's PYTHONPATH, which tells what it was given."""
    server = tmp_path / "own" / f"{launch.SERVER_MODULE.replace('.', '/')}.py"
    server.parent.mkdir(parents=True)
    server.write_text(SERVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "own"))
    monkeypatch.setenv("TOLD", str(told := tmp_path / "told.json"))
    for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    async def start(kind, count, settings, **options):
        (tmp_path / "own/vllm/platforms.py").write_text(PLATFORM.format(kind=kind, count=count))
        settings = settings | {"vllm": {"python": sys.executable}}
        cause = await failure(model, tmp_path, settings, **options)
        return json.loads(told.read_text()) if told.exists() else cause

    return start


async def test_vllm_gets_the_connector_and_no_variable_that_undoes_a_setting(start, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "40")
    arguments, environment, connector = await start("cpu", 1, DEVICE_SIZE)
    assert "--dtype=float32" in arguments and environment["OMP_NUM_THREADS"] == "3"
    assert not environment["VLLM_API_KEY"]
    assert not {"VLLM_CPU_KVCACHE_SPACE", "CUDA_VISIBLE_DEVICES"} & environment.keys()
    shared = Path(connector).parents[1]
    assert environment["PYTHONPATH"] == f"{shared}:{os.environ['PYTHONPATH']}"
    assert connector_argument(shared / "sockets") in arguments and not shared.exists()


@pytest.mark.parametrize("disk", [{}, {"enabled": False, "path": "/kv"}])
def test_with_ram_off_vllm_gets_the_connector_only_for_a_disk_that_could_be_switched_on(disk):
    kv = {"ram": {"enabled": False}, "cold": disk}
    pool = PoolSettings.model_validate({"model": "a", "engine": "vllm", "kv": kv})
    arguments = server_arguments(pool, 8000, Path("/sockets"), on_cpu=True)
    assert ("--kv-transfer-config" in " ".join(arguments)) == bool(disk)


async def test_vllm_says_whether_there_are_gpus_and_not_our_torch(start):
    arguments, environment, _ = await start("cuda", 4, {}, agents=2, device_index=1)
    assert "--dtype=auto" in arguments and "kv-cache-memory" not in " ".join(arguments)
    assert environment["CUDA_VISIBLE_DEVICES"] == "1" and "OMP_NUM_THREADS" not in environment


@pytest.mark.parametrize(
    ("kind", "count", "dtype", "cause"),
    [
        ("cuda", 2, "float32", "dtype float32 is refused: on a GPU"),
        ("cuda", 1, "auto", "the agents need 2 GPUs, and there are 1"),
        ("cuda", 0, "auto", "vLLM finds no GPU"),
        ("", 0, "auto", "vLLM finds no GPU"),
    ],
)
async def test_unfit_devices_are_named_before_vllm_starts(start, kind, count, dtype, cause):
    assert cause in await start(kind, count, {"dtype": dtype}, agents=2)


@pytest.fixture
def player(model):
    with Player("contract", model) as player:
        yield player


@pytest.fixture
def hang_file(tmp_path):
    return tmp_path / "hung"


@pytest.fixture
def open_sidecar(model, player, tmp_path, hang_file):
    pool = PoolSettings.model_validate({"model": str(model), "engine": "vllm"} | SETTINGS)
    sidecar = {"vllm_url": player.url, "vllm_hang_file": str(hang_file)}
    own = Launch("one", {}, str(model), str(tmp_path), "token", threads=1, **sidecar)
    return lambda: open_engine(pool, own)


@pytest.mark.parametrize("error", [EngineHung, EngineLost])
async def test_a_vllm_that_works_loses_its_mark_and_only_a_hang_leaves_one(
    open_sidecar, hang_file, error
):
    hang_file.touch()
    with pytest.raises(error):
        async with open_sidecar():
            assert not hang_file.exists()
            raise error
    assert hang_file.exists() == (error is EngineHung)


@pytest.mark.parametrize(
    ("module", "owner", "step"),
    [
        (probe, probe.Handshake, "_run"),
        (trial, VllmClient, "complete_at_once"),
        (launch, VllmEngine, "calibrate"),
    ],
)
async def test_a_hang_at_start_leaves_a_mark_that_keeps_its_first_time(
    open_sidecar, hang_file, monkeypatch, module, owner, step
):
    async def start():
        with pytest.raises(EngineHung):
            async with open_sidecar():
                pass

    monkeypatch.setattr(module, "PROBE_SECONDS", 0.01)
    monkeypatch.setattr(owner, step, lambda *_: asyncio.Event().wait())
    await start()
    os.utime(hang_file, (0, 0))
    await start()
    assert hang_file.stat().st_mtime == 0
