"""Reads adapters from where their owners keep them: a folder that this machine can see."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice
from pathlib import Path

from lorakeet_core.digests import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PICKLED_WEIGHTS,
    TOKENIZER_FILES,
    adapter_weights,
    revision_files,
)
from lorakeet_core.errors import AdapterRefused, quoted
from lorakeet_core.source_uris import local_path
from lorakeet_node_agent.pool.store import RevisionStore, folder_size


@asynccontextmanager
async def copy_source(
    uri: str, store: RevisionStore, prefixes: tuple[str, ...] | None = None
) -> AsyncIterator[Path]:
    """A draft with the source's files. Only the copy is ever checked, since a source may change."""
    try:
        folder = await asyncio.to_thread(_adapter_folder, uri, prefixes)
        before = await source_signature(uri)
        with store.draft(await asyncio.to_thread(folder_size, folder)) as draft:
            await asyncio.to_thread(_copy_files, folder, draft, prefixes)
            if await source_signature(uri) != before:
                raise AdapterRefused("SourceChanging", f"{folder} changed while it was read")
            yield draft
    except OSError as error:
        # safetensors saves a file for its owner alone.
        cure = f". Let user {os.getuid()} read them, as `chmod -R a+rX` does"
        message = f"cannot copy its files: {error}{cure * isinstance(error, PermissionError)}"
        raise AdapterRefused("SourceUnreadable", message) from None


async def source_signature(uri: str) -> object:
    """A value that changes when the source's files do. It reads none of them."""

    def look() -> object:
        try:
            stats = [(path.name, path.stat()) for path in revision_files(_adapter_folder(uri))]
        except (AdapterRefused, OSError) as error:
            return str(error)
        return [(name, stat.st_size, stat.st_ctime_ns) for name, stat in stats]

    return await asyncio.to_thread(look)


def _adapter_folder(uri: str, prefixes: tuple[str, ...] | None = None) -> Path:
    if (path := local_path(uri)) is None:
        # Only the scheme is shown, since the rest may hold a credential.
        raise AdapterRefused(
            "UnsupportedSource",
            f"cannot read this {quoted(uri.partition(':')[0], 20)} uri: "
            "a source is a folder, as file:///absolute/path",
        )
    folder = Path(path)
    _confine(folder, folder, prefixes)
    if folder.is_file():
        raise AdapterRefused("SourceNotFound", f"{folder} is a file: name the adapter's folder")
    if not folder.is_dir():
        raise AdapterRefused("SourceNotFound", f"there is no folder {folder}")
    for file in (folder / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, *TOKENIZER_FILES)):
        if file.is_symlink() and not file.exists():
            _confine(file, file, prefixes)
            raise AdapterRefused(
                "SourceNotFound", f"{file} is a broken link: copy the folder with `cp -rL`"
            )
    if not (folder / ADAPTER_CONFIG).is_file():
        inner = max(islice(folder.glob(f"*/{ADAPTER_CONFIG}"), 100), default=None)
        such_as = f", such as {inner.parent.name} in it" if inner else ""
        raise AdapterRefused(
            "SourceNotFound",
            f"{folder} has no {ADAPTER_CONFIG}: name a folder that PEFT saved{such_as}",
        )
    if not adapter_weights(folder).is_file():
        raise AdapterRefused(
            "SourceNotFound", f"{folder} has no {ADAPTER_WEIGHTS} or {PICKLED_WEIGHTS}"
        )
    return folder


def _copy_files(folder: Path, draft: Path, prefixes: tuple[str, ...] | None) -> None:
    for path in revision_files(folder):
        with path.open("rb") as file:
            # What is checked and copied is the open file, since a link may be swapped meanwhile.
            opened = Path(f"/proc/self/fd/{file.fileno()}") if prefixes is not None else path
            _confine(path, opened, prefixes)
            shutil.copyfile(opened, draft / path.name)


def _confine(named: Path, actual: Path, prefixes: tuple[str, ...] | None) -> None:
    if prefixes is None:
        return
    real = Path(os.path.realpath(actual))
    folders = filter(None, map(local_path, prefixes))
    if not any(real.is_relative_to(os.path.realpath(folder)) for folder in folders):
        raise AdapterRefused(
            "SourceNotAllowed", f"{named} links to a place that this namespace may not read"
        )
