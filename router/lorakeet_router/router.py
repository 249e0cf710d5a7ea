"""One router: its parts joined together, served on two ports."""

import asyncio
import gc
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from prometheus_client.registry import Collector

from lorakeet_core.catalog.store import CatalogFeed
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.protocol.desired_state import OverrideRequest, OverrideResponse
from lorakeet_router.admin.app import admin_app
from lorakeet_router.admin.auth import Guard
from lorakeet_router.admin.settings import Operator
from lorakeet_router.api.app import client_app
from lorakeet_router.api.openai.handler import Generation
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.http.server import Port
from lorakeet_router.inference.dispatcher import Dispatcher
from lorakeet_router.inference.models import Models
from lorakeet_router.telemetry.logs import RequestLogs, UsageLog
from lorakeet_router.telemetry.request_history import RequestHistory
from lorakeet_router.telemetry.request_metrics import Metrics
from lorakeet_router.tenants.limits import Limiter
from lorakeet_router.text.prompt_cache import PromptCache

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

    from lorakeet_core.catalog.redis import RedisAccess

# A Service goes on sending connections to a stopping pod until every node has heard.
UNLISTING_SECONDS = 5.0
COLLECTION_SECONDS = 60.0


class Router:
    def __init__(
        self,
        client: AgentClient,
        catalogs: CatalogFeed,
        *,
        name: str = "local",
        redis: "RedisAccess | None" = None,
        guard: Guard | None = None,
        usage: UsageLog | None = None,
        tracer: "Tracer | None" = None,
        operator: Operator | None = None,
        collectors: Sequence[Collector] = (),
    ) -> None:
        """With `redis` it is one of several. One alone speaks for the whole system.

        `operator` and `collectors` are for an operator in the same process.
        """
        self.fleet = fleet = Fleet(client, catalogs)
        self.models = Models(fleet, client)
        self.limiter = Limiter()
        self._shared = None
        if redis:
            from lorakeet_router.tenants.shared_limits import SharedLimits

            self._shared = SharedLimits(redis, fleet.router_id, self.limiter)
        self._is_stopping = False
        self._client = client
        journal = RequestHistory(name)
        prompts = PromptCache()
        metrics = Metrics(fleet, self.models.cache, self.limiter)
        for collector in collectors:
            metrics.registry.register(collector)
        greeters = [journal.begin]
        trace = None
        observers = [journal.observe, metrics.observe, RequestLogs().observe]
        if tracer:
            from lorakeet_router.telemetry.tracing import Spans

            spans = Spans(tracer)
            greeters.append(spans.begin)
            observers.append(spans.observe)
            trace = spans.call
        dispatcher = Dispatcher(fleet, client, trace)
        metrics.count("failovers", "Tries on a further agent.", lambda: dispatcher.failovers)
        metrics.count(
            "reused_prompt_tokens", "Those not tokenised again.", lambda: prompts.reused_tokens
        )
        if usage:
            metrics.count("usage_lines_dropped", "For want of room.", lambda: usage.dropped)
            observers.append(usage.add)
        self._generation = Generation(
            fleet, self.models, prompts, dispatcher, self.limiter, greeters, observers
        )
        self._client_port = Port(client_app(fleet, self._generation, self.not_ready_because))
        admin = admin_app(
            fleet,
            journal,
            metrics.registry,
            self._generation,
            operator or self._ask_operator,
            self.not_ready_because,
            guard or Guard(),
        )
        self._admin_port = Port(admin)

    async def run(
        self, client_sockets: Sequence[socket.socket], admin_sockets: Sequence[socket.socket]
    ) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.fleet.run())
            tasks.create_task(self.models.run())
            tasks.create_task(self._generation.run())
            tasks.create_task(_collect_garbage())
            if self._shared:
                tasks.create_task(self._shared.run(self._has_limits))
            tasks.create_task(self._client_port.serve(client_sockets))
            tasks.create_task(self._admin_port.serve(admin_sockets))

    async def drain(self, seconds: float) -> None:
        """Until clients have gone elsewhere and their requests have finished."""
        self._is_stopping = True
        self._client_port.stop_keeping_connections()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.sleep(UNLISTING_SECONDS)
                await self._client_port.close()

    def not_ready_because(self) -> str | None:
        if self._is_stopping:
            return "this router is stopping"
        if not self._shared:
            return self.fleet.not_ready_because() or self.models.not_ready_because()
        # One lost agent or slow adapter must not take every router out of its Service.
        return None if self.fleet.catalog else "this router has no catalog yet"

    async def _ask_operator(self, order: OverrideRequest) -> OverrideResponse:
        return await self._client.change_overrides(self.fleet.directory.catalog.operator, order)

    def _has_limits(self) -> bool:
        limits = self.fleet.catalog.access.limits.values() if self.fleet.catalog else ()
        return any(t.requests_per_minute or t.tokens_per_minute or t.max_requests for t in limits)


async def _collect_garbage() -> None:
    """Failed calls leave cycles, and the collector counts objects, not bytes or time."""
    while True:
        await asyncio.sleep(COLLECTION_SECONDS)
        gc.collect()
