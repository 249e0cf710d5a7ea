"""Pins in a room of bytes: what the scheduler grants, and that agents then hold just that."""

import random
import re
from dataclasses import replace

import pytest

from lorakeet_core.protocol.footprint import Footprint
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory
from lorakeet_operator.planner.claims import Claim
from lorakeet_operator.planner.model import Placement, Site
from support.planning import NAME, World, place

MIB = 2**20


def room(size, extras=None, slots=2048):
    return Footprint(size, size, size if extras is None else extras, slots)


def claim(name, size, priority=0, on="", replicas=1, extras=0):
    previous = Placement(tuple(on), tuple(on))
    footprint = Footprint.of_adapter(size, extras)
    return Claim(name, priority, 0.0, replicas, True, previous, footprint=footprint)


CASES = {
    "a large pin displaces only as many as it must, the lowest first": (
        [claim("new", 5, 9), *(claim(name, 2, -n, "x") for n, name in enumerate("abcde"))],
        {"x": 11},
        {"new": "x", "a": "x", "b": "x", "c": "x", "d": "", "e": ""},
    ),
    "a smaller pin of lower rank takes what is left": (
        [claim("high", 6, 9), claim("mid", 6, 5), claim("low", 4)],
        {"x": 10},
        {"high": "x", "mid": "", "low": "x"},
    ),
    "it goes where the pins that it displaces are weakest": (
        [claim("new", 9, 9), claim("mid", 9, 5, "x"), claim("a", 5, 1, "y"), claim("b", 5, 1, "y")],
        {"x": 10, "y": 10},
        {"new": "y", "mid": "x", "a": "", "b": ""},
    ),
    "higher pins move together before one is refused for room that is in pieces": (
        [
            claim("a", 3, 9, "x"),
            claim("b", 3, 8, "y"),
            claim("large", 9, 5),
            claim("low", 5, 1, "y"),
        ],
        {"x": 10, "y": 10},
        {"a": "y", "b": "y", "large": "x", "low": ""},
    ),
    "a new agent takes its share of bytes, not of pins": (
        [claim("large", 4, 9, "x"), *(claim(name, 1, 0, "x") for name in "abcd")],
        {"x": 10, "y": 10},
        {"large": "x", "a": "y", "b": "y", "c": "y", "d": "y"},
    ),
    "a larger agent takes more": (
        [claim(name, 1, 0, "x") for name in "abcd"],
        {"x": 10, "y": 30},
        {"a": "x", "b": "y", "c": "y", "d": "y"},
    ),
}


@pytest.mark.parametrize(("claims", "sizes", "expected"), CASES.values(), ids=CASES)
def test_pins(claims, sizes, expected):
    placed = place(claims, {agent: room(size) for agent, size in sizes.items()}, {})
    assert {name: "".join(p.pins) for name, p in placed.items()} == expected


@pytest.mark.parametrize(
    ("loser", "slots", "reason", "words"),
    [
        (claim("a", 11 * MIB), 9, "TooLargeToPin", "takes 11 MiB.*10 MiB.*adapters.deviceSize"),
        (claim("a", 1, extras=3 * MIB), 9, "TooLargeToPin", "extras take 3 MiB.*2 MiB.*kv.device"),
        (claim("a", 5 * MIB), 9, "Outranked", "lost to winner.*5 MiB.*memory"),
        (claim("a", MIB), 1, "Outranked", "lost to winner.*all the pin slots"),
        (claim("a", MIB, replicas=2), 9, "TooFewAgents", "1 of 2 replicas"),
    ],
)
def test_an_unmet_pin_names_what_it_lacks(loser, slots, reason, words):
    rooms = {"x": room(10 * MIB, 2 * MIB, slots)}
    shortfall = place([claim("winner", 6 * MIB, 1), loser], rooms, {})["a"].shortfall
    assert shortfall.code == reason
    assert re.search(words, shortfall.message)


def random_claim(rng, name, agents):
    on = rng.sample(agents, rng.randint(0, min(2, len(agents))))
    size = rng.choice([1, 1, 2, 4, 8, 16, rng.randint(1, 70)])
    extras = rng.choice([0, 0, 0, rng.randint(1, 20)])
    return claim(name, size, rng.randint(-3, 3), on, rng.choice([1, 1, 1, 2, 3]), extras)


def agents_with_room_for_a_loser(claims, rooms, placed):
    """Check that no room is exceeded. Return where a loser would fit beside the higher ranks."""
    left = dict(rooms)
    found = []
    for c in claims:
        pins = placed[c.name].pins
        assert len(set(pins)) == len(pins) <= c.replicas
        assert (placed[c.name].shortfall is None) == (len(pins) == c.replicas)
        for agent in pins:
            assert c.footprint.fits_in(left[agent])
            left[agent] = left[agent].minus(c.footprint)
        if len(pins) < c.replicas:
            found += [a for a in rooms if a not in pins and c.footprint.fits_in(left[a])]
    return found


@pytest.mark.parametrize("seed", range(10))
def test_pins_stay_within_each_room_go_by_rank_and_come_to_rest(seed):
    rng = random.Random(seed)
    for _ in range(40):
        agents = list("vwxyz"[: rng.randint(1, 5)])
        kinds = [room(rng.randint(10, 80), rng.randint(0, 30), rng.choice([3, 2048])) for _ in "ab"]
        rooms = {agent: rng.choice(kinds) for agent in agents}
        sites = {agent: Site(agent, rng.choice("ab")) for agent in agents}
        claims = [random_claim(rng, str(n), agents) for n in range(rng.randint(1, 40))]
        claims.sort(key=lambda c: c.rank)
        history = []
        while len(history) < 2 or history[-1] != history[-2]:
            assert len(history) < 10
            history.append(placed := place(claims, rooms, sites))
            passed_over = agents_with_room_for_a_loser(claims, rooms, placed)
            claims = [replace(c, previous=placed[c.name]) for c in claims]
        assert not passed_over
        # From one pass to the next, a pin is lost only for one of higher rank.
        counts = [[len(placed[c.name].pins) for c in claims] for placed in history]
        assert counts == sorted(counts)


def pinned(world):
    return {name for name, status in world.last.statuses.items() if status.pinned.holds}


def full_world():
    """One agent has room for NAME and `low`, and `huge` is outranked."""
    world = World("x", pin_bytes=100)
    world.write("40 bytes", pinned=True, priority=9)
    world.write("70 bytes", name="default/huge", pinned=True, priority=5)
    world.write("50 bytes", name="default/low", pinned=True)
    world.settle()
    assert pinned(world) == {NAME, "default/low"}
    return world


def passes(world, count=6):
    """Yield after each pass, once it is shown that every agent pins all that it was told to."""
    for _ in range(count):
        world.plan()
        world.sync_agents()
        for agent, desired in world.last.desired.items():
            assert all(world.agents[agent].holding(pin).pinned for pin in desired.pin)
        yield world.last.statuses


def test_a_new_adapter_that_proves_too_large_never_costs_another_its_pin():
    world = full_world()
    world.write("101 bytes", name="default/new", pinned=True, priority=100)
    for _ in passes(world):
        assert pinned(world) == {NAME, "default/low"}
    status = world.last.statuses["default/new"]
    assert (status.ready.holds, status.pinned.reason) == (True, "TooLargeToPin")
    assert status.device_bytes == 101


def test_a_new_pin_is_not_ready_before_it_is_pinned():
    world = World(pin_bytes=100)
    world.write("40 bytes", pinned=True)
    states = {(each[NAME].ready.holds, each[NAME].pinned.holds) for each in passes(world)}
    assert states == {(False, False), (True, True)}


@pytest.mark.parametrize(
    ("size", "winners"),
    [(60, {NAME}), (30, {NAME, "default/huge"}), (190, {"default/huge"})],
    ids=["larger", "smaller", "too large"],
)
def test_a_pin_takes_the_size_of_a_new_revision(size, winners):
    world = full_world()
    world.write(f"{size} bytes", pinned=True, priority=9)
    list(passes(world))
    assert world.plan().revision == f"{size} bytes"
    assert pinned(world) == winners


def test_a_canary_takes_none_of_the_pins_room():
    world = full_world()
    world.write("40 bytes", pinned=True, priority=9, canary={"source": {"uri": "90 bytes"}})
    for _ in passes(world):
        assert pinned(world) == {NAME, "default/low"}
    assert world.plan().canary_revision == "90 bytes"


def test_an_agent_that_restarts_is_given_the_same_pins_before_it_has_checked_any_file():
    world = full_world()
    before = world.desired_of("x").pin
    world.kill("x")
    world.plan()
    world.start("x")
    world.plan()
    assert world.desired_of("x").pin == before


def test_records_with_no_sizes_keep_their_pins_until_agents_report():
    world = full_world()
    before = world.desired_of("x").pin
    for name, record in world.records.items():
        world.records[name] = replace(record, serving=replace(record.serving, footprint=None))
    world.start("x")
    for _ in passes(world):
        assert world.desired_of("x").pin == before


def test_a_pin_does_not_go_back_and_forth_to_an_agent_where_it_is_larger():
    world = World("xy", pin_bytes=100)
    world.write("60 bytes", pinned=True)
    world.write("50 bytes", name="default/b", pinned=True, priority=1, replicas=2)
    world.settle()
    world.overheads["z"] = 45
    world.start("z")
    for _ in range(3):
        world.settle()
    assert len({(*(world.desired_of(a).pin for a in "xyz"),) for _ in passes(world)}) == 1


def test_fixed_slots_hold_their_pins_while_agents_with_larger_slots_take_over():
    world = World("xy", pin_bytes=100)
    for (agent, state), slot_bytes in zip(world.agents.items(), (10, 40), strict=True):
        memory = AdapterMemory.of_slots(4, slot_bytes)
        pin_room = memory.pin_room(None, counts_slots=True)
        state.info = replace(state.info, adapter_room=memory.room, pin_room=pin_room, max_pinned=2)
        world.overheads[agent.name] = slot_bytes
    for number in range(4):
        world.write("0 bytes", name=f"default/{number}", pinned=True)
    list(passes(world))
    assert len(pinned(world)) == 4


def test_pins_that_move_to_a_new_agent_hold_throughout():
    world = World("x", pin_bytes=100)
    for size in range(1, 14):
        world.write(f"{size} bytes", name=f"default/{size}", pinned=True)
    world.settle()
    world.start("y")
    for _ in passes(world):
        assert len(pinned(world)) == 13
    taken = sum(int(pin.digest.split()[0]) for pin in world.desired_of("y").pin)
    assert 40 <= taken <= 45
