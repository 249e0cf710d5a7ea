"""Takes TLS and plain HTTP on one port, since probes and scrapers know only the latter."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from lorakeet_core.runtime.tasks import spawn

BACKLOG = 2048
# A connection has this long to send its first byte, and as long again for its handshake.
OPENING_SECONDS = 60.0
ACCEPT_RETRY_SECONDS = 1.0
# TLS's default is eight times as much, and a token would wait behind all of it.
WRITE_BUFFER_BYTES = 64 * 1024
_HANDSHAKE_RECORD = b"\x16"
_REFUSAL = b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PortTls:
    context: Callable[[], ssl.SSLContext | None]
    """Returns the context for a new connection, or None while there is no certificate."""
    takes_plain: bool = True


class Listener:
    """Stands in for asyncio's Server. A connection's first byte tells which protocol it speaks."""

    def __init__(
        self, listening: socket.socket, new_protocol: Callable[[], asyncio.Protocol], tls: PortTls
    ) -> None:
        self.sockets = [listening]
        self._new_protocol = new_protocol
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        listening.setblocking(False)
        listening.listen(BACKLOG)
        self._start_accepting()

    def close(self) -> None:
        for listening in self.sockets:
            self._loop.remove_reader(listening.fileno())
            listening.close()
        self.sockets = []
        for task in self._opening:
            task.cancel()

    async def wait_closed(self) -> None:
        await asyncio.gather(*self._opening, return_exceptions=True)

    def _start_accepting(self) -> None:
        for listening in self.sockets:
            self._loop.add_reader(listening.fileno(), self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(BACKLOG):
            try:
                connection, _ = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                # With no descriptor left, the socket stays readable and the loop would spin.
                log.warning("a connection cannot be accepted: %s", error)
                self._loop.remove_reader(listening.fileno())
                self._loop.call_later(ACCEPT_RETRY_SECONDS, self._start_accepting)
                return
            connection.setblocking(False)
            task = spawn(self._open(connection))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, connection: socket.socket) -> None:
        try:
            with connection:
                is_tls = await self._first_byte(connection) == _HANDSHAKE_RECORD
                context = self._tls.context() if is_tls else None
                if is_tls and context is None:
                    return _refuse(connection, b"this port has no certificate yet")
                if not (is_tls or self._tls.takes_plain):
                    return _refuse(connection, b"this port takes only HTTPS")
                # From here on, it is the loop that closes the descriptor.
                handed_over = socket.socket(fileno=connection.detach())
            handed_over.setblocking(False)
            transport, _ = await self._loop.connect_accepted_socket(
                self._new_protocol,
                handed_over,
                ssl=context,
                ssl_handshake_timeout=OPENING_SECONDS if context else None,
            )
            if not transport.is_closing():
                transport.set_write_buffer_limits(WRITE_BUFFER_BYTES)
        except OSError as error:
            # Anyone can cause this, and a caller of ours logs the cause itself.
            log.debug("a connection did not open: %r", error)

    async def _first_byte(self, connection: socket.socket) -> bytes:
        is_readable = asyncio.Event()
        self._loop.add_reader(connection.fileno(), is_readable.set)
        try:
            async with asyncio.timeout(OPENING_SECONDS):
                await is_readable.wait()
        finally:
            self._loop.remove_reader(connection.fileno())
        return connection.recv(1, socket.MSG_PEEK)


def _refuse(connection: socket.socket, reason: bytes) -> None:
    # Closing with unread bytes would reset the connection before the answer is read.
    with suppress(BlockingIOError):
        connection.recv(64 * 1024)
    connection.send(_REFUSAL % (len(reason), reason))
