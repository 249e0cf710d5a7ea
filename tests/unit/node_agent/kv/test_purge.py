"""What a purge leaves in real folders, with tasks that the test runs one at a time."""

import errno
import mmap
import struct
from hashlib import sha256
from pathlib import Path

import pytest

from lorakeet_cli.simulator.tier_io import FakeSlab
from lorakeet_core.protocol.block_keys import Activation, RevisionId
from lorakeet_core.protocol.purges import Purges, Tenancy
from lorakeet_node_agent.engines.native.prefix_restore import PrefixHold
from lorakeet_node_agent.kv.disk.directory import Folder
from lorakeet_node_agent.kv.file_format import Header, file_name
from lorakeet_node_agent.kv.options import DiskOptions, RamOptions, TierOptions
from support.fake_tier_io import PaperKVCache, PaperTierIO

GONE = Tenancy("gone")
KEPT = Tenancy("kept")
NEWER = Tenancy("gone", "2")
PURGES = Purges({"gone": "2"}, covers_unlabelled=True)
BLOCK = memoryview(mmap.mmap(-1, 4096))


def chain(name):
    return [sha256(f"{name} {index}".encode()).digest() for index in range(4)]


def write(folder, **tenancies):
    """Leave a file for each name, as an agent that has stopped does."""
    disk = Folder(folder)
    for name, tenancy in tenancies.items():
        header = Header("model", None, 4096, 0, None, 1.0, chain(name), tenancy=tenancy)
        disk.write(header, [BLOCK] * 4, None)
    disk.close()


def names(*wanted):
    return {file_name(chain(name)[0]) for name in wanted}


def files(folder):
    return {path.name for path in folder.glob("*.lkv*")}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "agent-0" / "fast"


@pytest.fixture
def start(folder, monkeypatch):
    disks = []

    def disk(_, options):
        disks.append(Folder(options.folder))
        return disks[-1]

    monkeypatch.setattr(PaperTierIO, "disk", disk)
    monkeypatch.setattr(FakeSlab, "view", lambda *_: BLOCK)

    def start(size=2**20):
        options = TierOptions(RamOptions(2**20), (DiskOptions("fast", folder, size),))
        return PaperKVCache(20, options)

    yield start
    for each in disks:
        each.close()


def purge(paper, purges=PURGES):
    paper.kv_cache.purge(purges)
    paper.pass_time(0)
    return paper.kv_cache.purge(purges)


@pytest.mark.parametrize("size", [2**20, 0], ids=["on", "off"])
def test_only_files_that_may_be_the_tenants_from_before_go(start, folder, size):
    write(folder, gone=GONE, between=Tenancy("gone", "1"), kept=KEPT, newer=NEWER, old=None)
    (folder / file_name(bytes(32))).write_bytes(b"LORAKEET" + struct.pack("<IIQ", 99, 0, 0))
    (folder / f"{'1' * 32}.lkv-draft").write_bytes(b"half")
    assert purge(start(size)) is None
    assert files(folder) == names("kept", "newer")


def test_an_unknown_namespace_costs_nobody_a_file_of_version_1(start, folder):
    write(folder, gone=GONE, old=None)
    paper = start()
    assert purge(paper, Purges({"gone": "2"})) is None
    assert files(folder) == names("old")
    assert paper.serve(chain("old")) == 4


def test_a_file_of_version_1_that_another_tenant_has_hit_stays(start, folder):
    write(folder, used=None, unused=None)
    paper = start()
    assert paper.serve(chain("used"), tenancy=KEPT) == 4
    assert purge(paper) is None
    assert files(folder) == names("used")


def test_a_departed_agents_folder_is_purged_and_a_running_ones_left_to_it(start, tmp_path):
    departed = tmp_path / "agent-1" / "fast"
    running = tmp_path / "agent-2" / "fast"
    for other in (departed, running):
        write(other, gone=GONE, kept=KEPT)
    holder = Folder(running)
    holder.open()
    assert purge(start()) is None
    holder.close()
    assert (files(departed), files(running)) == (names("kept"), names("gone", "kept"))


def test_a_disk_that_was_never_on_gets_no_folder(start, tmp_path):
    assert purge(start(size=0)) is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", [2**20, 0], ids=["on", "off"])
def test_a_disk_that_cannot_delete_is_not_confirmed_until_it_has(start, folder, monkeypatch, size):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    write(folder, gone=GONE)
    paper = start(size)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", refuse)
        assert purge(paper) == "its fast disk, which fails: Read-only file system"
        assert paper.serve(chain("gone")) == 0
    assert purge(paper) is None
    assert not files(folder)


def test_a_write_that_ends_after_the_purge_began_is_waited_for_and_deleted(start, folder):
    paper = start()
    kv_cache = paper.kv_cache
    paper.serve(chain("gone"), tenancy=GONE)
    kv_cache.flush(lambda: None)
    paper.io.finish(kv_cache, but="fast-write")
    paper.io.run(*paper.io.runnable()[0])
    assert files(folder) == names("gone"), "the store has yet to hear of it"
    kv_cache.purge(PURGES)
    paper.io.finish(kv_cache, but="fast-write")
    assert kv_cache.purge(PURGES) == "its fast disk"
    assert purge(paper) is None
    assert not files(folder) and not kv_cache.store.pool.in_use


def test_a_restore_under_way_ends_and_what_it_brought_goes_with_its_request(start, folder):
    write(folder, gone=GONE)
    paper = start()
    kv_cache = paper.kv_cache
    hold = PrefixHold(chain("gone"), None, tenancy=GONE)
    assert kv_cache.restorer.start_restore(hold)
    kv_cache.purge(PURGES)
    paper.io.finish(kv_cache, but="fast-read")
    assert kv_cache.purge(PURGES) == "its fast disk"
    paper.pass_time(0)
    kv_cache.restorer.release_hold(hold)
    assert kv_cache.device.occupied == 4
    assert purge(paper) is None
    assert not files(folder) and not kv_cache.device.occupied


def test_the_base_models_blocks_under_another_tenants_activated_adapter_go(start, folder):
    paper = start()
    judge = RevisionId("kept/judge", "sha256:1")
    paper.serve(chain("gone"), owner=judge, activation=Activation(judge, 32), tenancy=GONE)
    paper.evict_device()
    paper.flush()
    assert len(files(folder)) == 2 and paper.kv_cache.store.ram.used
    assert purge(paper) is None
    assert not files(folder) and not paper.kv_cache.store.ram.used
    assert not paper.kv_cache.store._history._by_last_key
