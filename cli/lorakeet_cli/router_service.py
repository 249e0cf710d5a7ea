"""`lorakeet router`."""

import asyncio
import gc
import logging
import os
from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path

import uvloop

from lorakeet_cli import service
from lorakeet_cli.host import listen
from lorakeet_cli.redis_access import redis_access
from lorakeet_cli.usage_file import usage_log
from lorakeet_core.agent_client import AgentClient
from lorakeet_core.redis_catalog import RedisCatalog, RouterFeed
from lorakeet_core.tracing import tracing
from lorakeet_router.admin.guard import Guard
from lorakeet_router.router import Router

log = logging.getLogger(__name__)


def collect_garbage_seldom() -> None:
    """Requests free what they make as they end, so frequent collections only find it in use."""
    gc.freeze()
    gc.set_threshold(50_000)


def run_router(
    name: str,
    hosts: Sequence[str],
    port: int,
    admin_port: int,
    drain_seconds: float,
    usage_path: Path,
) -> None:
    service.prepare_process()
    # One prompt at a time gains nothing from threads.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    token = service.required(service.TOKEN)
    redis = redis_access()
    store = RedisCatalog(redis)
    if (admin_token := service.admin_token()) is None:
        log.warning("%s is not set, so the admin port is open", service.ADMIN_TOKEN)
    client_sockets = [listen(port, "--port", host) for host in hosts]
    admin_sockets = [listen(admin_port, "--admin-port", host) for host in hosts]

    async def run() -> None:
        stop = service.stop_signal()
        async with (
            aclosing(store),
            aclosing(AgentClient(token)) as client,
            asyncio.TaskGroup() as tasks,
        ):
            catalogs = RouterFeed(store, name)
            router = Router(
                client,
                catalogs,
                name=name,
                redis=redis,
                guard=Guard(admin_token),
                usage=usage,
                tracer=tracer,
            )
            running = tasks.create_task(router.run(client_sockets, admin_sockets))
            log.info("listening on ports %d and %d", port, admin_port)
            await stop.wait()
            log.info("stopping: finishing the requests that are running")
            await router.drain(drain_seconds)
            running.cancel()

    collect_garbage_seldom()
    with usage_log(usage_path) as usage, tracing("lorakeet-router", name) as tracer:
        uvloop.run(run())
