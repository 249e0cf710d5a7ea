import os
from pathlib import Path

import pytest

from lorakeet_core.config.user_files import read_json_object, read_user_text
from lorakeet_core.config.yaml_files import YamlError, load_document, read_text, split_documents


@pytest.mark.parametrize(
    ("read", "expected"), [(read_json_object, {"a": 1}), (read_user_text, '{"a": 1}')]
)
def test_a_pipe_is_read_whole(read, expected):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe:
        pipe.write('{"a": 1}')
    with os.fdopen(reader):
        assert read(Path(f"/dev/fd/{reader}")) == expected


@pytest.mark.parametrize("read", [read_json_object, read_user_text])
def test_a_pointer_to_git_lfs_is_named(read, tmp_path):
    (path := tmp_path / "config.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"config\.json is a Git LFS pointer"):
        read(path)


@pytest.mark.parametrize("read", [read_user_text, read_text])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_loses_its_byte_order_mark_and_line_endings(read, encoding, newline, tmp_path):
    (path := tmp_path / "file").write_bytes(f"\ufeffé: 1{newline}b: 2".encode(encoding))
    assert read(path) == "é: 1\nb: 2"


@pytest.mark.parametrize(("read", "error"), [(read_user_text, ValueError), (read_text, YamlError)])
def test_text_in_another_encoding_is_refused_with_the_place(read, error, tmp_path):
    (path := tmp_path / "file").write_bytes("# Clés".encode("cp1252"))
    with pytest.raises(error, match=r"is not UTF-8 or UTF-16 text \(byte 4\)"):
        read(path)


def test_a_control_character_spoils_only_its_own_yaml_document(tmp_path):
    (path := tmp_path / "file").write_text("a: \x1b\n---\nb: 2\n")
    (_, bad), (_, good) = split_documents(read_text(path))
    assert load_document(good) == {"b": 2}
    with pytest.raises(YamlError, match="special characters"):
        load_document(bad)


def test_yaml_is_read_alike_by_both_parsers():
    # Only libyaml takes a tab after a colon, and only PyYAML's own parser takes YAML 1.3.
    wanted = {"name": "no", "version": "1.10", "pinned": True}
    assert load_document("name:\tno\nversion: 1.10\npinned: yes") == wanted
    assert load_document("%YAML 1.3\n---\nname: no\nversion: 1.10\npinned: yes") == wanted
    with pytest.raises(YamlError, match="nested more than"):
        load_document("[" * 100_000 + "]" * 100_000)
