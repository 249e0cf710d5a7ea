"""Writes to a client's socket beside uvicorn, in the two places where ASGI costs too much.

ASGI's `send` needs a task to be woken for each token, and makes a system call for each message.
"""

import asyncio
from typing import cast
from weakref import WeakKeyDictionary

from starlette.types import Message, Receive, Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

_MAX_UNSENT_BYTES = 32 * 1024
# Each loop has one callback for all the sockets that have something unsent.
_due_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, list["ClientSocket"]] = (
    WeakKeyDictionary()
)


class ClientSocket:
    __slots__ = ("_cycle", "_due", "_send", "_unsent")

    def __init__(self, receive: Receive, send: Send) -> None:
        cycle = getattr(receive, "__self__", None)
        # Behind a middleware that has wrapped `receive`, everything takes ASGI's way.
        self._cycle = cycle if isinstance(cycle, RequestResponseCycle) else None
        self._send = send
        self._due = _due_by_loop.setdefault(asyncio.get_running_loop(), [])
        self._unsent = b""

    async def begin(self, head: Message, body: bytes, *, more: bool) -> None:
        """Send a response's head and the start of its body, in one write if there is room."""
        cycle = self._cycle
        if cycle is None or cycle.flow.write_paused:
            await self._send(head)
            await self.send(body, more=more)
            return
        transport = cycle.transport
        cork = _Cork()
        cycle.transport = cast(asyncio.Transport, cork)
        try:
            await self._send(head)
            await self.send(body, more=more)
        finally:
            cycle.transport = transport
        if not transport.is_closing():
            transport.write(b"".join(cork.written))
            if cork.is_closed:
                transport.close()

    async def send(self, body: bytes, *, more: bool) -> None:
        """Send more of the body, once the client has room for it."""
        self._flush()
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    def try_send(self, body: bytes) -> bool:
        """Send more of the body in this turn of the loop, or return False if that needs a wait.

        A router that has fallen behind reads several steps at once, and writes them as one.
        """
        cycle = self._cycle
        if cycle is None or not cycle.chunked_encoding or cycle.flow.write_paused:
            return False
        if not self._unsent:
            if not self._due:
                asyncio.get_running_loop().call_soon(self._flush_all)
            self._due.append(self)
        elif len(self._unsent) > _MAX_UNSENT_BYTES:
            return False
        self._unsent += body
        return True

    def _flush_all(self) -> None:
        sockets = self._due.copy()
        self._due.clear()
        for each in sockets:
            each._flush()

    def _flush(self) -> None:
        body = self._unsent
        self._unsent = b""
        if body and self._cycle and not self._cycle.transport.is_closing():
            self._cycle.transport.write(b"%x\r\n%b\r\n" % (len(body), body))


class _Cork:
    """Stands in for a transport, and keeps what is written."""

    def __init__(self) -> None:
        self.written: list[bytes] = []
        self.write = self.written.append
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True
