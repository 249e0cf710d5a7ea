"""Gets an agent its vLLM: one that it starts, its pod's, or one that a user runs."""
# MERGED Starts a vLLM of the agent's own, where no pod does.
# MERGED What vLLM's server is started with. The chart's `_vllm.tpl` says the same.

import asyncio
import importlib.util
import json
import logging
import os
import re
import shutil
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.config.vllm_arguments import LORA_RANKS
from lorakeet_core.errors import SetupError, Unreachable, quoted
from lorakeet_core.names import LOOPBACK, http_url
from lorakeet_core.runtime.tasks import in_background
from lorakeet_node_agent.engines.vllm import reaper
from lorakeet_node_agent.engines.vllm.client import Refusal, VllmClient
from lorakeet_node_agent.engines.vllm.engine import VllmEngine
from lorakeet_node_agent.engines.vllm.probe import Handshake, model_identity
from lorakeet_node_agent.kv.options import DEFAULT_DEVICE_BYTES
from lorakeet_node_agent.launch import VLLM_LOG, Launch
from lorakeet_node_agent.model.config import read_model_shapes

ENVIRONMENT = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    # One that is left over from plain vLLM would lock the agent out.
    "VLLM_API_KEY": "",
    "VLLM_NO_USAGE_STATS": "1",
    # Its processes talk to each other over TCP too.
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

# `vllm serve` runs the same server, but fails in builds that are published under another name.
SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"
_ERROR_LINE = re.compile(r"(?:\b\w*(?:Error|Exception)|\berror): .+|No module named .+")

POLL_SECONDS = 0.25

log = logging.getLogger(__name__)


def server_arguments(pool: PoolSettings, port: int, sockets: Path, *, on_cpu: bool) -> list[str]:
    """All but the model."""
    events = {
        "enable_kv_cache_events": True,
        "endpoint": f"ipc://{sockets}/events",
        "replay_endpoint": f"ipc://{sockets}/replay",
    }
    arguments = [
        *pool.vllm.extra_args,
        f"--host={LOOPBACK}",
        f"--port={port}",
        f"--dtype={pool.dtype.replace('auto', 'float32') if on_cpu else pool.dtype}",
        f"--tensor-parallel-size={pool.vllm.tensor_parallel_size}",
        f"--max-model-len={pool.max_model_len or 'auto'}",
        # With seats for the requests that keep adapters in their slots.
        f"--max-num-seqs={pool.max_seqs + pool.slots}",
        "--enable-lora",
        f"--max-loras={pool.slots}",
        f"--max-cpu-loras={pool.slots}",
        f"--max-lora-rank={min(rank for rank in LORA_RANKS if rank >= pool.max_rank)}",
        "--enable-prefix-caching",
        "--enable-prompt-tokens-details",
        "--generation-config=vllm",
        "--disable-uvicorn-access-log",
        f"--structured-outputs-config={_json({'backend': 'guidance'})}",
        f"--kv-events-config={_json(events)}",
    ]
    if size := pool.kv.device.size or DEFAULT_DEVICE_BYTES * on_cpu:
        arguments.append(f"--kv-cache-memory-bytes={size}")
    if pool.kv.ram.enabled and pool.kv.ram.size:
        offloading = {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {
                "cpu_bytes_to_use": pool.kv.ram.size,
                # A reply is part of the next turn's prompt.
                "offload_prompt_only": False,
            },
        }
        arguments.append(f"--kv-transfer-config={_json(offloading)}")
    return arguments


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True)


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
    # Not in the state folder, since a socket's path may have only about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="lorakeet-") as sockets:
        arguments = server_arguments(pool, port, Path(sockets), on_cpu=not gpus)
        with (log_file := Path(launch.state_dir, VLLM_LOG)).open("w") as log:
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


@asynccontextmanager
async def open_vllm(pool: PoolSettings, launch: Launch) -> AsyncIterator[VllmEngine]:
    model_dir = Path(launch.model_dir)
    state_dir = Path(launch.state_dir)
    state_dir.mkdir(parents=True, exist_ok=True)  # noqa: ASYNC240
    shapes = read_model_shapes(model_dir)
    identity = in_background(model_identity, model_dir, pool)
    async with AsyncExitStack() as stack:
        if url := launch.vllm_url or pool.vllm.url:
            client = await stack.enter_async_context(aclosing(VllmClient(url)))
            if launch.vllm_url:
                log.info("waiting for vLLM at %s", url)
                await _until_healthy(client, lambda: None)
        else:
            process = await stack.enter_async_context(run_vllm(pool, launch))
            client = await stack.enter_async_context(aclosing(VllmClient(process.url)))
            await _until_healthy(client, process.require_alive)
        folder = state_dir / "vllm"
        server = await Handshake(client, pool, model_dir, shapes, folder).run()
        stack.callback(server.events.close)
        engine = VllmEngine(
            client, server, pool, shapes, await asyncio.wrap_future(identity), folder
        )
        stack.callback(engine.stop)
        await engine.calibrate()
        yield engine


async def _until_healthy(client: VllmClient, require_alive: Callable[[], None]) -> None:
    while True:
        with suppress(Refusal, Unreachable):
            await client.text("/health")
            return
        require_alive()
        await asyncio.sleep(POLL_SECONDS)
