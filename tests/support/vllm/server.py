"""Starts real vLLM as a user would. `make test-vllm` names its interpreter."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from lorakeet_core.config.settings import PoolSettings
from lorakeet_node_agent.engines.vllm import reaper
from lorakeet_node_agent.engines.vllm.arguments import ENVIRONMENT, server_arguments
from lorakeet_node_agent.engines.vllm.connector_folder import install_connector
from lorakeet_node_agent.engines.vllm.launch import SERVER_MODULE
from lorakeet_node_agent.engines.vllm.sizes import sizing_environment
from support.cluster import eventually
from support.ports import free_port

PYTHON = os.environ.get("LORAKEET_TEST_VLLM")
# It starts sooner with nothing to compile.
QUICK_ARGUMENT = "--enforce-eager"
QUICK_ENVIRONMENT = {"TORCHDYNAMO_DISABLE": "1"}
ONE_THREAD = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def real_vllm(model, settings, *more, without=(), port=None, env=ONE_THREAD | QUICK_ENVIRONMENT):
    """Yields its URL. `without` has the starts of the arguments and variables to leave out."""
    pool = PoolSettings.model_validate({"model": str(model), "engine": "vllm"} | settings)
    port = port or free_port()
    with tempfile.TemporaryDirectory() as shared:
        usual = server_arguments(pool, port, install_connector(Path(shared)), on_cpu=True)
        arguments = [each for each in usual if not each.startswith(without)]
        variables = {name: v for name, v in ENVIRONMENT.items() if not name.startswith(without)}
        variables |= sizing_environment(pool) | {"PYTHONPATH": shared} | env
        with _served(model, port, [*arguments, *more], variables) as url:
            yield url


def plain_vllm(model, *arguments):
    """Like `real_vllm`, but with nothing of Lorakeet's."""
    port = free_port()
    usual = ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", QUICK_ARGUMENT]
    usual.append(f"--kv-cache-memory-bytes={2**26}")
    # The rest of the environment keeps vLLM on loopback, and turns its telemetry off.
    variables = {name: value for name, value in ENVIRONMENT.items() if "LORA" not in name}
    return _served(model, port, [*usual, *arguments], variables | ONE_THREAD | QUICK_ENVIRONMENT)


@contextlib.contextmanager
def _served(model, port, arguments, variables):
    command = [PYTHON, "-m", SERVER_MODULE, f"--model={model}", *arguments]
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(
            [sys.executable, "-I", reaper.__file__, *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | variables,
        ) as process,
    ):
        url = f"http://127.0.0.1:{port}"
        eventually(lambda: process.poll() is not None or _is_healthy(url), 600)
        log.seek(0)
        assert process.poll() is None, log.read()[-5000:]
        yield url


def _is_healthy(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
