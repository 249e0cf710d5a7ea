"""Follows the YAML files under some paths. In doubt, an Adapter is kept rather than deleted."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lorakeet_core.catalog.api_keys import KeySecret
from lorakeet_core.config.secrets import Secret
from lorakeet_core.protocol.adapter import AdapterSpec
from lorakeet_core.protocol.catalog import Problem
from lorakeet_core.protocol.digests import ADAPTER_CONFIG
from lorakeet_operator.local.folder_search import search_folder
from lorakeet_operator.local.manifest_files import ManifestFiles
from lorakeet_operator.local.manifests import (
    public_spec,
)
from lorakeet_operator.local.plain_folders import PlainFolderOptions, PlainFolders, printable
from lorakeet_operator.planner.model import DesiredAdapter, Record, Tombstone

POLL_SECONDS = 0.2
# Editors and tools often save by emptying or removing a file first.
DELETE_DELAY_SECONDS = 1.0
# `generate > adapters.yaml` leaves the file empty for as long as it runs.
EMPTY_FILE_DELAY_SECONDS = 10.0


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
        self,
        paths: Sequence[Path],
        records: Mapping[str, Record],
        deleted: Mapping[str, Tombstone],
        options: PlainFolderOptions | None = None,
    ) -> None:
        known = [*((name, each.record) for name, each in deleted.items()), *records.items()]
        former_files = [record.file for _, record in known]
        self._files = ManifestFiles(paths, former_files)
        plain_roots = _plain_roots(self._files, former_files)
        self.plain = PlainFolders(plain_roots, options or PlainFolderOptions())
        self._search_seconds = 0.0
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
            scan_seconds = self._files.scan_seconds + self._search_seconds
            # A large tree is looked at less often, so that looking stays a small share of a core.
            await asyncio.sleep(max(POLL_SECONDS, 40 * scan_seconds))

    def read(self, now: float) -> FolderContents:
        started = time.thread_time()
        has_changed = self.plain.refresh(now)
        self._search_seconds = time.thread_time() - started
        has_changed |= self._files.refresh(now)
        if not has_changed and self._has_read and not self._missing_since:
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
        places = dict.fromkeys([*self._files.unreadable.items(), *self.plain.problems])
        problems = [Problem(printable(place), why) for place, why in places]
        contents = FolderContents(problems=problems, may_hide_keys=bool(self._files.never_read))
        broken_files: dict[str, str] = {}
        for path, manifests in self._files.manifests.items():
            file = printable(path)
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
        for name, adapter in self.plain.adapters.items():
            definitions.setdefault(name, [adapter])  # YAML that is added later wins.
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


def _plain_roots(files: ManifestFiles, former_files: Iterable[str]) -> list[Path]:
    """Return the paths that have adapters, and show no sign that YAML chooses among them.

    This is decided once, so that deleting an Adapter's YAML never brings its folder into service.
    """
    known = {*map(Path, set(former_files)), *files.may_define_adapters()}
    roots = []
    for root in files.roots:
        names = {path.name for path in known if path.is_relative_to(root)}
        if names == {ADAPTER_CONFIG} or (not names and search_folder(root).adapters):
            roots.append(root)
    return roots


def _add_keys(
    keys: dict[str, KeySecret], name: str, entries: KeySecret, file: str
) -> list[Problem]:
    # A stray copy of a file must not keep a key alive that was revoked in the original.
    if (known := keys.setdefault(name, entries)) == entries:
        return []
    keys[name] = dict(known.items() & entries.items())
    return [Problem(file, f"the Secret {name} is defined twice, so only keys that both have work")]
