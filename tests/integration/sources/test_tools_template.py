"""Every kind of source gives the template for tools, which is the only file in a subfolder."""

import shutil

import pytest

from lorakeet_core.protocol.digests import TEMPLATES_FOLDER, TOOLS_TEMPLATE, revision_digest
from support.models import add_tools_template
from support.sites import Hub, Site, tar_of


@pytest.fixture
def folder(a, tmp_path):
    folder = add_tools_template(shutil.copytree(a, tmp_path / "allowed" / "sql"))
    (folder / TEMPLATES_FOLDER / "notes.md").write_text("not needed")
    (folder / TEMPLATES_FOLDER / "vocab.json").write_text("not the adapter's")
    assert revision_digest(folder) != revision_digest(a)
    return folder


async def test_a_folder(fetch, folder):
    assert await fetch(folder.as_uri(), (folder.parent.as_uri(),)) == revision_digest(folder)


@pytest.mark.parametrize("linked", [TEMPLATES_FOLDER, TOOLS_TEMPLATE])
async def test_a_link_stays_within_the_prefixes(fetch, refused, folder, tmp_path, linked):
    digest = revision_digest(folder)
    (folder / linked).rename(outside := tmp_path / "outside")
    (folder / linked).symlink_to(outside)
    assert await fetch(folder.as_uri()) == digest
    assert "SourceNotAllowed" in await refused(folder.as_uri(), (folder.parent.as_uri(),))
    outside.rename(tmp_path / "moved")
    assert "is a broken link" in await refused(folder.as_uri())


@pytest.mark.parametrize("inside", ["", "run 1/best"])
async def test_the_hub(fetch, folder, monkeypatch, inside):
    with Site() as storage, Hub(storage) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.push("team/sql", {inside: folder})
        assert await fetch(f"hf://team/sql/{inside}") == revision_digest(folder)


async def test_s3(fetch, folder, s3):
    uri = s3.upload("with tools", folder)
    assert await fetch(uri, secret=s3.secret()) == revision_digest(folder)


async def test_tar_and_zip_files(fetch, folder, authority, tmp_path):
    digest = revision_digest(folder)
    shutil.make_archive(tmp_path / "sql", "zip", folder)
    forms = [tar_of(folder), tar_of(folder, "run/sql"), (tmp_path / "sql.zip").read_bytes()]
    (folder / TEMPLATES_FOLDER).rename(folder.parent / "shared")
    (folder / TEMPLATES_FOLDER).symlink_to("../shared")
    with Site(authority) as site:
        for content in (*forms, tar_of(folder.parent)):
            assert await fetch(site.put("/download", content)) == digest
