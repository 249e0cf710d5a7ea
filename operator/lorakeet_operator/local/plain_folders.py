"""Makes an Adapter of each adapter under a folder, for a PATH of `lorakeet up` that has no YAML."""

import os
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from lorakeet_core.config.settings import Settings
from lorakeet_core.names import DEFAULT_NAMESPACE, DEFAULT_POOL, adapter_name
from lorakeet_core.protocol.adapter import AdapterSpec, Source
from lorakeet_core.protocol.digests import ADAPTER_CONFIG, hash_fields, revision_files
from lorakeet_core.validation import explain
from lorakeet_operator.local.folder_search import search_folder
from lorakeet_operator.local.old_names import name_adapters
from lorakeet_operator.planner.model import DesiredAdapter

# A trainer saves the weights first, and the tokenizer and chat template some seconds later.
SETTLE_SECONDS = 10.0


@dataclass(frozen=True)
class PlainFolderOptions:
    pool: str = DEFAULT_POOL
    base_models: Container[str] = ()

    @classmethod
    def of(cls, settings: Settings) -> "PlainFolderOptions":
        pool = DEFAULT_POOL if DEFAULT_POOL in settings.pools else next(iter(settings.pools))
        return cls(pool, settings.base_models)


@dataclass
class _Version:
    """A folder has no spec to edit, so a change of its files stands for a new `source.version`."""

    released: str | None
    seen: str
    seen_since: float


class PlainFolders:
    def __init__(self, roots: Sequence[Path], options: PlainFolderOptions) -> None:
        self.roots = roots
        self.adapters: dict[str, DesiredAdapter] = {}
        self.problems: list[tuple[Path, str]] = []
        self._options = options
        self._old_names: dict[Path, str] = {}
        self._versions: dict[Path, _Version] = {}
        self._last: object = None

    def refresh(self, now: float) -> bool:
        """Search the folders, and return whether `adapters` or `problems` may have changed."""
        faults = self._search()
        self._versions = {folder: self._version(folder, now) for folder in self._old_names}
        released = {folder: version.released for folder, version in self._versions.items()}
        if (released, faults) == self._last:
            return False
        self._last = released, faults
        self.problems = list(faults.items())
        self._define()
        return True

    def _search(self) -> dict[Path, str]:
        old_names: dict[Path, str] = {}
        faults: dict[Path, str] = {}
        for root in self.roots:
            found = search_folder(root)
            own_name = Path(os.path.abspath(root)).name  # noqa: PTH100 (it must resolve `..`)
            old_names |= {root.joinpath(*p): "/".join(p) or own_name for p in found.adapters}
            faults |= {root.joinpath(*parts): why for parts, why in found.faults.items()}
        # What cannot be seen is more likely unmounted than deleted.
        hidden = {
            folder: old_name
            for folder, old_name in self._old_names.items()
            if any(folder.is_relative_to(place) for place in faults)
        }
        self._old_names = hidden | old_names
        return faults

    def _version(self, folder: Path, now: float) -> _Version:
        known = self._versions.get(folder)
        stamp = _stamp(folder) or (known.seen if known else "")
        if known is None:
            # Files that are there at the start count as whole.
            return _Version(stamp if self._last is None else None, stamp, now)
        if stamp != known.seen:
            return _Version(known.released, stamp, now)
        if now - known.seen_since >= SETTLE_SECONDS:
            known.released = stamp
        return known

    def _define(self) -> None:
        options = self._options
        old_names = [[old_name] for old_name in self._old_names.values()]
        namings = name_adapters(old_names, DEFAULT_NAMESPACE, options.base_models)
        self.adapters = {}
        for folder, naming in zip(self._old_names, namings, strict=True):
            if (version := self._versions[folder].released) is None:
                continue
            self.problems += [(folder, message) for message in naming.lost]
            try:
                source = Source(uri=folder.as_uri(), version=version)
            except ValidationError as error:
                self.problems.append((folder, explain(error)))
                continue
            spec = AdapterSpec(pool=options.pool, source=source, aliases=naming.aliases)
            file = printable(folder / ADAPTER_CONFIG)
            name = adapter_name(DEFAULT_NAMESPACE, naming.name)
            self.adapters[name] = DesiredAdapter(spec, file=file)


def printable(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def _stamp(folder: Path) -> str | None:
    """Return text that changes with an adapter's files, or None if they cannot be seen."""
    with suppress(OSError):
        stats = {name: path.stat() for name, path in revision_files(folder).items()}
        fields = [(name, b"%d %d" % (s.st_size, s.st_mtime_ns)) for name, s in stats.items()]
        return f"files-{hash_fields(fields).hex()[:12]}" if fields else None
    return None
