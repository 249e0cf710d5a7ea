"""What each token adds to a reply, as bytes, since a token may hold part of a character."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

TOOL_CALL, TOOL_CALL_END, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
MARKUP = (TOOL_CALL, TOOL_CALL_END, PYTHON_TAG)
"""Under tools or a grammar these count as text, even where they are special tokens."""

Speller = Callable[[str], bytes]

# A byte-level vocabulary writes a printable byte as itself, and the rest from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(0x100)} - _PRINTABLE))
}
_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PLAIN_STEPS = {"ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"}


def speller_of(decoder: Mapping[str, Any] | None) -> Speller | None:
    """For tokenizer.json's `decoder`. None if a token's text depends on its neighbours."""
    steps = list(_steps(decoder)) if decoder else []
    kinds = {step["type"] for step in steps}
    if kinds == {"ByteLevel"}:
        return _byte_level
    patterns = [(s["pattern"].get("String"), s["content"]) for s in steps if s["type"] == "Replace"]
    patterns += [(step["replacement"], " ") for step in steps if step["type"] == "Metaspace"]
    if not kinds or kinds - _PLAIN_STEPS or not all(old for old, _ in patterns):
        return None

    def spell(piece: str) -> bytes:
        if "ByteFallback" in kinds and (match := _FALLBACK.fullmatch(piece)):
            return bytes.fromhex(match[1])
        for old, new in patterns:
            piece = piece.replace(old, new)
        return piece.encode()

    return spell


def _steps(decoder: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if decoder["type"] == "Sequence":
        for step in decoder["decoders"]:
            yield from _steps(step)
    else:
        yield decoder


def _byte_level(piece: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, piece))
    except KeyError:  # An added token is written as it is.
        return piece.encode()
