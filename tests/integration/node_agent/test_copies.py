"""An agent's copies: fetched once, of history, ahead of demand, and in the archive."""

import asyncio
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lorakeet_core.errors import Unavailable
from lorakeet_core.protocol.desired_state import Credentials, ResolveRequest, SourcePolicy
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_core.storage.archive import Archive
from lorakeet_node_agent.adapters import throttle
from lorakeet_node_agent.adapters.store import folder_size
from lorakeet_node_agent.reconcile import prefetch, resolver
from lorakeet_node_agent.sources import base, http
from lorakeet_node_agent.sources.access import SourceAccess
from support.agents import PROMPT
from support.models import add_tools_template
from support.sites import HANG, Hub, S3Front, Site
from support.waiting import until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(http, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(base, "SETTLE_SECONDS", 0.01)
    monkeypatch.setattr(prefetch, "ARCHIVE_CHECK_SECONDS", 0.02)


@pytest.fixture
def hub(monkeypatch, tiny_adapters):
    with Site() as storage, Hub(storage) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.push("team/a", {"": tiny_adapters["a"]})
        yield hub


def digests(*revisions):
    return {known.id.digest for known in revisions}


async def resolution(agent, request, **more):
    await agent.desire(resolve=(request,), **more)
    await until(lambda: request.id in agent.state.resolutions)
    return agent.state.resolutions[request.id]


async def test_a_download_cut_by_a_restart_is_never_used_and_many_requests_share_the_next(
    start, known, hub, references, tmp_path
):
    a = replace(known["a"], uri="hf://team/a", holders=("one",))
    hub.storage.fail("", HANG)
    async with start() as one:
        await one.desire(a)
        await until(lambda: any(p.stat().st_size for p in tmp_path.glob("one/store/*/*/*tensors")))
        killed = shutil.copytree(tmp_path / "one", tmp_path / "as a kill leaves it")
        assert not one.agent.store.digests()
    shutil.copytree(killed, tmp_path / "one", dirs_exist_ok=True)
    async with start() as one:
        replies = await asyncio.gather(*(one.generate(a) for _ in range(20)))
    assert [reply for reply, _ in replies] == [references["a"].greedy(PROMPT, 8)] * 20
    assert len(hub.storage.gets()) == 2 and not list(tmp_path.glob("one/store/incoming/*"))


async def test_a_late_or_rotated_secret_takes_effect_at_once_and_is_not_stored(
    start, known, hub, tmp_path, monkeypatch
):
    monkeypatch.setattr(resolver, "FIRST_PAUSE_SECONDS", 600)
    hub.authorization = "Bearer hush-2"
    request = ResolveRequest("o", "hf://team/a", name="t/a", secret="t/hub")

    async def give(token):
        before = one.state.resolutions["o"]
        await one.desire(resolve=(request,), credentials=Credentials({"t/hub": {"token": token}}))
        await until(lambda: one.state.resolutions["o"] != before)
        return one.state.resolutions["o"]

    async with start() as one:
        assert (await resolution(one, request)).failure.code == "SecretNotFound"
        assert (await give("hush-1")).failure.code == "SourceDenied"
        assert (await give("hush-2")).digest == known["a"].id.digest
    assert not any(b"hush" in path.read_bytes() for path in tmp_path.glob("one/**/*.*"))


async def test_refused_files_are_downloaded_again_only_when_they_change(
    start, known, hub, tiny_adapters, monkeypatch
):
    monkeypatch.setattr(resolver, "MAX_PAUSE_SECONDS", 0.01)
    request = ResolveRequest("o", "hf://team/a", digest=known["b"].id.digest)
    async with start() as one:
        # Having the files that the digest names gives no right to them.
        await one.desire(replace(known["b"], holders=("one",)))
        await until(lambda: known["b"].id.digest in one.agent.store)
        failure = (await resolution(one, request)).failure
        assert failure.code == "DigestMismatch" and known["a"].id.digest in failure.message
        await until(lambda: len(hub.gets("/revision/")) > 3)
        assert len(hub.storage.gets()) == 1 and known["a"].id.digest not in one.agent.store
        hub.push("team/a", {"": tiny_adapters["b"]})
        await until(lambda: one.state.resolutions["o"].digest == request.digest)


async def test_an_overwritten_source_is_not_downloaded_for_each_request(
    start, known, hub, tiny_adapters, references
):
    b = replace(known["b"], uri="hf://team/a")
    async with start() as one:
        await one.desire(b)
        for _ in range(3):
            with pytest.raises(Unavailable, match="its files have changed"):
                await one.generate(b)
        assert len(hub.storage.gets()) == 1
        hub.push("team/a", {"": tiny_adapters["b"]})
        assert (await one.generate(b))[0] == references["b"].greedy(PROMPT, 8)


async def test_history_is_reported_missing_only_after_several_tries(start, known, monkeypatch):
    monkeypatch.setattr(prefetch, "FIRST_PAUSE_SECONDS", 0.001)
    held = replace(known["a"], holders=("one",), history=(known["b"].id.digest,))
    with Site() as peer:
        async with start() as one:
            await one.desire(replace(held, history=()))
            await until(lambda: one.agent.store.digests())
            await one.desire(held, peers={"failing": peer.url})
            await until(
                lambda: one.agent.reconciler.prefetcher.copies().get(held.history[0]) is False
            )
            assert len(peer.requests) >= 3


async def test_a_rollback_does_not_wait_for_sources_that_hang(start, known, hub):
    a = replace(known["a"], holders=("one",))
    hub.storage.fail("", *[HANG] * 10)
    reads = (ResolveRequest(str(n), "hf://team/a", name=a.id.name) for n in range(10))
    recall = ResolveRequest("back", a.uri, name=a.id.name, digest=a.id.digest, recall=True)
    async with start() as one:
        await one.desire(a, resolve=(*reads, recall))
        await until(lambda: "back" in one.state.resolutions)
        assert one.state.resolutions["back"].digest == a.id.digest


async def test_requests_hold_back_copies_but_not_one_that_a_request_waits_for(
    start, known, monkeypatch
):
    monkeypatch.setattr(throttle, "SHORT_REST", 10**6)
    a, b, d = (replace(known[name], holders=("one",)) for name in "abd")
    async with start() as one:
        await one.desire(a)
        await until(lambda: one.agent.reconciler.pacer.is_on)
        await one.generate(a)
        await one.desire(a, b, d)
        await one.generate(d)
        assert set(one.agent.store.digests()) == digests(a, d)


async def test_a_refused_update_does_not_take_the_next_upload(
    start, hub, tiny_adapters, tmp_path, monkeypatch
):
    monkeypatch.setattr(resolver, "MAX_PAUSE_SECONDS", 0.01)
    broken = shutil.copytree(tiny_adapters["a"], tmp_path / "broken")
    (broken / "adapter_config.json").write_text("{")
    hub.push("team/a", {"": broken})
    update = ResolveRequest("update", "hf://team/a", once=True)
    first = ResolveRequest("first", "hf://team/a")
    async with start() as one:
        await one.desire(resolve=(update, first))
        await until(lambda: len(one.state.resolutions) == 2)
        hub.push("team/a", {"": tiny_adapters["b"]})
        await until(lambda: one.state.resolutions["first"].digest)
        looks = len(hub.gets("/revision/"))
        await until(lambda: len(hub.gets("/revision/")) > looks + 10)
        assert "a new version reads" in one.state.resolutions["update"].failure.message


async def test_a_lost_revision_is_back_as_soon_as_a_resolve_request_finds_it(start, known):
    a = replace(known["a"], holders=("one",), uri="file:///gone")
    async with start() as one:
        await one.desire(a)
        await until(lambda: one.state.holding(a.id).failure)
        await one.desire(a, resolve=(ResolveRequest("o", known["a"].uri),))
        await until(lambda: one.state.resolutions)
        assert one.state.holding(a.id).level == "ram"


async def test_a_fetch_that_fails_does_not_lose_what_a_resolve_request_found_meanwhile(
    start, known, monkeypatch
):
    a = replace(known["a"], holders=("one",), uri="file:///gone")
    found = asyncio.Event()
    copy_source = SourceAccess.copy_source

    async def copy_late(*arguments):
        await found.wait()
        await copy_source(*arguments)

    monkeypatch.setattr(SourceAccess, "copy_source", copy_late)
    async with start() as one:
        loader = one.agent.pool.loader
        await one.desire(a)
        await until(lambda: loader.busy_digests)
        await one.desire(a, resolve=(ResolveRequest("o", known["a"].uri),))
        await until(lambda: one.state.resolutions)
        found.set()
        await until(lambda: not loader.busy_digests)
        assert one.agent.pool.is_stored(a.id)


async def test_a_full_store_drops_spare_copies_then_the_oldest_history(
    start, known, tiny_adapters, tmp_path
):
    for name in "cd":  # As large as the others.
        folder = shutil.copytree(
            tiny_adapters["a"], tmp_path / "sources" / name, dirs_exist_ok=True
        )
        (folder / "vocab.json").write_text(name)
        known[name] = replace(
            known[name], id=replace(known[name].id, digest=revision_digest(folder))
        )
    a, b, c, d = (replace(revision, holders=("two",)) for revision in known.values())
    room = {"diskSize": 3 * folder_size(tiny_adapters["a"]) + 100}
    async with start(adapters=room) as one, start("two") as two:
        store = one.agent.store
        peers = {"two": two.url}
        await two.desire(a, b, c, d)
        await until(lambda: len(two.agent.store.digests()) == 4)
        await one.desire(d, peers=peers)
        await one.generate(d)
        held = replace(a, holders=("one",), history=(b.id.digest, c.id.digest))
        await one.desire(held, d, peers=peers)
        await until(lambda: set(store.digests()) == digests(a, b, c))
        await one.desire(held, replace(d, holders=("one",)), peers=peers)
        await until(lambda: set(store.digests()) == digests(a, b, d))
        await until(lambda: one.agent.reconciler.prefetcher.copies().get(c.id.digest) is False)
        assert one.agent.reconciler.has_caught_up()


async def test_what_is_in_demand_is_copied_ahead_into_free_room_only(start, known, tiny_adapters):
    a, b, d = (replace(known[name], holders=("two",), uri="file:///gone") for name in "abd")
    room = {"diskSize": folder_size(tiny_adapters["a"]) + folder_size(tiny_adapters["d"])}
    async with start(adapters=room) as one, start("two") as two:
        await two.desire(*(replace(known[name], holders=("two",)) for name in "abd"))
        await until(lambda: len(two.agent.store.digests()) == 3)
        await one.desire(replace(a, in_demand=True), b, d, peers={"two": two.url})
        await until(lambda: one.state.holding(a.id).level == "ram")
        assert set(one.agent.store.digests()) == digests(a)
        await one.desire(a, *(replace(r, in_demand=True) for r in (b, d)), peers={"two": two.url})
        await until(lambda: one.state.holding(d.id).level == "ram")
        assert set(one.agent.store.digests()) == digests(a, d) and len(one.state.holdings) == 2


async def test_spare_copies_wait_while_new_revisions_are_coming(start, known, monkeypatch):
    delays = []
    delay_is_over = asyncio.Event()

    async def sleep(seconds):
        if seconds < 10:
            await asyncio.sleep(seconds)
        else:
            delays.append(seconds)
            await delay_is_over.wait()

    monkeypatch.setattr(prefetch, "DELAY_SECONDS_EACH", 10)
    monkeypatch.setattr(prefetch, "asyncio", SimpleNamespace(sleep=sleep))
    a = replace(known["a"], holders=("two",), in_demand=True)
    async with start() as one, start("two") as two:
        await two.desire(a)
        await until(lambda: two.agent.store.digests())
        await one.desire(a, replace(known["b"], holders=("one",)), peers={"two": two.url})
        await until(lambda: delays and one.agent.store.digests())
        await one.sweep()
        assert set(one.agent.store.digests()) == digests(known["b"])
        delay_is_over.set()
        await until(lambda: a.id.digest in one.agent.store)


async def test_an_agent_that_was_away_erases_a_deleted_adapters_history_too(start, known, no_grace):
    a, b = (replace(known[name], holders=("one",)) for name in "ab")
    async with start() as one:
        await one.desire(a, b)
        await until(lambda: len(one.agent.store.digests()) == 2)
        await one.desire(replace(a, history=(b.id.digest,)))
    async with start() as one:
        await until(lambda: one.state.holding(a.id).level == "ram")
        await one.sweep()
        assert set(one.agent.store.digests()) == digests(a, b)
        await one.desire()
        await until(lambda: not one.agent.store.digests())
        assert not list(one.agent.store.path(a.id.digest).parent.iterdir())


async def test_no_digest_is_reported_until_the_archive_has_it_and_then_it_can_be_recalled(
    start, known, s3, tmp_path, monkeypatch
):
    monkeypatch.setattr(resolver, "FIRST_PAUSE_SECONDS", 0.1)
    a = known["a"]
    policy = SourcePolicy(archive_uri="s3://adapters/kept", archive_secret="home/s3")
    request = ResolveRequest("o", a.uri, name=a.id.name)
    with S3Front(s3) as front:
        secret = s3.secret() | {"AWS_ENDPOINT_URL": front.url}
        terms = {"sources": policy, "credentials": Credentials({"home/s3": secret})}
        front.fail("adapter_config", 403, method="PUT")
        async with start() as one:
            assert (await resolution(one, request, **terms)).failure.code == "ArchiveFailed"
            await until(lambda: one.state.resolutions["o"].digest)
        assert sum(method == "PUT" for method, _, _ in front.requests) == 3
        folder = f"kept/v1/default/a/{a.id.digest[7:]}"
        assert s3.keys("kept") == [
            f"{folder}/adapter_config.json",
            f"{folder}/adapter_model.safetensors",
        ]
        shutil.rmtree(tmp_path / "sources")
        recall = replace(request, digest=a.id.digest, recall=True)
        async with start("two") as two:
            assert (await resolution(two, recall, **terms)).digest == a.id.digest
            without_archive = terms | {"credentials": Credentials()}
            assert (await resolution(two, replace(recall, id="p"), **without_archive)).digest
        s3.put(f"{folder}/adapter_config.json", b"{}")
        async with start("three") as three:
            failure = (await resolution(three, recall, **terms)).failure
    assert (
        failure.code == "RevisionLost" and "the archive (its files have changed)" in failure.message
    )


async def test_the_archive_gets_revisions_from_before_it_and_copies_that_it_has_lost(
    start, known, s3
):
    a, b = (replace(known[name], holders=("one",)) for name in "ab")
    policy = SourcePolicy(archive_uri="s3://adapters/late/", archive_secret="home/s3")
    secrets = {"home/s3": s3.secret()}
    async with start() as one:
        await one.desire(a, b)
        await until(lambda: len(one.agent.store.digests()) == 2)
        with_history = replace(a, history=(b.id.digest,))
        await one.desire(with_history, sources=policy, credentials=Credentials(secrets))
        await until(lambda: len(s3.keys("late")) == 4)
        s3.erase("late")
        await until(lambda: len(s3.keys("late")) == 4)
    archive = await Archive.open(policy, secrets)
    assert await archive.revisions() == {a.id, replace(a.id, digest=b.id.digest)}


async def test_a_second_installation_may_not_write_to_an_archive_until_it_adopts_it(
    start, known, s3
):
    request = ResolveRequest("o", known["a"].uri, name="default/a")
    credentials = Credentials({"home/s3": s3.secret()})

    async def resolve_as(installation, adopts=None):
        policy = SourcePolicy(10**9, None, "s3://adapters/shared", "home/s3", installation, adopts)
        own = replace(request, id=f"{installation} {adopts}")
        return await resolution(one, own, sources=policy, credentials=credentials)

    async with start() as one:
        assert (await resolve_as("first")).digest
        for adopts in (None, "third"):
            failure = (await resolve_as("second", adopts)).failure
            assert (
                failure.code == "ArchiveFailed" and "another installation, first" in failure.message
            )
        assert (await resolve_as("second", "first")).digest
        assert (await resolve_as("second")).digest
        assert "another installation, second" in (await resolve_as("first")).failure.message


async def test_a_restored_adapter_gets_its_digest_only_from_its_own_part_of_its_own_archive(
    start, known, s3
):
    credentials = Credentials({"home/s3": s3.secret()})
    policy = SourcePolicy(10**9, None, "s3://adapters/restored", "home/s3", "lost")
    digest = known["a"].id.digest
    async with start() as one:
        first = ResolveRequest("o", known["a"].uri, name="t/a")
        await resolution(one, first, sources=policy, credentials=credentials)
    foreign = replace(policy, installation="new")
    adopted = replace(foreign, adopts_archive_of="lost")
    request = ResolveRequest(
        "restored", known["b"].uri, name="t/a", digest=digest, may_be_archived=True
    )
    async with start("two") as two:
        for refused, sources in (
            (replace(request, id="not adopted"), foreign),
            (replace(request, id="another's", name="u/a"), adopted),
            (replace(request, id="an update", may_be_archived=False), adopted),
        ):
            found = await resolution(two, refused, sources=sources, credentials=credentials)
            assert found.failure.code == "DigestMismatch"
        found = await resolution(two, request, sources=adopted, credentials=credentials)
    assert found.digest == digest


@pytest.mark.parametrize("first", ["refused", "sound"])
async def test_a_resolve_request_takes_only_the_files_that_an_earlier_agent_first_found(
    start, known, tiny_adapters, tmp_path, first
):
    request = ResolveRequest("o", known["c"].uri, once=True)
    async with start(maxRank=16) as one:
        if first == "refused":
            (tmp_path / "sources/c/adapter_config.json").write_text("{")
        found = await resolution(one, request)
    assert found.first_digest == revision_digest(tmp_path / "sources/c")
    assert found.is_final == (first == "refused")
    request = replace(request, first_digest=found.first_digest)
    async with start() as one:
        assert await resolution(one, request) == found
    shutil.copytree(tiny_adapters["b"], tmp_path / "sources/c", dirs_exist_ok=True)
    async with start() as one:
        assert (await resolution(one, request)).failure.code == "SourceChanged"
        assert known["b"].id.digest not in one.agent.store


async def test_a_template_for_tools_comes_from_a_peer_and_from_the_archive(
    start, known, s3, tmp_path
):
    folder = add_tools_template(tmp_path / "sources/a")
    a = replace(known["a"], id=replace(known["a"].id, digest=revision_digest(folder)))
    archive = {
        "sources": SourcePolicy(10**9, None, "s3://adapters/for-tools", "home/s3"),
        "credentials": Credentials({"home/s3": s3.secret()}),
    }

    async def assert_fetches(agent, **places):
        await agent.desire(a, **places)
        digest = await agent.client.tokenizer_of(agent.url, a.id)
        assert b"tools | length" in await agent.client.tokenizer_part(agent.url, digest)

    async with start() as one, start("two") as two, start("three") as three:
        found = await resolution(one, ResolveRequest("o", a.uri, name=a.id.name), **archive)
        assert (found.digest, found.own_tokenizer) == (a.id.digest, "its own chat template")
        shutil.rmtree(folder)
        await assert_fetches(two, peers={"one": one.url})
        await assert_fetches(three, **archive)


@pytest.mark.parametrize("held_by", ["digest", "first_digest", "recall", "serving"])
async def test_a_revision_that_was_read_without_its_template_for_tools_is_found_in_its_source(
    start, known, references, tmp_path, held_by
):
    a = known["a"]
    digest = a.id.digest
    assert revision_digest(add_tools_template(tmp_path / "sources/a")) != digest
    fields = {
        "digest": {"digest": digest},
        "first_digest": {"first_digest": digest, "once": True},
        "recall": {"digest": digest, "recall": True},
    }
    async with start() as one:
        if held_by in fields:
            request = ResolveRequest("o", a.uri, name=a.id.name, **fields[held_by])
            found = await resolution(one, request)
            assert (found.digest, found.own_tokenizer, found.failure) == (digest, None, None)
        await one.desire(a)
        references["a"].assert_greedy(PROMPT, (await one.generate(a))[0])
        assert revision_digest(one.agent.store.path(digest)) == digest
    assert (tmp_path / "sources/a/additional_chat_templates/tool_use.jinja").exists()


@pytest.mark.parametrize("has_restarted", [False, True])
async def test_a_folder_that_was_awaited_is_read_only_when_it_has_settled(
    start, tiny_adapters, tmp_path, monkeypatch, has_restarted
):
    monkeypatch.setattr(resolver, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(resolver, "FOLDER_POLL_SECONDS", 0.01)
    monkeypatch.setattr(base, "SETTLE_SECONDS", 600)
    folder = tmp_path / "training"
    request = ResolveRequest("o", folder.as_uri(), once=True, is_awaited=has_restarted)
    async with start() as one:
        if not has_restarted:
            assert (await resolution(one, request)).failure.code == "SourceNotFound"
        shutil.copytree(tiny_adapters["a"], folder)
        await resolution(one, request)
        await until(lambda: "held still" in str(one.state.resolutions["o"].failure))
        add_tools_template(folder)
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
        monkeypatch.setattr(base, "SETTLE_SECONDS", 0.05)
        await until(lambda: one.state.resolutions["o"].digest)
        assert one.state.resolutions["o"].digest == revision_digest(folder)
