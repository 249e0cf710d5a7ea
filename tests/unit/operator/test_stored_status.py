"""What one leader leaves to the next in an Adapter's status."""

import pytest

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.catalog import Access
from lorakeet_core.protocol.state_stream import Resolution
from lorakeet_core.source_uris import public_uri
from lorakeet_operator.kube.status import (
    parse_adapter,
    restore_record,
    with_last_switch,
)
from lorakeet_operator.kube.status_schema import StatusFields
from lorakeet_operator.planner.catalog import make_catalog
from support.cluster import source
from support.planning import NAME
from support.stored import Stored


def test_a_new_leader_knows_a_size_before_any_agent_reports_it():
    world = Stored(pin_bytes=100)
    world.edit("101 bytes", pinned=True)
    assert world.settle_and_store().device_bytes == 101
    assert world.events == ["NotPinned"]
    world.change_leader()
    for state in world.agents.values():
        state.holdings = {}
    assert world.plan().pinned.reason == "TooLargeToPin"


@pytest.mark.parametrize(
    "uris", [["v1"], ["bad"], ["own"], ["loops"], ["v1", "bad"], ["v1", "loops"]]
)
def test_a_new_leader_changes_nothing_and_repeats_no_event(uris):
    world = Stored()
    for uri in uris:
        world.edit(uri, pinned=True, replicas=2)
        before = world.settle_and_store()
    events = list(world.events)
    desired = world.last.desired
    world.change_leader()
    world.plan()
    assert (world.store_status(), world.events, world.last.desired) == (before, events, desired)


def test_a_leader_that_dies_just_after_a_switch_is_not_undone():
    world = Stored()
    world.edit("v1", pinned=True)
    world.settle_and_store()
    world.edit("v2", pinned=True)
    world.settle()
    world.store_status()
    assert world.settle().revision == "v2" and world.body["status"]["revision"] == "v1"
    world.change_leader()
    assert world.plan().revision == "v2" and not world.all_desired("resolve")


@pytest.mark.parametrize("has_switched", [True, False])
@pytest.mark.parametrize("side", ["stable", "canary"])
def test_an_edit_between_two_leaders_leaves_serving_what_the_catalog_named(side, has_switched):
    def edit(uri):
        if side == "stable":
            world.edit(uri)
        else:
            world.edit("base", canary={"source": source(uri), "percent": 10})

    world = Stored()
    edit("v1")
    world.settle_and_store()
    edit("own")
    world.settle()
    world.store_status()
    if has_switched:
        world.settle()
    catalog = make_catalog(world.entries, world.settings, (), (), Access())
    edit("bad")
    world.change_leader()
    world.records[NAME] = with_last_switch(world.records[NAME], catalog.adapters[NAME])
    status = world.settle_and_store()
    served = status if side == "stable" else status.canary
    assert (served.revision, served.source.tokenizer) == (
        "own" if has_switched else "v1",
        "adapter",
    )
    if side == "stable":
        assert [past.digest for past in status.history] == ["own"] * has_switched + ["v1"]


def test_only_an_adapter_that_serves_nothing_may_find_its_digest_in_the_archive():
    world = Stored()
    for digest, may_be_archived in ((D1, True), (D2, False)):
        world.edit(digest, digest)
        world.plan()
        assert [request.may_be_archived for request in world.all_desired("resolve")] == [
            may_be_archived
        ]
        world.settle_and_store()


def test_the_first_format_of_the_status_opens():
    world = Stored()
    world.edit("v1")
    world.body["status"] = {
        "observedGeneration": 1,
        "revision": "kept",
        "source": {"pool": "default", "uri": "v1", "version": ""},
        "agents": ["y", "z"],
        "fromALaterRelease": True,
    }
    world.change_leader()
    status = world.settle()
    assert (status.revision, status.agents, status.ready.holds) == ("kept", ("y", "z"), True)


def test_a_spec_or_a_status_that_cannot_be_read_is_only_that_adapters_trouble():
    world = Stored()
    world.edit("v1")
    world.settle_and_store()
    world.edit("v2", priority="high")
    world.change_leader()
    status = world.settle()
    assert (status.revision, status.ready.reason) == ("v1", "InvalidSpec")
    assert "priority" in status.ready.message and status.observed_generation == 2
    world.body["status"] = {"agents": 3}
    assert parse_adapter(world.body).status == StatusFields()


def test_a_next_leader_knows_the_tokenizer_and_the_base_of_a_revision():
    world = Stored()
    for uri, spec in (
        ("own", {}),
        ("loops", {"tokenizer": "base"}),
        ("for three", {}),
        ("zero", {}),
    ):
        world.edit(uri, **spec)
        world.settle_and_store()
        serving = restore_record(parse_adapter(world.body)).serving
        assert serving == world.records[NAME].serving and serving.digest == uri
    assert "OtherBaseModel" in world.events and "NoEffect" in world.events


D1, D2, D3 = (f"sha256:{n:064}" for n in (1, 2, 3))
SIGNED = "https://files.example/a.tgz?signature=hush"
EDITS = [
    {"uri": SIGNED, "secret": "key"},
    {"uri": SIGNED, "secret": "key", "canary": {"source": source(D2), "percent": 10}},
    {"uri": SIGNED, "secret": "key", "canary": {"source": source(D3), "percent": 20}},
    {"uri": D3},
    {"uri": D3, "digest": D1},
    {"uri": D3, "digest": D1, "pool": "other"},
]


@pytest.mark.parametrize("passes", range(6))
def test_a_new_leader_at_any_point_of_a_rollout_ends_where_the_last_would_have(passes):
    def run(changes_leader):
        world = Stored()
        seen = []
        world.start("o", "other")
        world.overwritten[public_uri(SIGNED)] = D1
        for edit in EDITS:
            world.edit(**edit, pinned=True)
            for step in range(9):
                if changes_leader and step == passes:
                    world.change_leader()
                world.plan()
                status = world.store_status()
                world.sync_agents()
                # Whatever has served must never be read from its source again.
                for served in (status, status.canary):
                    if served and served.source:
                        world.overwritten[served.source.uri] = "bad"
            history = [(past.digest, past.uri, past.secret, past.copies) for past in status.history]
            ready = status.condition("Ready")
            seen.append((status.source, status.canary, history, ready.reason, ready.message))
            assert ready.status == "True" and "hush" not in str(world.body["status"])
        return seen, world.events.count("NewCanary"), world.events.count("NewRevision")

    assert run(changes_leader=True) == (expected := run(changes_leader=False))
    assert [digest for digest, *_ in expected[0][-1][2]] == [D1, D3] and expected[1:] == (2, 2)


@pytest.mark.parametrize("then", [{}, {"canary": {"source": source(D3)}}, {"pool": "other"}])
def test_a_promotion_that_is_held_up_keeps_its_files_across_leaders(then):
    world = Stored()
    settle = world.settle_and_store
    world.start("o", "other")
    world.overwritten["nightly"] = D2
    world.edit(D1, canary={"source": source("nightly"), "percent": 50})
    settle()
    world.overwritten["nightly"] = D3
    world._resolve = lambda request: Resolution(
        request.id, failure=Failure("LoadFailed", "for now")
    )
    world.edit("nightly")
    assert settle().revision == D1 and world.desired_of("x").revisions[0].history == (D2,)
    world.change_leader()
    del world._resolve
    world.edit("nightly", **then)
    assert (settle().revision, settle().recall) == (D2, None)


@pytest.mark.parametrize("side", ["stable", "canary"])
def test_a_first_revision_serves_only_once_a_next_leader_would_keep_it(side):
    def served():
        status = world.settle()
        return status.revision if side == "stable" else status.canary_revision

    world = Stored()
    world.overwritten["nightly"] = D2
    if side == "canary":
        world.edit(D1)
        world.settle_and_store()
        world.edit(D1, canary={"source": source("nightly")})
    else:
        world.edit("nightly")
    assert served() is None
    world.store_status()
    world.overwritten["nightly"] = D3
    world.change_leader()
    assert served() == D2


@pytest.mark.parametrize("side", ["stable", "canary"])
@pytest.mark.parametrize("files", ["bad", "loops", "no archive"])
def test_no_restart_lets_a_later_upload_take_the_place_of_refused_files(files, side):
    world = Stored()
    world.edit(D1)
    world.settle_and_store()
    world.overwritten["https://ci/a.tgz"] = files
    if side == "canary":
        world.edit(D1, canary={"source": source("https://ci/a.tgz")})
    else:
        world.edit("https://ci/a.tgz")
    refused = world.settle_and_store()
    assert not refused.holds("Ready")
    world.overwritten["https://ci/a.tgz"] = D2
    for _ in range(2):
        for agent in "xyz":
            world.start(agent)
        assert world.settle_and_store() == refused
        world.change_leader()


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("rounds", [1, 2, 3])
def test_a_new_leader_has_no_source_read_again_and_no_files_copied_again(rounds, is_stored):
    world = Stored()
    world.edit("v1", pinned=True)
    world.plan()
    for _ in range(rounds):
        world.sync_agents()
        world.plan()
    world.sync_agents()
    if is_stored:
        world.store_status()
    before = world.records[NAME].placements
    world.change_leader()
    # With other agents up, it would choose another to read the source, and others to keep it.
    for name in "abcd":
        world.start(name)
    world.plan()
    assert not world.all_desired("resolve")
    assert world.records[NAME].placements == before
    assert world.settle_and_store().revision == "v1" and not world.all_desired("unrecorded")
