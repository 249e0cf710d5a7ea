"""Planning only what has changed equals planning everything, which `World.plan` checks."""

import random
from dataclasses import replace
from unittest import mock

import pytest

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.state_stream import Resolution
from lorakeet_operator.planner.model import DesiredAdapter, Site, Snapshot
from lorakeet_operator.planner.plan import DEMAND_SECONDS, Planner
from lorakeet_operator.planner.steps import Steps
from lorakeet_operator.planner.tombstones import TOMBSTONE_SECONDS
from support.cluster import source
from support.planning import World

NAMES = [f"{namespace}/{name}" for namespace in "st" for name in "abc"]
AGENTS = "vwxyz"
# Adapters share these files, so what an agent says for one matters to others.
URIS = ["10 bytes", "30 bytes", "60 bytes", "20 bytes?hush"]
DIGESTS = [f"sha256:{n:064}" for n in range(2)]


class Restless(World):
    """Each method named `change_…` makes one kind of change at random."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        super().__init__("xyz", pin_bytes=100 if seed % 2 else None)
        self.has_files = seed % 4 < 2
        self.saved_candidates = None if self.has_files else {}
        self.uris = URIS if self.pin_bytes else [*URIS, "bad", "own", "no archive", *DIGESTS]
        self.earlier = {}
        self.reported = {}
        self.written = None

    def plan(self):
        if self.has_files:
            self.more["tombstones"] = self.last.tombstones
        # It says what has not changed only now and then, since a planner must do without.
        quiet = {agent for agent, state in self.agents.items() if state == self.reported.get(agent)}
        written = dict(self.adapters), dict(self.saved_candidates or {})
        self.more["quiet"] = self.pick(quiet, ())
        self.more["is_unedited"] = self.pick(written == self.written, False)
        self.reported = {
            agent: replace(
                state,
                holdings=state.holdings.copy(),
                resident=state.resident.copy(),
                resolutions=state.resolutions.copy(),
                copies=state.copies.copy(),
            )
            for agent, state in self.agents.items()
        }
        self.written = written
        return super().plan()

    def pick(self, *options):
        return self.rng.choice(options)

    def any_agent(self):
        return self.pick(*self.agents.values())

    def any_holding(self):
        state = self.any_agent()
        return state, self.pick(*state.holdings.values() or [None])

    def change_adapter(self):
        canary = {"source": source(self.pick(*self.uris), "", None, None), "percent": 10}
        self.write(
            self.pick(*self.uris),
            self.pick("", "", "2"),
            self.pick(*NAMES),
            digest=None if self.pin_bytes else self.pick(None, None, None, *DIGESTS),
            secret=self.pick(None, "key"),
            pool=self.pick(*["default"] * 6, "other", "none"),
            canary=self.pick(None, None, None, canary),
            **self.any_placement(),
        )

    def any_placement(self):
        return {
            "pinned": self.pick(True, False),
            "replicas": self.pick(1, 1, 2, 3),
            "priority": self.pick(0, 1, 2),
            "aliases": self.pick([], [], ["bot"], ["a"]),
        }

    def change_placement(self):
        name = self.pick(*NAMES)
        if (adapter := self.adapters.get(name)) and adapter.spec:
            spec = adapter.spec.model_copy(update=self.any_placement())
            self.adapters[name] = replace(adapter, spec=spec)

    def change_presence(self):
        name = self.pick(*NAMES)
        if name in self.adapters:
            self.earlier[name] = self.adapters.pop(name)
        else:
            self.adapters[name] = self.earlier.get(name, DesiredAdapter(None, "it is broken"))

    def change_agents(self):
        name = self.pick(*AGENTS)
        action = self.pick("start", "start", "drain", "kill")
        if action == "drain":
            self.drain(name)
        elif len(self.agents) > 1:
            self.kill(name)
        if action == "start":
            self.start(name, "other" if name == "v" else "default", self.pick(1, 2))

    def change_site(self):
        self.sites[self.pick(*AGENTS)] = Site(self.pick("one", "two"), self.pick("east", "west"))

    def change_slot(self):
        state, held = self.any_holding()
        if held:
            state.resident ^= {held.id}
            level = "slot" if held.id in state.resident else "ram"
            state.holdings[held.id] = replace(held, level=level)

    def change_holding(self):
        state, held = self.any_holding()
        if held:
            failure = Failure(self.pick("LoadFailed", "EngineRefused"), "it failed")
            state.holdings[held.id] = self.pick(
                replace(held, level="absent", pinned=False, failure=failure),
                replace(held, vocab_size=1, footprint=Footprint.of_adapter(self.pick(5, 70))),
                replace(held, vocab_size=1, invocation=(1,)),
            )
            if self.pick(True, False, False):
                del state.holdings[held.id]

    def change_copy(self):
        copies = self.any_agent().copies
        if copies.pop(digest := self.pick(*self.uris), None) is None:
            copies[digest] = self.pick(True, False)

    def change_resolution(self):
        state = self.any_agent()
        if order := self.pick(*state.resolutions or [None]):
            failure = Failure(self.pick("RevisionLost", "SourceNotFound"), "it is gone")
            state.resolutions[order] = Resolution(order, failure=failure)

    def change_gauges(self):
        state = self.any_agent()
        in_use = self.pick((), (RevisionId("s/a", "old"),))
        state.gauges = replace(state.gauges, retired_in_use=in_use)

    def change_disks(self):
        self.cannot_store = self.pick(set(), set(), {self.pick(*AGENTS, *URIS)})

    def change_demand(self):
        self.last = replace(self.last, demand=self.last.demand | {self.pick(*NAMES): self.now})

    def change_time(self):
        self.now += self.pick(DEMAND_SECONDS / 2, DEMAND_SECONDS, TOMBSTONE_SECONDS)

    def change_settings(self):
        engine = self.pick("torch", "vllm")
        self.configure(
            pools={"default": {"model": "one", "engine": engine}, "other": {"model": "two"}},
            tenants=self.pick({}, {"s": {"maxPins": 1}}, {"t": {"pools": ["other"]}}),
            sources={"historyLimit": self.pick(1, 3)},
        )

    def change_secret(self):
        if not self.secrets.pop(key := self.pick("s/key", "t/key"), None):
            self.secrets[key] = {"token": f"hush-{self.now}"}

    def change_operator(self):
        self.more |= self.pick(
            {"routers_behind": self.pick(True, False)},
            {"overrides": self.pick(None, {"default": {"kv.ram.slots": self.pick(1, 2)}})},
            {"save_failure": self.pick(None, None, None, Failure("NotSaved", "the disk is full"))},
        )

    def change_record(self):
        """Lose a record, or go back to those of the pass before, as after a failed save."""
        name = self.pick(*NAMES)
        before = self.records
        self.plan()
        self.records = self.pick(before, {n: r for n, r in self.records.items() if n != name})

    def store_statuses(self, names):
        for name, record in self.records.items():
            if name in names and not self.has_files:
                self.saved_candidates[name] = tuple(each.digest for each in record.revisions)


CHANGES = [name for name in vars(Restless) if name.startswith("change_")]


@pytest.mark.parametrize("seed", range(20))
def test_whatever_changes_the_plan_is_that_of_a_planner_with_no_memory(seed):
    world = Restless(seed)
    for name in NAMES[1:]:
        world.write(world.pick(*URIS), name=name, **world.any_placement())
    for _ in range(2):
        world.settle()
        world.store_statuses(NAMES)
    assert all(status.ready.holds for status in world.last.statuses.values())
    for _ in range(70):
        for _ in range(world.pick(1, 1, 2)):
            getattr(world, world.pick(*CHANGES, "change_adapter"))()
        # An adapter is planned again until its record rests, which would hide a missed change.
        for _ in range(world.pick(1, 2, 4)):
            world.plan()
        if world.pick(True, True, False):
            world.sync_agents(world.rng.sample(AGENTS, 4))
            world.store_statuses(world.rng.sample(NAMES, 4))
            world.plan()
            world.plan()


def test_a_slot_change_or_an_edit_plans_one_adapter_and_a_pass_with_no_news_none():
    world = World("xyz")
    for number in range(30):
        world.write("the same files", name=f"default/{number}")
    world.settle()
    planner = Planner()

    def planned():
        last = world.last
        snapshot = Snapshot(
            world.adapters, last.records, world.settings, world.agents, demand=last.demand
        )
        with mock.patch.object(Steps, "orders", autospec=True, side_effect=Steps.orders) as orders:
            world.last = planner.plan(snapshot, world.now)
        return {call.args[2] for call in orders.call_args_list}

    assert len(planned()) == 30
    before = world.last
    assert not planned()
    assert world.last.records is before.records and world.last.statuses is before.statuses
    state = next(iter(world.agents.values()))
    revision, held = next(iter(state.holdings.items()))
    state.holdings[revision] = replace(held, level="slot")
    state.resident.add(revision)
    assert planned() == {revision.name}
    world.write("other files", name="default/7")
    assert planned() == {"default/7"}
