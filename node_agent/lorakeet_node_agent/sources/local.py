"""A source that is a folder which this machine can see."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.digests import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PICKLED_WEIGHTS,
    TEMPLATES_FOLDER,
    TOKENIZER_FILES,
    path_to_write,
    revision_files,
)
from lorakeet_core.source_uris import local_path
from lorakeet_node_agent.adapters.store import Draft
from lorakeet_node_agent.sources.base import FileInfo, Listing, choose_files, reserve


@dataclass(eq=False)
class FolderSource:
    _folder: Path
    _prefixes: tuple[str, ...] | None
    _max_size: int

    async def list_files(self) -> Listing:
        with _file_errors():
            return await asyncio.to_thread(self._list)

    async def copy(self, listing: Listing, draft: Draft) -> None:
        reserve(draft, listing, self._max_size)
        with _file_errors():
            is_unchanged = await asyncio.to_thread(self._copy, listing, draft.folder)
        if not is_unchanged:
            raise AdapterRefused("SourceChanging", f"{self._folder} changed while it was read")

    def link(self, listing: Listing, draft: Draft) -> None:
        """Give the draft links in place of copies, for a check that keeps nothing."""
        reserve(draft, listing, self._max_size)
        with _file_errors():
            for name in listing:
                (self._folder / name).open("rb").close()  # An agent's copy would fail here too.
                path_to_write(draft.folder, name).symlink_to(self._folder / name)

    def _list(self) -> Listing:
        folder = self._folder
        self._confine(folder, folder)
        if folder.is_file():
            raise AdapterRefused("SourceNotFound", f"{folder} is a file: name the adapter's folder")
        if not folder.is_dir():
            raise AdapterRefused("SourceNotFound", f"there is no folder {folder}")
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, TEMPLATES_FOLDER, *TOKENIZER_FILES):
            file = folder / name
            if file.is_symlink() and not file.exists():
                self._confine(file, file)
                raise AdapterRefused(
                    "SourceNotFound", f"{file} is a broken link: copy the folder with `cp -rL`"
                )
        stats = {name: path.stat() for name, path in revision_files(folder).items()}
        listing = {name: FileInfo(s.st_size, str(s.st_ctime_ns)) for name, s in stats.items()}
        inner = () if ADAPTER_CONFIG in listing else islice(folder.glob(f"*/{ADAPTER_CONFIG}"), 100)
        subfolders = [config.parent.name for config in inner]
        has_weights = ADAPTER_WEIGHTS in listing or PICKLED_WEIGHTS in listing
        others = () if has_weights else islice(folder.glob("*"), 1000)
        return choose_files(str(folder), listing, subfolders, [path.name for path in others])

    def _copy(self, listing: Listing, target: Path) -> bool:
        for name in listing:
            path = self._folder / name
            with path.open("rb") as file:
                # The open file is what is checked, since a link may be swapped meanwhile.
                opened = path if self._prefixes is None else Path(f"/proc/self/fd/{file.fileno()}")
                self._confine(path, opened)
                shutil.copyfile(opened, path_to_write(target, name))
        return self._list() == listing

    def _confine(self, named: Path, actual: Path) -> None:
        """Refuse a path whose real location is outside the allowed prefixes."""
        if self._prefixes is None:
            return
        real = Path(os.path.realpath(actual))
        folders = filter(None, map(local_path, self._prefixes))
        if not any(real.is_relative_to(os.path.realpath(folder)) for folder in folders):
            raise AdapterRefused(
                "SourceNotAllowed", f"{named} links to a place that this namespace may not read"
            )


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot copy its files: {error}"
        if isinstance(error, PermissionError):  # safetensors saves a file for its owner alone.
            message += f". Let user {os.getuid()} read them, as `chmod -R a+rX` does"
        raise AdapterRefused("SourceUnreadable", message) from None
