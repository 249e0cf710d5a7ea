"""What `spec.suspend` gives up, and what it keeps."""

from types import SimpleNamespace

from lorakeet_core.protocol.adapter import LOWEST_PRIORITY
from lorakeet_core.protocol.catalog import Access
from lorakeet_core.protocol.common import Stamp
from lorakeet_operator.kube.status import parse_adapter
from lorakeet_operator.kube.status_writer import StatusWriter, _Planned
from lorakeet_operator.metrics import ReconcilerMetrics
from lorakeet_operator.planner.catalog import make_catalog
from lorakeet_operator.reconciler import Reconciler
from support.cluster import source
from support.planning import NAME, World
from support.stored import Stored


def pinned(world):
    return [revision.name for revision in world.all_desired("pin")]


def test_its_pin_goes_to_the_next_in_line_and_comes_back():
    world = World("x")
    world.write("two", name="default/next", pinned=True)
    for suspend, holder, priority in [
        (True, "default/next", LOWEST_PRIORITY),
        (False, NAME, 9),
    ] * 2:
        world.write("one", pinned=True, priority=9, suspend=suspend)
        status = world.settle()
        assert pinned(world) == [holder]
        assert status.pin_state == ("none" if suspend else "pinned")
        known = {each.id.name: each.priority for each in world.all_desired("revisions")}
        assert known[NAME] == priority, "agents evict a suspended adapter first"


def test_it_keeps_its_revisions_through_a_change_of_leader_and_resumes_without_a_read():
    world = Stored()
    spec = {"pinned": True, "canary": {"source": source("three"), "percent": 50}}
    for uri in ("one", "two"):
        world.edit(uri, **spec)
        before = world.settle_and_store()
    world.events.clear()
    world.overwritten = {"two": "other files", "three": "other files"}
    for suspend in (True, False):
        world.edit("two", suspend=suspend, **spec)
        for _ in range(2):
            world.plan()
            assert not world.all_desired("resolve")
            after = world.settle_and_store()
            world.change_leader()
        assert (after.revision, after.history) == ("two", before.history)
        assert (after.canary, after.agents) == (before.canary, before.agents)
        reasons = [condition.reason for condition in after.conditions]
        assert reasons == (["Suspended"] * 3 if suspend else ["Ready", "Serving", "Pinned"])
    assert world.events == ["Suspended", "Resumed", "Pinned"]


def test_a_spec_that_cannot_be_read_does_not_resume_it_even_under_a_new_leader():
    world = Stored()
    world.edit("one", suspend=True)
    world.settle_and_store()
    world.edit("one", suspend="no")
    for _ in range(2):
        status = world.settle()
        assert status.is_suspended and status.ready.reason == "InvalidSpec"
        assert status.readiness == "not_ready"
        world.store_status()
        world.change_leader()


def test_it_can_be_mended_while_it_is_suspended():
    world = World()
    world.write("one")
    world.settle()
    world.write("bad", suspend=True)
    status = world.settle()
    assert status.ready.reason == "Suspended" and "it does not fit" in status.ready.message
    world.write("two", suspend=True)
    status = world.settle()
    assert (status.revision, status.is_suspended) == ("two", True)


def raised_series(world):
    """Return the labels of each of a pool's series that is above 0."""
    reconciler = Reconciler(world.settings, SimpleNamespace(), 1, None, None)
    reconciler.plan = world.last
    reconciler.published = make_catalog(world.entries, world.settings, (), (), Access())
    samples = (s for family in ReconcilerMetrics(reconciler).collect() for s in family.samples)
    return [sample.labels for sample in samples if sample.value and "pool" in sample.labels]


def test_it_is_not_counted_as_refused_and_asks_for_no_pin_and_no_agent():
    world = World()
    world.write("one", pinned=True, replicas=2, suspend=True)
    world.settle()
    assert raised_series(world) == [
        {"pool": "default", "state": "suspended", "reason": "Suspended"}
    ]


def test_mending_it_wakes_a_pool_at_zero():
    rollouts = {"pool": "default", "term": "rollouts"}
    world = World("x")
    world.write("one", suspend=True)
    world.settle()
    world.kill("x")
    world.settle()
    assert rollouts not in raised_series(world)
    world.write("two", suspend=True)
    world.settle()
    assert rollouts in raised_series(world)
    world.start("x")
    assert world.settle().revision == "two"
    assert rollouts not in raised_series(world)


async def test_the_status_says_that_it_serves_until_every_router_has_heard():
    world = Stored()
    world.edit("one")
    world.settle_and_store()
    world.edit("one", suspend=True)
    status = world.settle()
    adapters = SimpleNamespace(objects={NAME: parse_adapter(world.body)})
    publisher = SimpleNamespace(wait_reason="Redis is down")
    writer = StatusWriter(None, adapters, None, publisher, None)
    writer._planned[NAME] = _Planned(world.records[NAME], status, Stamp(1, 2))
    written = []

    async def put(_, fields):
        written.append((fields.holds("Serving"), fields.condition("Ready").reason))

    writer._put = put
    for publisher.confirmed in (Stamp(1, 1), Stamp(1, 2)):
        await writer._sync(NAME)
    assert written == [(True, "Publishing"), (False, "Suspended")]
