"""Follows the Adapter YAML under some paths."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path

from lorakeet_core.catalog import Problem
from lorakeet_core.digests import ADAPTER_CONFIG
from lorakeet_operator.manifests import Manifest, read_manifests
from lorakeet_operator.planner.model import Wish

POLL_SECONDS = 0.2
# Editors and tools often save by emptying or removing a file first.
DELETE_DELAY_SECONDS = 1.0

Signature = tuple[int, int, int]


class FolderInput:
    def __init__(self, paths: Sequence[Path], files_of: Mapping[str, str]) -> None:
        """`files_of` says which file each adapter was last seen in."""
        self._paths = [path.absolute() for path in paths]
        self._wishes = {name: Wish(None, file=file) for name, file in files_of.items()}
        self._parsed: dict[Path, tuple[Signature, list[Manifest]]] = {}
        self._last_scan: dict[Path, Signature] = {}
        self._missing_since: dict[str, float] = {}
        self._first_read = True
        self._scan_seconds = 0.0

    async def changes(self) -> AsyncIterator[tuple[dict[str, Wish], list[Problem]]]:
        """What the files say now, then again whenever that changes."""
        last = None
        while True:
            current = await asyncio.to_thread(self.read, time.monotonic())
            if current != last:
                yield (last := current)
            # A large tree is looked at less often, so that looking stays a small share of a core.
            await asyncio.sleep(max(POLL_SECONDS, 40 * self._scan_seconds))

    def read(self, now: float) -> tuple[dict[str, Wish], list[Problem]]:
        self._parse_changed_files()
        wishes, problems, broken_files = self._collect()
        being_written = {printable(p) for p in self._last_scan if not self._is_parsed(p)}
        delay = 0 if self._first_read else DELETE_DELAY_SECONDS
        for name, old in self._wishes.items():
            if name in wishes:
                continue
            if old.file in broken_files:
                # It may be the document that cannot be read.
                wishes[name] = Wish(None, broken_files[old.file], old.file)
            elif (
                now - self._missing_since.setdefault(name, now) < delay or old.file in being_written
            ):
                wishes[name] = old
        self._missing_since = {
            name: since
            for name, since in self._missing_since.items()
            if wishes.get(name) is self._wishes[name]
        }
        self._wishes, self._first_read = wishes, False
        return wishes, problems

    def _collect(self) -> tuple[dict[str, Wish], list[Problem], dict[str, str]]:
        definitions: dict[str, list[Wish]] = defaultdict(list)
        problems = []
        broken_files: dict[str, str] = {}
        for path, (_, manifests) in self._parsed.items():
            file = printable(path)
            for manifest in manifests:
                problem = f"{file}: {manifest.problem}" if manifest.problem else ""
                if not (manifest.name and manifest.parsed):
                    broken_files.setdefault(file, problem)
                if manifest.name:
                    definitions[manifest.name].append(Wish(manifest.spec, problem, file))
                else:
                    problems.append(Problem(file, manifest.problem))
        wishes = {}
        for name, candidates in definitions.items():
            # A stray copy of a file must not take an adapter over.
            home = self._wishes[name].file if name in self._wishes else None
            wishes[name], *extras = sorted(candidates, key=lambda wish: wish.file != home)
            ignored = f"{name} is already defined in {wishes[name].file}; this one is ignored"
            problems += [Problem(extra.file, ignored) for extra in extras]
        return wishes, problems, broken_files

    def _parse_changed_files(self) -> None:
        started = time.thread_time()
        signatures = self._signatures()
        self._scan_seconds = time.thread_time() - started
        parsed = {}
        for path, signature in signatures.items():
            known = self._parsed.get(path)
            if known and (known[0] == signature or self._last_scan.get(path) != signature):
                parsed[path] = known  # Half a file may be valid, so it must hold still first.
            elif self._first_read or self._last_scan.get(path) == signature:
                parsed[path] = signature, read_manifests(path)
        self._parsed, self._last_scan = parsed, signatures

    def _is_parsed(self, path: Path) -> bool:
        return path in self._parsed and self._parsed[path][0] == self._last_scan[path]

    def _signatures(self) -> dict[Path, Signature]:
        signatures = {}
        for path in (file for root in self._paths for file in _yaml_files(root)):
            try:
                if path.is_file():
                    stat = path.stat()
                    signatures[path] = stat.st_ino, stat.st_size, stat.st_ctime_ns
            except OSError:
                continue
        return signatures


def printable(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def _yaml_files(root: Path) -> Iterator[Path]:
    if not root.is_dir():
        yield root
    for folder, subfolders, files in os.walk(root):
        # Hidden folders hold editors' and Git's copies, and an adapter's hold its trainer's files.
        is_adapter = ADAPTER_CONFIG in files
        subfolders[:] = [] if is_adapter else sorted(f for f in subfolders if not f.startswith("."))
        for name in sorted(files):
            if name.lower().endswith((".yaml", ".yml")) and not name.startswith("."):
                yield Path(folder, name)
