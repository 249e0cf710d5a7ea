"""What is erased from the archive, on SeaweedFS and a virtual clock."""

import asyncio
import shutil
from dataclasses import replace
from types import SimpleNamespace

import obstore
import pytest

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import SourcePolicy
from lorakeet_core.storage.archive import Archive
from lorakeet_operator import archive_gc
from lorakeet_operator.archive_gc import DROPPED_SECONDS, ORPHAN_SECONDS, ArchiveGC
from support.models import add_tools_template
from support.planning import NAME, World
from support.waiting import until

D = [f"sha256:{n:064}" for n in range(4)]


@pytest.fixture
async def archive(s3, tiny_adapters):
    """An archive that has every revision of D."""
    s3.erase("tidy")
    policy = SourcePolicy(archive_uri="s3://adapters/tidy", archive_secret="s", installation="ours")
    archive = await Archive.open(policy, {"s": s3.secret()})
    await archive.claim()
    for digest in D:
        await archive.write(RevisionId(NAME, digest), tiny_adapters["d"])
    return archive


def archived(s3):
    return {key.split("/")[-2][-1] for key in s3.keys("tidy/v1/default")}


async def test_a_template_for_tools_is_archived_once_and_erased_with_its_revision(
    s3, archive, tiny_adapters, tmp_path
):
    folder = add_tools_template(shutil.copytree(tiny_adapters["d"], tmp_path / "d"))
    revision = RevisionId("team/tools", D[0])
    assert await archive.write(revision, folder)
    assert not await archive.write(revision, folder)
    *others, template = sorted(s3.keys("tidy/v1/team"), key=len)
    assert template.endswith("0/additional_chat_templates/tool_use.jinja")
    for key in others:
        await obstore.delete_async(archive.bucket, key)
    assert revision in await archive.revisions(), "what an erasure left behind is still found"
    await archive.erase(revision)
    assert not s3.keys("tidy/v1/team")


class Collected(World):
    def __init__(self, archive, monkeypatch):
        super().__init__()
        monkeypatch.setattr(archive_gc, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.gc = ArchiveGC(lambda: asyncio.sleep(0, archive))

    def settle(self):
        before = self.records
        super().settle()
        self.gc.update(before, self.records)

    async def collect_after(self, seconds):
        self.now += seconds
        await self.gc.collect()


async def test_what_is_dropped_is_erased_soon_and_an_orphan_only_with_its_adapter(
    s3, archive, monkeypatch
):
    world = Collected(archive, monkeypatch)
    world.configure(sources={"historyLimit": 2})
    for digest in D[1:]:
        world.write(digest)
        world.settle()
    await world.collect_after(DROPPED_SECONDS - 1)
    assert len(archived(s3)) == 4
    for seconds in (1, ORPHAN_SECONDS):
        await world.collect_after(seconds)
        assert archived(s3) == {"0", "2", "3"}
    del world.adapters[NAME]
    world.settle()
    await world.collect_after(DROPPED_SECONDS)
    assert not archived(s3)


async def test_the_revisions_of_an_unknown_adapter_are_erased_only_late(s3, archive, monkeypatch):
    s3.put("tidy/v1/notes/of/someone/else.txt", b"")
    world = Collected(archive, monkeypatch)
    for _ in range(2):
        await world.collect_after(ORPHAN_SECONDS)
    assert len(archived(s3)) == 4, "it has yet to be told which Adapters there are"
    world.settle()
    for seconds in (0, ORPHAN_SECONDS - 1):
        await world.collect_after(seconds)
    assert len(archived(s3)) == 4
    await world.collect_after(1)
    assert s3.keys("tidy/v1") == ["tidy/v1/notes/of/someone/else.txt"]


async def test_an_installation_erases_nothing_from_the_archive_of_another(s3, archive, monkeypatch):
    async def sleep(seconds):
        world.now += ORPHAN_SECONDS
        await asyncio.sleep(0)

    world = Collected(replace(archive, installation="second"), monkeypatch)
    monkeypatch.setattr(archive_gc, "asyncio", SimpleNamespace(sleep=sleep))
    world.write(D[0])
    world.settle()
    del world.adapters[NAME]
    world.settle()
    running = asyncio.create_task(world.gc.run())
    await until(lambda: world.gc.problem and world.now > 10 * ORPHAN_SECONDS)
    assert len(archived(s3)) == 4 and "another installation, ours" in world.gc.problem.message
    await replace(archive, installation="second", adopts="ours").claim()
    await until(lambda: not archived(s3) and not world.gc.problem)
    running.cancel()


async def test_a_purge_erases_its_namespaces_deleted_adapters_at_once(
    s3, archive, monkeypatch, tiny_adapters
):
    for name in ("default/deleted", "default-too/deleted"):
        await archive.write(RevisionId(name, D[0]), tiny_adapters["d"])
    world = Collected(archive, monkeypatch)
    world.write(D[1])
    world.settle()
    await world.gc.purge("default")
    names = {revision.name for revision in await archive.revisions()}
    assert names == {NAME, "default-too/deleted"}
    assert len(await archive.revisions("default")) == len(D)
