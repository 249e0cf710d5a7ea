"""Remembers the block keys of recent prompts, so that a chat's turn hashes only its new tokens."""

from collections.abc import Sequence
from functools import lru_cache

from lorakeet_core.protocol.block_keys import (
    BLOCK_TOKENS,
    TOKEN_BYTES,
    Activation,
    pack_tokens,
    packed_block_keys,
)

_SPAN_BLOCKS = 64
_SPAN_BYTES = _SPAN_BLOCKS * BLOCK_TOKENS * TOKEN_BYTES
# These spans are two million tokens, which is more than a device holds, and take about 20 MB.
_SPANS = 2048

# A span is found by its parent key, which covers the tenant, so timing reveals no other's prompt.
_remembered_keys = lru_cache(maxsize=_SPANS)(packed_block_keys)


def forget_prompts() -> None:
    """Drop every tenant's spans, which hold its tokens. The next turns hash theirs again."""
    _remembered_keys.cache_clear()


def prompt_keys(root: bytes, prompt: Sequence[int], activation: Activation | None) -> list[bytes]:
    """Return the key of each of a prompt's full blocks."""
    packed = pack_tokens(prompt)
    keys: list[bytes] = []
    for start in range(0, len(packed), _SPAN_BYTES):
        span = packed[start : start + _SPAN_BYTES]
        first = len(keys)
        # Spans before an activation are the base model's, whichever adapter follows.
        is_shared = activation is None or activation.shared_blocks() >= first + _SPAN_BLOCKS
        keys_of = _remembered_keys if len(span) == _SPAN_BYTES else packed_block_keys
        keys += keys_of(keys[-1] if keys else root, span, None if is_shared else activation, first)
    return keys
