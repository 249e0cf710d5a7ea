"""The operator's record of purges, on the files of `lorakeet up`."""

import asyncio
import contextlib

import pytest

from lorakeet_core.errors import NotFound, Unavailable
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.purges import PurgeRequest, PurgeStatus
from lorakeet_core.storage.state_files import dump_state
from lorakeet_operator.purges import KEYLESS_SECONDS, MAX_PURGES, MAX_TENANTS, Purge, SavedPurges
from support.cluster import adapter_yaml, key_yaml
from support.local_operator import Up


class Purged(Up):
    @property
    def reconciler(self):
        return self.operator.reconciler

    def restart(self):
        super().restart()
        asyncio.run(self.reconciler.purges.refresh())

    def purge(self, namespace, begins=True):
        self.reconciler.inputs.agents = tuple(self.agents)
        return asyncio.run(self.reconciler.purge(PurgeRequest(namespace, begins)))

    def unconfirmed(self, namespace):
        parties = self.purge(namespace, begins=False).parties
        return {each.name: each.message for each in parties if not each.is_confirmed}

    def tick(self, seconds=1):
        """Let time pass, and return the purged namespaces."""
        self.wait(seconds)
        if (callers := self.reconciler.callers()) is not None:
            asyncio.run(self.reconciler.purges.note_callers(callers, self.now))
        asyncio.run(self.reconciler.purging.erase_files())
        self.wait(1)
        return set(self.catalog.purges.ids)


@pytest.fixture
def up(tmp_path):
    with contextlib.closing(Purged(tmp_path)) as up:
        up.put(key_yaml("a/keys", ci="hush-a"), "a.yaml")
        up.put(key_yaml("b/keys", ci="hush-b"), "b.yaml")
        up.tick()
        yield up


def test_a_namespace_is_purged_once_after_a_day_with_no_key_across_restarts(up):
    (up.paths[0] / "a.yaml").unlink()
    up.tick()
    assert not up.tick(KEYLESS_SECONDS - 600)
    up.restart()
    assert up.tick(600) == {"a"}
    report = up.purge("a", begins=False)
    assert report.is_automatic and up.catalog.purges.covers_unlabelled
    up.tick(KEYLESS_SECONDS)
    up.tick(KEYLESS_SECONDS)
    assert up.catalog.purges.ids == {"a": report.id}


def test_a_key_that_comes_back_starts_the_day_afresh(up):
    for _ in range(2):
        (up.paths[0] / "a.yaml").unlink()
        up.tick()
        assert not up.tick(KEYLESS_SECONDS - 600)
        up.put(key_yaml("a/keys", ci="hush-new"), "a.yaml")
        assert not up.tick(600)


@pytest.mark.parametrize("doubt", ["keys are off", "a file is broken", "Secrets are not read"])
def test_nothing_expires_while_keys_are_off_or_cannot_be_read(up, doubt):
    up.put("{broken" if doubt == "a file is broken" else "", "a.yaml")
    if doubt == "keys are off":
        up.configure(auth={"requireKeys": False})
    up.restart()
    up.reconciler.inputs.reads_keys = doubt != "Secrets are not read"
    up.tick()
    assert not up.tick(2 * KEYLESS_SECONDS)


def test_a_purge_drops_only_its_namespaces_tombstones_even_across_a_restart(up):
    def adapters(*names):
        for name in names:
            up.overwritten[f"s3://bucket/{name}"] = name.partition("/")[2]
        up.put("---\n".join(adapter_yaml(name, f"s3://bucket/{name}") for name in names))
        up.tick()

    def stored():
        return set.union(*up.stores.values())

    adapters("a/own", "a/same", "a/live", "b/same", "b/deleted")
    adapters("a/live", "b/same")
    assert stored() == {"own", "same", "live", "deleted"}
    up.purge("a")
    up.restart()
    up.tick()
    assert stored() == {"same", "live", "deleted"}
    assert "a/own" not in (up.state / "operator.json").read_text()
    assert "operator" not in up.unconfirmed("a")
    adapters("b/same")
    assert "live" in stored(), "an Adapter that is deleted after the purge may still come back"
    assert up.purge("a", begins=False).kept_adapters == 1


def test_the_report_names_who_has_not_confirmed_and_why(up):
    stamps = {"behind": up.reconciler.catalog_stamp, "ahead": Stamp(2**62)}
    up.reconciler.purging.router_stamps = lambda: stamps
    with pytest.raises(NotFound, match="no purge of namespace a"):
        up.purge("a", begins=False)
    up.purge("a")
    up.fill_disk(True)
    up.put(adapter_yaml("b/new", "s3://bucket/new"))
    up.overwritten["s3://bucket/new"] = "new"
    up.tick()
    done, away = up.agents
    live = up.reconciler.agent_watch.live
    live[done].purging = PurgeStatus(up.catalog.purges)
    del live[away]
    assert up.unconfirmed("a") == {
        away.name: "it is not up",
        "other": "it has no agent, and its disks may have KV",
        "behind": "it has not heard of it yet",
        "operator": "it has not finished",
    }
    up.purge("a")
    assert done.name in up.unconfirmed("a"), "a second purge needs confirmations of its own"


def test_a_purge_that_cannot_be_saved_is_refused_and_changes_nothing(up):
    (up.state / "purges.draft").mkdir()
    with pytest.raises(Unavailable, match="cannot be saved"):
        up.purge("a")
    assert not up.tick()


def test_a_namespace_whose_keys_are_gone_is_still_known(up):
    (up.paths[0] / "a.yaml").unlink()
    assert not up.purge("typo").is_known
    up.tick()
    assert not up.catalog.purges.covers_unlabelled
    assert up.purge("a").is_known


def test_the_report_says_whether_keys_are_on(up):
    assert up.purge("a").requires_keys
    up.configure(auth={"requireKeys": False})
    up.restart()
    up.tick()
    assert not up.purge("a").requires_keys


def test_the_record_fits_a_config_map_and_typos_push_out_no_real_purge():
    longest = [f"{number:063}" for number in range(MAX_TENANTS + 1)]
    saved = SavedPurges().with_purge("real", Purge("1", 0.0))
    for name in longest[: MAX_PURGES + 1]:
        saved = saved.with_purge(name, Purge("f" * 16, 1e9 / 0.7, is_known=False))
    saved = saved.with_callers(set(longest), 0).with_callers(set(), 1e9 / 0.7)
    assert (len(saved.purges), len(saved.tenants)) == (MAX_PURGES, MAX_TENANTS)
    assert "real" in saved.purges and len(dump_state(saved)) < 0.9 * 1024**2
