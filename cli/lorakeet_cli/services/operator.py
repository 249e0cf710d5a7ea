"""`lorakeet operator`: runs the Kubernetes operator until a signal stops it."""

import asyncio

import uvloop

from lorakeet_cli.host import listen
from lorakeet_cli.services import environment
from lorakeet_cli.services.redis import redis_access
from lorakeet_core.config.settings import Settings
from lorakeet_operator.kube.leader import Installation
from lorakeet_operator.kube.main import KubeOperator


def run_operator(settings: Settings, installation: Installation, host: str, port: int) -> None:
    environment.prepare_process()
    is_generated = installation.secret and environment.optional(environment.TOKEN) is None
    token = None if is_generated else environment.required(environment.TOKEN)
    redis = redis_access()
    probes = listen(port, "--port", host)

    async def run() -> None:
        stop = environment.stop_signal()
        async with asyncio.TaskGroup() as tasks:
            operator = KubeOperator(settings, installation, token, redis)
            running = tasks.create_task(operator.run(probes))
            await stop.wait()
            running.cancel()

    uvloop.run(run())
