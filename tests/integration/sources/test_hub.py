"""hf:// sources, against a hub on loopback."""

import shutil

import pytest

from lorakeet_core.protocol.digests import revision_digest
from support.sites import CUT, Answer, Hub, Site, redirect


@pytest.fixture
def hub(authority, monkeypatch, a):
    with Site(authority) as storage, Hub(storage) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
        hub.push("team/sql", {"": a})
        yield hub


async def test_revisions_and_subfolders(hub, fetch, tiny_adapters):
    a, b, c, d = tiny_adapters.values()
    first = hub.push("team/sql", {"": a, "run 1/best": b})
    hub.push("team/sql", {"": c}, "exp/new")
    hub.push("team/sql", {"x": d}, "refs/pr/7")
    hub.push("team/sql", {"": b})
    for uri, folder in {
        "hf://team/sql": b,
        "hf://models/team/sql/": b,
        f"hf://team/sql@{first}": a,
        f"hf://team/sql@{first}/run 1/best/": b,
        "hf://team/sql@exp%2Fnew": c,
        "hf://team/sql@refs/pr/7/x": d,
    }.items():
        assert await fetch(uri, ("hf://team/sql",)) == revision_digest(folder), uri


async def test_only_needed_files_are_fetched_from_a_listing_of_several_pages(
    hub, fetch, a, tmp_path
):
    folder = shutil.copytree(a, tmp_path / "checkpoint")
    for name in ("adapter_model.bin", "optimizer.pt", "A", "B", "C", "vocab.json"):
        (folder / name).write_text(name)
    hub.push("team/sql", {"": folder})
    assert await fetch("hf://team/sql") == revision_digest(folder)
    fetched = [path.rpartition("/")[2] for _, path, _ in hub.requests if "/resolve/" in path]
    assert fetched == ["adapter_config.json", "adapter_model.safetensors", "vocab.json"]
    assert len(hub.gets("/tree/")) == 3


async def test_a_push_meanwhile_mixes_no_commits(hub, fetch, a, tiny_adapters):
    answer = hub.answer

    def push_then_answer(request):
        if "adapter_model" in request.path:
            hub.push("team/sql", {"": tiny_adapters["c"]})
        return answer(request)

    hub.answer = push_then_answer
    assert await fetch("hf://team/sql") == revision_digest(a)


async def test_a_token_goes_to_the_hub_and_not_to_its_storage(hub, fetch, refused):
    hub.authorization = "Bearer hush"
    assert "SourceDenied: hf://team/sql answers 401" in await refused("hf://team/sql")
    assert "SourceDenied" in await refused("hf://team/sql", secret={"token": "hush-old"})
    for key in ("token", "HF_TOKEN"):
        assert await fetch("hf://team/sql", secret={key: "hush\n"})
    assert [sent["Authorization"] for sent in hub.storage.gets()] == [None, None]


async def test_the_agents_own_token_is_lent_only_under_a_prefix_that_names_an_owner(
    hub, fetch, refused, monkeypatch, a
):
    hub.authorization = "Bearer hush"
    monkeypatch.setenv("HF_TOKEN", "hush")
    assert await fetch("hf://team/sql") and await fetch("hf://team/sql", ("hf://", "hf://team/"))
    assert "SourceDenied" in await refused("hf://team/sql", ("hf://", "hf://other/"))
    hub.push("platform/private", {"": a})
    hub.moved["team/sql"] = "platform/private"
    assert "SourceNotAllowed" in await refused("hf://team/sql", ("hf://", "hf://team/"))


async def test_a_moved_repository_is_followed_only_within_the_prefixes(hub, fetch, refused, a):
    hub.push("other/sql", {"": a})
    hub.moved = {"team/old": "team/sql", "team/given": "other/sql", "team/loop": "team/loop"}
    assert await fetch("hf://team/old", ("hf://team/",)) == revision_digest(a)
    assert "SourceNotAllowed" in await refused("hf://team/given", ("hf://team/",))
    assert not hub.gets("other/sql")
    assert "redirects over 10 times" in await refused("hf://team/loop")


async def test_faults_that_pass_are_retried_and_a_cut_file_is_resumed(hub, fetch, a):
    hub.fail("/revision/", 503, 429)
    hub.fail("/tree/", CUT, Answer(body=b"<html>"))
    hub.fail("adapter_config.json", CUT, 500)
    hub.storage.fail("", CUT, CUT)
    assert await fetch("hf://team/sql") == revision_digest(a)
    size = (a / "adapter_model.safetensors").stat().st_size
    ranges = [None, f"bytes={size // 2}-", f"bytes={size // 2 + (size - size // 2) // 2}-"]
    assert [sent["Range"] for sent in hub.storage.gets()] == ranges


async def test_each_refusal_names_its_cause(hub, refused, a, tmp_path, subtests):
    hub.push("team/runs", {"checkpoint-9": a})
    (config_only := tmp_path / "config").mkdir()
    shutil.copy(a / "adapter_config.json", config_only)
    hub.push("team/half", {"": config_only})
    size = (a / "adapter_model.safetensors").stat().st_size
    for uri, fault, cause in [
        ("hf://team", (), "InvalidSource: a hub source is hf://ORG/REPO"),
        ("hf://team/sql/../../other/sql", (), "InvalidSource"),
        ("hf://team/sql@%2e%2e", (), "InvalidSource"),
        ("hf://team/sql?token=hush", (), "InvalidSource"),
        ("hf://team/sql@v9", (), "SourceNotFound: hf://team/sql@v9 answers 404 RevisionNotFound"),
        ("hf://team/sql/none", (), "SourceNotFound: hf://team/sql/none answers 404"),
        ("hf://team/runs/tree/main", (), "write /tree/NAME as @NAME"),
        ("hf://team/runs", (), "name a folder that PEFT saved, such as 'checkpoint-9' in it"),
        ("hf://team/half", (), "has no adapter_model.safetensors"),
        (
            "hf://team/sql",
            ("/revision/", *[502] * 4),
            "SourceUnavailable: hf://team/sql answers 502",
        ),
        ("hf://team/sql", ("/revision/", Answer(429, headers={"Retry-After": 300})), "answers 429"),
        ("hf://team/sql", ("/revision/", Answer(body=b"[]")), "not listed as on a hub"),
        ("hf://team/sql", ("adapter_model", 403), "SourceDenied: adapter_model.safetensors of"),
        ("hf://team/sql", ("adapter_model", Answer(body=bytes(size))), "wrong checksum"),
        ("hf://team/sql", ("adapter_config", Answer(body=bytes(size))), "or size"),
        ("hf://team/sql", ("adapter_model", redirect("ftp://127.0.0.1/a")), "SourceNotAllowed"),
    ]:
        with subtests.test(cause):
            hub.fail(*fault or [""])
            assert cause in await refused(uri)


async def test_sizes_are_checked_before_any_download(hub, refused):
    assert "larger than 1 KiB (sources.maxSize)" in await refused("hf://team/sql", max_size=1024)
    assert "StoreFull" in await refused("hf://team/sql", room=1024)
    assert not hub.gets("/resolve/")
