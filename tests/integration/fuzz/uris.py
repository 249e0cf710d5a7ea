"""Source URIs. The sources get no session, so they can split a URI but reach nothing."""

import posixpath
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from yarl import URL

from integration.fuzz.target import Target, bounded
from lorakeet_core import source_uris
from lorakeet_core.errors import AdapterRefused
from lorakeet_core.source_uris import HTTPS, HUB, S3, is_under, local_path, public_uri
from lorakeet_core.storage.s3 import split_bucket_uri
from lorakeet_node_agent.sources.hub import HubSource
from lorakeet_node_agent.sources.tar_zip import PackedSource

SECRET = "hush"
FOLDER = Path("/lorakeet-fuzz/manifests")
# Each with the place that it stands for, written out so that no parser is its own judge.
PREFIXES = {
    "file:///adapters/a": ("file", "adapters", "a"),
    "s3://bucket/a/": ("s3", "bucket", "a"),
    "https://h.example/a/": ("https", "h.example", 443, "a"),
    "https://h.example:8443": ("https", "h.example", 8443),
    "hf://org/": ("hf", "org"),
    "hf://org/a/x": ("hf", "org", "a", "x"),
    "hf://org/a@refs/pr/1": ("hf@", "org", "a", "refs/pr/1"),
    "hf://org/a@v1/x": ("hf@", "org", "a", "v1", "x"),
}


def check_confinement(data: bytes) -> bool:
    """The input is a URI, and on a second line where its server redirects to."""
    uri, _, location = data.decode(errors="replace").partition("\n")
    with bounded(data):
        is_under.cache_clear()
        allowing = [prefix for prefix in PREFIXES if is_under(uri, (prefix,))]
        places = _places(uri)
    assert not source_uris.may_use_ambient_credentials(uri, source_uris.SCHEMES)
    for prefix in allowing:
        assert not places or any(_is_within(place, prefix) for place in places), (prefix, places)
        if places and location and uri.startswith(HTTPS):
            with suppress(AdapterRefused):
                source = PackedSource(None, uri, {}, (prefix,), 0)
                target = source._http._next(source._url, location, "it")
                assert _is_within(_web_place(target), prefix), (prefix, target)
    return bool(allowing and places)


def _is_within(place: tuple, prefix: str) -> bool:
    return place[: len(PREFIXES[prefix])] == PREFIXES[prefix]


def _places(uri: str) -> list[tuple]:
    """The names of what an agent would read. There are none if it refuses."""
    with suppress(AdapterRefused):
        if path := local_path(uri):
            return [("file", *_segments(path))]
        if uri.startswith(S3):
            bucket, folder = split_bucket_uri(uri)
            return [("s3", bucket, *_segments(folder))]
        if uri.startswith(HTTPS):
            return [_web_place(PackedSource(None, uri, {}, None, 0)._url)]
        if uri.startswith(HUB):
            hub = HubSource(None, uri, None, None, 0)
            repo = hub._repo.lower().split("/")
            folder = _segments(hub._folder)
            return [("hf", *repo, *folder), ("hf@", *repo, hub._revision, *folder)]
    return []


def _web_place(url: URL) -> tuple:
    """As the most lenient of servers would read it."""
    path = re.sub(r";[^/]*", "", unquote(url.raw_path).replace("\\", "/"))
    return url.scheme, url.raw_host.lower(), url.port, *_segments(path)


def _segments(path: str) -> list[str]:
    return list(filter(None, posixpath.normpath("/" + path).split("/")))


def check_public_form(data: bytes) -> bool:
    uri = data.decode(errors="replace")
    with bounded(data):
        public = public_uri(uri)
        with suppress(ValueError):
            source_uris.check_prefix(uri)
    assert public_uri(public) == public
    assert public == uri or source_uris.has_hidden_part(public)
    if _is_only_in_credentials(uri):
        assert SECRET not in public
        try:
            assert (
                not uri.startswith(HTTPS)
                or SECRET not in PackedSource(None, uri, {}, None, 0)._label
            )
        except AdapterRefused as refusal:
            assert SECRET not in str(refusal)
    # The operator judges the public form, and the agent the whole one.
    if _places(uri) and uri.isprintable():
        assert all(is_under(uri, (p,)) == is_under(public, (p,)) for p in PREFIXES)
    # An Adapter's uri has no control character, and a home folder is the machine's own affair.
    if uri.isprintable() and not uri.startswith("~"):
        absolute = source_uris.absolute_uri(uri, FOLDER)
        assert absolute == uri or local_path(absolute) == str(FOLDER / uri)
    return True


def _is_only_in_credentials(uri: str) -> bool:
    try:
        parts = urlsplit(uri)
    except ValueError:
        return False
    user = parts.netloc.rpartition("@")[0]
    count = user.count(SECRET) + parts.query.count(SECRET)
    is_remote = uri.isprintable() and not uri.startswith("file:")
    return is_remote and 0 < count == uri.count(SECRET)


# The tables for such hosts load at the first, which would be charged with their memory.
_places("https://é.example")
_WORDS = (
    *source_uris.SCHEMES,
    *("/..", "/../", "/./", "%2e", "%2E%2e", "%2f", "%5c", "%25", "%00", "%09", "\\", "\t", "\r"),
    *("@", ":", "?", "#", ";", "//", "[", "]", "[::1]", ":443", ":8443", "\uff0f", "\u2025"),
    *("models/", "@refs/pr/1", "localhost", "h.example", SECRET, f"&k={SECRET}", f"me:{SECRET}@"),
    "?hidden-" + "0" * 32,
)
TARGETS = {
    "uri_prefixes": Target(
        check_confinement,
        [
            b"file://localhost/adapters//a/./x/../my%20sql",
            b"s3://bucket/a/sql/",
            b"https://H.example:443/a/b.tgz?next=../b#c\n../a/c/d.zip",
            b"https://h.example:8443/b.tgz\nhttps://h.example:8443/c",
            "https://h.example/a/é.zip\n//h.example/a/b".encode(),
            b"hf://models/ORG/a@v1/x/y",
            b"hf://org/a@refs/pr/1",
            b"hf://org/b@refs/pr/1/x",
        ],
        words=_WORDS,
    ),
    "uri_public_form": Target(
        check_public_form,
        [
            b"https://h.example/a/b.tgz?user=a@b&sig=hush#c",
            b"https://me:hush@h.example:8443/a?sig=hush",
            b"s3://id:hush@bucket/a",
            b"hf://org/a@v1/x",
            b"file:///adapters/a",
            b"../my adapters/sql",
            public_uri("https://h.example/a?sig=hush").encode(),
        ],
        words=_WORDS,
    ),
}
