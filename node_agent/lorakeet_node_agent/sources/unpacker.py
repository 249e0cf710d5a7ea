"""Takes an adapter's files out of a tar or zip file. It writes only under names of its own."""

import os
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from lorakeet_core.errors import AdapterRefused, Failure, quoted
from lorakeet_core.protocol.digests import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PICKLED_WEIGHTS,
    TEMPLATES_FOLDER,
    TOOLS_TEMPLATE,
    path_to_write,
    revision_file_names,
)
from lorakeet_node_agent.model.other_formats import why_no_weights

MAX_MEMBERS = 100_000
_ZSTD = b"\x28\xb5\x2f\xfd"
_MAX_LINK_DEPTH = 8
_MAX_LINK_BYTES = 4096


@dataclass(frozen=True)
class _Member:
    path: str
    size: int
    position: int
    open: Callable[[], IO[bytes] | None] | None = None
    """Opens the content, and is None unless the member is a plain file."""
    link: str | None = None
    """The target of a link, from the archive's root."""


class Unpacker:
    """Runs in a worker process with limits on time and memory."""

    def __init__(self, packed: Path) -> None:
        os.nice(19)
        self._packed = packed
        self._chosen: dict[str, _Member] = {}

    def survey(self, folder: str, limit: int) -> tuple[int, int] | Failure:
        """Choose the files. Return the size of all and of the chosen, or stop over the limit."""
        members: dict[str, _Member] = {}
        whole = 0
        try:
            for count, member in enumerate(self._members()):
                whole += member.size
                if whole > limit:
                    return whole, 0
                if count == MAX_MEMBERS:
                    raise AdapterRefused("InvalidArchive", f"has over {MAX_MEMBERS:,} entries")
                members[member.path] = member
            self._chosen = _choose(members, folder)
        except AdapterRefused as error:
            return error.failure
        return whole, sum(member.size for member in self._chosen.values())

    def extract(self, target: Path) -> tuple[int, int]:
        # A compressed stream cannot go back, except by starting again.
        for name, member in sorted(self._chosen.items(), key=lambda item: item[1].position):
            content = member.open and member.open()
            assert content
            with content, path_to_write(target, name).open("wb") as file:
                shutil.copyfileobj(content, file, 1024**2)
        return 0, 0

    def _members(self) -> Iterator[_Member]:
        with self._packed.open("rb") as file:
            start = file.read(512)
        if start.startswith(b"PK"):
            try:
                return _zip_members(zipfile.ZipFile(self._packed))
            except zipfile.BadZipFile:
                raise AdapterRefused("InvalidArchive", "is truncated or damaged") from None
        if start.startswith(_ZSTD):
            raise AdapterRefused("InvalidArchive", "is packed with zstd: use gzip, bzip2 or xz")
        try:
            return _tar_members(tarfile.open(self._packed))
        except tarfile.ReadError:
            is_page = start.lstrip().startswith(b"<")
            what = "a web page, not a download" if is_page else "not a tar or zip file"
            raise AdapterRefused("InvalidArchive", f"is {what}") from None


def _tar_members(archive: tarfile.TarFile) -> Iterator[_Member]:
    for info in archive:
        path = _inside(info.name, info.name)
        if info.issym() or info.islnk():
            start = posixpath.dirname(path) if info.issym() else ""
            yield _Member(path, 0, info.offset, link=_inside(info.linkname, info.name, start))
        else:
            opener = partial(archive.extractfile, info) if info.isreg() else None
            yield _Member(path, max(info.size, 0), info.offset, opener)
    # Only at its end does a compressed stream check its checksum.
    assert archive.fileobj
    while archive.fileobj.read(1024**2):
        pass


def _zip_members(archive: zipfile.ZipFile) -> Iterator[_Member]:
    for info in archive.infolist():
        path = _inside(info.filename, info.filename)
        if info.flag_bits & 1:
            raise AdapterRefused("InvalidArchive", "is encrypted")
        if stat.S_ISLNK(info.external_attr >> 16):
            with archive.open(info) as content:
                target = content.read(_MAX_LINK_BYTES).decode(errors="replace")
            yield _Member(path, 0, 0, link=_inside(target, path, posixpath.dirname(path)))
        else:
            opener = None if info.is_dir() else partial(archive.open, info)
            yield _Member(path, info.file_size, info.header_offset, opener)


def _inside(path: str, member: str, start: str = "") -> str:
    """Return a member's path or link target from the root, and refuse one that leads outside."""
    # Some Windows tools write backslashes.
    plain = posixpath.normpath(posixpath.join(start, path.replace("\\", "/")))
    if re.match(r"/|[A-Za-z]:/|\.\.(?:/|$)", plain):
        raise AdapterRefused("UnsafeArchive", f"has {quoted(member)}, which leads out of it")
    return plain


def _choose(members: dict[str, _Member], folder: str) -> dict[str, _Member]:
    root = _find_root(members, folder)
    here = {posixpath.basename(path): path for path in members if posixpath.dirname(path) == root}
    if ADAPTER_WEIGHTS not in here and PICKLED_WEIGHTS not in here:
        raise AdapterRefused("InvalidArchive", why_no_weights(here))
    templates = posixpath.join(root, TEMPLATES_FOLDER)
    if (subfolder := members.get(templates)) and subfolder.link:
        templates = subfolder.link
    if (for_tools := posixpath.join(templates, posixpath.basename(TOOLS_TEMPLATE))) in members:
        here[TOOLS_TEMPLATE] = for_tools
    return {name: _plain_file(members, here[name]) for name in revision_file_names(here)}


def _find_root(members: dict[str, _Member], folder: str) -> str:
    """Return the folder that was named, or else the adapter's folder that is nearest the top."""
    roots = [
        posixpath.dirname(path) for path in members if posixpath.basename(path) == ADAPTER_CONFIG
    ]
    if not roots:
        raise AdapterRefused("InvalidArchive", f"has no {ADAPTER_CONFIG}")
    if folder:
        found = [root for root in roots if (root or ".") == posixpath.normpath(folder.strip("/"))]
    else:
        top = min(len(Path(root).parts) for root in roots)
        found = [root for root in roots if len(Path(root).parts) == top]
    if len(found) != 1:
        problem = "several adapters" if found else f"no adapter in {quoted(folder)}"
        example = quoted(f"#{max(found or roots)}")
        raise AdapterRefused("InvalidArchive", f"has {problem}: end the uri with one, as {example}")
    return found[0]


def _plain_file(members: dict[str, _Member], path: str) -> _Member:
    member = members.get(path)
    for _ in range(_MAX_LINK_DEPTH):
        if member and member.link:
            member = members.get(member.link)
    if not (member and member.open):
        raise AdapterRefused("InvalidArchive", f"has {quoted(path)}, which is not a file in it")
    return member
