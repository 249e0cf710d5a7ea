"""`lorakeet operator`: runs the Kubernetes operator until a signal stops it."""

import asyncio
import os

import uvloop

from lorakeet_cli.host import listen
from lorakeet_cli.services import environment
from lorakeet_cli.services.credentials import TLS_NAME, TOKEN_DIR, Mounts
from lorakeet_cli.services.redis import redis_access
from lorakeet_core.config.settings import Settings
from lorakeet_core.transport.tls import Tls
from lorakeet_operator.kube.bootstrap import TlsSecrets
from lorakeet_operator.kube.leader import Installation
from lorakeet_operator.kube.main import KubeOperator

TLS_SECRET = "LORAKEET_TLS_SECRET"
CA_SECRET = "LORAKEET_CA_SECRET"


def run_operator(settings: Settings, installation: Installation, host: str, port: int) -> None:
    environment.prepare_process()
    mounts = Mounts()
    is_generated = installation.secret and not os.environ.keys() & {environment.TOKEN, TOKEN_DIR}
    token = None if is_generated else mounts.token()
    mounts.wait()
    # It does not wait for a certificate, since only a running operator can report a bad one.
    if TLS_SECRET in os.environ:
        secrets = TlsSecrets(environment.required(TLS_SECRET), environment.required(CA_SECRET))
        tls: Tls | None = Tls(f"the Secret {secrets.certificate}", environment.required(TLS_NAME))
    else:
        secrets = None
        tls = mounts.cluster_tls()
    redis = redis_access(tls)
    probes = listen(port, "--port", host)

    async def run() -> None:
        stop = environment.stop_signal()
        async with asyncio.TaskGroup() as tasks:
            operator = KubeOperator(settings, installation, token, redis, tls, secrets)
            running = tasks.create_task(operator.run(probes))
            await stop.wait()
            running.cancel()

    uvloop.run(run())
