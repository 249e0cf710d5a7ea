"""Follows the YAML files under some paths. In doubt, an Adapter is kept rather than deleted."""

import asyncio
import os
import stat
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lorakeet_core.catalog.api_keys import KeySecret
from lorakeet_core.config.secrets import Secret
from lorakeet_core.protocol.adapter import AdapterSpec
from lorakeet_core.protocol.catalog import Problem
from lorakeet_core.protocol.digests import ADAPTER_CONFIG
from lorakeet_operator.local.key_hints import may_be_misnamed_keys
from lorakeet_operator.local.manifests import (
    Documents,
    Manifest,
    public_spec,
    read_manifests,
    read_misnamed,
)
from lorakeet_operator.planner.model import DesiredAdapter, Record, Tombstone

POLL_SECONDS = 0.2
# A file that ends halfway through an Adapter is most likely still being written.
TRUNCATED_SECONDS = 10.0
# Editors and tools often save by emptying or removing a file first.
DELETE_DELAY_SECONDS = 1.0
# `generate > adapters.yaml` leaves the file empty for as long as it runs.
EMPTY_FILE_DELAY_SECONDS = 10.0

FileStamp = tuple[int, int, int]
"""A file's inode, size and change time."""


@dataclass
class FolderContents:
    adapters: dict[str, DesiredAdapter] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    secrets: dict[str, Secret] = field(default_factory=dict, repr=False)
    keys: dict[str, KeySecret] = field(default_factory=dict)
    may_hide_keys: bool = False


class FolderInput:
    """Reads Adapters and Secrets from files. It starts from the records of the last run."""

    def __init__(
        self, paths: Sequence[Path], records: Mapping[str, Record], deleted: Mapping[str, Tombstone]
    ) -> None:
        known = [*((name, each.record) for name, each in deleted.items()), *records.items()]
        self._files = _ManifestFiles(paths, [record.file for _, record in known])
        self._contents = FolderContents()
        for name, record in records.items():
            unread = DesiredAdapter(None, "its file cannot be read", record.file)
            self._contents.adapters[name] = unread
        # These adapters last served from a file that is under none of the paths of this run.
        self._elsewhere = {
            name: record
            for name, record in known
            if record.serving and record.file and not self._files.follows(Path(record.file))
        }
        self._first_specs: dict[str, AdapterSpec | None] = {}
        self._missing_since: dict[str, float] = {}
        self._has_read = False

    async def changes(self) -> AsyncIterator[FolderContents]:
        """Yield what the files say now, and then again whenever that changes."""
        last = None
        while True:
            contents = await asyncio.to_thread(self.read, time.monotonic())
            if contents != last:
                last = contents
                yield contents
            # A large tree is looked at less often, so that looking stays a small share of a core.
            await asyncio.sleep(max(POLL_SECONDS, 40 * self._files.scan_seconds))

    def read(self, now: float) -> FolderContents:
        if not self._files.refresh(now) and self._has_read and not self._missing_since:
            return self._contents
        contents, broken_files = self._collect()
        missing_since = {}
        for name, old in self._contents.adapters.items():
            if name in contents.adapters:
                continue
            since = self._missing_since.get(name, now)
            if old.file in broken_files:
                # The missing Adapter may be in the document that cannot be read.
                contents.adapters[name] = DesiredAdapter(None, broken_files[old.file], old.file)
            elif self._may_return(Path(old.file), now - since):
                contents.adapters[name] = old
                missing_since[name] = since
        self._contents = contents
        self._missing_since = missing_since
        self._has_read = True
        return contents

    def _may_return(self, file: Path, missing_for: float) -> bool:
        is_empty = self._files.manifests.get(file) == []
        delay = EMPTY_FILE_DELAY_SECONDS if is_empty else DELETE_DELAY_SECONDS
        # At the start, what is missing went long ago.
        return (self._has_read and missing_for < delay) or self._files.may_hold_more(file)

    def _collect(self) -> tuple[FolderContents, dict[str, str]]:
        """Return what the manifests define, and the problem of each file that may define more."""
        definitions: dict[str, list[DesiredAdapter]] = defaultdict(list)
        problems = [Problem(_printable(p), why) for p, why in self._files.unreadable.items()]
        contents = FolderContents(problems=problems, may_hide_keys=bool(self._files.never_read))
        broken_files: dict[str, str] = {}
        for path, manifests in self._files.manifests.items():
            file = _printable(path)
            for manifest in manifests:
                problem = f"{file}: {manifest.problem}" if manifest.problem else ""
                if not (manifest.name and manifest.parsed):
                    broken_files.setdefault(file, problem)
                if manifest.keys is not None:
                    # A Secret that cannot be read has no keys, but still says that some are wanted.
                    problems += _add_keys(contents.keys, manifest.name or "", manifest.keys, file)
                    problems += [Problem(file, manifest.problem)] if manifest.problem else []
                elif manifest.name and manifest.secret is not None:
                    contents.secrets.setdefault(manifest.name, manifest.secret)
                elif manifest.name:
                    definitions[manifest.name].append(DesiredAdapter(manifest.spec, problem, file))
                else:
                    problems.append(Problem(file, manifest.problem))
        before = self._contents.adapters
        for name, candidates in definitions.items():
            # A stray copy of a file must not take an adapter over.
            last_file = before[name].file if name in before else None
            adapter, *extras = sorted(candidates, key=lambda each: each.file != last_file)
            ignored = f"{name} is already defined in {adapter.file}; this one is ignored"
            problems += [Problem(extra.file, ignored) for extra in extras]
            if name in self._elsewhere:
                adapter = self._unless_wrong_path(name, adapter)
            contents.adapters[name] = adapter
        return contents, broken_files

    def _unless_wrong_path(self, name: str, adapter: DesiredAdapter) -> DesiredAdapter:
        """Refuse a different definition of an adapter under a new PATH, until it is edited."""
        record = self._elsewhere[name]
        first_seen = self._first_specs.setdefault(name, adapter.spec)
        if adapter.spec and (
            adapter.spec != first_seen or public_spec(adapter.spec) == record.spec
        ):
            del self._elsewhere[name]
            return adapter
        problem = (
            f"{adapter.file} defines it otherwise than {record.file} did, which is under no PATH "
            "of this run. Correct the PATH, or edit this Adapter now to use the new definition"
        )
        return DesiredAdapter(None, adapter.problem or problem, record.file)


class _ManifestFiles:
    """The manifests of each file under some paths. A file is parsed again when it has changed."""

    def __init__(self, paths: Sequence[Path], former_files: Iterable[str]) -> None:
        self.manifests: dict[Path, list[Manifest]] = {}
        self.unreadable: dict[Path, str] = {}
        """Files and folders that may well be there, with the error that hides them."""
        self.scan_seconds = 0.0
        self._roots = _with_former_spelling(paths, former_files)
        self._truncated_at: dict[Path, tuple[FileStamp, float]] = {}
        # A slow writer's earlier pauses must not make us forget what the whole file said.
        self._last_defined: dict[Path, dict[str | None, Manifest]] = {}
        self._documents: dict[Path, Documents] = defaultdict(dict)
        self._root_folders = {root for root in self._roots if root.is_dir()}
        self._parsed_at: dict[Path, FileStamp] = {}
        self._last_scan: dict[Path, FileStamp] | None = None

    def refresh(self, now: float) -> bool:
        """Scan the files, and return whether `manifests` or `unreadable` has changed."""
        before = dict(self._parsed_at), self.unreadable
        self.unreadable = {}
        started = time.thread_time()
        scan = dict(found for root in self._roots for found in self._scan(root))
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
        is_read = path in self._roots or _is_yaml(path.name)
        manifests = read_manifests(path, self._documents[path]) if is_read else read_misnamed(path)
        defined = self._last_defined.setdefault(path, {})
        if seen != stamp and _is_truncated(manifests, defined.values()):
            self._truncated_at[path] = stamp, now
            return
        self._truncated_at.pop(path, None)
        defined.update({manifest.name: manifest for manifest in manifests if manifest.spec})
        self.manifests[path] = manifests
        self._parsed_at[path] = stamp

    def follows(self, path: Path) -> bool:
        return any(path.is_relative_to(root) for root in self._roots)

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
            visible = sorted(name for name in subfolders if _is_visible(name))
            subfolders[:] = [] if ADAPTER_CONFIG in files else visible
            for name in sorted(files):
                if _is_visible(name) and (_is_yaml(name) or may_be_misnamed_keys(name)):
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


def _add_keys(
    keys: dict[str, KeySecret], name: str, entries: KeySecret, file: str
) -> list[Problem]:
    # A stray copy of a file must not keep a key alive that was revoked in the original.
    if (known := keys.setdefault(name, entries)) == entries:
        return []
    keys[name] = dict(known.items() & entries.items())
    return [Problem(file, f"the Secret {name} is defined twice, so only keys that both have work")]


def _printable(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def _is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "lost+found"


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
