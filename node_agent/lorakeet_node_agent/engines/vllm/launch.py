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
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import EngineHung, SetupError, Unreachable, quoted
from lorakeet_core.names import LOOPBACK, http_url
from lorakeet_core.runtime.tasks import run_in_daemon_thread
from lorakeet_node_agent.engines.vllm import reaper
from lorakeet_node_agent.engines.vllm.arguments import ENVIRONMENT, server_arguments
from lorakeet_node_agent.engines.vllm.client import VllmClient, VllmError, hang_deadline
from lorakeet_node_agent.engines.vllm.connector_folder import install_connector
from lorakeet_node_agent.engines.vllm.devices import ANSWER, QUESTION, Devices
from lorakeet_node_agent.engines.vllm.engine import VllmEngine
from lorakeet_node_agent.engines.vllm.probe import PROBE_SECONDS, Handshake, model_identity
from lorakeet_node_agent.engines.vllm.sizes import sizing_environment
from lorakeet_node_agent.engines.vllm.tiers.trial import open_tiers
from lorakeet_node_agent.kv.options import TierOptions
from lorakeet_node_agent.launch import VLLM_LOG, Launch
from lorakeet_node_agent.model.config import read_model_shapes

# `vllm serve` runs the same server, but fails in builds that are published under another name.
SERVER_MODULE = "vllm.entrypoints.launchers.api_server.entry"
# pydantic counts a config's errors on one line, and gives their causes on the next.
_ERROR_LINE = re.compile(
    r"(?:\b\w*(?:Error|Exception)|\berror): (?!\d+ validation error).+"
    r"|No module named .+|(?<=  Value error, ).+(?= \[type=)"
)
POLL_SECONDS = 0.25

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_vllm(
    pool: PoolSettings, launch: Launch, tier_options: TierOptions
) -> AsyncIterator[VllmEngine]:
    model_dir = Path(launch.model_dir)
    state_dir = Path(launch.state_dir)
    state_dir.mkdir(parents=True, exist_ok=True)  # noqa: ASYNC240
    shapes = read_model_shapes(model_dir)
    hashing = run_in_daemon_thread(model_identity, model_dir, pool)
    async with AsyncExitStack() as stack:
        hang_file = Path(launch.vllm_hang_file) if launch.vllm_hang_file else None
        if hang_file:
            stack.enter_context(_marking_a_hang(hang_file))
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
        opening = open_tiers(client, server, shapes.vocab_size, identity, tier_options)
        tiers = await stack.enter_async_context(opening)
        engine = VllmEngine(client, server, pool, shapes, identity, folder, tiers)
        stack.callback(engine.stop)
        async with hang_deadline(PROBE_SECONDS):
            await engine.calibrate()
        if hang_file:
            hang_file.unlink(missing_ok=True)  # vLLM works after all, so it was only slow.
        yield engine


@contextmanager
def _marking_a_hang(hang_file: Path) -> Iterator[None]:
    """Leave a file that fails a sidecar's liveness probe, since the agent cannot restart it."""
    try:
        yield
    except EngineHung:
        # An earlier mark keeps its time, from which the probe counts.
        with suppress(FileExistsError):
            hang_file.touch(exist_ok=False)
        raise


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
    log_file = Path(launch.state_dir, VLLM_LOG)
    environment = os.environ | ENVIRONMENT | sizing_environment(pool)
    if pool.kv.device.size:
        environment.pop("VLLM_CPU_KVCACHE_SPACE", None)  # It would win over the argument.
    devices = await _find_devices(python, environment, log_file)
    devices.check(pool)
    layout = read_model_shapes(Path(launch.model_dir)).layout
    if devices.is_cpu and pool.dtype == "auto" and layout.has_linear_attention:
        pool = pool.model_copy(update={"dtype": "bfloat16"})  # Its CPU kernel takes nothing else.
    environment |= devices.environment(pool, launch)
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    folder = Path(pool.model).expanduser()  # noqa: ASYNC240
    model = str(folder.absolute()) if folder.is_dir() else pool.model
    # Sockets are kept out of the state folder, since their paths may have only about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="lorakeet-") as shared:
        sockets = install_connector(Path(shared))
        paths = [shared, environment.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        arguments = server_arguments(pool, port, sockets, on_cpu=devices.is_cpu)
        command = [python, "-P", "-m", SERVER_MODULE, f"--model={model}", *arguments]
        async with (
            _running(command, environment, log_file) as process,
            aclosing(VllmClient(http_url(LOOPBACK, port))) as client,
        ):
            if not await _until_healthy(client, lambda: process.returncode is not None):
                raise _failure_to_start(process, log_file)
            yield client


async def _find_devices(python: str, environment: dict[str, str], log_file: Path) -> Devices:
    async with _running([python, "-P", "-c", QUESTION], environment, log_file) as process:
        await process.wait()
    if not (answer := ANSWER.search(log_file.read_text(errors="replace"))):  # noqa: ASYNC240
        raise _failure_to_start(process, log_file)
    return Devices(answer[1], int(answer[2]))


@asynccontextmanager
async def _running(
    command: list[str], environment: dict[str, str], log_file: Path
) -> AsyncIterator[Process]:
    """Run a command under the reaper, so that it never outlives the agent."""
    with log_file.open("w") as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", reaper.__file__, *command),
            stdin=asyncio.subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
    assert process.stdin
    try:
        yield process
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


def _failure_to_start(process: Process, log_file: Path) -> SetupError:
    return SetupError(f"vLLM exited with code {process.returncode}: {_cause_of_exit(log_file)}")


def _cause_of_exit(log_file: Path) -> str:
    """Return the log's first error, since each process above it then reports the one below."""
    text = log_file.read_text(errors="replace")
    for line in text.splitlines():
        if " WARNING " not in line and " INFO " not in line and (error := _ERROR_LINE.search(line)):
            return error[0][:600]
    return " ".join(text[-300:].split())
