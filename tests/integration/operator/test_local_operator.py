"""Under `lorakeet up`, only an edit releases weights, and keys fail closed."""

import contextlib
import errno
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import yaml
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from lorakeet_core.catalog.api_keys import hash_key
from lorakeet_core.errors import SetupError
from lorakeet_operator.planner.tombstones import TOMBSTONE_SECONDS
from support.cluster import adapter_yaml, key_yaml, secret_yaml
from support.local_operator import Up
from support.planning import NAME

URI = "s3://bucket/a"
OTHER_URI = "s3://bucket/other"
OTHER = adapter_yaml("other", OTHER_URI)
KEYS = key_yaml("team/api-keys", ci="hush")


def both(version):
    return f"{OTHER}---\n{adapter_yaml('a', URI, version)}"


@pytest.fixture
def up(tmp_path):
    """It has served `first` and then `second`, and the source has been overwritten since."""
    with contextlib.closing(Up(tmp_path)) as up:
        up.overwritten[OTHER_URI] = "other"
        for version, files in (("v1", "first"), ("v2", "second")):
            up.overwritten[URI] = files
            up.put(both(version))
            up.wait(1)
        up.overwritten[URI] = "unreleased"
        yield up


def assert_unchanged(up):
    status = up.wait(1)
    assert (status.revision, status.ready.holds) == ("second", True)
    assert up.history == ["second", "first"] and "first" in set.union(*up.stores.values())


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("seconds", [3, TOMBSTONE_SECONDS - 60])
def test_an_adapter_that_leaves_the_files_and_returns_is_as_it_was(up, seconds, restarts):
    up.put(OTHER)
    assert up.wait(seconds) is None and NAME not in up.catalog.adapters
    assert [known.id.name for known in up.desired_of("x").revisions] == ["default/other"]
    if restarts:
        up.restart()
        up.settle()
    up.put(both("v2"))
    assert_unchanged(up)


def test_after_a_day_its_record_and_its_files_are_gone(up):
    up.put(OTHER)
    up.wait(3)
    up.wait(TOMBSTONE_SECONDS)
    assert up.stores == {"x": {"other"}, "y": {"other"}}
    assert NAME not in (up.state / "operator.json").read_text()


def test_one_that_returns_with_another_source_gets_only_its_history_back(up):
    up.put(OTHER)
    up.wait(3)
    up.overwritten[URI] = "bad"
    up.put(both("v3"))
    assert up.wait(1).revision is None
    up.overwritten[URI] = "third"
    assert up.wait(1).revision == "third" and up.history == ["third", "second", "first"]


def test_a_file_that_pauses_at_any_byte_releases_nothing(up):
    text = both("v2")
    for length in range(len(OTHER), len(text), 2):
        up.put(text[:length])
        status = up.wait(3)
        assert status is None or status.revision == "second"
        up.put(text)
        assert_unchanged(up)


def test_a_file_that_is_written_line_by_line_releases_nothing(up):
    lines = both("v2").splitlines(keepends=True)
    for count in range(len(lines) + 1):
        up.put("".join(lines[:count]))
        status = up.wait(1)
        assert status is None or status.revision in ("second", None)
    assert_unchanged(up)


def test_removing_the_last_line_of_a_source_is_an_edit_after_a_while(up):
    up.put(both(None))
    assert up.wait(10).revision == "unreleased"


def test_a_run_on_the_wrong_folder_loses_nothing(up, tmp_path):
    (tmp_path / "wrong").mkdir()
    for folder in ("wrong", "adapters"):
        up.paths = [tmp_path / folder]
        up.restart()
        up.wait(60)
    assert_unchanged(up)


def run_on(up, folder, text):
    folder.mkdir(exist_ok=True)
    up.paths = [folder]
    up.put(text)
    up.restart()
    return up.wait(60)


@pytest.mark.parametrize("has_left", [False, True])
def test_a_namesake_under_a_wrong_path_releases_nothing(up, tmp_path, has_left):
    if has_left:
        assert run_on(up, tmp_path / "empty", "") is None
    for _ in range(2):
        status = run_on(up, tmp_path / "staging", both("v3"))
        assert status.revision == (None if has_left else "second")
        assert not status.ready.holds and "Correct the PATH" in status.ready.message
    run_on(up, tmp_path / "adapters", both("v2"))
    assert_unchanged(up)


def test_an_adapter_moves_to_another_path_unchanged_or_by_an_edit_there(up, tmp_path):
    run_on(up, tmp_path / "moved", both("v2"))
    assert_unchanged(up)
    up.overwritten[URI] = "third"
    assert run_on(up, tmp_path / "moved", both("v3")).revision == "third"
    up.overwritten[URI] = "fourth"
    assert run_on(up, tmp_path / "moved again", both("v4")).revision == "third"
    up.put(both("v5"))
    assert up.wait(1).revision == "fourth"


def test_another_spelling_of_the_path_is_no_edit_of_a_relative_source(up, tmp_path):
    up.put(adapter_yaml("a", "./weights"))
    up.overwritten[(up.paths[0] / "weights").as_uri()] = "third"
    up.wait(1)
    (tmp_path / "link").symlink_to("adapters")
    for spelling in ("state/../adapters", "link", "link/adapters.yaml"):
        up.paths = [tmp_path / spelling]
        up.restart()
        assert up.plan().revision == "third" and not up.all_desired("resolve")


def test_nothing_switches_until_it_is_saved(up):
    up.fill_disk(True)
    up.overwritten[URI] = "third"
    up.put(both("v3"))
    status = up.wait(1)
    assert (status.revision, status.ready.reason) == ("second", "NotSaved")
    (problem,) = up.catalog.problems
    assert "operator.json" in problem.message and up.operator.reconciler.failing["save_state"]()
    up.fill_disk(False)
    assert up.plan().revision == "third" and not up.catalog.problems
    up.overwritten[URI] = "unreleased"
    up.restart()
    assert up.wait(1).revision == "third"


def test_a_missing_state_file_does_not_read_every_source_again(up):
    (up.state / "agents/default-0/store/v1/0").mkdir(parents=True)
    (up.state / "operator.json").unlink()
    with pytest.raises(SetupError, match=r"operator\.json is missing"):
        up.restart()
    shutil.rmtree(up.state / "agents")
    up.restart()


def test_keys_stay_required_across_runs_until_they_are_turned_off(up):
    def restart(**auth):
        up.configure(auth=auth)
        up.restart()
        up.plan()
        return up.catalog.access.requires_keys

    assert not restart()
    up.put(KEYS, "keys.yaml")
    assert restart()
    (up.paths[0] / "keys.yaml").unlink()
    assert restart() and "auth.requireKeys=false" in up.catalog.problems[0].message
    assert not restart(requireKeys=False)
    assert not restart()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("team.yaml", f"# Clés\n{KEYS}".encode("cp1252")),
        ("team.yaml", KEYS.encode("utf-16-le")),
        ("team.yaml", KEYS.encode("utf-32")),
        ("team.yaml", KEYS.replace("labels", "annotations")),
        ("team.yaml", KEYS.replace("lorakeet.dev/secret", "lorakeet.dev/secrets")),
        ("team.yaml", KEYS.replace("    lorakeet", "  lorakeet")),
        ("team.yaml", KEYS.replace(": api-key\n", ": auth\n")),
        ("team.yaml", KEYS.replace("kind: Secret", "kind: secret")),
        ("team.yaml", KEYS.replace("kind: Secret", "kind: ConfigMap")),
        ("team.yaml", KEYS.replace("kind: Secret\n", "")),
        ("team.yaml", KEYS.replace("  ", "\t")),
        ("team.yaml", KEYS.replace("  ", "\xa0\xa0")),
        ("team.yaml", secret_yaml("team/api-keys", {"ci": "hush"}, labels={})),
        ("keys.yaml", ""),
        ("api-keys.yml", "ci: hush"),
        ("keys.yaml.txt", KEYS),
        ("keys.json", json.dumps(yaml.safe_load(KEYS))),
    ],
)
def test_a_failed_attempt_to_give_keys_locks_strangers_out_and_says_where(up, name, content):
    up.put(content, name)
    up.restart()
    up.plan()
    assert (up.catalog.access.requires_keys, up.catalog.access.keys) == (True, {})
    assert up.catalog.problems[0].where.endswith(name) and "hush" not in str(up.catalog.problems)


@pytest.mark.parametrize(
    "content",
    [
        "# Clés\n".encode("cp1252") + secret_yaml("team/hub", {"token": "x"}).encode(),
        secret_yaml("team/api-key-of-the-hub", {"token": "x"}),
        secret_yaml("team/hub", {"token": "x"}, {"lorakeet.dev/secret": "sources"}),
        secret_yaml("team/database", {"api-key": "x"}, labels={}),
        adapter_yaml("api-keys", OTHER_URI),
    ],
)
def test_other_secrets_are_no_attempt(up, content):
    up.put(content, "more.yaml")
    up.wait(1)
    assert not up.catalog.access.requires_keys


def test_a_file_that_cannot_be_opened_locks_strangers_out_only_until_it_can(up):
    up.put("", "locked.yaml")
    denied = OSError(errno.EACCES, "Permission denied")
    with mock.patch("lorakeet_operator.local.manifest_files.read_manifests", side_effect=denied):
        up.wait(1)
    assert up.catalog.access.requires_keys
    up.wait(1)
    assert not up.catalog.access.requires_keys


def test_a_stray_copy_of_a_key_file_keeps_no_revoked_key_alive(up):
    up.put(key_yaml("team/s", kept="one", revoked="two"), "keys copy.yaml")
    up.put(key_yaml("team/s", kept="one"), "keys.yaml")
    up.wait(1)
    assert list(up.catalog.access.keys) == [hash_key(b"one")]
    assert "defined twice" in up.catalog.problems[0].message


# Ten passes are enough for any edit to be read and saved.
PASSES = st.sampled_from([10, 0, 1, 3])


class Accidents(RuleBasedStateMachine):
    """An edit releases what its source holds until the operator has read it and saved that."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.up = Up(Path(self.folder.name))
        self.up.configure(sources={"historyLimit": 50})
        self.up.restart()
        self.up.overwritten[OTHER_URI] = "other"
        self.uploads = 0
        self.version = 0
        self.released = set()
        self.served = []
        self.is_edit_open = False
        self.is_disk_full = False
        self.is_file_whole = True

    @initialize()
    def first_release(self):
        self.edit("sound", 10)

    @rule(files=st.sampled_from(["sound", "bad", "loops", "no archive"]), passes=PASSES)
    def edit(self, files, passes):
        if not self.is_file_whole:
            self.mend_the_file()  # Or this would be a new Adapter with another source.
        self.version += 1
        self.is_edit_open = True
        self.overwrite(files)
        self.up.put(both(f"v{self.version}"))
        self.run(passes)

    @rule()
    def overwrite(self, files="sound"):
        self.uploads += 1
        self.up.overwritten[URI] = f"upload {self.uploads}" if files == "sound" else files
        if self.is_edit_open and files == "sound":
            self.released.add(self.up.overwritten[URI])

    def mend_the_file(self):
        self.up.put(both(f"v{self.version}"))
        self.is_file_whole = True
        self.run(3)

    @precondition(lambda self: not self.is_edit_open)
    @rule(
        left=st.sampled_from([None, "", OTHER, OTHER + "---\napiVersion: lora", b"\xe9"]),
        returns=st.booleans(),
        passes=PASSES,
    )
    def spoil_the_file(self, left, returns, passes):
        if left is None:
            (self.up.paths[0] / "adapters.yaml").unlink(missing_ok=True)
        else:
            self.up.put(left)
        self.is_file_whole = False
        self.run(passes)
        if returns:
            self.overwrite()
            self.mend_the_file()

    @rule()
    def fill_or_free_the_disk(self):
        self.is_disk_full = not self.is_disk_full
        self.up.fill_disk(self.is_disk_full)

    @rule(part=st.sampled_from(["everything", "x", "y"]), passes=PASSES)
    def overwrite_and_restart(self, part, passes):
        self.overwrite()
        self.up.restart() if part == "everything" else self.up.start(part)
        self.run(passes)

    @precondition(lambda self: not self.is_edit_open)
    @rule()
    def run_once_with_a_slip_in_the_settings(self):
        for limit in (1, 50):
            self.up.configure(sources={"historyLimit": limit})
            self.up.restart()
            self.step()

    @rule(passes=PASSES)
    def run(self, passes):
        for _ in range(passes):
            status = self.step()
        if passes == 10 and self.is_file_whole:
            assert status.revision == self.served[0] and status.serving.holds and status.settled
            self.is_edit_open &= self.is_disk_full

    def step(self):
        self.up.now += 2
        status = self.up.plan()
        self.up.sync_agents()
        if status and status.revision:
            assert status.revision in self.released
            if self.served[:1] != [status.revision]:
                assert self.is_edit_open and status.revision not in self.served
                assert f'"{status.revision}"' in (self.up.state / "operator.json").read_text()
                self.served.insert(0, status.revision)
            assert self.up.history == self.served
        return status

    def teardown(self):
        self.up.close()
        self.folder.cleanup()


TestAccidents = Accidents.TestCase
# Shrinking a failure would take minutes, since every step writes files.
TestAccidents.settings = settings(max_examples=90, stateful_step_count=20, phases=[Phase.generate])
