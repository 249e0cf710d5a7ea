"""The identity of a KV block, the same in every tier, process and machine."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256

from lorakeet_core.protocol.digests import hash_fields

BLOCK_TOKENS = 16
KEY_VERSION = 1
TOKEN_BYTES = 4
_BLOCK_BYTES = TOKEN_BYTES * BLOCK_TOKENS
LANDMARK_SPACING = 16
EARLY_LANDMARKS = (0, 1, 3, 7)


@dataclass(frozen=True, order=True)
class RevisionId:
    """One immutable set of weights under one adapter's `namespace/name`."""

    name: str
    digest: str

    def __post_init__(self) -> None:
        if not self.name or not self.digest:
            raise ValueError("a revision needs an adapter name and a digest")


def root_key(
    model_identity: str, revision: RevisionId | None, tenant: str, salt: str | None = None
) -> bytes:
    """The parent of a sequence's first block. `revision` is None for the base model."""
    fields = [("lorakeet-block-key", str(KEY_VERSION)), ("model", model_identity)]
    if revision is None:
        fields.append(("no-adapter", ""))
    else:
        fields += [("adapter", revision.name), ("revision", revision.digest)]
    fields.append(("tenant", tenant))
    fields.append(("no-salt", "") if salt is None else ("salt", salt))
    return hash_fields((label, value.encode()) for label, value in fields)


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def unpack_tokens(packed: bytes) -> list[int]:
    return list(struct.unpack_from(f"<{len(packed) // TOKEN_BYTES}I", packed))


def block_keys(parent: bytes, tokens: Sequence[int]) -> list[bytes]:
    """One key for each whole block of `tokens`, chained from a root or from the last key."""
    return packed_block_keys(parent, pack_tokens(tokens))


def packed_block_keys(parent: bytes, packed: bytes) -> list[bytes]:
    return [
        parent := sha256(parent + packed[start : start + _BLOCK_BYTES]).digest()
        for start in range(0, len(packed) - _BLOCK_BYTES + 1, _BLOCK_BYTES)
    ]


def is_landmark(position: int) -> bool:
    """Whether a level below the device announces the key at this position of a conversation.

    Every 16th, since a disk holds millions; and the 1st, 2nd, 4th and 8th, for short ones.
    """
    return position in EARLY_LANDMARKS or (position + 1) % LANDMARK_SPACING == 0


@lru_cache(maxsize=1)  # A router asks once for each agent that it considers.
def landmarks(blocks: int) -> Sequence[int]:
    """The positions of the landmarks of a conversation of so many blocks."""
    early = [position for position in EARLY_LANDMARKS if position < blocks]
    return (*early, *range(LANDMARK_SPACING - 1, blocks, LANDMARK_SPACING))


def reusable_blocks(tokens: int) -> int:
    """How many blocks may come from a cache: the last token must be run, to get its logits."""
    return (tokens - 1) // BLOCK_TOKENS
