"""Finds what there is to import: the adapters under DIR, and those that vLLM was given."""

import asyncio
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

import obstore
from obstore.store import S3Store

from lorakeet_core.config.secrets import Secret
from lorakeet_core.errors import AdapterRefused, SetupError, quoted
from lorakeet_core.source_uris import HUB, HUB_URI, S3, absolute_uri, local_path, public_uri
from lorakeet_core.storage.s3 import bucket_errors, open_bucket, split_bucket_uri
from lorakeet_operator.local.folder_search import Entries, Parts, Search, search, search_folder

LISTINGS_AT_ONCE = 8


@dataclass(frozen=True)
class Tree:
    """A folder, a bucket's prefix or a repository, by its uri."""

    uri: str

    @classmethod
    def of(cls, text: str, what: str, schemes: tuple[str, ...]) -> "Tree":
        uri = absolute_uri(text, Path.cwd())
        if (path := local_path(uri)) is not None:
            return cls(Path(os.path.normpath(path)).as_uri())
        if not uri.startswith(schemes) or (uri.startswith(HUB) and not HUB_URI.fullmatch(uri)):
            kinds = " or ".join(schemes)
            raise SetupError(f"{what} is a path or an {kinds} uri, not {quoted(public_uri(uri))}")
        if uri.startswith(S3):
            split_bucket_uri(uri)
        return cls(uri.rstrip("/"))

    @property
    def folder(self) -> Path | None:
        return Path(path) if (path := local_path(self.uri)) else None

    @property
    def name(self) -> str:
        return self.folder.name if self.folder else self.uri.rpartition("/")[2]

    def uri_of(self, parts: Parts) -> str:
        # Only a file's uri is percent-encoded.
        return (
            self.folder.joinpath(*parts).as_uri() if self.folder else "/".join((self.uri, *parts))
        )


@dataclass
class Candidate:
    old_names: list[str]
    uri: str = ""
    """Where its files are now."""
    agents_uri: str = ""
    fault: str = ""
    """Why it cannot be imported, if that shows before its files are read."""


@dataclass
class Findings:
    candidates: list[Candidate] = field(default_factory=list)
    search: Search = field(default_factory=Search)
    moved: list[tuple[str, str]] = field(default_factory=list)
    """Each path of vLLM's that is not on this machine, with the folder that is taken for it."""


def find_candidates(
    root: Tree | None, seen_as: Tree | None, modules: Mapping[str, str], secret: Secret | None
) -> Findings:
    """List vLLM's modules first, since its names are those that clients use."""
    findings = Findings(search=_search(root, secret) if root else Search())
    adapters = findings.search.adapters
    known = {*adapters, *findings.search.checkpoints}

    def under_root(old_name: str, parts: Parts) -> Candidate:
        assert root
        return Candidate([old_name], root.uri_of(parts), (seen_as or root).uri_of(parts))

    by_folder: dict[Parts, list[tuple[str, Candidate]]] = defaultdict(list)
    for name, path in modules.items():
        if root and (parts := _place_under(root, path, known)) is not None:
            candidate = under_root(name, parts)
            by_folder[parts].append((os.path.normpath(path), candidate))
            if not _is_here(path):
                findings.moved.append((path, "/".join(parts) or root.name))
        else:
            candidate = _elsewhere(name, path, is_moving=seen_as is not None)
        findings.candidates.append(candidate)
    for parts in adapters:
        assert root
        old_name = "/".join(parts) or root.name
        if parts in by_folder:
            by_folder[parts][0][1].old_names.append(old_name)
        else:
            findings.candidates.append(under_root(old_name, parts))
    for claims in by_folder.values():
        _refuse_doubtful(claims)
    return findings


def _refuse_doubtful(claims: list[tuple[str, Candidate]]) -> None:
    """Two paths that only end alike may have held different adapters."""
    paths = {path for path, _ in claims}
    for path, candidate in claims:
        if len(paths) > 1 and not _is_here(path):
            other = min(paths - {path})
            candidate.fault = f"{path} is not here, and {other} ends in the same folder of DIR"


def _search(root: Tree, secret: Secret | None) -> Search:
    if root.folder:
        found = search_folder(root.folder)
    else:
        name, prefix = split_bucket_uri(root.uri)
        bucket = asyncio.run(open_bucket(name, secret or {}, allow_ambient=True))
        with ThreadPoolExecutor(LISTINGS_AT_ONCE) as threads:
            found = search(partial(threads.map, partial(_list_prefix, bucket, root, prefix)))
    if fault := found.faults.get(()):
        raise SetupError(f"{root.folder or root.uri} {fault}")
    return found


def _list_prefix(bucket: S3Store, root: Tree, prefix: str, parts: Parts) -> Entries:
    try:
        with bucket_errors(root.uri_of(parts)):
            found = obstore.list_with_delimiter(bucket, "/".join((prefix, *parts)).lstrip("/"))
    except AdapterRefused as error:
        return Entries(fault=f"cannot be listed: {error}")
    files = [stored["path"].rpartition("/")[2] for stored in found["objects"]]
    return Entries(files, [path.rpartition("/")[2] for path in found["common_prefixes"]])


def _is_here(path: str) -> bool:
    return os.path.isdir(os.path.expanduser(path))  # noqa: PTH111, PTH112 (Path's forms may raise)


def _is_on_hub(path: str) -> bool:
    return re.fullmatch(r"\w[-.\w]*/\w[-.\w]*", path, re.ASCII) is not None


def _place_under(root: Tree, path: str, known: set[Parts]) -> Parts | None:
    """Find a module's folder. vLLM may have seen DIR elsewhere, as in a container."""
    if _is_here(path):
        for normalise in (os.path.abspath, os.path.realpath):
            place = Path(normalise(os.path.expanduser(path)))  # noqa: PTH111
            if root.folder and place.is_relative_to(top := normalise(root.folder)):
                return place.relative_to(top).parts
        if root.folder:
            return None
    parts = PurePosixPath(path).parts
    # ORG/REPO is on the hub, even if a folder has the name REPO.
    starts = 1 if _is_on_hub(path) and parts[0] != root.name else len(parts)
    ends = [parts[start:] for start in range(starts)]
    ends += [()] if parts[-1:] == (root.name,) else []
    return next((end for end in ends if end in known), None)


def _elsewhere(name: str, path: str, *, is_moving: bool) -> Candidate:
    if _is_here(path):
        if is_moving:
            return Candidate([name], fault=f"{path} is outside DIR, so --uri does not cover it")
        uri = absolute_uri(path, Path.cwd())
    elif _is_on_hub(path):
        uri = HUB + path
    elif path.startswith((S3, HUB)):
        uri = path
    else:
        return Candidate([name], fault=f"there is no folder {path}, and none like it in DIR")
    return Candidate([name], uri, uri)
