"""A client's connection, with the limits that uvicorn lacks."""

import math

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES, MAX_PIPELINED = 64 * 1024, 16
_HEAD_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\n\r\n"


class Connection(HttpToolsProtocol):
    _head_bytes = 0
    _is_refused = False
    _waiting_since = math.inf
    _last_seen: object = None

    def data_received(self, data: bytes) -> None:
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

    def resume_writing(self) -> None:
        self._waiting_since = math.inf
        super().resume_writing()

    def seconds_stalled(self, now: float) -> float:
        """For how many of these calls it has waited for its client: to send a head, or to read."""
        cycle = self.cycle
        is_waiting = cycle is None or cycle.response_complete or self.flow.write_paused
        if not is_waiting or cycle is not self._last_seen:
            self._waiting_since, self._last_seen = now, cycle
        self._waiting_since = min(self._waiting_since, now)
        return now - self._waiting_since
