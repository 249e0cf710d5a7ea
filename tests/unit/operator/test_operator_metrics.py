"""What the leader says of the fleet, from real plans."""

from types import SimpleNamespace

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from lorakeet_core.protocol.catalog import Access, AgentAddress, Problem
from lorakeet_operator.metrics import ReconcilerMetrics
from lorakeet_operator.planner.catalog import make_catalog
from lorakeet_operator.reconciler import Reconciler
from support.planning import World


def scrape(reconciler):
    page = generate_latest(ReconcilerMetrics(reconciler)).decode()
    return {
        (sample.name.removeprefix("lorakeet_operator_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }


def test_a_leader_that_has_not_planned_says_nothing_of_the_fleet():
    reconciler = Reconciler(World().settings, SimpleNamespace(), 1, None, None)
    assert {key[0] for key in scrape(reconciler)} == {
        "leader",
        "failing",
        "reconcile_seconds_count",
        "reconcile_seconds_sum",
    }


def test_adapters_pins_and_agents_are_counted_and_nothing_that_a_tenant_wrote_is_shown():
    world = World()
    world.configure(tenants={"hush-capped": {"maxPins": 0}})
    world.write("one", name="hush/wide", pinned=True, replicas=3, priority=1)
    world.write("two", name="hush/weak", pinned=True)
    world.write("three", name="hush-capped/many", pinned=True, replicas=40)
    world.write("bad", name="hush/bad", pinned=True, replicas=50)
    world.write("four", name="hush/lost", pool="hush-pool")
    world.write("five", name="hush/early", pool="other")
    world.settle()
    reconciler = Reconciler(world.settings, SimpleNamespace(), 1, None, None)
    reconciler.agent_watch.live.update(world.agents)
    agents = (*world.agents, AgentAddress("z", "default"))
    problems = (Problem("hush", "hush"),)
    reconciler.plan = world.last
    reconciler.published = make_catalog(world.entries, world.settings, agents, problems, Access())
    reconciler.overrides.tiers["other"].overrides["kv.ram.size"] = "1Gi"

    samples = scrape(reconciler)
    assert "hush" not in str(samples)
    assert {key: value for key, value in samples.items() if value} == {
        ("leader",): 1,
        ("adapters", "default", "Ready", "ready"): 3,
        ("adapters", "default", "WrongShape", "refused"): 1,
        ("adapters", "", "UnknownPool", "refused"): 1,
        ("adapters", "other", "NoAgents", "pending"): 1,
        ("pins_wanted", "default"): 94,
        ("pins_held", "default"): 2,
        ("pins_unmet", "default", "TooFewAgents"): 1,
        ("pins_unmet", "default", "Outranked"): 1,
        ("pins_unmet", "default", "NamespaceCap"): 40,
        ("pins_unmet", "default", "NoRevision"): 50,
        ("agents_expected", "default"): 3,
        ("agents_up", "default"): 2,
        ("override_active", "kv.ram.size", "other"): 1,
        ("problems",): 1,
        ("lorakeet_pool_demand", "default"): 4,
        ("lorakeet_pool_demand", "other"): 1,
        ("demand", "other", "rollouts"): 1,
        ("demand", "default", "pins"): 4,
        ("demand", "default", "slots"): 4 / 3,
    }


def test_demand_goes_by_size_while_agents_are_up_and_after_and_leaves_out_what_none_could_pin():
    world = World("x", pin_bytes=100)
    for number, size in enumerate((50, 50, 50, 50, 101)):
        world.write(f"{size} bytes", name=f"default/{number}", pinned=True)
    world.settle()
    reconciler = Reconciler(world.settings, SimpleNamespace(), 1, None, None)
    reconciler.plan = world.last
    reconciler.published = make_catalog(world.entries, world.settings, (), (), Access())
    assert scrape(reconciler)["demand", "default", "pins"] == 1, "a first agent will tell the room"
    reconciler.agent_watch.live.update(world.agents)
    for _ in range(2):
        samples = scrape(reconciler)
        assert samples["demand", "default", "pins"] == 2
        assert samples["pins_unmet", "default", "TooLargeToPin"] == 1
        reconciler.agent_watch.live.clear()
