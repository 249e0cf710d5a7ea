"""Starts a vLLM of the agent's own, where no pod does."""

import asyncio
import importlib.util
import os
import re
import shutil
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.names import LOOPBACK, http_url
from lorakeet_core.settings import PoolSettings
from lorakeet_node_agent.launch import VLLM_LOG, Launch
from lorakeet_node_agent.vllm import guardian
from lorakeet_node_agent.vllm.arguments import ENVIRONMENT, server_arguments

# `vllm serve` runs the same server, but fails in builds that are published under another name.
SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"
_ERROR_LINE = re.compile(r"(?:\b\w*(?:Error|Exception)|\berror): .+|No module named .+")


@dataclass(frozen=True)
class Process:
    url: str
    log_file: Path
    _guardian: asyncio.subprocess.Process

    def require_alive(self) -> None:
        if (code := self._guardian.returncode) is not None:
            log = self.log_file.read_text(errors="replace")
            # The first is the cause. Each process above it then reports the one below.
            found = (m[0] for line in log.splitlines() if (m := _find_error(line)))
            cause = next(found, " ".join(log[-300:].split()))
            raise SetupError(f"vLLM exited with code {code}: {cause[:600]}")


@asynccontextmanager
async def run_vllm(pool: PoolSettings, launch: Launch) -> AsyncIterator[Process]:
    python, gpus = find_python(pool), _own_gpus(pool, launch)
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    folder = Path(pool.model).expanduser()  # noqa: ASYNC240
    model = str(folder.absolute()) if folder.is_dir() else pool.model
    threads = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(launch.threads)}
    devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
    environment = ({} if gpus else threads) | os.environ | ENVIRONMENT | devices
    if pool.kv.device.size:
        environment.pop("VLLM_CPU_KVCACHE_SPACE", None)  # It would win over the argument.
    # Not in the state folder, since a socket's path may have only about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="lorakeet-") as sockets:
        arguments = server_arguments(pool, port, Path(sockets), on_cpu=not gpus)
        with (log_file := Path(launch.state_dir, VLLM_LOG)).open("w") as log:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", guardian.__file__),
                *(python, "-P", "-m", SERVER_MODULE, f"--model={model}", *arguments),
                stdin=asyncio.subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        assert process.stdin
        try:
            yield Process(http_url(LOOPBACK, port), log_file, process)
        finally:
            process.stdin.close()
            await process.wait()


def find_python(pool: PoolSettings) -> str:
    if chosen := pool.vllm.python:
        if not (found := shutil.which(Path(chosen).expanduser())):
            raise SetupError(f"vllm.python: there is no program {quoted(chosen)}")
        return str(Path(found).absolute())
    if (spec := importlib.util.find_spec("vllm")) and spec.origin:  # Not just a folder so named.
        return sys.executable
    command = shutil.which("vllm")
    if command and (beside := shutil.which("python", path=Path(command).resolve().parent)):
        return beside
    raise SetupError(
        "vLLM is not installed: put `vllm` on PATH, set vllm.python to the interpreter that has "
        "it, or set vllm.url to one that runs"
    )


def _own_gpus(pool: PoolSettings, launch: Launch) -> list[str]:
    """vLLM takes nearly all of a GPU's memory, so none is shared."""
    if not (count := torch.cuda.device_count()):
        return []
    if launch.agents > count:
        raise SetupError(
            f"the agents need {launch.agents} GPUs, and there are {count}: "
            "lower --agents or vllm.tensorParallelSize"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(count)))
    # An only agent gets them all, for whatever parallelism its extra arguments ask.
    wanted = pool.vllm.tensor_parallel_size
    return names if launch.agents == wanted else names[launch.device_index :][:wanted]


def _find_error(line: str) -> re.Match[str] | None:
    return None if " WARNING " in line or " INFO " in line else _ERROR_LINE.search(line)
