"""The names of adapters that come from folders, and how `lorakeet up` follows such folders."""

import shutil
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lorakeet_core.names import adapter_name
from lorakeet_operator.local import folder_search
from lorakeet_operator.local.old_names import name_adapters
from lorakeet_operator.local.watched_files import FolderInput
from lorakeet_operator.planner.model import Record
from lorakeet_operator.planner.policy import grant_aliases
from support.cluster import adapter_yaml, key_yaml

PIECES = st.sampled_from(["a", "A", "-", ".", " ", "/", "t/", "é", "e\u0301", "\n", "b" * 130])
OLD_NAMES = st.lists(st.lists(PIECES, min_size=1, max_size=3).map("".join), unique=True)


def named(olds):
    return name_adapters([[old] for old in olds], "t", {"aa"})


@given(OLD_NAMES)
@example(["A", named(["A"])[0].name, "t/a", "a", "aa"])
def test_names_are_valid_and_unique_and_each_old_name_answers_or_is_reported(olds):
    namings = named(olds)
    records = {
        adapter_name("t", each.name): SimpleNamespace(created=0, spec=each) for each in namings
    }
    assert len(records) == len(olds)
    assert grant_aliases(records, {"aa"})[1] == {}
    for old, each in zip(olds, namings, strict=True):
        answers = old != "aa" and old in (each.name, *each.aliases)
        assert answers or each.lost


@given(OLD_NAMES)
def test_a_name_does_not_depend_on_the_other_folders(olds):
    assert [each.name for each in named(olds)] == [named([old])[0].name for old in olds]


def test_names_are_the_same_in_every_release():
    names = [each.name for each in named(["sql.v2", "Team A/Straße_2", "日本"])]
    assert names == ["sql.v2", "team-a-strasse-2-25c0fdd5", "adapter-cf2abf0c"]


def test_an_accent_that_macos_split_answers_in_both_spellings():
    assert named(["Cafe\u0301"])[0].aliases == ["Cafe\u0301", "Caf\u00e9"]


def put(folder, config="{}"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(config)


def versions(folder, now):
    folder.read(now)
    return {name: each.spec.source.version for name, each in folder.read(now).adapters.items()}


def test_files_are_released_once_they_hold_still(tmp_path):
    put(tmp_path / "a")
    (tmp_path / "keys.yaml").write_text(key_yaml("keys", ci="hush" * 8))
    (tmp_path / "axolotl.yaml").write_text("base_model: m")
    folder = FolderInput([tmp_path], {}, {})
    first = versions(folder, 0)
    assert list(first) == ["default/a"] and folder.read(0).keys
    put(tmp_path / "a", "{ }")
    put(tmp_path / "b")
    assert versions(folder, 1) == first
    (tmp_path / "b/tokenizer.json").write_text("{}")
    assert versions(folder, 9) == first
    changed = versions(folder, 12)
    assert changed.keys() == first.keys() and changed != first
    assert list(versions(folder, 20)) == ["default/a", "default/b"]
    shutil.rmtree(tmp_path / "a")
    versions(folder, 21)
    assert list(versions(folder, 23)) == ["default/b"]
    (tmp_path / "b.yaml").write_text(adapter_yaml("b", "b", "mine"))
    assert versions(folder, 24) == {"default/b": "mine"}


def test_a_folder_that_vanishes_whole_deletes_nothing(tmp_path):
    put(tmp_path / "mount/a")
    folder = FolderInput([tmp_path / "mount"], {}, {})
    before = versions(folder, 0)
    shutil.rmtree(tmp_path / "mount")
    assert versions(folder, 1) == versions(folder, 100) == before
    assert len(folder.read(100).problems) == 1


@pytest.mark.parametrize("text", [adapter_yaml("chosen", "a"), "kind: [Adapter"])
def test_where_yaml_chooses_no_folder_is_served_even_once_it_is_deleted(tmp_path, text):
    put(tmp_path / "a")
    (file := tmp_path / "adapters.yaml").write_text(text)
    folder = FolderInput([tmp_path], {}, {})
    assert "default/a" not in folder.read(0).adapters
    file.unlink()
    folder.read(1)
    assert versions(folder, 100) == {}
    restarted = FolderInput([tmp_path], {"default/chosen": Record(created=0, file=str(file))}, {})
    assert versions(restarted, 0) == {}


def test_a_maze_of_links_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_search, "MAX_FOLDERS", 100)
    for name in "abcdefgh":
        (tmp_path / name).mkdir()
        for other in "abcdefgh":
            (tmp_path / name / other).symlink_to(tmp_path / other)
    assert "over 100 folders" in folder_search.search_folder(tmp_path).faults[()]
