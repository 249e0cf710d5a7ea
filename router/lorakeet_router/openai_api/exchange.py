"""One HTTP exchange over plain ASGI: a bounded body in, JSON or server-sent events out."""

import asyncio
from collections.abc import Coroutine, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from lorakeet_core.errors import BadRequest, BodyTooLarge, RequestError, Unavailable
from lorakeet_core.quantities import format_size
from lorakeet_router.openai_api.replies import Json, error_body, error_headers

MAX_BODY_BYTES = 16 * 1024**2
BODY_SECONDS = 60.0
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    # Both ask proxies to pass each event on at once.
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}


class ClientGone(Exception):
    pass


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.headers: dict[str, str] = {}
        """Sent with whatever reply comes."""
        self.streaming = False
        self._scope, self._receive, self._send = scope, receive, send

    def request_header(self, name: str) -> str | None:
        value: bytes | None = dict(self._scope["headers"]).get(name.encode())
        return None if value is None else value.decode("latin-1")

    async def read_body(self) -> bytes:
        body = bytearray()
        declared = int(self.request_header("content-length") or 0)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while max(declared, len(body)) <= MAX_BODY_BYTES:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise ClientGone
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= MAX_BODY_BYTES:
                        return bytes(body)
        except TimeoutError:
            raise BadRequest(f"the body did not arrive within {BODY_SECONDS:g} s") from None
        raise BodyTooLarge(f"the body is larger than {format_size(MAX_BODY_BYTES)}")

    async def while_connected(
        self, work: Coroutine[Any, Any, Json | None], shutdown: asyncio.Future[None]
    ) -> Json | None:
        """Cancels `work` if the client hangs up or the router stops. The body must be read."""
        working = asyncio.ensure_future(work)
        hangup = asyncio.ensure_future(self._receive())
        try:
            ends: list[asyncio.Future[Any]] = [working, hangup, shutdown]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            hangup.cancel()
            abandoned = working.cancel()
        if abandoned:
            raise Unavailable("Lorakeet is shutting down") if shutdown.done() else ClientGone
        return working.result()

    async def send_json(self, content: Json, status: int = 200) -> None:
        body = to_json(content)
        await self._start(
            status, {"content-type": "application/json", "content-length": str(len(body))}
        )
        await self._write(body, more=False)

    async def send_event(self, content: Json) -> None:
        if not self.streaming:
            self.streaming = True
            await self._start(200, _STREAM_HEADERS)
        await self._write(b"data: %s\n\n" % to_json(content), more=True)

    async def end_events(self) -> None:
        await self._write(b"data: [DONE]\n\n", more=False)

    async def send_error(self, error: RequestError) -> None:
        if self.streaming:
            await self.send_event(error_body(error))
            await self.end_events()
        else:
            self.headers |= error_headers(error)
            await self.send_json(error_body(error), error.status)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        pairs = [
            (key.encode(), value.encode()) for key, value in {**self.headers, **headers}.items()
        ]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _write(self, body: bytes, *, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
