"""HTTP connections for the one call that every request makes.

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
    """One call at a time. What comes back is kept, however slowly it is read."""

    def __init__(self) -> None:
        self.status = 0
        self.messages = StreamDecoder()
        self.is_complete = False
        self.fault: str | None = None
        self.deadline = time.monotonic() + SILENCE_SECONDS
        self._parser = httptools.HttpResponseParser(self)
        self._news: asyncio.Future[None] | None = None
        self._keeps_alive = False

    @property
    def is_reusable(self) -> bool:
        return self.is_complete and self._keeps_alive and not self.fault

    def send(self, request: bytes, accept_seconds: float | None) -> None:
        self.status = 0
        self.is_complete = False
        self.deadline = time.monotonic() + (accept_seconds or SILENCE_SECONDS)
        self._transport.write(request)

    def news(self) -> asyncio.Future[None]:
        """Raises AgentLost if there will be none."""
        if self.fault:
            raise AgentLost(self.fault)
        self._news = asyncio.get_running_loop().create_future()
        return self._news

    def cut(self, fault: str = LOST) -> None:
        self.fault = self.fault or fault
        self._transport.abort()
        self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self.fault = self.fault or LOST
        del self._parser  # It refers to this link, whose buffers would wait for a collection.
        self._wake()

    def data_received(self, data: bytes) -> None:
        self.deadline = time.monotonic() + SILENCE_SECONDS
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.cut()
        self._wake()

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self._keeps_alive = self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self.messages.feed(body)

    def on_message_complete(self) -> None:
        self.is_complete = True

    def _wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)


class Links:
    def __init__(self, token: str) -> None:
        self._head = f" HTTP/1.1\r\nHost: agent\r\nAuthorization: {authorization(token)}\r\n"
        self._idle: dict[str, list[Link]] = defaultdict(list)
        self._open: set[Link] = set()
        self._checking: asyncio.TimerHandle | None = None

    async def post(self, url: str, body: bytes, accept_seconds: float | None) -> Link:
        """`release` must follow."""
        idle = self._idle[url]
        while idle and idle[-1].fault:
            idle.pop()
        link = idle.pop() if idle else await self._connect(url)
        head = f"POST {urlsplit(url).path}{self._head}Content-Length: {len(body)}\r\n\r\n"
        link.send(head.encode() + body, accept_seconds)
        return link

    def release(self, url: str, link: Link, *, is_read: bool) -> None:
        if is_read and link.is_reusable:
            self._idle[url].append(link)
        else:
            link.cut()

    def close(self) -> None:
        for link in self._open:
            link.cut()

    async def _connect(self, url: str) -> Link:
        loop = asyncio.get_running_loop()
        parts = urlsplit(url)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, link = await loop.create_connection(Link, parts.hostname or "", parts.port or 80)
        except OSError as error:
            raise AgentLost(SILENT if isinstance(error, TimeoutError) else LOST) from None
        self._open.add(link)
        self._checking = self._checking or loop.call_later(_CHECK_SECONDS, self._cut_silent)
        return link

    def _cut_silent(self) -> None:
        """Idle ones too, long before an agent would close them under a new call."""
        now = time.monotonic()
        if ended := [link for link in self._open if link.fault or now > link.deadline]:
            for link in ended:
                link.cut(SILENT)
            self._open.difference_update(ended)
            for url, idle in list(self._idle.items()):
                idle[:] = [link for link in idle if not link.fault]
                if not idle:
                    del self._idle[url]
        loop = asyncio.get_running_loop()
        self._checking = loop.call_later(_CHECK_SECONDS, self._cut_silent) if self._open else None
