"""What is erased from the archive, on SeaweedFS."""

import asyncio
from dataclasses import replace

import pytest

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import SourcePolicy
from lorakeet_core.storage.archive import Archive
from lorakeet_operator import archive_gc
from support.planning import NAME, World
from support.waiting import until

D = [f"sha256:{n:064}" for n in range(4)]


@pytest.fixture
async def archive(s3, tiny_adapters, monkeypatch):
    """It has every revision of D."""
    monkeypatch.setattr(archive_gc, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(archive_gc, "DROPPED_SECONDS", 0)
    s3.erase("tidy")
    policy = SourcePolicy(archive_uri="s3://adapters/tidy", archive_secret="s", installation="ours")
    archive = await Archive.open(policy, {"s": s3.secret()})
    await archive.claim()
    for digest in D:
        await archive.write(RevisionId(NAME, digest), tiny_adapters["d"])
    return archive


def archived(s3):
    return {key.split("/")[-2][-1] for key in s3.keys("tidy/v1/default")}


class Tidied(World):
    def __init__(self, archive):
        super().__init__()
        self.tidier = archive_gc.ArchiveGC(lambda: asyncio.sleep(0, archive))
        self.running = asyncio.create_task(self.tidier.run())

    def settle(self):
        before = self.records
        super().settle()
        self.tidier.note(before, self.records)


async def test_what_is_dropped_is_erased_soon_and_a_stray_only_with_its_adapter(
    s3, archive, monkeypatch
):
    monkeypatch.setattr(archive_gc, "STRAY_SECONDS", 0)
    world = Tidied(archive)
    world.configure(sources={"historyLimit": 2})
    for digest in D[1:]:
        world.write(digest)
        world.settle()
    await until(lambda: "1" not in archived(s3))
    await asyncio.sleep(0.1)
    assert archived(s3) == {"0", "2", "3"}
    del world.wishes[NAME]
    world.settle()
    await until(lambda: not archived(s3))
    world.running.cancel()


async def test_the_revisions_of_an_unknown_adapter_are_erased_only_late(s3, archive, monkeypatch):
    s3.put("tidy/v1/notes/of/someone/else.txt", b"")
    patient = Tidied(archive)
    patient.settle()
    await asyncio.sleep(0.1)
    patient.running.cancel()
    monkeypatch.setattr(archive_gc, "STRAY_SECONDS", 0)
    world = Tidied(archive)
    await asyncio.sleep(0.1)
    assert len(archived(s3)) == 4, "one has not waited, and one has yet to hear what there is"
    world.settle()
    await until(lambda: s3.keys("tidy/v1") == ["tidy/v1/notes/of/someone/else.txt"])
    world.running.cancel()


async def test_an_installation_erases_nothing_from_the_archive_of_another(s3, archive, monkeypatch):
    monkeypatch.setattr(archive_gc, "STRAY_SECONDS", 0)
    world = Tidied(replace(archive, installation="second"))
    world.write(D[0])
    world.settle()
    del world.wishes[NAME]
    world.settle()
    await until(lambda: world.tidier.problem)
    await asyncio.sleep(0.1)
    assert len(archived(s3)) == 4 and "another installation, ours" in world.tidier.problem.message
    await replace(archive, installation="second", adopts="ours").claim()
    await until(lambda: not archived(s3) and not world.tidier.problem)
    world.running.cancel()
