"""One operator process: it stands by, leads while it holds the Lease, and serves its port."""

import asyncio
import logging
import socket
import time
from contextlib import aclosing
from dataclasses import replace

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)

from lorakeet_core.catalog.redis import RedisAccess, RedisCatalog
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import BadRequest, ProtocolError, RequestError, Unavailable
from lorakeet_core.protocol.auth import TOKEN_KEY, ClusterToken, as_token
from lorakeet_core.protocol.catalog import Problem
from lorakeet_core.protocol.codec import decode, encode
from lorakeet_core.protocol.common import OVERRIDES_PATH, PURGES_PATH
from lorakeet_core.protocol.desired_state import OverrideRequest, OverrideResponse
from lorakeet_core.protocol.purges import PurgeRequest
from lorakeet_core.transport.site import require_member, start_site
from lorakeet_core.transport.tls import Tls
from lorakeet_operator.kube.bootstrap import (
    ADMIN_TOKEN_KEY,
    CHECK_SECONDS,
    READ_TOKEN_KEY,
    REDIS_PASSWORD_KEY,
    GeneratedCertificate,
    GeneratedSecret,
    KeptSecret,
    TlsSecrets,
)
from lorakeet_operator.kube.client import Api, load_credentials
from lorakeet_operator.kube.election import Lease
from lorakeet_operator.kube.leader import Installation, Leader
from lorakeet_operator.metrics import PREFIX, ReconcilerMetrics
from lorakeet_operator.reconciler import RESYNC_SECONDS

# Liveness fails late, since a restart cannot mend the API server and its back-off delays recovery.
CUT_OFF_SECONDS = 300.0
STALLED_PERIODS = 3

log = logging.getLogger(__name__)


class KubeOperator:
    """The operator's process. If the token or Redis's password is None, it is generated."""

    def __init__(
        self,
        settings: Settings,
        installation: Installation,
        token: ClusterToken | str | None,
        redis: RedisAccess,
        tls: Tls | None = None,
        tls_secrets: TlsSecrets | None = None,
    ) -> None:
        """With `tls_secrets`, it is the operator that issues the certificate for `tls`."""
        self._settings = settings
        self._installation = installation
        self._generates_token = token is None
        self._token = as_token(token)
        self._tls = tls
        self._tls_secrets = tls_secrets
        self._redis = redis
        self._started = time.monotonic()
        self._lease: Lease | None = None
        self._leader: Leader | None = None

    async def run(self, probe_socket: socket.socket) -> None:
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/healthz", self._liveness)
        app.router.add_get("/readyz", self._readiness)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post(OVERRIDES_PATH, self._change_overrides)
        app.router.add_post(PURGES_PATH, self._purge)
        probes = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1
        )
        await probes.setup()
        await start_site(probes, probe_socket, self._tls)
        try:
            async with aclosing(Api(await load_credentials())) as api:
                names = self._installation
                lease = Lease(api, names.namespace, names.lease, names.identity)
                self._lease = lease
                secrets = await self._generate_credentials(api, lease)
                async with (
                    aclosing(AgentClient(self._token, self._tls)) as client,
                    aclosing(RedisCatalog(self._redis)) as store,
                    asyncio.TaskGroup() as tasks,
                ):
                    for secret in secrets:
                        tasks.create_task(secret.keep_filled())
                    if self._tls:
                        tasks.create_task(self._report_certificate(self._tls))
                    await self._campaign(lease, api, client, store, probe_socket.getsockname()[1])
        finally:
            await probes.cleanup()

    async def _generate_credentials(self, api: Api, lease: Lease) -> list[KeptSecret]:
        namespace = self._installation.namespace
        started = time.monotonic()
        kept: list[KeptSecret] = []
        if name := self._installation.secret:
            keys = [ADMIN_TOKEN_KEY, READ_TOKEN_KEY]
            keys += [TOKEN_KEY] if self._generates_token else []
            keys += [REDIS_PASSWORD_KEY] if self._redis.password is None else []
            secret = GeneratedSecret(api, namespace, name, keys, self._token)
            await secret.adopt(lease.has_holder, started)
            password = secret.values.get(REDIS_PASSWORD_KEY, self._redis.password)
            self._redis = replace(self._redis, password=password)
            kept.append(secret)
        if self._tls and self._tls_secrets:
            certificate = GeneratedCertificate(api, namespace, self._tls_secrets, self._tls)
            await certificate.adopt(lease.has_holder, started)
            kept.append(certificate)
        return kept

    async def _report_certificate(self, tls: Tls) -> None:
        """Show a refused certificate in the status. The other pods mount the same one."""
        while True:
            problems = [Problem("the pods' certificate", tls.problem)] if tls.problem else []
            if self._leader and self._leader.reconciler.inputs.certificate_problems != problems:
                self._leader.reconciler.inputs.certificate_problems = problems
                self._leader.reconciler.enqueue()
            await asyncio.sleep(CHECK_SECONDS)

    async def _campaign(
        self, lease: Lease, api: Api, client: AgentClient, store: RedisCatalog, port: int
    ) -> None:
        try:
            while True:
                log.info("standing by for the Lease")
                term = await lease.acquire()
                log.info("leading, in term %d", term)
                self._leader = Leader(
                    self._settings, self._installation, term, api, client, store, port
                )
                async with asyncio.TaskGroup() as tasks:
                    leading = tasks.create_task(self._leader.run())
                    log.warning("no longer leading: %s", await lease.hold())
                    leading.cancel()
                self._leader = None
        finally:
            await lease.release()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            require_member(request, self._token, self._tls, "the operator")
            return await handler(request)
        except (ProtocolError, RequestError) as error:
            refusal = error if isinstance(error, RequestError) else BadRequest(str(error))
            return web.Response(body=encode(refusal.failure), status=refusal.status)

    async def _change_overrides(self, request: web.Request) -> web.Response:
        change = decode(OverrideRequest, await request.read())
        if self._leader and self._leader.reconciler.inputs.has_synced:
            answer = await self._leader.reconciler.change_overrides(change)
        else:
            taking_over = Unavailable("another operator is taking over")
            answer = OverrideResponse(failure=taking_over.failure)
        return web.Response(body=encode(answer))

    async def _purge(self, request: web.Request) -> web.Response:
        order = decode(PurgeRequest, await request.read())
        if self._leader is None:
            raise Unavailable("another operator is taking over")
        return web.Response(body=encode(await self._leader.reconciler.purge(order)))

    async def _metrics(self, _: web.Request) -> web.Response:
        registry = CollectorRegistry()
        ProcessCollector(PREFIX, registry=registry)
        registry.register(ReconcilerMetrics(self._leader.reconciler if self._leader else None))
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=generate_latest(registry), headers=headers)

    async def _liveness(self, _: web.Request) -> web.Response:
        contact = self._lease.last_contact if self._lease else None
        if time.monotonic() - (contact or self._started) > CUT_OFF_SECONDS:
            return web.Response(text="it cannot reach the API server", status=503)
        period = max(self._installation.resync_seconds, RESYNC_SECONDS)
        if self._leader and self._leader.stalled_seconds > STALLED_PERIODS * period:
            return web.Response(text="it leads, but has stopped listing or planning", status=503)
        return web.Response(text="ok")

    async def _readiness(self, _: web.Request) -> web.Response:
        if self._lease is None or self._lease.last_contact is None:
            return web.Response(text="it has not reached the API server", status=503)
        if self._tls and self._tls.server is None:
            return web.Response(text=f"its certificate is refused: {self._tls.problem}", status=503)
        return web.Response(text="leading" if self._leader else "standing by")
