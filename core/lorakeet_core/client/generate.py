"""Keep-alive HTTP connections for the generate call, which every request makes.

With aiohttp's client, that call took a quarter of a router's time.
"""

import asyncio
import time
from collections import defaultdict
from typing import cast
from urllib.parse import urlsplit

import httptools

from lorakeet_core.errors import AgentLost
from lorakeet_core.protocol.auth import authorization
from lorakeet_core.protocol.codec import StreamDecoder
from lorakeet_core.protocol.common import SILENCE_SECONDS

CONNECT_SECONDS = 5.0
LOST = "the connection to the agent was lost"
SILENT = "the agent stopped answering"
_CHECK_SECONDS = 0.25


class Link(asyncio.Protocol):
    """A connection to an agent, for one call at a time. It buffers all that the agent sends."""

    def __init__(self) -> None:
        self.status = 0
        self.messages = StreamDecoder()
        self.is_complete = False
        self.fault: str | None = None
        self.deadline = time.monotonic() + SILENCE_SECONDS
        self._parser = httptools.HttpResponseParser(self)
        self._waiter: asyncio.Future[None] | None = None
        self.keeps_alive = False

    def send(self, request: bytes, accept_seconds: float | None) -> None:
        self.status = 0
        self.is_complete = False
        self.deadline = time.monotonic() + (accept_seconds or SILENCE_SECONDS)
        self._transport.write(request)

    def more_data(self) -> asyncio.Future[None]:
        """Return a future that is done when more has arrived. Raises AgentLost if nothing will."""
        if self.fault:
            raise AgentLost(self.fault)
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def abort(self, fault: str = LOST) -> None:
        self.fault = self.fault or fault
        self._transport.abort()
        self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self.fault = self.fault or LOST
        del self._parser  # This breaks a cycle, so that the buffers are freed at once.
        self._wake()

    def data_received(self, data: bytes) -> None:
        self.deadline = time.monotonic() + SILENCE_SECONDS
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort()
        self._wake()

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self.keeps_alive = self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self.messages.feed(body)

    def on_message_complete(self) -> None:
        self.is_complete = True

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class LinkPool:
    def __init__(self, token: str) -> None:
        self._head = f" HTTP/1.1\r\nHost: agent\r\nAuthorization: {authorization(token)}\r\n"
        self._idle: dict[str, list[Link]] = defaultdict(list)
        self._open: set[Link] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def post(self, url: str, body: bytes, accept_seconds: float | None) -> Link:
        """Send a request on an idle or new link. The caller must `release` the link."""
        idle = self._idle[url]
        while idle and idle[-1].fault:
            idle.pop()
        link = idle.pop() if idle else await self._connect(url)
        head = f"POST {urlsplit(url).path}{self._head}Content-Length: {len(body)}\r\n\r\n"
        link.send(head.encode() + body, accept_seconds)
        return link

    def release(self, url: str, link: Link, *, is_read: bool) -> None:
        if is_read and link.is_complete and link.keeps_alive and not link.fault:
            self._idle[url].append(link)
        else:
            link.abort()

    def close(self) -> None:
        for link in self._open:
            link.abort()

    async def _connect(self, url: str) -> Link:
        loop = asyncio.get_running_loop()
        parts = urlsplit(url)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, link = await loop.create_connection(Link, parts.hostname or "", parts.port or 80)
        except OSError as error:
            raise AgentLost(SILENT if isinstance(error, TimeoutError) else LOST) from None
        self._open.add(link)
        self._timer = self._timer or loop.call_later(_CHECK_SECONDS, self._abort_silent)
        return link

    def _abort_silent(self) -> None:
        """Abort silent links. Idle ones go too, before an agent could close one under a call."""
        now = time.monotonic()
        if ended := [link for link in self._open if link.fault or now > link.deadline]:
            for link in ended:
                link.abort(SILENT)
            self._open.difference_update(ended)
            for url, idle in list(self._idle.items()):
                idle[:] = [link for link in idle if not link.fault]
                if not idle:
                    del self._idle[url]
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_CHECK_SECONDS, self._abort_silent) if self._open else None
