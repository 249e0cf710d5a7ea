"""Scans the YAML files under some paths, and parses those that have changed."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lorakeet_core.protocol.digests import ADAPTER_CONFIG
from lorakeet_operator.local.folder_search import is_visible
from lorakeet_operator.local.key_hints import may_be_misnamed_keys
from lorakeet_operator.local.manifests import (
    Documents,
    Manifest,
    read_manifests,
    read_misnamed,
)

# A file that ends halfway through an Adapter is most likely still being written.
TRUNCATED_SECONDS = 10.0

FileStamp = tuple[int, int, int]
"""A file's inode, size and change time."""


class ManifestFiles:
    """The manifests of each file under some paths. A file is parsed again when it has changed."""

    def __init__(self, paths: Sequence[Path], former_files: Iterable[str]) -> None:
        self.manifests: dict[Path, list[Manifest]] = {}
        self.unreadable: dict[Path, str] = {}
        """Files and folders that may well be there, with the error that hides them."""
        self.scan_seconds = 0.0
        self.roots = _with_former_spelling(paths, former_files)
        self._truncated_at: dict[Path, tuple[FileStamp, float]] = {}
        # A slow writer's earlier pauses must not make us forget what the whole file said.
        self._last_defined: dict[Path, dict[str | None, Manifest]] = {}
        self._documents: dict[Path, Documents] = defaultdict(dict)
        self._root_folders = {root for root in self.roots if root.is_dir()}
        self._parsed_at: dict[Path, FileStamp] = {}
        self._last_scan: dict[Path, FileStamp] | None = None

    def refresh(self, now: float) -> bool:
        """Scan the files, and return whether `manifests` or `unreadable` has changed."""
        before = dict(self._parsed_at), self.unreadable
        self.unreadable = {}
        started = time.thread_time()
        scan = dict(found for root in self.roots for found in self._scan(root))
        self.scan_seconds = time.thread_time() - started
        for path, stamp in scan.items():
            # Half a file may be valid, so a changed one must hold still for two scans.
            is_still = self._last_scan is None or self._last_scan.get(path) == stamp
            if is_still and self._parsed_at.get(path) != stamp:
                try:
                    self._parse(path, stamp, now)
                except OSError as error:
                    self._record_error(error, path)
        for path in self.manifests.keys() - scan.keys():
            if not self._is_hidden(path):
                del self.manifests[path], self._parsed_at[path]
                self._truncated_at.pop(path, None)
                self._last_defined.pop(path, None)
                self._documents.pop(path, None)
        self._last_scan = scan
        return (self._parsed_at, self.unreadable) != before

    @property
    def never_read(self) -> list[Path]:
        """The unreadable files and folders of which nothing is known."""
        return [
            place
            for place in self.unreadable
            if not any(path.is_relative_to(place) for path in self.manifests)
        ]

    def _parse(self, path: Path, stamp: FileStamp, now: float) -> None:
        seen, since = self._truncated_at.get(path, (None, now))
        if seen == stamp and now - since < TRUNCATED_SECONDS:
            return
        is_read = path in self.roots or _is_yaml(path.name)
        manifests = read_manifests(path, self._documents[path]) if is_read else read_misnamed(path)
        defined = self._last_defined.setdefault(path, {})
        if seen != stamp and _is_truncated(manifests, defined.values()):
            self._truncated_at[path] = stamp, now
            return
        self._truncated_at.pop(path, None)
        defined.update({manifest.name: manifest for manifest in manifests if manifest.spec})
        self.manifests[path] = manifests
        self._parsed_at[path] = stamp

    def may_define_adapters(self) -> list[Path]:
        """Return the YAML files that hold an Adapter, or are too broken to tell."""
        found = []
        for path, _ in (each for root in self.roots for each in self._scan(root)):
            if not _is_yaml(path.name):
                continue
            try:
                manifests = read_manifests(path, self._documents[path])
            except OSError:
                found.append(path)
                continue
            if any(m.secret is None and m.keys is None for m in manifests):
                found.append(path)
        return found

    def follows(self, path: Path) -> bool:
        return any(path.is_relative_to(root) for root in self.roots)

    def may_hold_more(self, path: Path) -> bool:
        """Return whether the file may hold more than `manifests` says."""
        seen = (self._last_scan or {}).get(path)
        return seen != self._parsed_at.get(path) or self._is_hidden(path)

    def _is_hidden(self, path: Path) -> bool:
        return any(path.is_relative_to(unreadable) for unreadable in self.unreadable)

    def _scan(self, root: Path) -> Iterator[tuple[Path, FileStamp]]:
        yield from self._stamp(root)
        for folder, subfolders, files in os.walk(root, onerror=self._record_error):
            # Hidden folders hold editors' and Git's copies, and an adapter's its trainer's files.
            visible = sorted(name for name in subfolders if is_visible(name))
            subfolders[:] = [] if ADAPTER_CONFIG in files else visible
            for name in sorted(files):
                if is_visible(name) and (_is_yaml(name) or may_be_misnamed_keys(name)):
                    yield from self._stamp(Path(folder, name))

    def _stamp(self, path: Path) -> Iterator[tuple[Path, FileStamp]]:
        try:
            found = path.stat()
        except OSError as error:
            self._record_error(error, path)
            return
        if stat.S_ISREG(found.st_mode):
            yield path, (found.st_ino, found.st_size, found.st_ctime_ns)

    def _record_error(self, error: OSError, path: Path | None = None) -> None:
        path = path or Path(error.filename)
        # A whole folder that we were told to follow is more likely unmounted than deleted.
        is_gone = isinstance(error, FileNotFoundError | NotADirectoryError)
        if not is_gone or path in self._root_folders:
            self.unreadable[path] = f"cannot be read: {error.strerror}"


def _is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def _is_truncated(manifests: list[Manifest], before: Iterable[Manifest]) -> bool:
    """Return whether the last Adapter has a new source only because its text ends early."""
    if not manifests or (spec := manifests[-1].spec) is None:
        return False
    last = manifests[-1]
    return any(
        old.name == last.name
        and old.spec
        and old.spec.sources != spec.sources
        and old.text.startswith(last.text)
        for old in before
    )


def _with_former_spelling(paths: Sequence[Path], former_files: Iterable[str]) -> list[Path]:
    # A relative source begins with its file's path, so a new spelling would look like an edit.
    files = {Path(file) for file in former_files if file}
    places = files.union(*(file.parents for file in files))
    # Of two spellings of one place, the longer is the one that a file's path goes through last.
    by_length = sorted(places, key=lambda place: (len(place.parts), place))
    spellings = {_identity(place): place for place in by_length}
    return [spellings.get(_identity(path), path.absolute()) for path in paths]


def _identity(path: Path) -> str:
    # A link to a file is not followed, since sources are relative to where the link lies.
    if os.path.isdir(path):  # noqa: PTH112 (Path's form may raise)
        return os.path.realpath(path)
    return str(Path(os.path.realpath(path.parent), path.name))
