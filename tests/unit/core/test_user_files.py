import os
from pathlib import Path

import pytest

from lorakeet_core.config.user_files import read_json_object, read_user_text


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
