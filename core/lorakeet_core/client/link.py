"""A router's end of its link to an agent: opens it, sorts its items by call, and keeps time."""

import asyncio
import itertools
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import cast
from urllib.parse import urlsplit

import httptools

from lorakeet_core.client.generate import Call, Receiver
from lorakeet_core.errors import AgentLost, Failure, ProtocolError, TlsRefused, Unavailable
from lorakeet_core.protocol.auth import ClusterToken
from lorakeet_core.protocol.codec import decode, encode
from lorakeet_core.protocol.common import LINK_PATH, SILENCE_SECONDS
from lorakeet_core.protocol.generate import GenerateRequest
from lorakeet_core.protocol.link import UPGRADE_HEADERS, Frame, LinkEnd, Piece
from lorakeet_core.runtime.tasks import spawn
from lorakeet_core.transport.listener import WRITE_BUFFER_BYTES
from lorakeet_core.transport.tls import Tls

CONNECT_SECONDS = 5.0
# Nothing says when an agent has left the catalog, so a link with no calls closes after this long.
IDLE_SECONDS = 60.0
PIECE_BYTES = 256 * 1024
LOST = "the connection to the agent was lost"
SILENT = "the agent stopped answering"

_CHECK_SECONDS = 0.25
_MAX_REFUSAL_BYTES = 64 * 1024
_LOST = AgentLost(LOST).failure
_SILENT = AgentLost(SILENT).failure
# Such an agent can take no call, so routers avoid it as they do a lost one.
_NO_CAUSE = AgentLost("the agent opens no link: it may be of another release").failure


class AgentLink(LinkEnd):
    """Takes calls at once, and sends them when it has opened. Once closed, it stays closed."""

    def __init__(
        self, url: str, token: ClusterToken, tls: Tls | None, on_closed: Callable[[], object]
    ) -> None:
        super().__init__()
        self._on_closed: Callable[[], object] | None = on_closed
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count()
        self._heard_at = time.monotonic()
        self._used_at = self._heard_at
        self._checked_at = self._heard_at
        self._socket: asyncio.Transport | None = None
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)
        self._opening = spawn(self._open(url, token, tls))

    async def call(
        self, request: GenerateRequest, receive: Receiver, accept_seconds: float | None
    ) -> None:
        number = next(self._numbers)
        self.send_parts(number, _pieces(encode(request)))
        call = Call(receive, time.monotonic() + (accept_seconds or SILENCE_SECONDS))
        self._calls[number] = call
        try:
            await call.run()
        finally:
            del self._calls[number]
            self._used_at = time.monotonic()
            self.drop_parts(number)
            if not call.is_over:
                self.send(number, None)

    def close(self, failure: Failure = _LOST) -> None:
        """End each call with `failure`, after the outputs that it holds."""
        if self._on_closed is None:
            return
        self._on_closed()
        self._on_closed = None
        self._timer.cancel()
        self._opening.cancel()
        if self._socket:
            self._socket.abort()
        for call in self._calls.values():
            call.deliver(failure)

    def take(self, frame: Frame) -> None:
        calls = self._calls
        for number, item in frame.items:
            # An aborted call's last items may still be on their way.
            if number in calls:
                calls[number].deliver(item)

    def break_off(self, error: ProtocolError) -> None:
        self.close(Unavailable(str(error)).failure)

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        super().data_received(data)

    def connection_lost(self, _: Exception | None) -> None:
        self.close()

    async def _open(self, url: str, token: ClusterToken, tls: Tls | None) -> None:
        parts = urlsplit(url)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                self._socket, _ = await self._loop.create_connection(
                    lambda: _Upgrade(self),
                    parts.hostname or "",
                    parts.port or 80,
                    ssl=tls.client if tls else None,
                    server_hostname=tls.name if tls else None,
                )
        except OSError as error:
            if tls and isinstance(error, ssl.SSLError):
                self.close(TlsRefused(tls.refusal(error)).failure)
            self.close(_SILENT if isinstance(error, TimeoutError) else _LOST)
            return
        self._socket.set_write_buffer_limits(WRITE_BUFFER_BYTES)
        head = f"GET {parts.path}{LINK_PATH} HTTP/1.1\r\nHost: agent\r\n{UPGRADE_HEADERS}"
        head += "".join(f"{name}: {value}\r\n" for name, value in token.headers.items())
        self._socket.write(f"{head}\r\n".encode())

    def _check(self) -> None:
        now = time.monotonic()
        # While this process was held up, the agent could be neither called nor heard.
        held_up = max(now - self._checked_at - _CHECK_SECONDS, 0)
        self._checked_at = now
        self._heard_at = min(self._heard_at + held_up, now)
        is_idle = not self._calls and now > self._used_at + IDLE_SECONDS
        if is_idle or now > self._heard_at + SILENCE_SECONDS:
            self.close(_SILENT)
            return
        for call in self._calls.values():
            call.accept_by += held_up
            if now > call.accept_by:
                call.deliver(_SILENT)
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)


class _Upgrade(asyncio.Protocol):
    """Reads the agent's HTTP response, then hands the socket to the link or closes that."""

    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._parser = httptools.HttpResponseParser(self)
        self._body = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self._link.close()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._transport.set_protocol(self._link)
            self._link.connection_made(self._transport)
            self._link.data_received(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._link.close()

    def on_body(self, body: bytes) -> None:
        self._body += body
        if len(self._body) > _MAX_REFUSAL_BYTES:
            self._link.close(_NO_CAUSE)

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() != 101:
            with suppress(ProtocolError):
                self._link.close(decode(Failure, self._body))
            self._link.close(_NO_CAUSE)


def _pieces(message: bytes) -> Iterator[bytes | Piece]:
    *starts, last = range(0, len(message), PIECE_BYTES)
    for start in starts:
        yield Piece(message[start : start + PIECE_BYTES])
    yield message[last:]
