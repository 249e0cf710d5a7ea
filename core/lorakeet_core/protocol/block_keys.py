"""The identity of a KV block, the same in every tier, process and machine."""

import math
from array import array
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


@dataclass(frozen=True)
class Activation:
    """Where an activated LoRA adapter comes on. Earlier tokens have the base model's KV."""

    revision: RevisionId
    position: int

    def shared_blocks(self, block_tokens: int = BLOCK_TOKENS) -> int:
        """Return how many leading blocks are the base model's."""
        return self.position // block_tokens

    def fork(self, parent: bytes) -> bytes:
        """Return what stands for the parent key of the block in which the adapter comes on."""
        fields = [
            ("adapter", self.revision.name),
            ("revision", self.revision.digest),
            ("activated-at", str(self.position)),
        ]
        return hash_fields([("parent", parent), *((name, text.encode()) for name, text in fields)])


def find_activation(
    revision: RevisionId, invocation: Sequence[int], packed_prompt: bytes
) -> Activation | None:
    """Return the start of the prompt's last invocation, or None if it has none."""
    wanted = pack_tokens(invocation)
    end = len(packed_prompt)
    while (start := packed_prompt.rfind(wanted, 0, end)) >= 0:
        if start % TOKEN_BYTES == 0:
            return Activation(revision, start // TOKEN_BYTES)
        end = start + len(wanted) - 1  # These bytes straddle tokens.
    return None


def root_key(
    model_identity: str,
    revision: RevisionId | None,
    tenant: str,
    salt: str | None = None,
    purge: str = "",
) -> bytes:
    """Return the parent key of a sequence's first block.

    The base model has no `revision` here, and neither has an activated adapter. `purge` is the id
    of the tenant's last purge, if it has had one.
    """
    fields = [("lorakeet-block-key", str(KEY_VERSION)), ("model", model_identity)]
    if revision is None:
        fields.append(("no-adapter", ""))
    else:
        fields += [("adapter", revision.name), ("revision", revision.digest)]
    fields.append(("tenant", tenant))
    fields.append(("no-salt", "") if salt is None else ("salt", salt))
    if purge:
        fields.append(("purge", purge))
    return hash_fields((label, value.encode()) for label, value in fields)


def token_array(tokens: Sequence[int] | bytes) -> "array[int]":
    """Return a new array of ids, or of packed ones. Copying an array makes no object for each."""
    return array("I", tokens)


def pack_tokens(tokens: Sequence[int]) -> bytes:
    """Return four bytes for each id. They are little-endian, as is every CPU that torch runs on."""
    return token_array(tokens).tobytes()


def unpack_tokens(packed: bytes) -> list[int]:
    return token_array(packed).tolist()


def block_keys(
    parent: bytes, tokens: Sequence[int], activation: Activation | None = None, first: int = 0
) -> list[bytes]:
    """Return a key for each whole block of `tokens`, chained from a root or an earlier key.

    The tokens begin with the sequence's block number `first`, which only an activation needs.
    """
    return packed_block_keys(parent, pack_tokens(tokens), activation, first)


def packed_block_keys(
    parent: bytes, packed: bytes, activation: Activation | None = None, first: int = 0
) -> list[bytes]:
    if activation and (shared := activation.shared_blocks() - first) >= 0:
        keys = packed_block_keys(parent, packed[: shared * _BLOCK_BYTES])
        fork = activation.fork(keys[-1] if keys else parent)
        return keys + packed_block_keys(fork, packed[shared * _BLOCK_BYTES :])
    return [
        parent := sha256(parent + packed[start : start + _BLOCK_BYTES]).digest()
        for start in range(0, len(packed) - _BLOCK_BYTES + 1, _BLOCK_BYTES)
    ]


def is_landmark(position: int) -> bool:
    """Return whether the block at this position of a sequence is a landmark.

    A disk holds millions of blocks, so the tiers below the device tell routers only of a sample,
    the landmarks: every 16th block, and the 1st, 2nd, 4th and 8th for short sequences.
    """
    return position in EARLY_LANDMARKS or (position + 1) % LANDMARK_SPACING == 0


@lru_cache(maxsize=4)  # A router asks once for each tier.
def landmarks(blocks: int, span: int = 1) -> Sequence[int]:
    """Return the positions of the landmarks in a sequence of this many blocks.

    An engine whose own block spans several of ours has only the landmarks that end one.
    """
    early = [at for at in EARLY_LANDMARKS if at < blocks and (at + 1) % span == 0]
    spacing = math.lcm(LANDMARK_SPACING, span)
    return (*early, *range(spacing - 1, blocks, spacing))


def reusable_blocks(tokens: int) -> int:
    """Return how many blocks may come from a cache. The last token must run, to give logits."""
    return (tokens - 1) // BLOCK_TOKENS
