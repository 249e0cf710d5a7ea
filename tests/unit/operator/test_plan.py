"""The planner against simulated agents that act only when told to."""

from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.state_stream import RevisionState
from lorakeet_core.storage.state_files import load_state
from lorakeet_operator.planner.model import DesiredAdapter
from lorakeet_operator.reconciler import OperatorState
from support.planning import NAME, World


def test_a_new_revision_loads_unpinned_and_takes_the_pin_at_the_switch():
    world = World()
    world.write("v1", pinned=True)
    assert world.settle().pinned.holds
    v1 = RevisionId(NAME, "v1")
    v2 = RevisionId(NAME, "v2")
    world.write("v2", pinned=True)
    status = world.plan()
    assert (status.revision, status.ready.reason, status.serving.holds) == ("v1", "Resolving", True)
    assert len(world.all_desired("resolve")) == 1
    world.sync_agents()
    assert world.plan().revision == "v1"
    assert (world.all_desired("pin"), world.all_desired("warm")) == ([v1], [v2])
    world.sync_agents("x")
    assert world.plan().revision == "v1", "y has yet to get the files"
    world.sync_agents("y")
    status = world.plan()
    assert (status.revision, status.ready.reason, status.pinned_replicas) == ("v2", "Pinning", 0)
    assert (world.all_desired("pin"), world.all_desired("warm")) == ([v2], [])
    assert world.settle().ready.holds
    assert {known.id for known in world.all_desired("revisions")} == {v2}


class OnVllm(World):
    """Its engine refuses "unloadable", but only once it is told to load it."""

    def __init__(self, agents="xy"):
        super().__init__(agents)
        self.configure(pools={"default": {"model": "one", "engine": "vllm"}})

    def _holding(self, agent, revision, desired):
        held = super()._holding(agent, revision, desired)
        if revision.digest == "unloadable" and held.warmed:
            return RevisionState(revision, failure=Failure("EngineRefused", "vLLM says no"))
        return held


@pytest.mark.parametrize("full", ["", "x", "y"])
def test_on_vllm_an_unpinned_update_is_loaded_once_before_it_takes_over(full):
    world = OnVllm()
    world.cannot_store = set(full)
    world.write("v1")
    assert world.settle().ready.holds
    world.write("unloadable")
    status = world.settle()
    assert (status.revision, status.serving.holds) == ("v1", True)
    assert (status.ready.reason, status.settled) == ("EngineRefused", True)
    assert world.all_desired("warm") == [RevisionId(NAME, "unloadable")]
    world.write("v2")
    status = world.settle()
    assert (status.revision, status.ready.holds, world.all_desired("warm")) == ("v2", True, [])


@pytest.mark.parametrize("agents", ["x", "xy", "wxyz"])
def test_on_vllm_a_refused_first_revision_is_never_ready_and_stays_on_one_agent(agents):
    world = OnVllm(agents)
    world.write("unloadable")
    reasons = []
    tried_on = set()
    for _ in range(8):
        status = world.plan()
        assert (status.revision, status.ready.holds, status.serving.holds) == (None, False, False)
        reasons.append(status.ready.reason)
        tried_on |= {agent for agent in agents if world.desired_of(agent).trials}
        world.sync_agents()
    assert reasons == ["Resolving", "Placing", *["EngineRefused"] * 6]
    assert len(tried_on) == 1


def test_on_vllm_first_revisions_are_tried_once_each_all_over_the_pool():
    world = OnVllm("wxyz")
    for number in range(200):
        world.write(f"v{number}", name=f"default/n{number}")
    world.write("pin", pinned=True)
    world.plan()
    world.sync_agents()
    world.plan()
    trials = world.all_desired("trials")
    assert len(trials) == len(set(trials)) == 200
    assert set(world.all_desired("warm")) == {*trials, RevisionId(NAME, "pin")}
    assert all(len(world.desired_of(agent).trials) > 30 for agent in "wxyz")
    world.settle()
    assert all(status.ready.holds for status in world.last.statuses.values())
    assert not world.all_desired("warm")


def test_on_vllm_a_revision_that_serves_untried_stays_ready():
    before = World()
    before.write("v1")
    before.settle()
    world = OnVllm()
    world.adapters = before.adapters
    world.records = before.records
    world.agents = before.agents
    assert world.plan().ready.holds and not world.all_desired("warm")


@pytest.mark.parametrize("pinned", [False, True])
def test_on_vllm_a_refused_canary_takes_no_traffic(pinned):
    world = OnVllm()
    world.write("v1", pinned=pinned)
    world.settle()
    for uri, reason in [("v2", "Ready"), ("unloadable", "EngineRefused")]:
        world.write("v1", pinned=pinned, canary={"source": {"uri": uri}, "percent": 10})
        status = world.settle()
        assert (status.canary_revision, status.ready.reason) == ("v2", reason)


def test_only_a_change_of_source_reads_it_again():
    world = World()
    world.write("v1")
    world.settle()
    world.write("v1", priority=5, pinned=True, replicas=2, tokenizer="base")
    world.plan()
    assert not world.all_desired("resolve")
    world.write("v1", version="nightly-2")
    world.plan()
    assert [request.uri for request in world.all_desired("resolve")] == ["v1"]
    assert world.settle().ready.holds


def test_a_recreated_adapter_does_not_take_its_namesakes_answer():
    world = World()
    requests = []
    for _ in range(2):
        world.write("v1")
        world.plan()
        requests += world.all_desired("resolve")
        world.adapters.clear()
        world.plan()
    assert requests[0].id != requests[1].id


def test_a_bad_edit_leaves_the_last_good_revision_and_its_pin():
    world = World()
    world.write("v1", pinned=True)
    world.settle()
    for edit, reason in [
        (lambda: world.write("bad", pinned=True), "WrongShape"),
        (lambda: world.write("loops", pinned=True), "InvalidTemplate"),
        (lambda: world.write("v2", pinned=True, pool="nowhere"), "UnknownPool"),
        (lambda: world.adapters.update({NAME: DesiredAdapter(None, "line 3")}), "InvalidSpec"),
    ]:
        edit()
        status = world.settle()
        assert (status.ready.holds, status.ready.reason, status.settled) == (False, reason, True)
        assert (status.revision, status.serving.holds, status.pinned.holds) == ("v1", True, True)
    world.write("v1", pinned=True)
    assert world.plan().ready.holds and not world.all_desired("resolve")


def test_a_load_that_fails_everywhere_is_never_ready_and_mends_itself():
    world = World()
    world.cannot_store = {"x", "y"}
    world.write("v1")
    status = world.settle()
    assert (status.revision, status.ready.message, status.settled) == (None, "no room", True)
    world.cannot_store = {"x"}
    status = world.settle()
    assert status.ready.holds and status.agents == ("y",)


def test_a_pin_that_an_agent_cannot_load_says_why():
    world = World()
    world.cannot_store = {"y"}
    world.write("v1", pinned=True, replicas=2)
    pinned = world.settle().pinned
    assert pinned.reason == "PinFailed" and pinned.message.endswith("on y, no room")


def test_a_full_agent_is_passed_over():
    world = World("wxyz")
    world.cannot_store = {"w"}
    for name in "abc":
        world.write("v1", name=f"default/{name}", pinned=True)
    world.write("v1", name="default/wide", replicas=3)
    world.settle()
    world.drain("x")
    world.start("v")
    world.settle()
    world.settle()
    assert world.desired_of("x").released
    for name, status in world.last.statuses.items():
        assert status.ready.holds and len(status.agents) >= 2 and "w" not in status.agents
        assert status.pinned.holds or name == "default/wide"


def test_a_pin_that_fails_to_move_stays_and_leaves_the_room_to_another():
    world = World("")
    world.start("x", max_pinned=2)
    world.write("v1", pinned=True, priority=9)
    world.write("heavy", name="default/b", pinned=True, priority=8)
    world.settle()
    world.start("y", max_pinned=2)
    world._fails = lambda agent, revision: (agent.name, revision.digest) == ("y", "heavy")
    world.write("v1", name="default/c", pinned=True)
    world.settle()
    world.settle()
    assert all(status.pinned.holds for status in world.last.statuses.values())


def test_what_no_agent_can_load_takes_no_pin_and_does_not_cost_its_last_revision_one():
    world = World("x")
    world.cannot_store = {"heavy"}
    world.write("v1", pinned=True)
    world.write("heavy", name="default/b", pinned=True, priority=100)
    assert world.settle().pinned.holds
    world.write("heavy", pinned=True)
    status = world.settle()
    assert (status.ready.reason, status.revision, status.pinned.holds) == ("StoreFull", "v1", True)


def test_a_refused_adapter_takes_no_pin_from_a_good_one():
    world = World("x")
    world.write("v1", pinned=True)
    world.write("bad", name="default/b", pinned=True, priority=100)
    assert world.settle().pinned.holds


def test_status_shows_the_gap_while_a_pin_is_placed_again():
    world = World()
    world.write("v1", pinned=True)
    world.settle()
    world.kill("x")
    status = world.plan()
    assert (status.ready.holds, status.pinned.reason) == (True, "Pinning")
    assert world.settle().pinned_replicas == 1


def test_a_change_of_pool_switches_once_it_is_ready_there():
    world = World()
    world.write("v1")
    world.settle()
    world.write("v1", pool="other")
    assert world.settle().agents == ("x", "y")
    world.start("z", "other")
    assert world.settle().agents == ("z",)


def test_a_leaving_agent_keeps_its_pin_and_files_until_others_have_them():
    world = World("xyz")
    world.write("v1", pinned=True)
    before = world.settle()
    (leaver,) = before.pinned_agents
    (stocked,) = set(before.agents) - {leaver}
    (empty,) = set("xyz") - set(before.agents)
    world.drain(leaver)
    for synced in (leaver, stocked):
        assert world.plan().pinned.holds
        assert (
            world.desired_of(leaver).pin
            == world.desired_of(stocked).pin
            == (RevisionId(NAME, "v1"),)
        )
        assert not world.desired_of(leaver).released
        world.sync_agents(synced)
    assert world.plan().pinned_replicas == 1
    assert not world.desired_of(leaver).pin and not world.desired_of(leaver).released, (
        "a copy is missing"
    )
    world.sync_agents(empty + leaver)
    after = world.plan()
    assert world.desired_of(leaver).released and not world.desired_of(stocked).released
    assert (after.pinned_agents, set(after.agents)) == ((stocked,), {stocked, empty})


def test_a_pin_that_makes_way_for_a_lower_one_is_never_without_a_slot():
    world = World("")
    world.start("x", max_pinned=2)
    world.write("v1", pinned=True, priority=9)
    world.write("v1", name="default/b", pinned=True, priority=8)
    world.write("v1", name="default/wide", pinned=True, replicas=2)
    world.settle()
    world.start("y", max_pinned=2)
    for synced in ("x", "x", "y", "x"):
        world.plan()
        assert world.last.statuses["default/b"].pinned.holds
        world.sync_agents(synced)
    world.plan()
    assert [status.pinned_agents for status in world.last.statuses.values()] == [
        ("x",),
        ("y",),
        ("x", "y"),
    ]


def test_the_last_agent_is_released_at_once_and_serves_until_it_goes():
    world = World("x")
    world.write("v1", pinned=True)
    world.settle()
    world.drain("x")
    assert world.settle().ready.holds and world.desired_of("x").released
    world.kill("x")
    assert world.plan().ready.reason == "NoAgents"


def test_a_switch_waits_until_a_next_operator_would_know_of_it():
    world = World()
    world.saved_candidates = {}
    for old, new in ((None, "v1"), ("v1", "v2")):
        world.write(new)
        assert world.settle().revision == old
        world.saved_candidates = {NAME: (new,)}
        assert world.settle().revision == new


def test_an_object_made_anew_between_two_passes_starts_with_no_revision():
    world = World()
    world.write("v1")
    world.adapters[NAME] = replace(world.adapters[NAME], uid="first", generation=7)
    assert world.settle().observed_generation == 7
    world.adapters[NAME] = replace(world.adapters[NAME], uid="second", generation=1)
    status = world.plan()
    assert (status.revision, status.observed_generation) == (None, 1)
    assert len(world.all_desired("resolve")) == 1


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ({"tenants": {"default": {"pools": ["other"]}}}, "PoolNotAllowed"),
        ({"tenants": {"*": {"pools": []}, "default": {"maxPins": 5}}}, "PoolNotAllowed"),
        ({"sources": {"allowedPrefixes": ["file:///elsewhere/{namespace}"]}}, "SourceNotAllowed"),
    ],
)
def test_a_denied_adapter_is_neither_read_nor_served_and_loses_no_revision(rules, reason):
    world = World()
    uri = "file:///adapters/default/a"
    world.configure(**rules)
    world.write(uri, pinned=True)
    assert world.plan().ready.reason == reason and not world.all_desired("resolve")
    world.configure()
    assert world.settle().pinned.holds
    world.configure(**rules)
    status = world.settle()
    assert (status.revision, status.ready.reason, status.serving.reason) == (None, reason, reason)
    assert not world.all_desired("pin")
    world.configure()
    assert world.plan().revision == uri and not world.all_desired("resolve")


def test_a_priority_above_the_cap_counts_as_the_cap_and_says_so():
    world = World("x")
    world.configure(tenants={"*": {"maxPriority": 10}, "ops": {"maxPriority": 20}})
    world.write("v1", pinned=True, priority=1000)
    world.write("v1", name="ops/b", pinned=True, priority=20)
    status = world.settle()
    assert (status.ready.holds, status.priority, status.pinned.reason) == (True, 10, "Outranked")
    assert "1000 counts as 10" in status.ready.message
    assert [known.priority for known in world.all_desired("revisions")] == [10, 20]


def test_the_first_format_of_the_state_file_opens(tmp_path):
    path = tmp_path / "operator.json"
    path.write_text("""{"version": 1, "state": {"term": 7, "records": {"default/a": {
        "created": 1.0, "generation": 1, "ready_generation": 1, "file": "/a.yaml", "rollout": null,
        "spec": {"pool": "default", "source": {"uri": "v1", "version": ""}, "pinned": false,
                 "priority": 0, "replicas": 1, "tokenizer": "adapter"},
        "serving": {"digest": "kept", "own_tokenizer": null,
                    "origin": {"pool": "default", "uri": "v1", "version": ""}},
        "placements": {"default": {"holders": ["x", "y"], "pins": [], "shortfall": null}}}}}}""")
    world = World()
    world.records = load_state(path, OperatorState).records
    world.write("v1")
    assert world.settle().revision == "kept"


class PlannerMachine(RuleBasedStateMachine):
    names = st.sampled_from(["default/a", "default/b", "team/a"])
    agents = st.sampled_from("xyz")

    def __init__(self):
        super().__init__()
        self.world = World()
        self.world.plan()

    @rule(
        name=names, uri=st.sampled_from(["v1", "v2", "bad"]), pin=st.booleans(), n=st.integers(1, 2)
    )
    def write(self, name, uri, pin, n):
        self.world.write(uri, name=name, pinned=pin, replicas=n)

    @rule(name=names)
    def delete(self, name):
        self.world.adapters.pop(name, None)

    @rule(agent=agents, comes_back=st.booleans())
    def lose(self, agent, comes_back):
        self.world.kill(agent)
        if comes_back:
            self.world.start(agent)

    @rule(agent=agents)
    def drain(self, agent):
        self.world.drain(agent)

    @rule(agent=st.sampled_from("yz"), is_full=st.booleans())
    def fill(self, agent, is_full):
        self.world.cannot_store = {agent} if is_full else set()

    @rule(rounds=st.lists(st.sets(agents), min_size=1, max_size=4))
    def run(self, rounds):
        for synced in rounds:
            self.plan()
            self.world.sync_agents(synced)

    def plan(self):
        world = self.world
        before = self.world.last.statuses
        world.plan()
        for name, status in world.last.statuses.items():
            old = before[name].revision if name in before else None
            assert status.revision or not old, "a revision is only ever replaced"
            if status.revision:
                revision = RevisionId(name, status.revision)
                held = [state.holding(revision) for state in world.agents.values()]
                assert status.revision == old or any(h.level != "absent" for h in held)
                assert status.pinned_replicas <= sum(h.pinned for h in held)
                for desired in world.last.desired.values():
                    assert revision in [known.id for known in desired.revisions]
            assert not status.ready.holds or status.revision == world.adapters[name].spec.source.uri
        assert all(len(desired.pin) <= 1 for desired in world.last.desired.values())

    def teardown(self):
        world = self.world
        world.cannot_store = set()
        world.start("x")
        world.settle()
        world.settle()
        settled = world.last
        for agent, state in world.agents.items():
            assert settled.desired[agent].released == state.gauges.leaving
            assert not (state.gauges.leaving and state.holdings)
        for name, status in settled.statuses.items():
            assert status.settled
            assert status.ready.holds == (world.adapters[name].spec.source.uri != "bad")
        world.settle()
        assert world.last == settled


TestPlanner = PlannerMachine.TestCase
TestPlanner.settings = settings(max_examples=150, stateful_step_count=25)
