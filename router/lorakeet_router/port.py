"""An ASGI app on its sockets."""

import asyncio
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorakeet_core.tasks import spawn
from lorakeet_router.connections import Connection

# Longer than clients and load balancers keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75
# For a client that does not finish a request's head, or does not read its reply.
STALL_SECONDS = KEEP_ALIVE_SECONDS + 5.0
# At shutdown, time for each request to send its error. A client that reads slowly is cut off.
LAST_WORDS_SECONDS = 0.2


class Port:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._keeps_connections = True
        self._closed = asyncio.Event()
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        self._server = _Server(config)

    async def serve(self, listeners: Sequence[socket.socket]) -> None:
        server, cutting = self._server, spawn(self._watch())
        try:
            await server.serve(list(listeners))
        finally:
            cutting.cancel()
            await asyncio.sleep(LAST_WORDS_SECONDS)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            if server.started and not server.should_exit:
                await server.shutdown(list(listeners))
            self._closed.set()

    def stop_keeping_connections(self) -> None:
        """Replies tell clients to reconnect, so that none reuses a connection as it closes."""
        self._keeps_connections = False

    async def close(self) -> None:
        """Stop listening, and wait for the requests that are running."""
        self._server.should_exit = True
        await self._closed.wait()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(STALL_SECONDS / 40)
            self._cut_stalled(time.monotonic())

    def _cut_stalled(self, now: float) -> None:
        for each in list(self._server.server_state.connections):
            if isinstance(each, Connection) and each.seconds_stalled(now) > STALL_SECONDS:
                each.transport.abort()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            if "headers" in message:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await send(message)

        await self._app(scope, receive, send if self._keeps_connections else send_and_close)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to the process, which has more than one server to stop.
