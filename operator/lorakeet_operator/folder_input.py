"""Turns YAML files into the set of Adapters, erring on the side of keeping one."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from lorakeet_core.adapter import AdapterSpec
from lorakeet_core.api_keys import KeySecret
from lorakeet_core.catalog import Problem
from lorakeet_core.source_secrets import Secret
from lorakeet_operator.manifest_files import ManifestFiles
from lorakeet_operator.planner.model import Record, Wish
from lorakeet_operator.state_file import public_spec

POLL_SECONDS = 0.2
# Editors and tools often save by emptying or removing a file first.
DELETE_DELAY_SECONDS = 1.0
# `generate > adapters.yaml` leaves the file empty for as long as it runs.
EMPTY_FILE_DELAY_SECONDS = 10.0

_UNREAD = "its file cannot be read"


class FolderInput:
    def __init__(
        self, paths: Sequence[Path], records: Mapping[str, Record], shelved: Mapping[str, Record]
    ) -> None:
        """The records are the last run's, of the adapters that it had and of those that left."""
        self.secrets: dict[str, Secret] = {}
        self.keys: dict[str, KeySecret] = {}
        self.may_hide_keys = False
        """A file or folder has never been readable."""
        known = (*shelved.items(), *records.items())
        self._files = ManifestFiles(paths, [record.file for _, record in known])
        self._wishes = {name: Wish(None, _UNREAD, record.file) for name, record in records.items()}
        self._elsewhere = {
            name: record
            for name, record in known
            if record.serving and record.file and not self._files.follows(Path(record.file))
        }
        self._namesakes: dict[str, AdapterSpec | None] = {}
        self._problems: list[Problem] = []
        self._missing_since: dict[str, float] = {}
        self._has_read = False

    async def changes(self) -> AsyncIterator[tuple[dict[str, Wish], list[Problem]]]:
        """What the files say now, then again whenever that changes."""
        last = None
        while True:
            current = await asyncio.to_thread(self.read, time.monotonic())
            if (current, self.secrets, self.keys) != last:
                last = current, self.secrets, self.keys
                yield current
            # A large tree is looked at less often, so that looking stays a small share of a core.
            await asyncio.sleep(max(POLL_SECONDS, 40 * self._files.scan_seconds))

    def read(self, now: float) -> tuple[dict[str, Wish], list[Problem]]:
        if not self._files.refresh(now) and self._has_read and not self._missing_since:
            return self._wishes, self._problems
        wishes, problems, broken_files = self._collect()
        missing_since = {}
        for name, old in self._wishes.items():
            if name in wishes:
                continue
            since = self._missing_since.get(name, now)
            if old.file in broken_files:
                # It may be the document that cannot be read.
                wishes[name] = Wish(None, broken_files[old.file], old.file)
            elif self._may_return(Path(old.file), now - since):
                wishes[name], missing_since[name] = old, since
        self._wishes, self._problems, self._missing_since = wishes, problems, missing_since
        self._has_read = True
        return wishes, problems

    def _may_return(self, file: Path, missing_for: float) -> bool:
        is_empty = self._files.manifests.get(file) == []
        delay = EMPTY_FILE_DELAY_SECONDS if is_empty else DELETE_DELAY_SECONDS
        # At the start, what is missing went long ago.
        return (self._has_read and missing_for < delay) or self._files.is_in_doubt(file)

    def _collect(self) -> tuple[dict[str, Wish], list[Problem], dict[str, str]]:
        definitions: dict[str, list[Wish]] = defaultdict(list)
        problems = [Problem(_printable(p), why) for p, why in self._files.unreadable.items()]
        broken_files: dict[str, str] = {}
        secrets: dict[str, Secret] = {}
        keys: dict[str, KeySecret] = {}
        self.may_hide_keys = bool(self._files.never_read)
        for path, manifests in self._files.manifests.items():
            file = _printable(path)
            for manifest in manifests:
                problem = f"{file}: {manifest.problem}" if manifest.problem else ""
                if not (manifest.name and manifest.parsed):
                    broken_files.setdefault(file, problem)
                if manifest.keys is not None:
                    # One that cannot be read has no keys, but still says that keys are wanted.
                    problems += _add_keys(keys, manifest.name or "", manifest.keys, file)
                    problems += [Problem(file, manifest.problem)] if manifest.problem else []
                elif manifest.name and manifest.secret is not None:
                    secrets.setdefault(manifest.name, manifest.secret)
                elif manifest.name:
                    definitions[manifest.name].append(Wish(manifest.spec, problem, file))
                else:
                    problems.append(Problem(file, manifest.problem))
        self.secrets, self.keys, wishes = secrets, keys, {}
        for name, candidates in definitions.items():
            # A stray copy of a file must not take an adapter over.
            home = self._wishes[name].file if name in self._wishes else None
            wishes[name], *extras = sorted(candidates, key=lambda wish: wish.file != home)
            ignored = f"{name} is already defined in {wishes[name].file}; this one is ignored"
            problems += [Problem(extra.file, ignored) for extra in extras]
        for name in self._elsewhere.keys() & wishes.keys():
            wishes[name] = self._unless_a_slip(name, wishes[name])
        return wishes, problems, broken_files

    def _unless_a_slip(self, name: str, wish: Wish) -> Wish:
        """A namesake under another PATH is no edit, so it counts only once it has been edited."""
        record = self._elsewhere[name]
        first_seen = self._namesakes.setdefault(name, wish.spec)
        if wish.spec and (wish.spec != first_seen or public_spec(wish.spec) == record.spec):
            del self._elsewhere[name]
            return wish
        problem = (
            f"{wish.file} defines it otherwise than {record.file} did, which is under no PATH of "
            "this run. Correct the PATH, or edit this Adapter now to use the new definition"
        )
        return Wish(None, wish.problem or problem, record.file)


def _add_keys(
    keys: dict[str, KeySecret], name: str, entries: KeySecret, file: str
) -> list[Problem]:
    """A stray copy of a file must not keep a key alive that was revoked in the original."""
    if (known := keys.setdefault(name, entries)) == entries:
        return []
    keys[name] = dict(known.items() & entries.items())
    return [Problem(file, f"the Secret {name} is defined twice, so only keys that both have work")]


def _printable(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")
