"""History, rollbacks, canaries and credentials, on simulated agents."""

import random
from dataclasses import replace

import pytest

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import Access
from lorakeet_core.protocol.state_stream import Resolution
from lorakeet_core.source_uris import public_uri
from lorakeet_operator.planner.catalog import make_catalog
from lorakeet_operator.planner.plan import DEMAND_SECONDS
from support.cluster import source
from support.planning import NAME, World

URI = "s3://bucket/default/a"
D = [f"sha256:{n:064}" for n in range(10)]


class Nightly(World):
    """Each night's files overwrite the last's."""

    def retrain(self, night):
        self.overwritten[URI] = D[night]

    def release(self, night, **spec):
        self.retrain(night)
        self.write(URI, str(night), **spec)
        return self.settle()

    @property
    def history(self):
        return [D.index(past.digest) for past in self.records[NAME].history]

    @property
    def entry(self):
        return make_catalog(self.entries, self.settings, (), (), Access()).adapters[NAME]

    @property
    def canary(self):
        return self.entry.canary and (
            D.index(self.entry.canary.revision),
            self.entry.canary.percent,
        )

    def steps(self, count=6):
        for _ in range(count):
            yield self.plan()
            self.sync_agents()


def canary(night, percent, uri=URI, **more):
    return {"canary": {"source": source(uri, str(night), **more), "percent": percent}}


@pytest.mark.parametrize(("limit", "kept"), [(0, []), (1, [6]), (5, [6, 5, 4, 3, 2])])
def test_two_agents_keep_the_history_up_to_its_limit(limit, kept):
    world = Nightly("xyz")
    world.configure(sources={"historyLimit": limit})
    for night in range(7):
        status = world.release(night)
    assert (world.history, status.history_copies) == (kept, (2,) * limit)
    (known,) = world.desired_of("x").revisions
    assert known.history == tuple(D[night] for night in kept[1:]) and len(known.holders) == 2


def test_a_digest_rolls_back_without_the_source_and_says_what_it_overrides():
    world = Nightly()
    for night in (1, 2, 3):
        world.release(night)
    world.retrain(4)
    world.write(URI, "3", digest=D[1])
    status = world.settle()
    assert (status.revision, status.ready.holds, world.history) == (D[1], True, [1, 3, 2])
    assert status.ready.reason == "DigestOverrides" and "at version '1'" in status.ready.message
    status = world.release(5, digest=D[1])
    assert (status.ready.holds, status.ready.reason) == (False, "DigestOverrides")
    assert status.revision == D[1] and "Remove the digest" in status.ready.message
    world.write(URI, "1", digest=D[1])
    assert world.settle().ready.holds, "that is the version which the digest was read as"
    assert world.release(3, digest=D[3]).ready.reason == "Ready"
    assert (world.release(6).revision, world.history) == (D[6], [6, 3, 1, 2])


def test_a_new_version_under_an_old_digest_is_ready_only_if_it_has_those_files():
    world = Nightly()
    world.release(1, digest=D[1], **canary(1, 5, D[7], digest=D[7]))
    world.write(URI, "2", digest=D[1], **canary(1, 5, D[7], digest=D[7]))
    assert world.settle().ready.holds
    world.write(URI, "2", digest=D[1], **canary(2, 5, D[8], digest=D[7]))
    assert (world.settle().ready.holds, world.canary) == (False, (7, 5))
    world.start("o", "other")
    for pool in ("default", "other"):
        status = world.release(3, digest=D[1], pool=pool)
        assert (status.ready.holds, status.revision) == (False, D[1])


def test_a_rollback_from_a_refused_version_is_ready():
    world = Nightly()
    world.release(1, digest=D[1])
    world.write("bad", "2")
    world.settle()
    world.write("bad", "2", digest=D[1])
    assert world.settle().ready.holds


@pytest.mark.parametrize("agents_check_nothing", [False, True])
def test_going_back_to_a_version_never_serves_the_files_of_another(agents_check_nothing):
    world = Nightly()
    if agents_check_nothing:
        resolve = world._resolve
        world._resolve = lambda request: resolve(replace(request, first_digest=None))
    for night in (1, 2):
        world.release(night)
    world.retrain(3)
    world.write(URI, "1")
    status = world.settle()
    assert (status.ready.reason, status.revision) == ("VersionReused", D[2])
    assert D[1] in status.ready.message
    world.write(URI, "1", digest=D[1])
    assert world.settle().revision == D[1]


def test_a_lower_limit_shortens_a_history_only_with_the_next_revision():
    world = Nightly()
    for night in (1, 2, 3):
        world.release(night)
    world.configure(sources={"historyLimit": 2})
    world.write(URI, "3", secret="new")
    world.settle()
    assert world.history == [3, 2, 1]
    world.release(4)
    assert world.history == [4, 3]


@pytest.mark.parametrize("then", ["pool", "promotion"])
def test_a_refused_version_does_not_take_a_later_upload_by_another_edit(then):
    world = Nightly()
    world.start("o", "other")
    world.release(1)
    world.overwritten[URI] = "bad"
    world.write(URI, "1", **canary(2, 5)) if then == "promotion" else world.write(URI, "2")
    world.settle()
    status = world.release(2, pool="other" if then == "pool" else "default")
    assert (status.ready.holds, status.revision) == (False, D[1])


def test_a_revision_stays_known_to_every_agent_while_a_reply_runs_on_it():
    world = Nightly()
    world.release(1)
    world.release(2)
    running = next(iter(world.agents.values()))
    for in_use in ((RevisionId(NAME, D[1]),), ()):
        running.gauges = replace(running.gauges, retired_in_use=in_use)
        world.plan()
        assert world.desired_of("y").lingering == in_use


def test_a_digest_may_stand_in_for_a_version():
    world = Nightly()
    for night, named, reason in ((1, 1, "Ready"), (2, 2, "Ready"), (2, 1, "DigestOverrides")):
        world.retrain(night)
        world.write(URI, digest=D[named])
        assert (world.settle().revision, world.settle().ready.reason) == (D[named], reason)
    world.write(URI)
    assert world.settle().revision == D[2]


def test_a_digest_that_is_not_its_own_must_match_its_uri():
    world = Nightly()
    world.release(1)
    world.write(D[7], name="other/a")
    world.settle()
    world.write(URI, "1", digest=D[7])
    status = world.settle()
    assert (status.ready.reason, status.revision) == ("DigestMismatch", D[1])
    assert [request.recall for request in world.all_desired("resolve")] == [False]
    world.retrain(7)
    assert world.settle().revision == D[7]


def test_a_rollback_does_not_bring_back_a_source_that_is_now_denied():
    world = Nightly()
    world.release(1)
    world.write("s3://new/a")
    world.settle()
    world.configure(tenants={"default": {"allowedPrefixes": ["s3://new"]}})
    world.write("s3://new/a", digest=D[1])
    assert (world.settle().ready.reason, world.settle().revision) == (
        "SourceNotAllowed",
        "s3://new/a",
    )


@pytest.mark.parametrize(
    ("folder", "allowed"), [("v1/other/a/0", False), ("v1/default/a/0", True), ("x", True)]
)
def test_the_archive_is_no_way_to_another_namespaces_files(folder, allowed):
    world = World()
    world.configure(sources={"allowedPrefixes": ["s3://b/"], "archiveUri": "s3://b/kept/"})
    world.write(f"s3://b/kept/{folder}")
    assert world.settle().ready.holds == allowed


def test_a_canary_takes_its_share_and_a_promotion_keeps_its_digest_throughout():
    world = Nightly()
    world.release(1, pinned=True)
    world.retrain(2)
    world.write(URI, "1", pinned=True, **canary(2, 0))
    assert world.plan().ready.message.startswith("canary: an agent is reading")
    status = world.settle()
    assert (status.ready.holds, status.revision, world.canary) == (True, D[1], (2, 0))
    assert (world.all_desired("pin"), world.all_desired("warm")) == ([RevisionId(NAME, D[1])], [])
    world.retrain(3)
    world.write(URI, "1", pinned=True, **canary(2, 30))
    assert world.plan().ready.holds and world.canary == (2, 30)
    world.write(URI, "2", pinned=True)
    warmed = []
    for status in world.steps():
        assert (status.revision, world.canary) in ((D[1], (2, 30)), (D[2], None))
        assert D[2] in [known.id.digest for known in world.desired_of("x").revisions]
        warmed += world.all_desired("warm")
    assert (status.revision, status.pinned.holds, world.history) == (D[2], True, [2, 1])
    assert warmed == [RevisionId(NAME, D[2])]


def test_a_refused_canary_leaves_the_last_at_no_higher_share_and_removal_ends_it():
    world = Nightly()
    world.release(1)
    world.retrain(2)
    world.write(URI, "1", **canary(2, 10))
    world.settle()
    for percent, share in ((50, 10), (0, 0)):
        world.write(URI, "1", **canary(3, percent, "bad"))
        status = world.settle()
        assert (status.ready.reason, world.canary) == ("WrongShape", (2, share))
        assert status.ready.message.startswith("canary: it does not fit; revision")
    world.write(URI, "1")
    assert world.plan().ready.holds and (world.canary, world.history) == (None, [1])
    assert not world.all_desired("resolve") and len(world.desired_of("x").revisions) == 1


def test_a_lost_canary_leaves_its_share_to_the_stable_revision():
    world = Nightly()
    world.release(1)
    world.write(URI, "1", **canary(2, 50, D[2]))
    world.settle()
    world.cannot_store = {D[2]}
    status = world.settle()
    assert (status.ready.reason, status.revision, world.canary) == ("StoreFull", D[1], None)


def test_a_canary_with_a_bare_uri_is_not_the_revision_that_a_digest_holds():
    world = Nightly()
    world.release(1, digest=D[1])
    world.retrain(2)
    world.write(URI, "1", digest=D[1], **canary(1, 0))
    assert (world.settle().revision, world.canary) == (D[1], (2, 0))


def test_a_holder_that_cannot_store_the_canary_is_replaced():
    world = Nightly("xyz")
    full = world.release(1).agents[1]
    world._fails = lambda agent, revision: (agent.name, revision.digest) == (full, D[2])
    world.write(URI, "1", **canary(2, 10, D[2]))
    world.settle()
    assert set(world.settle().agents) == set("xyz") - {full}


@pytest.mark.parametrize("name", [f"default/{letter}" for letter in "abcdef"])
def test_an_update_is_read_by_an_agent_that_will_keep_it(name):
    world = World("uv")
    world.write("one", name=name)
    world.settle()
    for agent in "wxyz":
        world.start(agent)
    world.settle()
    world.write("two", name=name)
    world.plan()
    record = world.records[name]
    assert record.rollout.resolver in record.placements["default"].holders


def test_another_secret_reaches_a_revision_that_is_still_being_placed():
    world = Nightly()
    world.cannot_store = {D[1]}
    for secret in ("old", "new"):
        world.release(1, secret=secret)
    assert [known.secret for known in world.desired_of("x").revisions] == ["default/new"]


def test_a_canary_with_the_stable_files_and_a_single_copy_are_pointed_out():
    world = Nightly()
    assert world.release(1, **canary(1, 10)).ready.reason == "CanaryIsStable"
    world.cannot_store = {"y"}
    ready = world.release(2).ready
    assert (ready.reason, ready.message) == ("Ready", "only one agent keeps it: on y, no room")


def test_a_lost_revision_is_restored_from_a_new_uri_only_if_that_has_its_digest():
    world = Nightly()
    for night in (1, 2):
        world.release(night)
    resolve = world._resolve
    lost = Failure("RevisionLost", "gone")
    world._resolve = lambda o: Resolution(o.id, failure=lost) if o.recall else resolve(o)
    world.write("s3://backup/a", digest=D[1], secret="backup")
    assert (world.settle().revision, world.settle().ready.reason) == (D[2], "RevisionLost")
    world.overwritten["s3://backup/a"] = D[1]
    assert (world.settle().revision, world.settle().ready.reason) == (D[1], "Ready")
    assert (world.records[NAME].history[0].uri, world.records[NAME].history[0].secret) == (
        "s3://backup/a",
        "backup",
    )


@pytest.mark.parametrize(
    ("serves", "uri", "digest", "once"),
    [
        (1, URI, None, True),
        (0, URI, None, False),
        (1, URI, D[2], False),
        (1, "file:///a", None, True),
    ],
)
def test_an_update_is_read_once_unless_a_digest_guards_it(serves, uri, digest, once):
    world = Nightly()
    if serves:
        world.release(1)
    world.write(uri, "2", digest=digest)
    world.plan()
    assert [request.once for request in world.all_desired("resolve")] == [once]


def test_a_canary_has_its_own_tokenizer():
    world = Nightly()
    world.release(1)
    world.write(URI, "1", **canary(2, 50, "own"))
    world.settle()
    assert world.entry.canary.tokenizer == "adapter"
    record = world.last.records[NAME]
    assert not record.serving.own_tokenizer and record.canary.serving.own_tokenizer


def test_a_change_of_pool_takes_the_same_files_and_the_history_along():
    world = Nightly()
    world.start("o", "other")
    for night in (1, 2):
        world.release(night)
    world.retrain(3)
    world.write(URI, "2", pool="other")
    for _ in range(6):
        world.plan()
        assert world.entry.pool == "default", "the history has yet to arrive"
        world.sync_agents()
        list(world.agents.values())[-1].copies.pop(D[1], None)
    assert (world.settle().revision, world.entry.pool) == (D[2], "other")
    assert list(world.desired_of("o").peers) == ["x", "y"] and not world.desired_of("x").revisions


def test_a_leaving_agent_is_released_only_when_its_history_is_elsewhere():
    world = Nightly("xyz")
    for night in (1, 2):
        status = world.release(night)
    leaver = status.agents[0]
    (newcomer,) = set("xyz") - set(status.agents)
    world.drain(leaver)
    copies = next(state for agent, state in world.agents.items() if agent.name == newcomer)
    for _ in range(3):
        world.plan()
        world.sync_agents()
        del copies.copies[D[1]]
    world.plan()
    assert not world.desired_of(leaver).released
    copies.copies[D[1]] = False  # It has no room, and says so.
    world.plan()
    assert world.desired_of(leaver).released


def test_credentials_go_only_to_an_agent_that_may_have_to_read_the_source():
    def holders_of_credentials():
        told = {name: world.desired_of(name).credentials for name in "xyz"}
        return {name: (c.secrets, [*c.uris.values()]) for name, c in told.items() if c.secrets}

    world = World("xyz")
    signed = "https://files.example/a.tgz?signature=hush"
    world.secrets = {"default/key": {"token": "hush"}, "other/key": {"token": "theirs"}}
    world.write(signed, secret="key")
    world.plan()
    given = {"default/key": {"token": "hush"}}, [signed]
    assert holders_of_credentials() == {world.records[NAME].rollout.resolver: given}
    status = world.settle()
    assert not holders_of_credentials()
    assert "hush" not in repr((world.last.desired, status, world.records[NAME].history))
    world.secrets["default/new"] = {"token": "second"}
    world.write(signed, secret="new")
    assert world.plan().ready.holds and not world.all_desired("resolve")
    world.kill(emptied := status.agents[0])
    world.start(emptied)
    world.plan()
    assert holders_of_credentials() == {emptied: ({"default/new": {"token": "second"}}, [signed])}
    assert world.desired_of(emptied).revisions[0].uri == public_uri(signed)


def test_an_adapter_is_in_demand_for_a_while_after_it_has_had_a_slot():
    def is_in_demand():
        world.plan()
        return world.desired_of("x").revisions[0].in_demand

    world = Nightly("xyz")
    world.release(1)
    assert not is_in_demand()
    resident = next(iter(world.agents.values())).resident
    resident.add(RevisionId(NAME, D[1]))
    assert is_in_demand()
    resident.clear()
    world.release(2)
    assert is_in_demand()
    world.now += DEMAND_SECONDS
    assert not is_in_demand()


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_edits_only_what_was_asked_for_is_served_and_it_settles(seed):
    rng = random.Random(seed)
    world = Nightly("xyz")
    served = set()
    world.start("o", "other")
    for _ in range(25):
        stable, canary_night = rng.sample(range(6), 2)
        spec = {"pool": rng.choice(["default"] * 3 + ["other"]), "pinned": rng.random() < 0.5}
        spec |= canary(0, rng.randrange(101), D[canary_night]) if rng.random() < 0.5 else {}
        old = rng.choice(world.history) if served and rng.random() < 0.3 else None
        world.write(D[stable], "0", digest=None if old is None else D[old], **spec)
        wanted = D[stable if old is None else old], D[canary_night] if "canary" in spec else None
        for _ in range(rng.randrange(1, 8)):
            status = world.plan()
            served |= {status.revision} - {None}
            assert status.revision or not served
            assert not status.ready.holds or (status.revision, status.canary_revision) == wanted
            for entry, digest in (
                (world.entry, status.revision),
                (world.entry.canary, status.canary_revision),
            ):
                for agent, desired in world.last.desired.items():
                    listed = [known.id.digest for known in desired.revisions]
                    assert not digest or agent.pool != entry.pool or listed.count(digest) == 1
            world.sync_agents(rng.sample("xyzo", rng.randrange(2, 5)))
    world.settle()
    assert world.settle().ready.holds and not world.all_desired("resolve") + world.all_desired(
        "warm"
    )
    assert set(map(D.__getitem__, world.history)) <= served | {wanted[0]}


def test_every_agent_of_a_pool_hears_of_files_that_have_killed_one():
    world = Nightly()
    world.start("o", "other")
    survivor = next(iter(world.agents.values()))
    survivor.info = replace(survivor.info, fatal_files=((D[1], 9.0),))
    world.plan()
    assert (world.desired_of("y").fatal_files, world.desired_of("o").fatal_files) == (
        ((D[1], 9.0),),
        (),
    )
