"""The link: one connection from a router to an agent, which carries all their generate calls.

The router opens it with an HTTP upgrade, and numbers the calls. Each end then sends frames, in
which each item belongs to one call:

|Item|From the router|From the agent|
|---|---|---|
|`bytes`|An encoded `GenerateRequest`, or the end of one|An encoded `Output`|
|`Piece`|The next part of a long request||
|`int`||An output of just this token, with `cached_tokens` as before|
|`None`|Abort the call|The call is accepted|

Messages are encoded apart from their frame, so one that cannot be read fails only its own call.
A frame with no items is a heartbeat.
"""

import asyncio
from collections.abc import Iterator
from typing import cast

import msgspec

from lorakeet_core.errors import ProtocolError
from lorakeet_core.protocol.codec import StreamDecoder, encode

UPGRADE = "lorakeet"
UPGRADE_HEADERS = f"Connection: upgrade\r\nUpgrade: {UPGRADE}\r\n"
# A frame takes no further part of any message once it has this much of them.
FRAME_BYTES = 64 * 1024


class Piece(msgspec.Struct):
    data: bytes


Item = int | bytes | Piece | None


class Frame(msgspec.Struct):
    items: list[tuple[int, Item]]
    """Each item is paired with the number of its call."""


class LinkEnd(asyncio.Protocol):
    """Either end of a link. All that it sends in one turn of the event loop leaves as one frame."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._frames = StreamDecoder()
        self._items: list[tuple[int, Item]] = []
        # For each call that is sending parts, this has the rest of them and the items behind them.
        self._parts: dict[int, tuple[Iterator[bytes | Piece], list[Item]]] = {}
        self._is_full = False
        self._is_flush_due = False

    def take(self, frame: Frame) -> None:
        raise NotImplementedError

    def break_off(self, error: ProtocolError) -> None:
        """End the link, on which no further frame can be found."""
        raise NotImplementedError

    def send(self, call: int, item: Item) -> None:
        if call in self._parts:
            self._parts[call][1].append(item)
            return
        self._items.append((call, item))
        if not self._is_flush_due:
            self._flush_soon()

    def send_parts(self, call: int, parts: Iterator[bytes | Piece]) -> None:
        """Send what may be long. Calls take turns with their parts, while the socket has room."""
        self._parts[call] = parts, []
        self._flush_soon()

    def drop_parts(self, call: int) -> None:
        self._parts.pop(call, None)

    def flush(self, *, even_empty: bool = False) -> None:
        self._is_flush_due = False
        if self._transport is None or self._transport.is_closing():
            return
        if self._parts and not self._is_full:
            self._add_parts()
        if self._items or even_empty:
            frame = Frame(self._items)
            self._items = []
            self._transport.write(encode(frame))
        if self._parts and not self._is_full:
            self._flush_soon()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush_soon()

    def data_received(self, data: bytes) -> None:
        try:
            self._frames.feed(data)
            while (frame := self._frames.take(Frame)) is not None:
                self.take(frame)
        except ProtocolError as error:
            self.break_off(error)

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call_soon(self.flush)

    def _add_parts(self) -> None:
        room = FRAME_BYTES
        while self._parts and room > 0:
            call = next(iter(self._parts))
            parts, behind = self._parts.pop(call)
            if (part := next(parts, None)) is None:
                self._items += [(call, item) for item in behind]
            else:
                self._items.append((call, part))
                self._parts[call] = parts, behind
                room -= len(part.data if isinstance(part, Piece) else part)
