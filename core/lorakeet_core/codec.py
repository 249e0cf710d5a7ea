"""Wire messages as versioned MessagePack: each is the pair [protocol version, fields]."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, TypeVar

import msgpack
from pydantic import TypeAdapter, ValidationError

from lorakeet_core.errors import ProtocolError, quoted
from lorakeet_core.schema import explain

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


def decode(kind: type[T], data: bytes) -> T:
    try:
        return _check(kind, msgpack.unpackb(data))
    except (ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"unreadable {kind.__name__}: {error}") from None


async def decode_stream(kind: type[T], chunks: AsyncIterable[bytes]) -> AsyncIterator[T]:
    """Each message as soon as its last byte is in, however the bytes are split."""
    unpacker = msgpack.Unpacker(max_buffer_size=MAX_MESSAGE_BYTES, read_size=4096)
    async for chunk in chunks:
        try:
            unpacker.feed(chunk)
            frames = list(unpacker)
        except (ValueError, msgpack.UnpackException) as error:
            raise ProtocolError(f"unreadable {kind.__name__}: {error}") from None
        for frame in frames:
            yield _check(kind, frame)


def _check(kind: type[T], frame: object) -> T:
    match frame:
        case [int(version), fields] if abs(version - PROTOCOL_VERSION) <= 1:
            try:
                return validator(kind).validate_python(fields)
            except ValidationError as error:
                raise ProtocolError(f"bad {kind.__name__}: {explain(error)}") from None
        case [version, _]:
            raise ProtocolError(
                f"the peer speaks protocol {quoted(version)} and this release {PROTOCOL_VERSION}: "
                "upgrade one release at a time"
            )
    raise ProtocolError(f"unreadable {kind.__name__}: not a versioned message")


def validator(kind: type[T]) -> TypeAdapter[T]:
    if kind not in _validators:
        _validators[kind] = TypeAdapter(kind)
    return _validators[kind]
