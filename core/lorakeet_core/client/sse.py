"""Parses server-sent events whose data is on one line, as OpenAI-compatible servers write them."""

import codecs
from collections.abc import Iterator


class EventParser:
    """Unlike aiohttp's line reader, this takes a line of any length, such as an echoed prompt."""

    def __init__(self) -> None:
        self.partial_line = bytearray()
        self._event = b""

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the type and the data of each event that the chunk completes."""
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0] = b"".join([self.partial_line, lines[0]])
            self.partial_line.clear()
        self.partial_line += rest
        for line in lines:
            name, colon, value = line.removeprefix(codecs.BOM_UTF8).strip().partition(b":")
            value = value.strip()
            if name == b"event" or not (name or colon):
                self._event = value
            elif name == b"data" and value:
                yield self._event, value
