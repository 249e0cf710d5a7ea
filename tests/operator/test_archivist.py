"""What is erased from the archive, on SeaweedFS."""

import asyncio

from lorakeet_core.archive import Archive
from lorakeet_core.block_keys import RevisionId
from lorakeet_operator import archivist
from support.planning import NAME, World
from support.waiting import until

D = [f"sha256:{n:064}" for n in range(4)]


async def test_what_is_dropped_is_erased_soon_and_a_stray_only_late(s3, tiny_adapters, monkeypatch):
    def archived():
        return {key.split("/")[-2][-1] for key in s3.keys("tidy/v1/default")}

    def settle():
        before = world.records
        world.settle()
        tidier.note(before, world.records)

    monkeypatch.setattr(archivist, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(archivist, "DROPPED_SECONDS", 0)
    archive = await Archive.open("s3://adapters/tidy", "s", {"s": s3.secret()})
    for digest in D:
        await archive.write(RevisionId(NAME, digest), tiny_adapters["d"])
    s3.put("tidy/v1/notes/of/someone/else.txt", b"")
    world, tidier = World(), archivist.Archivist(lambda: asyncio.sleep(0, archive))
    world.configure(sources={"historyLimit": 2})
    for digest in D[1:]:
        world.write(digest)
        settle()
    running = asyncio.create_task(tidier.run())
    await until(lambda: archived() == {"0", "2", "3"})
    del world.wishes[NAME]
    settle()
    await until(lambda: not archived())
    running.cancel()

    await archive.write(RevisionId(NAME, D[0]), tiny_adapters["d"])
    monkeypatch.setattr(archivist, "STRAY_SECONDS", 0)
    tidier = archivist.Archivist(lambda: asyncio.sleep(0, archive))
    running = asyncio.create_task(tidier.run())
    await asyncio.sleep(0.1)
    assert archived() == {"0"}, "it has yet to hear what there is"
    settle()
    await until(lambda: s3.keys("tidy") == ["tidy/v1/notes/of/someone/else.txt"])
    running.cancel()
