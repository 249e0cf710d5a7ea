"""Serves an ASGI app with uvicorn, and adds the limits on connections that uvicorn lacks."""

import asyncio
import math
import socket
import time
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import cast

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from lorakeet_core.names import LOOPBACK
from lorakeet_core.runtime.tasks import spawn
from lorakeet_core.transport.listener import Listener, PortTls

MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED = 16
_HEAD_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\n\r\n"
# A client is cut off if it takes this long to send a request's head, or to read on in its reply.
# Clients and load balancers keep an idle connection for less than this, so they close it first.
STALL_SECONDS = 80.0
# At shutdown, each request has this long to send its error. A slow reader is then cut off.
SHUTDOWN_GRACE_SECONDS = 0.2
# An app may leave a function under this key of its scope's state, to be called at a hang-up.
# ASGI's own way needs a second task for each request.
ON_HANGUP = "lorakeet.on_hangup"


class _Connection(HttpToolsProtocol):
    """A client's connection, with limits on its head's size, on pipelining and on stalls."""

    _head_bytes = 0
    _is_refused = False
    _waiting_since = math.inf
    _last_seen: object = None

    def data_received(self, data: bytes | memoryview) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.transport.write(_HEAD_TOO_LARGE)
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        is_pipelined = self.cycle and not self.cycle.response_complete
        # uvicorn queues without limit, and tells only the last in line of a hang-up.
        if is_pipelined and (
            self.cycle.scope["method"] == "POST" or len(self.pipeline) >= MAX_PIPELINED
        ):
            self._is_refused = True
            self.transport.abort()
        if not self._is_refused:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if not self._is_refused:
            super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self.pipeline:
            self.flow.resume_reading()  # A large body pauses reading, which would hide a hang-up.

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.cycle and (on_hangup := self.cycle.scope["state"].get(ON_HANGUP)):
            on_hangup()

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            # uvicorn would start a timer too, but an idle connection is cut as a stalled one.
            self.flow.resume_reading()

    def resume_writing(self) -> None:
        self._waiting_since = math.inf
        super().resume_writing()

    def seconds_stalled(self, now: float) -> float:
        """Return how long the client has been seen not to send a head, or not to read its reply."""
        cycle = self.cycle
        is_waiting = cycle is None or cycle.response_complete or self.flow.write_paused
        if not is_waiting or cycle is not self._last_seen:
            self._waiting_since = now
            self._last_seen = cycle
        self._waiting_since = min(self._waiting_since, now)
        return now - self._waiting_since


class HttpServer:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.keeps_connections = True
        """If False, replies tell clients to reconnect, so none reuses a connection as it closes."""
        self._closed = asyncio.Event()
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            http=_Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        self._server = _Server(config)

    async def serve(self, listeners: Sequence[socket.socket], tls: PortTls | None = None) -> None:
        server = self._server
        server.tls = tls
        watchdog = spawn(self._watch_for_stalls())
        try:
            await server.serve(list(listeners))
        finally:
            watchdog.cancel()
            await asyncio.sleep(SHUTDOWN_GRACE_SECONDS)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            if server.started and not server.should_exit:
                await server.shutdown(list(listeners))
            self._closed.set()

    async def close(self) -> None:
        """Stop listening, and wait for the requests that are running."""
        self._server.should_exit = True
        await self._closed.wait()

    async def _watch_for_stalls(self) -> None:
        while True:
            await asyncio.sleep(STALL_SECONDS / 40)
            self._cut_stalled(time.monotonic())

    def _cut_stalled(self, now: float) -> None:
        for each in list(self._server.server_state.connections):
            if isinstance(each, _Connection) and each.seconds_stalled(now) > STALL_SECONDS:
                each.transport.abort()

    def _handle(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._app(scope, receive, send if self.keeps_connections else partial(_close, send))


async def _close(send: Send, message: Message) -> None:
    """Send a message, and if it is a response's head, have it close the connection."""
    if "headers" in message:
        message["headers"] = [*message["headers"], (b"connection", b"close")]
    await send(message)


class _Server(uvicorn.Server):
    tls: PortTls | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([] if self.tls else sockets)
        if self.tls is None:
            return
        new_connection = partial(_Connection, self.config, self.server_state, self.lifespan.state)
        for each in sockets or ():
            # `kubectl port-forward` comes by the pod's loopback, which no network carries.
            is_local = each.getsockname()[0] == LOOPBACK
            tls = replace(self.tls, takes_plain=True) if is_local else self.tls
            self.servers.append(cast(asyncio.Server, Listener(each, new_connection, tls)))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to the process, which has more than one server to stop.
