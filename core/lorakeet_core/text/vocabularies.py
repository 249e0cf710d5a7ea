"""Builds tokenizers from their parts. Those that share a vocabulary share its memory."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from lorakeet_core.digests import digest_fields
from lorakeet_core.wire import Frame, NewToken, TokenizerBundle

STEPS = ("normalizer", "pre_tokenizer", "decoder")
_NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}


def bundle_digest(bundle: TokenizerBundle) -> str:
    fields = (
        (name, json.dumps(getattr(bundle, name), sort_keys=True).encode())
        for name in ("tokenizer_json", "chat_template", "special_tokens", "stop_tokens")
    )
    return digest_fields(fields)


def without_vocabulary(spec: Mapping[str, Any]) -> Tokenizer:
    """All the other steps of a tokenizer.json. It loads at once."""
    steps = {step: spec.get(step) for step in (*STEPS, "post_processor")}
    tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(steps | {"model": _NO_MODEL}))
    return tokenizer


def with_other_tokens(base: Tokenizer, added: Iterable[NewToken]) -> Tokenizer:
    tokenizer = Tokenizer(base.model)
    for step in STEPS:
        if (shared := getattr(base, step)) is not None:
            setattr(tokenizer, step, shared)
    add_tokens(tokenizer, added)
    return tokenizer


def decoder_of(tokenizer: Tokenizer) -> dict[str, Any] | None:
    """As tokenizer.json has it."""
    return json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else None


def add_tokens(tokenizer: Tokenizer, added: Iterable[NewToken]) -> None:
    tokenizer.add_tokens([AddedToken(**vars(token)) for token in added])


def ids_of(tokenizer: Tokenizer, *tokens: str | None) -> tuple[int, ...]:
    """Of those that it has."""
    ids = (tokenizer.token_to_id(token) for token in tokens if token)
    return tuple(id_ for id_ in ids if id_ is not None)


def frame_of(tokenizer: Tokenizer) -> Frame:
    """Raises ValueError if it does more than put tokens around a text."""
    framed = tokenizer.encode(trial := "a b 1")
    ids, plain = framed.ids, tokenizer.encode(trial, add_special_tokens=False).ids
    start = framed.sequence_ids.index(0) if 0 in framed.sequence_ids else len(ids)
    if ids[start : start + len(plain)] != plain or framed.sequence_ids.count(0) > len(plain):
        raise ValueError("its post_processor does more than put tokens around the text")
    return Frame(tuple(ids[:start]), tuple(ids[start + len(plain) :]))
