import errno
import itertools
import textwrap
from unittest import mock

import pytest

from lorakeet_operator.local.watched_files import FolderInput
from support.cluster import adapter_yaml, secret_yaml

A = adapter_yaml("a", "./weights/a", pinned=True)
B = adapter_yaml("team/b", "/srv/b", "v2")
BOTH = f"{A}---\n{B}"


class Folder:
    def __init__(self, path):
        self.path = path
        self.input = FolderInput([path], {}, {})
        self.clock = itertools.count(0, 0.2)

    def write(self, text, name="adapters.yaml"):
        (self.path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self

    def poll(self, times=10):
        for _ in range(times):
            self.contents = self.input.read(next(self.clock))
        self.adapters = self.contents.adapters
        self.problems = self.contents.problems
        return {name: adapter.spec for name, adapter in self.adapters.items()}


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def as_items(*documents):
    return "".join("- " + textwrap.indent(document, "  ")[2:] for document in documents)


@pytest.mark.parametrize(
    "text",
    [
        BOTH,
        BOTH.replace("\n", "\r\n").encode("utf-8-sig"),
        BOTH.encode("utf-16"),
        f"%YAML 1.1\n--- # first\n{A}...\n---\n---\n# nothing\n---\n{B}\n\n",
        f"\ufeff{A}\ufeff---\n{B}",
        f"apiVersion: v1\nkind: List\nitems:\n{as_items(A, B)}",
        as_items(A, B),
        f"{BOTH}---\napiVersion: v1\nkind: Namespace\nmetadata: {{name: team}}\n---\npools: {{}}",
        BOTH.replace("  name: a\n", "  name: a\n  uid: x\n  labels: {k: v}\n") + "status: {x: 1}\n",
    ],
)
def test_files_as_people_save_them_read_the_same(folder, text):
    specs = folder.write(text).poll(1)
    assert not folder.problems
    assert {n: (s.source.uri, s.source.version, s.pinned) for n, s in specs.items()} == {
        "default/a": ((folder.path / "weights/a").as_uri(), "", True),
        "team/b": ("file:///srv/b", "v2", False),
    }


@pytest.mark.parametrize("version", ["1.10", "2", "2026-12-25", "no", "007"])
def test_a_version_is_text_as_written(folder, version):
    assert folder.write(B.replace("v2", version)).poll()["team/b"].source.version == version


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("pinned: true", "pined: true", "spec: unknown key 'pined' (did you mean 'pinned'?)"),
        ("pinned: true", "priority: 5000", "spec.priority"),
        ("pinned: true", "replicas: 0", "spec.replicas"),
        ("pinned: true", "pinned: maybe", "spec.pinned"),
        ("pinned: true", "canary: {percent: 5}", "spec.canary.source: Field required"),
        (
            "./weights/a",
            "./a\n    digest: 7e35996c531f",
            "spec.source.digest: should be a whole digest",
        ),
        ("v1alpha1", "v9", "apiVersion"),
        ("kind: Adapter", "kind: Adaptor", "kind"),
        ("pinned: true", "pinned: [true", "not valid YAML: line"),
        ("  pinned", "\tpinned", "not valid YAML: line 6"),
        ("pinned: true", "pinned: 2026-13-45", "month"),
        ("pinned: true", r'pinned: "\UFFFFFFFF"', "not valid YAML"),
        ("pinned: true", "pinned: !!timestamp {=: x}", "not valid YAML"),
        ("./weights/a", r'"\ud800"', "spec.source.uri"),
        ("./weights/a", "é" * 2000, "uri: String should have at most 4096"),
        ("pinned: true", "pinned: !!python/name:os.system", "not valid YAML"),
        ("pinned: true", "pinned: " + "[" * 500, "nested more than 64"),
        ("pinned: true", "pinned: true\n  pinned: false", "'pinned' appears twice"),
    ],
)
def test_a_broken_adapter_says_why_and_spoils_no_other(folder, old, new, cause):
    specs = folder.write(f"{A.replace(old, new)}---\n{B}").poll()
    assert specs["default/a"] is None and specs["team/b"]
    assert cause in folder.adapters["default/a"].problem
    assert "adapters.yaml" in folder.adapters["default/a"].problem


@pytest.mark.parametrize(
    "text", ["{{{", "apiVers", b"\xff\x00\x80", A + B, A.replace("name: a", "name: ../A")]
)
def test_a_file_too_broken_to_read_deletes_nothing(folder, text):
    folder.write(BOTH).poll()
    assert folder.write(text).poll() == {"default/a": None, "team/b": None}
    assert all("adapters.yaml" in adapter.problem for adapter in folder.adapters.values())
    assert all(folder.write(BOTH).poll().values())


def test_a_misspelt_namespace_does_not_become_the_default_one(folder):
    assert folder.write(B.replace("namespace", "namepsace")).poll() == {}
    assert "did you mean 'namespace'" in folder.problems[0].message


def test_a_broken_file_that_names_no_adapter_is_a_problem_of_its_own(folder):
    assert folder.write("{{{", "new.yml").poll() == {}
    assert [problem.where for problem in folder.problems] == [str(folder.path / "new.yml")]


def test_merges_of_merges_do_not_explode(folder):
    levels = (f"k{n + 1}: &k{n + 1} {{<<: [{f'*k{n},' * 9}]}}\n" for n in range(30))
    assert folder.write("k0: &k0 {a: 1}\n" + "".join(levels) + f"---\n{B}").poll()["team/b"]


def test_a_save_in_steps_is_never_seen_half_done(folder):
    good = folder.write(BOTH).poll()
    (folder.path / "adapters.yaml").unlink()
    assert folder.poll(3) == good
    for text in ("", BOTH.replace("  pinned: true\n", ""), BOTH):
        assert folder.write(text).poll(1) == good
    assert folder.poll() == good
    assert folder.write(B).poll() == {"team/b": good["team/b"]}


def test_a_stray_copy_does_not_take_an_adapter_over(folder):
    good = folder.write(A).poll()
    assert folder.write(A.replace("weights", "old"), "a copy.yaml").poll() == good
    assert "already defined" in folder.problems[0].message


def test_subfolders_are_followed_but_not_hidden_ones(folder):
    for name in ("team", ".git"):
        (folder.path / name).mkdir()
    assert list(folder.write(A, "team/a.YML").write(B, ".git/b.yaml").poll()) == ["default/a"]


@pytest.mark.parametrize("call", ["os.scandir", "pathlib.Path.stat", "pathlib.Path.open"])
def test_a_passing_io_error_deletes_nothing_and_hides_no_edit(folder, call):
    good = folder.write(BOTH).poll()
    folder.write(BOTH.replace("v2", "v3"))
    error = OSError(errno.EMFILE, "Too many open files", str(folder.path))
    with mock.patch(call, side_effect=error):
        during = folder.poll(20)
    assert during == good and "Too many open files" in folder.problems[0].message
    assert folder.poll()["team/b"].source.version == "v3" and not folder.problems


def test_an_emptied_file_deletes_only_after_a_longer_wait(folder):
    good = folder.write(BOTH).poll()
    assert folder.write("").poll(40) == good
    assert folder.poll(20) == {}


def test_a_followed_folder_that_vanishes_deletes_nothing(folder):
    good = folder.write(BOTH).poll()
    folder.path.rename(f"{folder.path}-moved")
    assert folder.poll(100) == good and "No such file" in folder.problems[0].message


def test_labelled_secrets_are_read_and_no_problem_quotes_one(folder):
    labelled = secret_yaml("team/s", {"token": "hush\n", "tls.key": "not for sources"})
    encoded = labelled.replace("name: s", "name: encoded") + "data: {username: bWU=, password: _}"
    broken = labelled.replace("name: s", "name: broken") + "data: {token: *hush}"
    unlabelled = secret_yaml("team/other", {"token": "x"}, labels={})
    assert list(folder.write("\n---\n".join([labelled, encoded, unlabelled, A])).poll()) == [
        "default/a"
    ]
    assert folder.contents.secrets == {
        "team/s": {"token": "hush"},
        "team/encoded": {"token": "hush", "username": "me", "password": "\0"},
    }
    for text in (broken, "kind: List\nitems:\n- kind: Secret\n  data: {token: *hush}"):
        folder.write(text, "broken.yaml").poll()
        (problem,) = folder.problems
        assert problem.message == "not valid YAML: the Secret at line 1"
