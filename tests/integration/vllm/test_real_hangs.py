"""Real vLLM is restarted when its engine process is stopped, though it still answers /health."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import EngineHung
from lorakeet_node_agent.engines.vllm import engine, probe, reaper
from lorakeet_node_agent.engines.vllm.launch import SERVER_MODULE
from lorakeet_node_agent.launch import Launch
from lorakeet_node_agent.main import open_engine
from support.cluster import Cluster, adapter_yaml, eventually, has_ended
from support.kube.release import CHART
from support.ports import free_port
from support.vllm.driver import DEVICE_SIZE, SETTINGS, Driver
from support.vllm.models import prompt_of
from support.vllm.server import ONE_THREAD, PYTHON, QUICK_ARGUMENT, QUICK_ENVIRONMENT
from support.vllm.sidecar import Sidecar
from support.waiting import until

PROMPT = prompt_of(30)
# The CPU build's own `vllm serve` is broken.
VLLM_COMMAND = f'#!/bin/sh\nshift\nexec {PYTHON} -m {SERVER_MODULE} --model "$@"\n'


def stop_engine_under(pid):
    """Returns all of vLLM's processes."""
    processes = psutil.Process(pid).children(recursive=True)
    (core,) = (process for process in processes if "EngineCore" in process.cmdline()[0])
    core.suspend()
    return processes


def test_up_replaces_a_hung_vllm_and_its_pins_come_back(model, adapters, reference, tmp_path):
    (file := tmp_path / "pin.yaml").write_text(adapter_yaml("pin", adapters["a"], pinned=True))
    settings = ["engine=vllm", f"vllm.python={PYTHON}", "kv.device.size=64Mi"]
    flags = [f"--set={each}" for each in (*settings, f"vllm.extraArgs=[{QUICK_ARGUMENT}]")]
    with (
        ThreadPoolExecutor(1) as threads,
        Cluster(file, "--model", model, *flags, env=QUICK_ENVIRONMENT) as cluster,
    ):
        cluster.complete("pin", PROMPT)
        old = stop_engine_under(cluster.agents()["default-0"]["pid"])
        # The request stays open, since only work that gets no token shows a hang.
        threads.submit(cluster.client.completions.create, model="pin", prompt=PROMPT, timeout=600)
        eventually(lambda: all(map(has_ended, old)), engine.STALL_SECONDS + 120)
        eventually(lambda: cluster.output.count("default-0 is up") == 2, 400)
        eventually(lambda: cluster.agents()["default-0"]["pinned"] == ["default/pin"])
        assert cluster.complete("pin", PROMPT).text == reference("a").text(PROMPT, 8)
        assert "vLLM has had work, and done none" in cluster.output


@pytest.fixture
def pool(model):
    vllm = {"engine": "vllm", "vllm": {"extraArgs": [QUICK_ARGUMENT]}}
    return {"model": str(model)} | vllm | SETTINGS | DEVICE_SIZE


@pytest.fixture
def pod(programs, pool):
    values = json.dumps({"pools": {"default": pool | {"gpus": 0}}})
    command = [programs["helm"], "template", CHART, "--values=-", "--kube-version=1.34"]
    bodies = yaml.safe_load_all(subprocess.check_output(command, input=values, text=True))
    (agents,) = (body for body in bodies if body and body["kind"] == "StatefulSet")
    return agents["spec"]["template"]["spec"]


@contextlib.contextmanager
def running(container, sidecar, port, folder):
    """Runs vLLM's container as the chart has it, and yields the id of the process above it."""
    (folder / "vllm").write_text(VLLM_COMMAND)
    (folder / "vllm").chmod(0o755)
    arguments = [each.replace("--port=8200", f"--port={port}") for each in container["args"]]
    # The model lies in this machine's /tmp, and not in the container's.
    command = [*sidecar.localised(container["command"]), arguments[0]]
    command += sidecar.localised(arguments[1:])
    environment = os.environ | {e["name"]: e["value"] for e in container["env"] if "value" in e}
    environment |= dict.fromkeys(["HOME", "TMPDIR", "HF_HOME"], str(sidecar.tmp))
    environment |= ONE_THREAD | QUICK_ENVIRONMENT | {"PATH": f"{folder}:{os.environ['PATH']}"}
    reaped = [sys.executable, "-I", reaper.__file__, *command]
    with subprocess.Popen(reaped, stdin=subprocess.PIPE, env=environment) as process:
        url = f"http://127.0.0.1:{port}"
        eventually(lambda: process.poll() is not None or sidecar.passes("startupProbe", url), 600)
        assert process.poll() is None
        yield process.pid


async def test_a_hung_sidecar_fails_its_probe_until_it_is_replaced(
    model, reference, pool, pod, tmp_path, monkeypatch
):
    copier, container = pod["initContainers"]
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    @contextlib.asynccontextmanager
    async def agent():
        own = {"vllm_url": url, "vllm_hang_file": str(sidecar.hang_file)}
        launch = Launch("one", {}, str(model), str(tmp_path / "state"), "token", threads=1, **own)
        async with open_engine(PoolSettings.model_validate(pool), launch) as opened:
            driver = Driver(opened)
            opened.start(driver.take, driver.crashes.append)
            yield driver

    with Sidecar(pod) as sidecar:
        program, *arguments = sidecar.localised(copier["command"])
        subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True)  # noqa: ASYNC221
        with running(container, sidecar, port, tmp_path) as pid, monkeypatch.context() as patch:
            with pytest.raises(EngineHung, match="has had work"):
                async with agent() as driver:
                    sidecar.make_quiet()
                    stop_engine_under(pid)
                    assert sidecar.passes("livenessProbe", url)
                    patch.setattr(engine, "STALL_SECONDS", 15)
                    driver.submit(PROMPT, 8)
                    await until(lambda: driver.crashes)
                    raise driver.crashes[0]
            assert not sidecar.passes("livenessProbe", url)

            # An agent that starts beside an idle, hung vLLM finds it too.
            sidecar.hang_file.unlink()
            patch.setattr(probe, "PROBE_SECONDS", 15)
            with pytest.raises(EngineHung, match="has not answered"):
                async with agent():
                    pass
            assert not sidecar.passes("livenessProbe", url)

        with running(container, sidecar, port, tmp_path):
            sidecar.make_quiet()
            assert sidecar.passes("livenessProbe", url)
            async with agent() as driver:
                assert (await driver.run(PROMPT, 8)).tokens == reference(None).greedy(PROMPT, 8)
