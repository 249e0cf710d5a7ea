"""Finds the adapters under a folder, for `lorakeet import` and for `lorakeet up` with no YAML."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lorakeet_core.protocol.digests import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_WEIGHTS

MAX_FOLDERS = 100_000
# A folder with only one of these is a broken adapter, which its owner should hear of.
_ADAPTER_FILES = {ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_WEIGHTS}
# A state folder holds the agents' copies of adapters.
_STATE_FILES = {"operator.json", "lock"}
_CHECKPOINT = re.compile(r"(tmp-)?checkpoint(s|[-_]?\d+)|(global_?step|epoch|step)[-_]?\d+")

Parts = tuple[str, ...]
"""A folder's path from where the search began, which is itself `()`."""


@dataclass
class Entries:
    """What is directly in one folder."""

    files: list[str] = field(default_factory=list)
    subfolders: list[str] = field(default_factory=list)
    bad_links: dict[str, str] = field(default_factory=dict)
    fault: str = ""
    """Why the folder cannot be listed, if it cannot."""


@dataclass
class Search:
    adapters: list[Parts] = field(default_factory=list)
    checkpoints: list[Parts] = field(default_factory=list)
    """The trainer's checkpoints inside adapters' folders, which are passed over."""
    bad_links: dict[Parts, str] = field(default_factory=dict)
    faults: dict[Parts, str] = field(default_factory=dict)
    """The folders that may hide adapters, with the cause."""


def search(list_folders: Callable[[list[Parts]], Iterable[Entries]]) -> Search:
    """Search a tree a level at a time, so that a bucket's folders can be listed side by side."""
    found = Search()
    # This maps each folder of a level to whether it is inside an adapter's.
    level: dict[Parts, bool] = {(): False}
    count = 0
    while level and (count := count + len(level)) <= MAX_FOLDERS:
        below: dict[Parts, bool] = {}
        for folder, entries in zip(level, list_folders(list(level)), strict=True):
            below |= _visit(found, folder, entries, is_inside=level[folder])
            if count + len(below) > MAX_FOLDERS:
                break
        level = below
    if level:
        found.faults[()] = f"has over {MAX_FOLDERS:,} folders: name one with fewer"
    found.adapters.sort()
    return found


def search_folder(root: Path) -> Search:
    return search(partial(map, partial(_list_folder, root)))


def is_visible(name: str) -> bool:
    """Hidden folders hold the copies that editors, Git and Kubernetes keep."""
    return not name.startswith(".") and name not in ("lost+found", "__MACOSX")


def _visit(found: Search, folder: Parts, entries: Entries, *, is_inside: bool) -> dict[Parts, bool]:
    """Take in one folder, and return its subfolders that are still to be searched."""
    if entries.fault:
        found.faults[folder] = entries.fault
    if _STATE_FILES.issubset(entries.files):
        return {}
    if not _ADAPTER_FILES.isdisjoint(entries.files):
        found.adapters.append(folder)
        is_inside = True
    if not is_inside:
        found.bad_links |= {(*folder, name): why for name, why in entries.bad_links.items()}
    below = {}
    for name in sorted(filter(is_visible, entries.subfolders)):
        if is_inside and _CHECKPOINT.fullmatch(name):
            found.checkpoints.append((*folder, name))
        else:
            below[*folder, name] = is_inside
    return below


def _list_folder(root: Path, parts: Parts) -> Entries:
    entries = Entries()
    try:
        with os.scandir(root.joinpath(*parts)) as listing:
            for entry in listing:
                if entry.is_symlink() and (why := _why_not_followed(root, parts, entry.path)):
                    entries.bad_links[entry.name] = why
                    entries.files.append(entry.name)
                else:
                    (entries.subfolders if entry.is_dir() else entries.files).append(entry.name)
    except OSError as error:
        entries.fault = f"cannot be read: {error.strerror}"
    return entries


def _why_not_followed(root: Path, parts: Parts, link: str) -> str | None:
    try:
        target = os.path.realpath(link, strict=True)
    except OSError as error:
        return f"is a broken link ({error.strerror})"
    on_the_way = (root.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))
    if any(Path(os.path.realpath(folder)).is_relative_to(target) for folder in on_the_way):
        return "links back to a folder that it is in"
    return None
