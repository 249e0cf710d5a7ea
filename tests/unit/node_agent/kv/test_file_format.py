"""Version 1 of the KV files, built from docs/guides/kv.md alone. Every release must open it."""

import mmap
import struct

import msgpack
import xxhash

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_node_agent.kv.disk.directory import Folder
from lorakeet_node_agent.kv.disk.write_budget import WriteBudget

KEYS = [bytes([number]) * 32 for number in range(1, 101)]
BLOCKS = [key * 128 for key in reversed(KEYS)]
NAME = "01" * 16 + ".lkv"


def version_1():
    fields = msgpack.packb(
        {
            "model": "sha256:model",
            "adapter": ["team/sql", "sha256:revision"],
            "stride": 4096,
            "start": 7,
            "parent": bytes(32),
            "promise": 1.5,
            "keys": b"".join(KEYS),
            "checksums": b"".join(
                xxhash.xxh3_64_intdigest(key + block).to_bytes(8, "big")
                for key, block in zip(KEYS, BLOCKS, strict=True)
            ),
        }
    )
    preamble = b"LORAKEET" + struct.pack("<IIQ", 1, len(fields), xxhash.xxh3_64_intdigest(fields))
    return (preamble + fields).ljust(8192, b"\0") + b"".join(BLOCKS)


def test_a_file_opens_and_is_written_back_the_same(tmp_path):
    (tmp_path / NAME).write_bytes(version_1())
    folder = Folder(tmp_path)
    views = [memoryview(mmap.mmap(-1, 4096)) for _ in KEYS]
    (header,) = (file.header for file in folder.open().files)
    assert (header.owner, header.start) == (RevisionId("team/sql", "sha256:revision"), 7)
    assert folder.read(header, 0, views) == 100 and list(map(bytes, views)) == BLOCKS
    folder.delete(header)
    folder.write(header, views, None)
    folder.close()
    assert (tmp_path / NAME).read_bytes() == version_1()


def test_a_budget_state_opens():
    budget = WriteBudget(1000, now := 900 * 2_000_000)
    assert budget.resume(b'{"version":1,"spent":[[1999800,500],[1999910,600],[2000000,30]]}', now)
    assert budget.allowance(1.0, 1, now) == 370
