"""The format of a KV file: a header, then a run of blocks. See docs/guides/kv.md."""

import math
import os
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgpack
import xxhash

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.purges import Tenancy
from lorakeet_node_agent.kv.options import aligned

MAGIC = b"LORAKEET"
FORMAT_VERSION = 2
# This version names no tenant. Its blocks keep it when they move to another disk.
UNLABELLED_VERSION = 1
MAX_BLOCKS = 256
SUFFIX = ".lkv"
DRAFT_SUFFIX = ".lkv-draft"
# Whatever has taken a file's name, opening it neither blocks nor leads out of the folder.
SAFE_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK
_OWN_NAME = re.compile(rf"[0-9a-f]{{32}}({re.escape(SUFFIX)}|{re.escape(DRAFT_SUFFIX)})")
_PREAMBLE = struct.Struct("<8sIIQ")  # Magic, version, then the fields' length and checksum.
_KEY_BYTES = 32
_CHECKSUM_BYTES = 8
_OTHER_FIELDS_BYTES = 1024


class DamagedHeader(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Header:
    model: str
    owner: RevisionId | None
    stride: int
    """The bytes of one block, with padding."""
    start: int
    """The first block's position in its conversation."""
    parent: bytes | None
    promise: float
    keys: list[bytes]
    checksums: bytes = b""
    tenancy: Tenancy | None = None

    @property
    def name(self) -> str:
        return file_name(self.keys[0])

    @property
    def size(self) -> int:
        return file_bytes(len(self.keys), self.stride)

    def offset(self, index: int) -> int:
        return header_bytes(len(self.keys)) + index * self.stride

    def matches_checksum(self, index: int, block: memoryview) -> bool:
        expected = self.checksums[index * _CHECKSUM_BYTES : (index + 1) * _CHECKSUM_BYTES]
        return checksum(self.keys[index], block) == expected


@dataclass(frozen=True)
class FoundFile:
    name: str
    size: int
    last_used: float
    header: Header | None
    """The header, or None if the file is in an unknown version of the format."""

    @property
    def tenancy(self) -> Tenancy | None:
        return self.header.tenancy if self.header else None


@dataclass
class Contents:
    """What a KV folder holds when it is opened."""

    files: list[FoundFile] = field(default_factory=list)
    budget_state: bytes = b""
    damaged: int = 0


def own_files(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        ours = (entry for entry in entries if _OWN_NAME.fullmatch(entry.name))
        return [entry for entry in ours if entry.is_file(follow_symlinks=False)]


def file_name(first_key: bytes) -> str:
    return first_key[:16].hex() + SUFFIX


def header_bytes(blocks: int) -> int:
    return aligned(_OTHER_FIELDS_BYTES + blocks * (_KEY_BYTES + _CHECKSUM_BYTES))


def file_bytes(blocks: int, stride: int) -> int:
    return header_bytes(blocks) + blocks * stride


def checksum(key: bytes, block: memoryview) -> bytes:
    """Hash a block with its key, so that the right bytes under another key do not pass."""
    hasher = xxhash.xxh3_64(key)
    hasher.update(block)
    return hasher.digest()


def pack_header(header: Header) -> bytes:
    tenancy = header.tenancy
    version = FORMAT_VERSION if tenancy else UNLABELLED_VERSION
    fields: bytes = msgpack.packb(
        {
            "model": header.model,
            "adapter": header.owner and (header.owner.name, header.owner.digest),
            "stride": header.stride,
            "start": header.start,
            "parent": header.parent,
            "promise": float(header.promise),
            "keys": b"".join(header.keys),
            "checksums": header.checksums,
        }
        | ({"tenant": tenancy.tenant, "purge": tenancy.purge} if tenancy else {})
    )
    preamble = _PREAMBLE.pack(MAGIC, version, len(fields), xxhash.xxh3_64_intdigest(fields))
    return preamble + fields


def read_header(read: Callable[[int], bytes]) -> Header | None:
    """Return the header, or None for an unknown version of the format. Raise DamagedHeader."""
    try:
        magic, version, length, expected = _PREAMBLE.unpack(read(_PREAMBLE.size))
        if magic == MAGIC and version not in (UNLABELLED_VERSION, FORMAT_VERSION):
            return None
        packed = read(min(length, header_bytes(MAX_BLOCKS)))
        if magic != MAGIC or xxhash.xxh3_64_intdigest(packed) != expected:
            raise ValueError("wrong checksum")
        fields = msgpack.unpackb(packed, max_array_len=MAX_BLOCKS)
        return _header_from(fields, _tenancy_from(fields) if version == FORMAT_VERSION else None)
    except (ValueError, TypeError, struct.error, msgpack.UnpackException) as error:
        raise DamagedHeader(str(error)) from None


def _tenancy_from(fields: object) -> Tenancy:
    match fields:
        case {"tenant": str(tenant), "purge": str(purge)}:
            return Tenancy(tenant, purge)
    raise ValueError("the tenant is missing")


def _header_from(fields: object, tenancy: Tenancy | None) -> Header:
    match fields:
        case {
            "model": str(model),
            "adapter": None | [str(), str()] as adapter,
            "stride": int(stride),
            "start": int(start),
            "parent": None | bytes() as parent,
            "promise": float(promise),
            "keys": bytes(keys),
            "checksums": bytes(checksums),
        }:
            owner = RevisionId(*adapter) if isinstance(adapter, Sequence) else None
            split = [keys[at : at + _KEY_BYTES] for at in range(0, len(keys), _KEY_BYTES)]
            header = Header(model, owner, stride, start, parent, promise, split, checksums, tenancy)
            if _is_sound(header):
                return header
    raise ValueError("a field is missing or impossible")


def _is_sound(header: Header) -> bool:
    """Check what a tier relies on: it deletes each key once, and follows parents to a root."""
    keys = header.keys
    chain = keys if header.parent is None else [header.parent, *keys]
    return (
        0 < len(keys) <= MAX_BLOCKS
        and len(header.checksums) == len(keys) * _CHECKSUM_BYTES
        and len(keys[-1]) == len(chain[0]) == _KEY_BYTES
        and len(set(chain)) == len(chain)
        and (header.start == 0 if header.parent is None else header.start > 0)
        and header.stride > 0
        and 0 < header.promise < math.inf
    )
