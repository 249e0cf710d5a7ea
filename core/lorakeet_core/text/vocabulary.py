"""Builds tokenizers that share a vocabulary's memory, and turns single tokens into bytes."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from tokenizers import AddedToken, Tokenizer

from lorakeet_core.protocol.digests import digest_fields
from lorakeet_core.protocol.tokenizer import AddedTokenSpec, PromptFrame, TokenizerBundle

STEPS = ("normalizer", "pre_tokenizer", "decoder")
_NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}

TOOL_CALL = "<tool_call>"
TOOL_CALL_END = "</tool_call>"

TokenToBytes = Callable[[str], bytes]
"""Gives the bytes that a token adds to a reply, which may be only part of a character."""

# A byte-level vocabulary writes a printable byte as itself, and the rest from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(0x100)} - _PRINTABLE))
}
_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PLAIN_STEPS = {"ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"}


def bundle_digest(bundle: TokenizerBundle) -> str:
    fields = (
        (name, json.dumps(getattr(bundle, name), sort_keys=True).encode())
        for name in ("tokenizer_json", "chat_template", "special_tokens", "stop_tokens")
    )
    return digest_fields(fields)


def without_vocabulary(spec: Mapping[str, Any]) -> Tokenizer:
    """Build a tokenizer with all the steps of a tokenizer.json but its model. It loads at once."""
    steps = {step: spec.get(step) for step in (*STEPS, "post_processor")}
    tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(steps | {"model": _NO_MODEL}))
    return tokenizer


def with_other_tokens(base: Tokenizer, added: Iterable[AddedTokenSpec]) -> Tokenizer:
    tokenizer = Tokenizer(base.model)
    for step in STEPS:
        if (shared := getattr(base, step)) is not None:
            setattr(tokenizer, step, shared)
    add_tokens(tokenizer, added)
    return tokenizer


def decoder_of(tokenizer: Tokenizer) -> dict[str, Any] | None:
    """Return the tokenizer's decoder as tokenizer.json has it."""
    return json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else None


def add_tokens(tokenizer: Tokenizer, added: Iterable[AddedTokenSpec]) -> None:
    tokenizer.add_tokens([AddedToken(**asdict(token)) for token in added])


def ids_of(tokenizer: Tokenizer, *tokens: str | None) -> tuple[int, ...]:
    """Return the ids of those of the tokens that the tokenizer has."""
    ids = (tokenizer.token_to_id(token) for token in tokens if token)
    return tuple(id_ for id_ in ids if id_ is not None)


def frame_of(tokenizer: Tokenizer) -> PromptFrame:
    """Return the tokens that a tokenizer puts around a text. Raises ValueError if it does more."""
    trial = "a b 1"
    framed = tokenizer.encode(trial)
    ids = framed.ids
    plain = tokenizer.encode(trial, add_special_tokens=False).ids
    start = framed.sequence_ids.index(0) if 0 in framed.sequence_ids else len(ids)
    if ids[start : start + len(plain)] != plain or framed.sequence_ids.count(0) > len(plain):
        raise ValueError("its post_processor does more than put tokens around the text")
    return PromptFrame(tuple(ids[:start]), tuple(ids[start + len(plain) :]))


def make_token_to_bytes(decoder: Mapping[str, Any] | None) -> TokenToBytes | None:
    """Return the function for a `decoder`, or None if a token's text depends on its neighbours."""
    steps = list(_steps(decoder)) if decoder else []
    kinds = {step["type"] for step in steps}
    if kinds == {"ByteLevel"}:
        return _byte_level
    patterns = [(s["pattern"].get("String"), s["content"]) for s in steps if s["type"] == "Replace"]
    patterns += [(step["replacement"], " ") for step in steps if step["type"] == "Metaspace"]
    if not kinds or kinds - _PLAIN_STEPS or not all(old for old, _ in patterns):
        return None

    def to_bytes(piece: str) -> bytes:
        if "ByteFallback" in kinds and (match := _FALLBACK.fullmatch(piece)):
            return bytes.fromhex(match[1])
        for old, new in patterns:
            piece = piece.replace(old, new)
        return piece.encode()

    return to_bytes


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
