"""Reads the files that users bring, with a limit on their size and errors that name them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorakeet_core.quantities import format_size
from lorakeet_core.types import Json

MAX_CONFIG_BYTES = 16 * 1024**2
_LFS_POINTER = b"version https://git-lfs"


def read_json_object(path: Path, limit: int = MAX_CONFIG_BYTES) -> Json:
    """Return the JSON object in a file, or raise a ValueError that names the file."""
    with _errors_naming(path):
        data = read_bytes(path, limit)  # The file is read only once, since it may be a pipe.
        _refuse_pointer(data)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} should hold a JSON object")
    return content


def read_user_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """Return the text of a file, or raise a ValueError that names the file."""
    with _errors_naming(path):
        text = decode_text(read_bytes(path, limit))
        _refuse_pointer(text[: len(_LFS_POINTER)].encode())
    return text


def decode_text(data: bytes) -> str:
    return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))


def read_bytes(path: Path, limit: int = MAX_CONFIG_BYTES) -> bytes:
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"is larger than {format_size(limit)}")
    return data


def refuse_lfs_pointer(path: Path) -> None:
    with _errors_naming(path), path.open("rb") as file:
        _refuse_pointer(file.read(len(_LFS_POINTER)))


def _refuse_pointer(start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise ValueError("is a Git LFS pointer: run `git lfs pull`")


@contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name} is not UTF-8 or UTF-16 text (byte {error.start})") from None
    except ValueError as error:
        raise ValueError(f"{path.name} {error}") from None
