"""Wires the router's parts together, and serves them on the client port and the admin port."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from prometheus_client.registry import Collector

from lorakeet_core.catalog.store import CatalogFeed
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.protocol.desired_state import OverrideRequest, OverrideResponse
from lorakeet_core.protocol.purges import PurgeReport, PurgeRequest
from lorakeet_core.runtime.gc import collect_garbage
from lorakeet_core.transport.listener import PortTls
from lorakeet_router.admin.app import admin_app, prepare_pages
from lorakeet_router.admin.auth import AdminAuth
from lorakeet_router.admin.purges import PurgeOperator, PurgeRoutes
from lorakeet_router.admin.settings import Operator
from lorakeet_router.api.app import client_app
from lorakeet_router.api.handler import GenerationHandler
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.http.server import HttpServer
from lorakeet_router.inference.dispatcher import Dispatcher
from lorakeet_router.inference.models import Models
from lorakeet_router.inference.purging import apply_purges
from lorakeet_router.telemetry.logs import UsageLog
from lorakeet_router.telemetry.observer import RequestObserver
from lorakeet_router.tenants.limits import Limiter
from lorakeet_router.text.prompt_cache import PromptCache

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

    from lorakeet_core.catalog.redis import RedisAccess

# A Service goes on sending connections to a stopping pod until every node has heard.
ENDPOINT_REMOVAL_SECONDS = 5.0


class Router:
    """One router. To follow a chat from its socket to an agent, start at `api/app.py`."""

    def __init__(
        self,
        client: AgentClient,
        catalogs: CatalogFeed,
        *,
        name: str = "local",
        redis: "RedisAccess | None" = None,
        guard: AdminAuth | None = None,
        usage: UsageLog | None = None,
        tracer: "Tracer | None" = None,
        operator: Operator | None = None,
        purge_operator: PurgeOperator | None = None,
        collectors: Sequence[Collector] = (),
    ) -> None:
        """Give `redis` to one of several routers, and the last three for an in-process operator."""
        self.fleet = Fleet(client, catalogs)
        self.models = Models(self.fleet, client)
        self.limiter = Limiter()
        self._client = client
        self._is_stopping = False
        self._shared_limits = None
        if redis:
            from lorakeet_router.tenants.shared_limits import SharedLimits

            self._shared_limits = SharedLimits(redis, self.fleet.router_id, self.limiter)
        observer = RequestObserver(name, self.fleet, self.models.cache, self.limiter, usage, tracer)
        trace = observer.spans.begin_call if observer.spans else None
        dispatcher = Dispatcher(self.fleet, client, trace)
        prompts = PromptCache()
        self.fleet.on_catalog = lambda catalog: apply_purges(prompts, self.models.cache, catalog)
        for collector in collectors:
            observer.registry.register(collector)
        export = observer.export_counter
        export("failovers", "Tries on a further agent.", lambda: dispatcher.failovers)
        export("reused_prompt_tokens", "Those not tokenised again.", lambda: prompts.reused_tokens)
        if usage:
            export("usage_lines_dropped", "For want of room.", lambda: usage.dropped)
        self._handler = GenerationHandler(
            self.fleet, self.models, prompts, dispatcher, self.limiter, observer
        )
        operator = operator or self._ask_operator
        purges = PurgeRoutes(name, purge_operator or self._ask_to_purge, lambda: prompts.purges)
        not_ready = self.not_ready_because
        self._client_server = HttpServer(client_app(self.fleet, self._handler, not_ready))
        self._admin_server = HttpServer(
            admin_app(
                self.fleet,
                observer,
                self._handler,
                operator,
                not_ready,
                guard or AdminAuth(),
                purges,
                client.tls,
            )
        )

    async def run(
        self,
        client_sockets: Sequence[socket.socket],
        admin_sockets: Sequence[socket.socket],
        client_tls: PortTls | None = None,
        admin_tls: PortTls | None = None,
    ) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.fleet.run())
            tasks.create_task(self.models.run())
            tasks.create_task(self._handler.run())
            tasks.create_task(prepare_pages())
            tasks.create_task(collect_garbage())
            if self._shared_limits:
                tasks.create_task(self._shared_limits.run(self._has_limits))
            tasks.create_task(self._client_server.serve(client_sockets, client_tls))
            tasks.create_task(self._admin_server.serve(admin_sockets, admin_tls))

    async def drain(self, seconds: float) -> None:
        """Wait up to `seconds` for clients to go elsewhere and for their requests to finish."""
        self._is_stopping = True
        self._client_server.keeps_connections = False
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.sleep(ENDPOINT_REMOVAL_SECONDS)
                await self._client_server.close()

    def not_ready_because(self) -> str | None:
        if self._is_stopping:
            return "this router is stopping"
        if not self._shared_limits:  # A lone router's readiness is that of the whole system.
            return self.fleet.not_ready_because() or self.models.not_ready_because()
        # One lost agent or slow adapter must not take every router out of its Service.
        return None if self.fleet.catalog else "this router has no catalog yet"

    async def _ask_operator(self, change: OverrideRequest) -> OverrideResponse:
        return await self._client.change_overrides(self.fleet.directory.catalog.operator, change)

    async def _ask_to_purge(self, request: PurgeRequest) -> PurgeReport:
        return await self._client.purge(self.fleet.directory.catalog.operator, request)

    def _has_limits(self) -> bool:
        limits = self.fleet.catalog.access.limits.values() if self.fleet.catalog else ()
        return any(t.requests_per_minute or t.tokens_per_minute or t.max_requests for t in limits)
