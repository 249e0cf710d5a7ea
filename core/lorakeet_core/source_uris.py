"""Source URIs, and the prefixes that confine a namespace's."""

import functools
import os
import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from lorakeet_core.errors import quoted

SCHEMES = ("hf://", "s3://", "https://", "file:///")
NAMESPACE_MARK = "{namespace}"
PREFIX_PATTERN = rf"^({'|'.join(SCHEMES)})([^{{}}]|\{{namespace\}})*$"


def check_prefix(prefix: str) -> str:
    if not re.fullmatch(PREFIX_PATTERN, prefix):
        raise ValueError(
            f"{quoted(prefix)} should start with one of {', '.join(SCHEMES)}, "
            f"and have no placeholder but {NAMESPACE_MARK}"
        )
    return prefix


def local_path(uri: str) -> str | None:
    """None unless it is a file:// URI with an absolute path."""
    path = unquote(uri.removeprefix("file://").removeprefix("localhost"), errors="surrogateescape")
    return path if uri.startswith("file://") and path.startswith("/") and "\0" not in path else None


@functools.lru_cache(maxsize=2**15)  # The planner asks about every adapter in every pass.
def is_under(uri: str, prefixes: tuple[str, ...]) -> bool:
    """By whole path segments, so that `team-a` does not cover `team-ab`. Links are not followed."""
    place = _folder_form(uri)
    return any(place.startswith(_folder_form(prefix)) for prefix in prefixes)


def _folder_form(uri: str) -> str:
    if path := local_path(uri):
        uri = "file://" + posixpath.normpath("/" + path.lstrip("/"))
    elif uri.startswith("file:") or ".." in unquote(uri).split("/"):
        return "\0"
    return uri if uri.endswith("/") else uri + "/"


def absolute_uri(uri: str, folder: Path) -> str:
    """On one machine, a source may be a plain path, relative to `folder`."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", uri):
        return uri
    # Links stay as they are: pointing one elsewhere is like overwriting the files.
    return (folder / os.path.expanduser(uri)).as_uri()  # noqa: PTH111 (Path's form may raise)
