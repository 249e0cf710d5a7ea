"""A KV disk: its files' headers, their blocks, and its budget's state."""

import io
import math
import mmap
import struct
import tempfile
from dataclasses import replace
from hashlib import sha256, shake_128
from pathlib import Path

import xxhash

from integration.fuzz.mutations import mutate_json, mutate_messages
from integration.fuzz.target import Target, bounded
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.purges import Tenancy
from lorakeet_node_agent.kv import file_format
from lorakeet_node_agent.kv.disk.directory import Folder
from lorakeet_node_agent.kv.disk.write_budget import DAY, WriteBudget
from lorakeet_node_agent.kv.file_format import DamagedHeader, Header, pack_header, read_header

STRIDE = 4096
DAILY = 10**9
NOW = 1.8e9
PREAMBLE = struct.Struct("<8sIIQ")
# Which file, what is done to it, at which offset, and with which number.
STEP = struct.Struct("<BBHH")
KEYS = [sha256(bytes([number])).digest() for number in range(5)]
BLOCKS = {key: shake_128(key).digest(STRIDE) for key in KEYS}
TENANCY = Tenancy("team", "1f")
REVISION = RevisionId("team/sql", "sha256:1")
HEADERS = (
    Header("model", None, STRIDE, 0, None, 1.0, KEYS[:2], tenancy=TENANCY),
    Header("model", REVISION, STRIDE, 2, KEYS[1], 0.5, KEYS[2:], tenancy=TENANCY),
)


def sealed(fields: bytes) -> bytes:
    checksum = xxhash.xxh3_64_intdigest(fields)
    return (
        PREAMBLE.pack(file_format.MAGIC, file_format.FORMAT_VERSION, len(fields), checksum) + fields
    )


def check_header(fields: bytes) -> bool:
    try:
        with bounded(fields):
            header = read_header(io.BytesIO(sealed(fields)).read)
    except DamagedHeader:
        return False
    assert read_header(io.BytesIO(pack_header(header)).read) == header
    keys = header.keys
    assert 0 < len(keys) <= file_format.MAX_BLOCKS and len(header.checksums) == 8 * len(keys)
    assert {len(key) for key in keys} == {32}
    # A tier deletes each key once, and follows parents until there is none.
    assert len(set(keys)) == len(keys) and header.parent not in keys
    assert header.start >= 0 and (header.parent is None) == (header.start == 0)
    assert header.stride > 0 and 0 < header.promise < math.inf
    return True


def check_damage(steps: bytes) -> int:
    """Whatever is done to the files, a block that is read is the one written under its key."""
    images = [bytearray(image) for image in IMAGES]
    is_forged = False
    for which, action, at, number in STEP.iter_unpack(steps[: len(steps) // STEP.size * STEP.size]):
        is_forged |= _damage(images[which % 2], images[which // 2 % 2], action % 6, at, number)
    with tempfile.TemporaryDirectory() as path:
        for header, image in zip(WRITTEN, images, strict=True):
            Path(path, header.name).write_bytes(image)
        folder = Folder(Path(path))
        try:
            contents = folder.open()
            found = [file.header for file in contents.files if file.header]
            assert len(contents.files) + contents.damaged == len(WRITTEN)
            assert len(file_format.own_files(Path(path))) == len(contents.files)
            assert is_forged or all(header in WRITTEN for header in found)
            for header, image, whole in zip(WRITTEN, images, IMAGES, strict=True):
                # As an agent reads that was running when the damage came.
                intact = _read(folder, header, 0) if Path(path, header.name).exists() else 0
                assert image != whole or (header in found and intact == len(header.keys))
            ours = [header for header in found if header.stride == STRIDE]
            return sum(_read(folder, h, first) for h in ours for first in range(len(h.keys)))
        finally:
            folder.close()


def _damage(image: bytearray, other: bytearray, action: int, at: int, number: int) -> bool:
    """True if it has forged the header's checksum."""
    page = at % 4 * STRIDE
    other_page = number % 4 * STRIDE
    match action:
        case 0 | 1 if image:
            image[(at % 512 if action else at) % len(image)] ^= number % 256
        case 2:
            del image[at:]
        case 3:
            image[page : page + STRIDE] = other[other_page : other_page + STRIDE]
        case 4:
            image[at : at + number % STRIDE] = bytes(number % STRIDE)
        case 5 if len(image) >= PREAMBLE.size:
            length = PREAMBLE.unpack_from(image)[2]
            head = sealed(bytes(image[PREAMBLE.size : PREAMBLE.size + length]))
            image[: len(head)] = head
            return True
    return False


def _read(folder: Folder, header: Header, first: int) -> int:
    keys = header.keys[first:]
    views = [memoryview(mmap.mmap(-1, STRIDE)) for _ in keys]
    intact = folder.read(header, first, views)
    assert [bytes(view) for view in views[:intact]] == [BLOCKS.get(key) for key in keys[:intact]]
    return intact


def check_budget_state(budget_state: bytes) -> bool:
    budget = WriteBudget(DAILY, NOW)
    with bounded(budget_state):
        is_read = budget.resume(budget_state, NOW)
    again = WriteBudget(DAILY, NOW)
    assert again.resume(budget.state(), NOW) and again.state() == budget.state()
    assert 0 <= budget.left(NOW) <= DAILY and (is_read or budget.left(NOW) == DAILY)
    assert budget.allowance(1.0, STRIDE, NOW) <= DAILY
    # No state stops a disk for longer than a day.
    assert budget.left(NOW + 1.1 * DAY) == DAILY
    return is_read


def _write() -> tuple[list[Header], list[bytes]]:
    with tempfile.TemporaryDirectory() as path:
        folder = Folder(Path(path))
        written = []
        for header in HEADERS:
            pages = [memoryview(mmap.mmap(-1, STRIDE)) for _ in header.keys]
            for key, page in zip(header.keys, pages, strict=True):
                page[:] = BLOCKS[key]
            written.append(folder.write(header, pages, None))
        folder.close()
        return written, [Path(path, header.name).read_bytes() for header in written]


def _budget_state(*hours_ago: int) -> bytes:
    budget = WriteBudget(DAILY, NOW)
    for hours in hours_ago:
        budget.charge(DAILY // 10, NOW - hours * 3600)
    return budget.state()


WRITTEN, IMAGES = _write()
_LONGEST = replace(
    WRITTEN[0],
    keys=[bytes([number]) * 32 for number in range(file_format.MAX_BLOCKS)],
    checksums=bytes(8 * file_format.MAX_BLOCKS),
)
TARGETS = {
    "kv_header": Target(
        check_header,
        [pack_header(header)[PREAMBLE.size :] for header in (*WRITTEN, _LONGEST)],
        mutate_messages,
    ),
    "kv_damage": Target(
        check_damage,
        [
            b"",
            *(STEP.pack(1, action, 8193, 1) for action in range(6)),
            STEP.pack(0, 1, 33, 1) + STEP.pack(0, 5, 0, 0),
        ],
    ),
    "kv_budget_state": Target(
        check_budget_state, [_budget_state(), _budget_state(0, 5, 23, 30, -2)], mutate_json
    ),
}
