"""`lorakeet up`: the operator and the router in this process, and agents as its children."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import uuid
from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

import lorakeet_examples
from lorakeet_cli.console import say
from lorakeet_cli.host import (
    allow_many_connections,
    listen,
    require_engine,
    share_cores,
    state_folder,
    usable_cores,
)
from lorakeet_cli.models import find_model
from lorakeet_cli.services.environment import admin_token, read_token, stop_signal
from lorakeet_cli.services.router import usage_log
from lorakeet_cli.up.status_printer import print_banner_when_ready, print_status_changes
from lorakeet_cli.up.supervisor import Supervisor
from lorakeet_core.catalog.store import LocalCatalogStore
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.settings import PoolSettings, Settings
from lorakeet_core.errors import SetupError
from lorakeet_core.names import LOOPBACK, http_url
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.runtime.tasks import run_in_daemon_thread
from lorakeet_core.telemetry.logs import log_to_terminal
from lorakeet_core.telemetry.tracing import tracing
from lorakeet_node_agent.launch import VLLM_LOG, Launch
from lorakeet_operator.local.operator import LocalOperator
from lorakeet_operator.metrics import ReconcilerMetrics
from lorakeet_router.admin.auth import AdminAuth
from lorakeet_router.router import Router
from lorakeet_router.telemetry.logs import UsageLog

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


def run_up(
    settings: Settings,
    paths: Sequence[Path],
    agents: int | None,
    port: int,
    admin_port: int,
    state_dir: Path | None,
    usage_path: Path | None,
) -> None:
    require_engine()
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110 (Path's form raises on a name that is too long)
            raise SetupError(f"there is no file or folder {path}")
    allow_many_connections()
    log_to_terminal("up")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # One prompt at a time gains nothing from threads, and the cores belong to the agents.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not paths:
        say("No PATH given: serving the example adapters, which fit SmolLM2-135M-Instruct")
        paths = [Path(lorakeet_examples.__file__).parent]
    with (
        listen(port, "--port") as client_socket,
        listen(admin_port, "--admin-port") as admin_socket,
        state_folder(state_dir) as state,
        usage_log(usage_path) as usage,
        tracing("lorakeet-router", "local") as tracer,
    ):
        new_id = _new_installation_id(paths, state_dir)
        uvloop.run(
            _run(settings, paths, agents, client_socket, admin_socket, state, new_id, usage, tracer)
        )


def _new_installation_id(paths: Sequence[Path], state_dir: Path | None) -> str:
    """Make an id. With no state folder to keep it in, it follows from the machine and paths."""
    if state_dir:
        return str(uuid.uuid4())
    place = socket.gethostname(), sorted(os.path.realpath(path) for path in paths)
    return str(uuid.uuid5(uuid.NAMESPACE_URL, ascii(place)))


async def _run(
    settings: Settings,
    paths: Sequence[Path],
    agents: int | None,
    client_socket: socket.socket,
    admin_socket: socket.socket,
    state: Path,
    new_installation: str,
    usage: UsageLog | None,
    tracer: "Tracer | None",
) -> None:
    stop = stop_signal()
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a hangup is ignored.
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, stop.set)
    token = secrets.token_urlsafe(32)
    catalogs = LocalCatalogStore()
    client_url = http_url(LOOPBACK, client_socket.getsockname()[1])
    # The admin port is open to read until a token or an API key is given. A change needs a token.
    given = admin_token()
    guard = AdminAuth(given or secrets.token_urlsafe(24), given is None, read_token())
    async with aclosing(AgentClient(token)) as client, asyncio.TaskGroup() as group:
        operator = LocalOperator(settings, paths, state, new_installation, client, catalogs)
        for root in operator.folder.plain.roots:
            say(f"{root} has no Adapter YAML, so every adapter in it is served")
        reconciler = operator.reconciler
        router = Router(
            client,
            catalogs,
            guard=guard,
            usage=usage,
            tracer=tracer,
            operator=reconciler.change_overrides,
            purge_operator=reconciler.purge,
            collectors=[ReconcilerMetrics(reconciler)],
        )

        async def run_agents() -> None:
            launches = await _launches(settings, agents, state, token)
            failures = reconciler.inputs.start_failures
            await Supervisor(launches, reconciler.set_agents, reconciler.is_up, failures).run()

        parts = [
            router.run([client_socket], [admin_socket]),
            operator.run(),
            run_agents(),
            print_status_changes(catalogs),
            print_banner_when_ready(router, client_url, admin_socket.getsockname()[1], guard),
        ]
        tasks = [group.create_task(part) for part in parts]
        await stop.wait()
        for task in tasks:
            task.cancel()


async def _launches(
    settings: Settings, agents: int | None, state: Path, token: str
) -> dict[AgentAddress, Launch]:
    pools = settings.pools
    urls = [pool.vllm.url.rstrip("/") for pool in pools.values() if pool.vllm.url]
    if len(set(urls)) < len(urls):
        raise SetupError("two pools have the same vllm.url, and a vLLM serves one agent")
    counts = {name: _agents_in(name, pool, agents) for name, pool in pools.items()}
    threads = share_cores(usable_cores(), sum(counts.values()))
    folders = {name: await _find_model(pool) for name, pool in pools.items()}
    gpus = {
        name: 0 if pool.vllm.url else pool.vllm.tensor_parallel_size for name, pool in pools.items()
    }
    launches: dict[AgentAddress, Launch] = {}
    for pool_name, pool in pools.items():
        count = counts[pool_name]
        say(f"Loading {pool.model} on {count} {'agents' if count > 1 else 'agent'}")
        for index in range(count):
            name = f"{pool_name}-{index}"
            launches[AgentAddress(name, pool_name)] = Launch(
                name,
                pool.model_dump(by_alias=True),
                str(folders[pool_name]),
                str(state / "agents" / name),
                token,
                threads=threads[len(launches)],
                device_index=sum(gpus[earlier.pool] for earlier in launches),
                agents=sum(gpus[each] * counts[each] for each in pools),
                pool=pool_name,
            )
            if pool.engine == "vllm" and not pool.vllm.url:
                say(f"Starting vLLM, which logs to {state / 'agents' / name / VLLM_LOG}")
    return launches


def _agents_in(name: str, pool: PoolSettings, asked: int | None) -> int:
    if pool.vllm.url and asked not in (None, 1):
        raise SetupError(
            f"pool {name} has one vllm.url, and a vLLM serves one agent: drop --agents"
        )
    return asked or (1 if pool.engine == "vllm" else 2)


async def _find_model(pool: PoolSettings) -> Path:
    """Find the model on a daemon thread, so that Ctrl-C need not wait for a download."""
    return await asyncio.wrap_future(run_in_daemon_thread(find_model, pool.model, pool.engine))
