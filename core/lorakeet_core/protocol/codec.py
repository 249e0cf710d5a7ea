"""Encodes each message as the MessagePack pair [protocol version, fields], and decodes it.

A peer of another protocol version is refused. Within a version, unknown fields are ignored and
missing ones take their defaults, so a field may be added but may never change its meaning.
Read a decoded message with `asdict`, since `vars` lacks the missing fields and follows wire order.
"""

import functools
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, TypeVar

import msgpack
import msgspec

from lorakeet_core.errors import ProtocolError, ProtocolMismatch

# Agents of two versions cannot hand their files over, so raising this can lose revisions. A change
# to the generate call alone takes a new LINK_PATH instead.
PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 256 * 1024**2
_PAIR = 0x92
_MAX_ONE_BYTE_INT = 0x7F

T = TypeVar("T")
_encoder = msgspec.msgpack.Encoder()


def encode(message: object) -> bytes:
    pair = (PROTOCOL_VERSION, message)
    try:
        return _encoder.encode(pair)
    except UnicodeEncodeError:
        # A refusal may quote a file name that is not Unicode, and that must not break a stream.
        plain = msgspec.to_builtins(pair, builtin_types=[bytes])
        escaped: bytes = msgpack.packb(plain, unicode_errors="backslashreplace")
        return escaped


def decode(kind: type[T], data: bytes | bytearray) -> T:
    stream = StreamDecoder()
    stream.feed(data)
    message = stream.take(kind)
    if message is None or stream.buffer:
        raise ProtocolError(f"unreadable {kind.__name__}: not one whole message")
    return message


class StreamDecoder:
    """Decodes each message once its last byte has arrived, however the bytes are split.

    msgpack finds where a message ends without building it. msgspec cannot, and would allocate
    whatever size a truncated message announces.
    """

    def __init__(self) -> None:
        self.buffer = bytearray()
        self._framer = msgpack.Unpacker(max_buffer_size=MAX_MESSAGE_BYTES, read_size=4096)
        self._consumed = 0

    def feed(self, data: bytes | bytearray) -> None:
        if len(self.buffer) + len(data) > MAX_MESSAGE_BYTES:
            raise ProtocolError("a message is too large")
        self.buffer += data
        self._framer.feed(data)

    def take(self, kind: type[T]) -> T | None:
        """Return the next message, or None if it has not all arrived."""
        if not self.buffer:
            return None
        try:
            self._framer.skip()
        except msgpack.OutOfData:
            return None
        except (ValueError, msgpack.UnpackException) as error:
            raise ProtocolError(f"unreadable {kind.__name__}: {error}") from None
        size = self._framer.tell() - self._consumed
        self._consumed += size
        frame = self.buffer[:size]
        del self.buffer[:size]
        message: T = _decode_frame(kind, frame)
        return message


async def decode_stream(kind: type[T], chunks: AsyncIterable[bytes]) -> AsyncIterator[T]:
    messages = StreamDecoder()
    async for chunk in chunks:
        messages.feed(chunk)
        while (message := messages.take(kind)) is not None:
            yield message


def _decode_frame(kind: Any, frame: bytearray) -> Any:
    if frame[0] != _PAIR or frame[1] > _MAX_ONE_BYTE_INT:
        raise ProtocolError(f"unreadable {kind.__name__}: not a versioned message")
    if frame[1] != PROTOCOL_VERSION:
        raise ProtocolMismatch(f"it speaks protocol {frame[1]}, not {PROTOCOL_VERSION}")
    try:
        return _decoder(kind).decode(frame[2:])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError(f"bad {kind.__name__}: {error}") from None


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)
