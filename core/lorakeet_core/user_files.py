"""Files that users bring, most of them JSON."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from lorakeet_core.quantities import format_size

MAX_CONFIG_BYTES = 16 * 1024**2
_LFS_POINTER = b"version https://git-lfs"


def read_user_file(path: Path, limit: int = MAX_CONFIG_BYTES) -> bytes:
    """Raises ValueError, naming the file."""
    refuse_lfs_pointer(path)
    data = _read_start(path, limit + 1)
    if len(data) > limit:
        raise ValueError(f"{path.name} is larger than {format_size(limit)}")
    return data


def read_user_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """In UTF-8 or UTF-16, with any line endings. Raises ValueError, naming the file."""
    try:
        return decode_text(read_user_file(path, limit))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name} is not UTF-8 or UTF-16 text (byte {error.start})") from None


def decode_text(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_utf16 else "utf-8-sig"))


def refuse_lfs_pointer(path: Path) -> None:
    if _read_start(path, len(_LFS_POINTER)) == _LFS_POINTER:
        raise ValueError(f"{path.name} is a Git LFS pointer: run `git lfs pull`")


def _read_start(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read: {error.strerror}") from None


def read_json_object(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """In any Unicode encoding, with or without a BOM. Raises ValueError, naming the file."""
    data = read_user_file(path, limit)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} should hold a JSON object")
    return content
