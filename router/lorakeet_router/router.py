"""One router: its parts joined together, served on two sockets."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.catalog_store import CatalogStore
from lorakeet_router.admin import admin_app
from lorakeet_router.dispatcher import Dispatcher
from lorakeet_router.fleet import Fleet
from lorakeet_router.metrics import Metrics
from lorakeet_router.openai_api.app import client_app
from lorakeet_router.openai_api.generation import Generation

# Longer than clients and load balancers keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75
# At shutdown, time for each request to send its error. A client that reads slowly is cut off.
LAST_WORDS_SECONDS = 0.2


class Router:
    def __init__(self, client: AgentClient, catalogs: CatalogStore) -> None:
        self.fleet = Fleet(client, catalogs)
        metrics = Metrics(self.fleet)
        self._generation = Generation(self.fleet, Dispatcher(self.fleet, client), metrics)
        self._client_app = client_app(self.fleet, self._generation)
        self._admin_app = admin_app(self.fleet, metrics)

    async def run(self, client_socket: socket.socket, admin_socket: socket.socket) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.fleet.run()).add_done_callback(
                lambda _: self._generation.shut_down()
            )
            tasks.create_task(_serve(self._client_app, client_socket))
            tasks.create_task(_serve(self._admin_app, admin_socket))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to the process, which has more than one server to stop.


async def _serve(app: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    try:
        await server.serve([listener])
    finally:
        await asyncio.sleep(LAST_WORDS_SECONDS)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        if server.started:
            await server.shutdown([listener])
