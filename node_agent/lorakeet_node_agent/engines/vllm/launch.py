"""Gets an agent its vLLM: one that it starts, its pod's, or one that a user runs."""

import asyncio
import importlib.util
import logging
import os
import re
import shutil
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path

import torch

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import SetupError, Unreachable, quoted
from lorakeet_core.names import LOOPBACK, http_url
from lorakeet_core.runtime.tasks import run_in_daemon_thread
from lorakeet_node_agent.engines.vllm import reaper
from lorakeet_node_agent.engines.vllm.arguments import ENVIRONMENT, server_arguments
from lorakeet_node_agent.engines.vllm.client import VllmClient, VllmError
from lorakeet_node_agent.engines.vllm.engine import VllmEngine
from lorakeet_node_agent.engines.vllm.probe import Handshake, model_identity
from lorakeet_node_agent.launch import VLLM_LOG, Launch
from lorakeet_node_agent.model.config import read_model_shapes

# `vllm serve` runs the same server, but fails in builds that are published under another name.
SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"
_ERROR_LINE = re.compile(r"(?:\b\w*(?:Error|Exception)|\berror): .+|No module named .+")
POLL_SECONDS = 0.25

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_vllm(pool: PoolSettings, launch: Launch) -> AsyncIterator[VllmEngine]:
    model_dir = Path(launch.model_dir)
    state_dir = Path(launch.state_dir)
    state_dir.mkdir(parents=True, exist_ok=True)  # noqa: ASYNC240
    shapes = read_model_shapes(model_dir)
    hashing = run_in_daemon_thread(model_identity, model_dir, pool)
    async with AsyncExitStack() as stack:
        if url := launch.vllm_url or pool.vllm.url:
            client = await stack.enter_async_context(aclosing(VllmClient(url)))
            if launch.vllm_url:
                log.info("waiting for vLLM at %s", url)
                await _until_healthy(client, has_exited=lambda: False)
        else:
            client = await stack.enter_async_context(run_vllm(pool, launch))
        folder = state_dir / "vllm"
        server = await Handshake(client, pool, model_dir, shapes, folder).run()
        stack.callback(server.events.close)
        identity = await asyncio.wrap_future(hashing)
        engine = VllmEngine(client, server, pool, shapes, identity, folder)
        stack.callback(engine.stop)
        await engine.calibrate()
        yield engine


async def _until_healthy(client: VllmClient, has_exited: Callable[[], bool]) -> bool:
    while not has_exited():
        with suppress(VllmError, Unreachable):
            await client.text("/health")
            return True
        await asyncio.sleep(POLL_SECONDS)
    return False


@asynccontextmanager
async def run_vllm(pool: PoolSettings, launch: Launch) -> AsyncIterator[VllmClient]:
    """Start a vLLM of the agent's own, where no pod does, and yield its client once it serves."""
    python = find_python(pool)
    gpus = _own_gpus(pool, launch)
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    folder = Path(pool.model).expanduser()  # noqa: ASYNC240
    model = str(folder.absolute()) if folder.is_dir() else pool.model
    threads = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(launch.threads)}
    devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
    environment = ({} if gpus else threads) | os.environ | ENVIRONMENT | devices
    if pool.kv.device.size:
        environment.pop("VLLM_CPU_KVCACHE_SPACE", None)  # It would win over the argument.
    # Sockets are kept out of the state folder, since their paths may have only about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="lorakeet-") as sockets:
        arguments = server_arguments(pool, port, Path(sockets), on_cpu=not gpus)
        log_file = Path(launch.state_dir, VLLM_LOG)
        with log_file.open("w") as log:  # noqa: ASYNC230
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", reaper.__file__),
                *(python, "-P", "-m", SERVER_MODULE, f"--model={model}", *arguments),
                stdin=asyncio.subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        assert process.stdin
        try:
            async with aclosing(VllmClient(http_url(LOOPBACK, port))) as client:
                if not await _until_healthy(client, lambda: process.returncode is not None):
                    cause = _cause_of_exit(log_file)
                    raise SetupError(f"vLLM exited with code {process.returncode}: {cause}")
                yield client
        finally:
            process.stdin.close()
            await process.wait()


def find_python(pool: PoolSettings) -> str:
    if chosen := pool.vllm.python:
        if not (found := shutil.which(Path(chosen).expanduser())):
            raise SetupError(f"vllm.python: there is no program {quoted(chosen)}")
        return str(Path(found).absolute())
    if (spec := importlib.util.find_spec("vllm")) and spec.origin:  # A bare folder has no origin.
        return sys.executable
    command = shutil.which("vllm")
    if command and (beside := shutil.which("python", path=Path(command).resolve().parent)):
        return beside
    raise SetupError(
        "vLLM is not installed: put `vllm` on PATH, set vllm.python to the interpreter that has "
        "it, or set vllm.url to one that runs"
    )


def _own_gpus(pool: PoolSettings, launch: Launch) -> list[str]:
    """Return this agent's GPUs. None is shared, since vLLM takes nearly all of a GPU's memory."""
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


def _cause_of_exit(log_file: Path) -> str:
    """Return the log's first error, since each process above it then reports the one below."""
    text = log_file.read_text(errors="replace")
    for line in text.splitlines():
        if " WARNING " not in line and " INFO " not in line and (error := _ERROR_LINE.search(line)):
            return error[0][:600]
    return " ".join(text[-300:].split())
