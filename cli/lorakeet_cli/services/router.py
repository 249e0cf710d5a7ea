"""`lorakeet router`: runs a router on the catalog in Redis, and drains it at a signal."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, aclosing, closing, contextmanager
from pathlib import Path

import uvloop

from lorakeet_cli.host import listen
from lorakeet_cli.services import environment
from lorakeet_cli.services.credentials import ADMIN_TLS_DIR, CLIENT_TLS_DIR, Mounts
from lorakeet_cli.services.redis import redis_access
from lorakeet_core.catalog.redis import RedisCatalog
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import SetupError
from lorakeet_core.telemetry.tracing import tracing
from lorakeet_router.admin.auth import AdminAuth
from lorakeet_router.http.ports import port_tls
from lorakeet_router.router import Router
from lorakeet_router.telemetry.logs import UsageLog

log = logging.getLogger(__name__)


@contextmanager
def usage_log(path: Path | None) -> Iterator[UsageLog | None]:
    if path is None:
        yield None
        return
    with ExitStack() as stack:
        try:
            file = sys.stdout.buffer if path == Path("-") else stack.enter_context(path.open("ab"))
        except OSError as error:
            raise SetupError(f"--usage-log {path} cannot be written: {error.strerror}") from None
        yield stack.enter_context(closing(UsageLog(file.fileno())))


def run_router(
    name: str,
    hosts: Sequence[str],
    port: int,
    admin_port: int,
    drain_seconds: float,
    usage_path: Path,
) -> None:
    environment.prepare_process()
    # One prompt at a time gains nothing from threads.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    mounts = Mounts()
    token = mounts.token()
    tls = mounts.cluster_tls()
    client_tls = port_tls(mounts.port_tls(CLIENT_TLS_DIR))
    admin_tls = port_tls(mounts.port_tls(ADMIN_TLS_DIR), tls)
    redis = redis_access(tls)
    catalogs = RedisCatalog(redis, name)
    if (admin_token := environment.admin_token()) is None:
        log.warning("%s is not set, so the admin port is open", environment.ADMIN_TOKEN)
    guard = AdminAuth(admin_token, read_token=environment.read_token())
    mounts.wait()
    client_sockets = [listen(port, "--port", host) for host in hosts]
    admin_sockets = [listen(admin_port, "--admin-port", host) for host in hosts]

    async def run() -> None:
        stop = environment.stop_signal()
        async with (
            aclosing(catalogs),
            aclosing(AgentClient(token, tls)) as client,
            asyncio.TaskGroup() as tasks,
        ):
            router = Router(
                client, catalogs, name=name, redis=redis, guard=guard, usage=usage, tracer=tracer
            )
            running = tasks.create_task(
                router.run(client_sockets, admin_sockets, client_tls, admin_tls)
            )
            log.info("listening on ports %d and %d", port, admin_port)
            await stop.wait()
            log.info("stopping: finishing the requests that are running")
            await router.drain(drain_seconds)
            running.cancel()

    gc.freeze()
    with usage_log(usage_path) as usage, tracing("lorakeet-router", name) as tracer:
        uvloop.run(run())
