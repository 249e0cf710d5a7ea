"""Keeps up with the YAML files under some paths, parsing each when it has changed."""

import os
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from lorakeet_core.digests import ADAPTER_CONFIG
from lorakeet_operator.manifests import Manifest, read_manifests

Signature = tuple[int, int, int]


class ManifestFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.manifests: dict[Path, list[Manifest]] = {}
        self.unreadable: dict[Path, str] = {}
        """Files and folders that may well be there, with the error that hides them."""
        self.scan_seconds = 0.0
        self._roots = [path.absolute() for path in paths]
        self._root_folders = {root for root in self._roots if root.is_dir()}
        self._parsed_at: dict[Path, Signature] = {}
        self._last_scan: dict[Path, Signature] | None = None

    def refresh(self) -> bool:
        """Whether `manifests` or `unreadable` has changed."""
        before = dict(self._parsed_at), self.unreadable
        self.unreadable = {}
        started = time.thread_time()
        scan = dict(found for root in self._roots for found in self._scan(root))
        self.scan_seconds = time.thread_time() - started
        for path, signature in scan.items():
            # Half a file may be valid, so a changed one must hold still for two scans.
            is_still = self._last_scan is None or self._last_scan.get(path) == signature
            if is_still and self._parsed_at.get(path) != signature:
                try:
                    self.manifests[path], self._parsed_at[path] = read_manifests(path), signature
                except OSError as error:
                    self._note(error, path)
        for path in self.manifests.keys() - scan.keys():
            if not self._is_hidden(path):
                del self.manifests[path], self._parsed_at[path]
        self._last_scan = scan
        return (self._parsed_at, self.unreadable) != before

    def is_in_doubt(self, path: Path) -> bool:
        """Whether the file may hold more than `manifests` says."""
        seen = (self._last_scan or {}).get(path)
        return seen != self._parsed_at.get(path) or self._is_hidden(path)

    def _is_hidden(self, path: Path) -> bool:
        return any(path.is_relative_to(unreadable) for unreadable in self.unreadable)

    def _scan(self, root: Path) -> Iterator[tuple[Path, Signature]]:
        yield from self._signature(root)
        for folder, subfolders, files in os.walk(root, onerror=self._note):
            # Hidden folders hold editors' and Git's copies, and an adapter's its trainer's files.
            visible = sorted(name for name in subfolders if not name.startswith("."))
            subfolders[:] = [] if ADAPTER_CONFIG in files else visible
            for name in sorted(files):
                if name.lower().endswith((".yaml", ".yml")) and not name.startswith("."):
                    yield from self._signature(Path(folder, name))

    def _signature(self, path: Path) -> Iterator[tuple[Path, Signature]]:
        try:
            found = path.stat()
        except OSError as error:
            self._note(error, path)
            return
        if stat.S_ISREG(found.st_mode):
            yield path, (found.st_ino, found.st_size, found.st_ctime_ns)

    def _note(self, error: OSError, path: Path | None = None) -> None:
        path = path or Path(error.filename)
        # A whole folder that we were told to follow is more likely unmounted than deleted.
        is_gone = isinstance(error, FileNotFoundError | NotADirectoryError)
        if not is_gone or path in self._root_folders:
            self.unreadable[path] = f"cannot be read: {error.strerror}"
