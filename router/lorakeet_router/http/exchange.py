"""One HTTP exchange on uvicorn: a bounded body in, JSON or server-sent events out."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pydantic_core import to_json
from starlette.types import Message, Receive, Scope, Send

from lorakeet_core.client.generate import Wait
from lorakeet_core.errors import BadRequest, BodyTooLarge, RequestError
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.tasks import spawn
from lorakeet_core.types import Json
from lorakeet_router.http.client_socket import ClientSocket
from lorakeet_router.http.errors import error_headers
from lorakeet_router.http.server import ON_HANGUP

MAX_BODY_BYTES = 16 * 1024**2
BODY_SECONDS = 60.0
# Well within the 30 to 60 s after which proxies cut an idle connection.
KEEP_ALIVE_SECONDS = 15.0
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    # Both ask proxies to pass each event on at once.
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}


class ClientGone(Exception):
    """The client hung up before its reply was complete."""


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.headers: dict[str, str] = {}
        """These response headers are sent with any reply, even an error."""
        self.streaming = False
        self.request_headers: dict[bytes, bytes] = dict(scope["headers"])
        self.body_bytes = 0
        self._receive = receive
        self._socket = ClientSocket(receive, send)
        self._task: asyncio.Task[object] | None = None
        self._state = scope["state"]
        self._has_body = False
        self._interruption: Exception | None = None
        self._before_keep_alive: Callable[[], None] | None = None
        self._error_events: Callable[[RequestError], bytes] | None = None
        self._keeping_alive: asyncio.Task[None] | None = None
        self._quiet_seconds = 0.0

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """End the block with ClientGone on a hang-up, or with the error given to `interrupt`."""
        self._task = asyncio.current_task()
        try:
            yield
        except asyncio.CancelledError:
            if self._interruption and self._task and not self._task.uncancel():
                raise self._interruption from None
            raise
        finally:
            # The error's traceback refers to this object, so these would form a reference cycle.
            self._task = None
            self._before_keep_alive = None
            self._interruption = None
            self._state.pop(ON_HANGUP, None)
            if self._keeping_alive:
                self._keeping_alive.cancel()

    def interrupt(self, error: Exception) -> None:
        if self._task and not self._interruption:
            self._interruption = error
            self._task.cancel()

    async def read_body(self, on_bytes: Callable[[int], None]) -> bytes:
        """Return the body, and from then on watch for the client to hang up."""
        parts: list[bytes] = []
        declared = int(self.request_headers.get(b"content-length", 0))
        while max(declared, self.body_bytes) <= MAX_BODY_BYTES:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientGone
            parts.append(part := message.get("body", b""))
            self.body_bytes += len(part)
            on_bytes(len(part))
            if not message.get("more_body") and self.body_bytes <= MAX_BODY_BYTES:
                self._has_body = True
                self._state[ON_HANGUP] = lambda: self.interrupt(ClientGone())
                return b"".join(parts)
        raise BodyTooLarge(f"the body is larger than {format_size(MAX_BODY_BYTES)}")

    def expect_events(
        self, before: Callable[[], None], error_events: Callable[[RequestError], bytes]
    ) -> None:
        """Break long silences with an SSE comment, which may start the stream after `before`."""
        self._before_keep_alive = before
        self._error_events = error_events

    def tick(self, seconds: float) -> None:
        """Note that time has passed: time out a slow body, or send a keep-alive."""
        self._quiet_seconds += seconds
        if not self._has_body and self._quiet_seconds > BODY_SECONDS:
            self.interrupt(BadRequest(f"the body did not arrive within {BODY_SECONDS:g} s"))
        is_sending = self._keeping_alive and not self._keeping_alive.done()
        if self._before_keep_alive and self._quiet_seconds >= KEEP_ALIVE_SECONDS and not is_sending:
            self._before_keep_alive()
            self._keeping_alive = spawn(self.send_events(b": keep-alive\n\n"))

    async def send_json(self, content: Json, status: int = 200) -> None:
        body = to_json(content)
        headers = {"content-type": "application/json", "content-length": str(len(body))}
        await self._socket.begin(self._head(status, headers), body, more=False)

    async def end_events(self, events: bytes) -> None:
        await self._socket.send(events, more=False)

    async def send_error(self, error: RequestError, body: Json) -> None:
        if self.streaming and self._error_events:
            await self.end_events(self._error_events(error))
        else:
            self.headers |= error_headers(error)
            await self.send_json(body, error.status)

    def write_events(self, data: bytes) -> Wait | None:
        """Send events at once if the stream has begun and has room, or return the wait to do so."""
        self._quiet_seconds = 0.0
        return None if self._socket.try_send(data) else partial(self.send_events, data)

    async def send_events(self, data: bytes) -> None:
        self._quiet_seconds = 0.0
        if self.streaming:
            await self._socket.send(data, more=True)
        else:
            self.streaming = True
            await self._socket.begin(self._head(200, _STREAM_HEADERS), data, more=True)

    def _head(self, status: int, headers: dict[str, str]) -> Message:
        pairs = [(key.encode(), value.encode()) for key, value in (self.headers | headers).items()]
        return {"type": "http.response.start", "status": status, "headers": pairs}
