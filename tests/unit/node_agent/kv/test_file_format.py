"""The KV files, built from docs/guides/kv.md alone. Every release must open them."""

import mmap
import struct

import msgpack
import pytest
import xxhash

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_node_agent.kv.disk.directory import Folder
from lorakeet_node_agent.kv.disk.write_budget import WriteBudget

KEYS = [bytes([number]) * 32 for number in range(1, 101)]
BLOCKS = [key * 128 for key in reversed(KEYS)]
NAME = "01" * 16 + ".lkv"


def documented(version, **more):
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
        | more
    )
    preamble = b"LORAKEET" + struct.pack(
        "<IIQ", version, len(fields), xxhash.xxh3_64_intdigest(fields)
    )
    return (preamble + fields).ljust(8192, b"\0") + b"".join(BLOCKS)


@pytest.mark.parametrize(
    ("content", "tenancy"),
    [(documented(1), None), (documented(2, tenant="other", purge="1f"), ("other", "1f"))],
    ids=["version 1", "version 2"],
)
def test_a_file_opens_and_is_written_back_the_same(tmp_path, content, tenancy):
    (tmp_path / NAME).write_bytes(content)
    folder = Folder(tmp_path)
    views = [memoryview(mmap.mmap(-1, 4096)) for _ in KEYS]
    (header,) = (file.header for file in folder.open().files)
    assert (header.owner, header.start) == (RevisionId("team/sql", "sha256:revision"), 7)
    assert header.tenancy == tenancy
    assert folder.read(header, 0, views) == 100 and list(map(bytes, views)) == BLOCKS
    folder.delete(header)
    folder.write(header, views, None)
    folder.close()
    assert (tmp_path / NAME).read_bytes() == content


def test_a_budget_state_opens():
    budget = WriteBudget(1000, now := 900 * 2_000_000)
    assert budget.resume(b'{"version":1,"spent":[[1999800,500],[1999910,600],[2000000,30]]}', now)
    assert budget.allowance(1.0, 1, now) == 370
