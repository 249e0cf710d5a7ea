"""Parses adapters' source URIs, hides their credentials, and confines them to allowed prefixes."""

import functools
import hashlib
import os
import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from lorakeet_core.errors import quoted

HUB = "hf://"
S3 = "s3://"
HTTPS = "https://"
SCHEMES = (HUB, S3, HTTPS, "file:///")
NAMESPACE_MARK = "{namespace}"
PREFIX_PATTERN = (
    rf"^(file:///([^{{}}]|\{{namespace\}})*|({HUB}|{S3}|{HTTPS})([^{{}}?#]|\{{namespace\}})*)$"
)
ARCHIVE_LAYOUT = "v1"
ARCHIVE_URI_PATTERN = r"s3://[A-Za-z0-9][-.\w]*(?:/\.*[-=+\w][-.=+\w]*)*/?"
ENDPOINT_PATTERN = r"https?://[A-Za-z0-9][-.\w]*(?::\d{1,5})?(?:/[-.\w/]*)?"
# Git names a pull request's revision with slashes.
HUB_URI = re.compile(
    r"hf://(?:models/)?(?P<repo>\w[-.\w]*/\w[-.\w]*)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/\w+|[^/?#]+))?(?:/(?P<folder>[^?#]*))?",
    re.ASCII,
)
# A password may hold a slash, and a mistyped uri may lack one, or its scheme.
_PRIVATE_PARTS = re.compile(
    r"(?s)([^:/?]+:/+|//|)([^/?#:@\[]*:(?!\d*(?:[/?#]|$)).*@|[^/?#]*@)?([^?]*)(\?.*)?"
)
_MISTYPED = re.compile(r"(?i)\s*(?:hf|s3|https?|file):/|[^?]*\?[-\w]+=")
_PUBLIC_FORM = re.compile(r"(?!file:)[^?]*\?hidden-[0-9a-f]{32}")


def check_prefix(prefix: str) -> str:
    if not re.fullmatch(PREFIX_PATTERN, prefix):
        raise ValueError(
            f"{quoted(prefix)} should start with one of {', '.join(SCHEMES)}, "
            f"and have no query, and no placeholder but {NAMESPACE_MARK}"
        )
    return prefix


def local_path(uri: str) -> str | None:
    """Return the path of a file:// URI, or None if it is another URI or the path is relative."""
    path = unquote(uri.removeprefix("file://").removeprefix("localhost"), errors="surrogateescape")
    return path if uri.startswith("file://") and path.startswith("/") and "\0" not in path else None


def public_uri(uri: str) -> str:
    """Return the URI as it may be stored and shown: a hash replaces a query or a password."""
    parts = None if uri.startswith("file:") else _PRIVATE_PARTS.fullmatch(uri)
    if parts is None or not (parts[2] or parts[4]) or (has_hidden_part(uri) and not parts[2]):
        return uri
    mark = hashlib.sha256(uri.encode(errors="replace")).hexdigest()[:32]
    while parts[2]:  # What is left of the URI may look like a password too.
        # An `@` after a `?` may end a password, or lie in a query that goes on.
        rest = "" if "?" in parts[2] else parts[3]
        parts = _PRIVATE_PARTS.fullmatch(parts[1] + rest)
        assert parts
    shown = parts[1] + parts[3]
    # An agent would take a `file:` URI for a folder, whose name has no hidden part.
    return f"{'' if shown.startswith('file:') else shown}?hidden-{mark}"


def has_hidden_part(uri: str) -> bool:
    return _PUBLIC_FORM.fullmatch(uri) is not None


@functools.lru_cache(maxsize=2**15)  # The planner asks about every adapter in every pass.
def is_under(uri: str, prefixes: tuple[str, ...]) -> bool:
    """Return whether the URI lies under one of the prefixes.

    Whole path segments are compared, so `team-a` does not cover `team-ab`. Links are not followed.
    """
    places = {_folder_form(uri), _folder_form(uri, with_revision=True)} - {None}
    folders = tuple(filter(None, (_folder_form(p, with_revision=True) for p in prefixes)))
    return any(place and place.startswith(folders) for place in places)


def may_use_ambient_credentials(uri: str, prefixes: tuple[str, ...] | None) -> bool:
    """Return whether the agent's own credentials may be used to read the URI.

    A bare `hf://` or `s3://` prefix opens what is public, and not what the agent itself may read.
    """
    return prefixes is None or is_under(uri, tuple(p for p in prefixes if p not in SCHEMES))


def _folder_form(uri: str, *, with_revision: bool = False) -> str | None:
    """Normalise a URI to compare it, or return None if a server might read it as another place."""
    if path := local_path(uri):
        uri = "file://" + posixpath.normpath("/" + path.lstrip("/"))
    elif (
        uri.startswith("file:")
        or re.match(r"https://[^/?#]*[@\\]", uri)
        or re.search(r"[\t\n\r]", uri)
    ):
        return None
    else:
        uri = re.split(r"[?#]" if uri.startswith(HTTPS) else r"\?", uri)[0]
        if re.search(r"[/\\@]\.\.\s*(?:[/\\;]|$)", unquote(unquote(uri))):
            return None
        if hub := HUB_URI.fullmatch(uri):
            revision = f"@{hub['revision']}" if with_revision and hub["revision"] else ""
            uri = f"{HUB}{hub['repo'].lower()}{revision}/{hub['folder'] or ''}"
        elif not uri.startswith(S3):
            uri = re.sub(r"^\w+://[^/]*", lambda host: host[0].lower().removesuffix(":443"), uri)
    return uri if uri.endswith("/") else uri + "/"


def archive_folder(archive_uri: str, *parts: str) -> str:
    return "/".join((archive_uri.rstrip("/"), ARCHIVE_LAYOUT, *parts))


def absolute_uri(uri: str, folder: Path) -> str:
    """Turn a plain path, relative to `folder`, into a file:// URI. A URI stays as it is."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", uri):
        return uri
    # Links stay as they are: pointing one elsewhere is like overwriting the files.
    path = folder / os.path.expanduser(uri)  # noqa: PTH111 (Path's form may raise)
    return uri if _MISTYPED.match(uri) and not os.path.lexists(path) else path.as_uri()
