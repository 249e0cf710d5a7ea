"""https:// archives, against a TLS server on loopback."""

import base64
import io
import random
import shutil
import stat
import tarfile
import zipfile

import pytest
import trustme

from lorakeet_core.protocol.digests import revision_digest
from lorakeet_node_agent.sources import http
from support.sites import CUT, HANG, Answer, Site, redirect, tar_of

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def site(authority):
    with Site(authority) as site:
        yield site


def files_of(folder, inside=""):
    return {inside + path.name: path.read_bytes() for path in folder.iterdir()}


def tar(members):
    """Each is its content, or a type and a link."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                info.type, info.linkname = content
                content = b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def zipped(members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            info = zipfile.ZipInfo(name)
            if isinstance(content, tuple):
                info.external_attr = stat.S_IFLNK << 16
                content = content[1]
            archive.writestr(info, content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


async def test_archives_as_people_make_them(site, fetch, a, tiny_adapters, subtests):
    others = files_of(tiny_adapters["b"], "run/checkpoint-1/")
    blobs = files_of(a, "blobs/x") | {
        f"snapshot/{name}": (tarfile.SYMTYPE, f"../blobs/x{name}") for name in files_of(a)
    }
    finder = {"__MACOSX/sql/._adapter_config.json": b"", "sql/.DS_Store": b""}
    for form, (content, ending) in {
        "tar czf a.tgz .": (tar_of(a), ""),
        "tar cf, of a deep folder": (tar_of(a, "home/me/out", "w"), ""),
        "xz": (tar_of(a, "sql", "w:xz"), ""),
        "bzip2": (tar_of(a, "sql", "w:bz2"), ""),
        "a trainer's output": (tar(others | files_of(a, "run/")), ""),
        "one of several": (tar(others | files_of(a, "run/best é/")), "#run/best%20é/"),
        "the hub's cache": (tar(blobs), ""),
        "Finder": (zipped(finder | files_of(a, "sql/")), ""),
        "PowerShell": (zipped(files_of(a, "sql\\")), ""),
    }.items():
        with subtests.test(form):
            assert await fetch(site.put("/download", content) + ending) == revision_digest(a)


async def test_bad_archives(site, refused, a, tmp_path, subtests):
    good = files_of(a)
    outside = tmp_path / "outside"
    shutil.copy(a / WEIGHTS, outside)
    damaged = bytearray(whole := tar(good))
    damaged[len(whole) // 2] ^= 1
    cases = [
        (b"<!DOCTYPE html><title>Sign in</title>", "is a web page, not a download"),
        (bytes.fromhex("28b52ffd00"), "is packed with zstd"),
        (b"", "is not a tar or zip file"),
        (good[WEIGHTS], "is not a tar or zip file"),
        (whole[: len(whole) // 2], "is truncated or damaged"),
        (bytes(damaged), "is truncated or damaged"),
        (zipped(good)[:-30], "is truncated or damaged"),
        (tar({"README.md": b""}), "has no adapter_config.json"),
        (tar({"adapter_config.json": b"{}"}), f"has no {WEIGHTS}"),
        (
            tar(files_of(a, "x/") | files_of(a, "y/")),
            "several adapters: end the uri with one, as '#y'",
        ),
        (tar(good | {WEIGHTS: (tarfile.SYMTYPE, WEIGHTS)}), "which is not a file in it"),
        (tar(good | {WEIGHTS: (tarfile.FIFOTYPE, "")}), "which is not a file in it"),
        (tar(good | {WEIGHTS: (tarfile.LNKTYPE, "../outside")}), "UnsafeArchive"),
        (tar(good | {str(tmp_path / "written"): b"x"}), "UnsafeArchive"),
    ]
    for pack in (tar, zipped):
        cases += [
            (
                pack(good | {"x/../../written": b"x"}),
                "has 'x/../../written', which leads out of it",
            ),
            (pack(good | {WEIGHTS: (tarfile.SYMTYPE, str(outside))}), "UnsafeArchive"),
            (pack(good | {"padding": bytes(2**21)}), "SourceTooLarge"),
        ]
    for number, (content, cause) in enumerate(cases):
        with subtests.test(f"{number} {cause}"):
            assert cause in await refused(site.put("/a", content), max_size=2**20)
    assert not list(tmp_path.rglob("written"))
    assert "no adapter in 'z'" in await refused(site.put("/a", whole) + "#z")


@pytest.mark.parametrize("length", [{}, {"Content-Length": None}])
async def test_a_download_stops_at_the_size_limit_and_at_a_full_store(site, refused, length):
    uri = site.put("/a", Answer(body=random.Random(0).randbytes(2**21), headers=length))
    assert "SourceTooLarge" in await refused(uri, max_size=2**20)
    assert "StoreFull" in await refused(uri, room=2**20)


async def test_a_size_that_is_only_announced_takes_no_room(site, refused):
    uri = site.put("/a", Answer(body=b"little", headers={"Content-Length": 2**21}))
    assert "cut short" in await refused(uri, room=2**20)


async def test_prefixes_hold_across_redirects(site, authority, fetch, refused, a):
    with Site(authority) as storage, Site() as plain:
        prefixes = (f"{site.url}/team-a/", f"{storage.url}/team-a")
        for server in (site, storage, plain):
            for team in ("team-a", "team-b"):
                server.put(f"/{team}/a.tgz", tar_of(a))
        site.authorization = "Bearer hush"
        options = {"prefixes": prefixes, "secret": {"token": "hush"}}
        for inside in ("a.tgz", f"{storage.url}/team-a/a.tgz"):
            assert await fetch(site.put("/team-a/latest", redirect(inside)), **options)
        assert [sent["Authorization"] for sent in storage.gets()] == [None]
        for outside in (
            "../team-b/a.tgz",
            "/team-a/%2e%2e/team-b/a.tgz",
            "/team-a/..%2Fteam-b/a.tgz",
            "/team-a/..;/team-b/a.tgz",
            f"{storage.url}/team-b/a.tgz?Signature=hush",
            f"{storage.url}/team-ab/a.tgz",
            f"{plain.url}/team-a/a.tgz",
        ):
            uri = site.put("/team-a/latest", redirect(outside))
            assert "SourceNotAllowed" in await refused(uri, **options), outside
        assert "SourceNotAllowed" in await refused(uri, secret=options["secret"]), (
            "never down to plain HTTP"
        )
        assert "SourceNotAllowed" in await refused(f"{site.url}/team-b/a.tgz", **options)
        asked = [path for server in (site, storage, plain) for _, path, _ in server.requests]
        assert not plain.requests and all(
            path.count("team-") == path.count("/team-a/") for path in asked
        )


async def test_credentials(site, fetch, refused, a):
    signed = site.put("/a.tgz?X-Amz-Signature=hush%2Fa~b+c", tar_of(a))
    site.fail("", 403, method="HEAD")
    assert await fetch(signed) == revision_digest(a)
    assert f"{site.url}/a.tgz answers 404" in await refused(signed + "0")
    site.authorization = "Basic " + base64.b64encode("me:hush é".encode()).decode()
    assert await fetch(signed, secret={"username": "me", "password": "hush é"})
    assert "SourceDenied" in await refused(signed, secret={"username": "me", "password": "hush"})
    assert "in a Secret" in await refused(signed.replace("//", "//me:hush@"))
    assert "has none of token, username" in await refused(signed, secret={"key": "hush"})
    assert "one line of ASCII" in await refused(signed, secret={"token": "hush\r\nHost: x"})
    assert "in quotes" in await refused(signed, secret={"password": 1234})


async def test_faults_on_the_way(site, fetch, refused, a, tiny_adapters, monkeypatch):
    uri = site.put("/a.tgz", tar_of(a))
    # Only the hang gets a short timeout, so that a busy host cannot use up the last attempt.
    with monkeypatch.context() as patch:
        patch.setattr(http, "SILENCE_SECONDS", 0.5)
        site.fail("", HANG)
        assert await fetch(uri) == revision_digest(a)
    site.fail("", 429, 503, CUT)
    assert await fetch(uri) == revision_digest(a)
    site.fail("", *[CUT] * 4)
    assert "SourceUnavailable" in await refused(uri)

    def replace_then_answer(request):
        if request.headers["Range"]:
            site.put("/a.tgz", tar_of(tiny_adapters["b"]))
        return Site.answer(site, request)

    site.answer = replace_then_answer
    site.fail("", CUT)
    assert await fetch(uri) == revision_digest(tiny_adapters["b"]), "two files are not joined"
    with Site(trustme.CA()) as stranger:
        assert "certificate of 127.0.0.1 is not trusted" in await refused(stranger.url)
    assert "cannot be reached" in await refused(stranger.url)
    for malformed in ("https://", "https://127.0.0.1:port/a", "https://[/a"):
        assert "InvalidSource" in await refused(malformed)
