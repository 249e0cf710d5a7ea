"""Encodes and sends responses that grow with the fleet, a little at a time."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lorakeet_core.runtime.batches import batches

T = TypeVar("T")


class EncodedArray:
    """A JSON array that is encoded as it is filled, so that its items need not be kept."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []

    def extend(self, items: Sequence[object]) -> None:
        if items:
            self.pieces.append((b"," if self.pieces else b"") + to_json(items)[1:-1])


async def encode_each(
    groups: AsyncIterable[Iterable[T]], describe: Callable[[T], object]
) -> EncodedArray:
    array = EncodedArray()
    async for group in groups:
        array.extend([describe(item) for item in group])
    return array


def object_pieces(fields: Mapping[str, object]) -> list[bytes]:
    """Encode a JSON object, any of whose own values may be an `EncodedArray`."""
    pieces = [b"{"]
    for number, (key, value) in enumerate(fields.items()):
        pieces[-1] += (b"," if number else b"") + to_json(key) + b":"
        if isinstance(value, EncodedArray):
            pieces[-1] += b"["
            pieces += [*value.pieces, b"]"]
        else:
            pieces[-1] += to_json(value)
    pieces[-1] += b"}"
    return pieces


class PiecesResponse(Response):
    """A response whose body is never joined, and goes out only as fast as its client reads."""

    def __init__(
        self,
        pieces: Sequence[bytes],
        headers: Mapping[str, str] | None = None,
        media_type: str = "application/json",
    ) -> None:
        length = {"content-length": str(sum(map(len, pieces)))}
        super().__init__(headers={**(headers or {}), **length}, media_type=media_type)
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        async for (piece,) in batches(self._pieces, 1):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})
