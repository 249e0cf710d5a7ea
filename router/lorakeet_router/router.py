"""One router: its parts joined together, served on two ports."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.catalog_store import CatalogFeed
from lorakeet_router.admin import admin_app
from lorakeet_router.dispatcher import Dispatcher
from lorakeet_router.fleet import Fleet
from lorakeet_router.metrics import Metrics
from lorakeet_router.models import Models
from lorakeet_router.openai_api.app import client_app
from lorakeet_router.openai_api.generation import Generation
from lorakeet_router.port import Port

# A Service goes on sending connections to a stopping pod until every node has heard.
UNLISTING_SECONDS = 5.0


class Router:
    def __init__(
        self, client: AgentClient, catalogs: CatalogFeed, *, is_replica: bool = False
    ) -> None:
        """A replica is ready once it has a catalog. One alone speaks for the whole system."""
        self.fleet = Fleet(client, catalogs)
        self._is_replica, self._is_stopping = is_replica, False
        self.models = Models(self.fleet, client)
        metrics = Metrics(self.fleet, self.models.cache)
        dispatcher = Dispatcher(self.fleet, client)
        self._generation = Generation(self.fleet, self.models, dispatcher, metrics)
        self._client_port = Port(client_app(self.fleet, self._generation, self.not_ready_because))
        self._admin_port = Port(admin_app(self.fleet, metrics, self.not_ready_because))

    async def run(
        self, client_sockets: Sequence[socket.socket], admin_sockets: Sequence[socket.socket]
    ) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.fleet.run()).add_done_callback(
                lambda _: self._generation.shut_down()
            )
            tasks.create_task(self.models.run())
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
        if not self._is_replica:
            return self.fleet.not_ready_because() or self.models.not_ready_because()
        # One lost agent or slow adapter must not take every router out of its Service.
        return None if self.fleet.catalog else "this router has no catalog yet"
