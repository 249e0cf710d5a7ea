"""Files that users bring, most of them JSON."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lorakeet_core.quantities import format_size

MAX_CONFIG_BYTES = 16 * 1024**2
_LFS_POINTER = b"version https://git-lfs"


def read_user_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """Raises ValueError, naming the file."""
    with _naming(path):
        text = read_any_text(path, limit)
        _refuse_pointer(text[: len(_LFS_POINTER)].encode())
    return text


def read_any_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """In UTF-8 or UTF-16, with any line endings. Raises OSError, or ValueError with no subject."""
    try:
        return decode_text(_read_whole(path, limit))
    except UnicodeDecodeError as error:
        raise ValueError(f"is not UTF-8 or UTF-16 text (byte {error.start})") from None


def decode_text(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_utf16 else "utf-8-sig"))


def refuse_lfs_pointer(path: Path) -> None:
    with _naming(path), path.open("rb") as file:
        _refuse_pointer(file.read(len(_LFS_POINTER)))


def read_json_object(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """In any Unicode encoding, with or without a BOM. Raises ValueError, naming the file."""
    with _naming(path):
        _refuse_pointer(data := _read_whole(path, limit))  # Once only, since it may be a pipe.
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} should hold a JSON object")
    return content


def _refuse_pointer(start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise ValueError("is a Git LFS pointer: run `git lfs pull`")


def _read_whole(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"is larger than {format_size(limit)}")
    return data


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path.name} {error}") from None
