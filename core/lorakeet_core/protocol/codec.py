"""Wire messages as versioned MessagePack: each is the pair [protocol version, fields]."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, TypeVar

import msgpack
from pydantic import TypeAdapter, ValidationError

from lorakeet_core.errors import ProtocolError
from lorakeet_core.protocol.generate import Output
from lorakeet_core.validation import explain

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 256 * 1024**2

T = TypeVar("T")
_validators: dict[type, TypeAdapter[Any]] = {}


def encode(message: object) -> bytes:
    # A refusal may quote a file name that is not Unicode, and that must not break a stream.
    packed: bytes = msgpack.packb(
        (PROTOCOL_VERSION, message), default=vars, unicode_errors="backslashreplace"
    )
    return packed


def encode_output(output: Output) -> bytes:
    """Without its empty fields, which a router would have to check for every token."""
    return encode({name: value for name, value in vars(output).items() if value})


def decode(kind: type[T], data: bytes) -> T:
    try:
        # As in a stream, nothing is built of a message that is not all there.
        framer = msgpack.Unpacker(max_buffer_size=len(data) + 1)
        framer.feed(data)
        framer.skip()
        return _check(kind, msgpack.unpackb(data))
    except (ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"unreadable {kind.__name__}: {error}") from None


class StreamDecoder:
    """Each message as soon as its last byte is in, however the bytes are split.

    Nothing is built before then: msgpack would make room for what each header announces, and count
    only its unread bytes against the limit.
    """

    def __init__(self) -> None:
        self._framer = msgpack.Unpacker(max_buffer_size=MAX_MESSAGE_BYTES, read_size=4096)
        self._unpacker = msgpack.Unpacker(max_buffer_size=MAX_MESSAGE_BYTES, read_size=4096)
        self._fed = self._taken = 0

    def feed(self, data: bytes) -> None:
        try:
            self._unpacker.feed(data)
            self._framer.feed(data)
        except msgpack.BufferFull:
            raise ProtocolError("a message is too large") from None
        self._fed += len(data)

    def take(self, kind: type[T]) -> T | None:
        if self._fed == self._taken:
            return None
        try:
            self._framer.skip()
            frame = self._unpacker.unpack()
        except msgpack.OutOfData:
            return None
        except (ValueError, msgpack.UnpackException) as error:
            raise ProtocolError(f"unreadable {kind.__name__}: {error}") from None
        self._taken = self._unpacker.tell()
        return _check(kind, frame)


async def decode_stream(kind: type[T], chunks: AsyncIterable[bytes]) -> AsyncIterator[T]:
    messages = StreamDecoder()
    async for chunk in chunks:
        messages.feed(chunk)
        while (message := messages.take(kind)) is not None:
            yield message


def _check(kind: type[T], frame: object) -> T:
    match frame:
        case [int(version), fields] if abs(version - PROTOCOL_VERSION) <= 1:
            try:
                # Past the adapter's own method, which only adds time to every token.
                message: T = validator(kind).validator.validate_python(fields)
                return message
            except ValidationError as error:
                raise ProtocolError(f"bad {kind.__name__}: {explain(error)}") from None
        case [int(version), _]:
            raise ProtocolError(
                f"the peer speaks protocol {version} and this release {PROTOCOL_VERSION}: "
                "upgrade one release at a time"
            )
    raise ProtocolError(f"unreadable {kind.__name__}: not a versioned message")


def validator(kind: type[T]) -> TypeAdapter[T]:
    if kind not in _validators:
        _validators[kind] = TypeAdapter(kind)
    return _validators[kind]
