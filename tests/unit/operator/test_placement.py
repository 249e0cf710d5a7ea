from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_operator.planner.claims import Claim
from lorakeet_operator.planner.model import Placement, Site
from support import planning


def place(claims, limits, sites=None):
    rooms = {agent: Footprint.room_for(limit) for agent, limit in limits.items()}
    return planning.place(claims, rooms, sites or {})


def claim(name, priority=0, on="", replicas=1, created=0.0, pinned=True):
    return Claim(name, priority, created, replicas, pinned, Placement(tuple(on), tuple(on)))


CASES = {
    "pins spread over agents": (
        [claim("a"), claim("b"), claim("c", replicas=2)],
        {"x": 4, "y": 4},
        {"a": "x", "b": "y", "c": "xy"},
    ),
    "a higher priority takes the lowest one's pin, and only that": (
        [claim("new", 30), claim("mid", 20, "x"), claim("low", 10, "y")],
        {"x": 1, "y": 1},
        {"new": "y", "mid": "x", "low": ""},
    ),
    "free room is used before anyone is displaced": (
        [claim("new", 30), claim("low", 10, "x")],
        {"x": 1, "y": 1},
        {"new": "y", "low": "x"},
    ),
    "the older wins a tie": (
        [claim("a", on="x", created=2), claim("b", created=1)],
        {"x": 1},
        {"a": "", "b": "x"},
    ),
    "a lost agent's pins are placed again by priority": (
        [claim("high", 9, "x"), claim("low", 1, "y")],
        {"y": 1},
        {"high": "y", "low": ""},
    ),
    "a new agent takes its share, from the lowest priority up": (
        [claim("a", 1, "x"), claim("b", 2, "x"), claim("c", 3, "x")],
        {"x": 3, "y": 3},
        {"a": "y", "b": "x", "c": "x"},
    ),
    "a move that would even nothing out is not made": (
        [claim("a", on="x")],
        {"x": 2, "y": 2},
        {"a": "x"},
    ),
    "a pin moves when that is the only way to use the room": (
        [claim("a", 9, "x"), claim("b", 8, "x"), claim("wide", replicas=2)],
        {"x": 2, "y": 2},
        {"a": "x", "b": "y", "wide": "xy"},
    ),
}


@pytest.mark.parametrize(("claims", "limits", "expected"), CASES.values(), ids=CASES)
def test_pins(claims, limits, expected):
    assert {name: "".join(p.pins) for name, p in place(claims, limits).items()} == expected


@pytest.mark.parametrize(
    ("limits", "reason", "words"),
    [
        ({"x": 1}, "Outranked", "A priority above 30 would win a pin"),
        ({"x": 0}, "PinsDisabled", "maxPinned is 0"),
        ({"x": 5}, "TooFewAgents", "1 of 2 replicas"),
        ({}, "NoAgents", "no agent of the pool is up"),
    ],
)
def test_an_unmet_pin_says_why(limits, reason, words):
    shortfall = place([claim("winner", 30), claim("loser", replicas=2)], limits)["loser"].shortfall
    assert shortfall.code == reason and words in shortfall.message


@st.composite
def worlds(draw):
    limits = dict.fromkeys(draw(st.sets(st.sampled_from("wxyz"))), draw(st.integers(0, 3)))
    claims = [
        claim(
            str(index),
            draw(st.integers(-1, 1)),
            sorted(draw(st.sets(st.sampled_from("wxyz")))),
            draw(st.integers(1, 5)),
            draw(st.integers(0, 1)),
            draw(st.booleans()),
        )
        for index in range(draw(st.integers(0, 9)))
    ]
    return claims, limits


def settled(claims, limits):
    placed = place(claims, limits)
    return [replace(c, previous=placed[c.name]) for c in claims]


def pins_of(placements):
    return {(name, agent) for name, placement in placements.items() for agent in placement.pins}


@settings(max_examples=500)
@given(worlds())
def test_pins_go_by_rank_until_there_is_no_room(world):
    claims, limits = world
    placed = place(claims, limits)
    room = sum(limits.values())
    for c in sorted(claims, key=lambda c: c.rank):
        placement = placed[c.name]
        owed = min(c.replicas, len(limits), room) if c.pinned else 0
        room -= owed
        assert len(set(placement.pins)) == len(placement.pins) == owed
        assert (placement.shortfall is not None) == (c.pinned and owed < c.replicas)
        assert set(placement.pins) <= set(placement.holders) <= set(limits)
        assert len(set(placement.holders)) == min(max(c.replicas, 2), len(limits))
    for agent, count in Counter(agent for _, agent in pins_of(placed)).items():
        assert count <= limits[agent]


@given(worlds())
def test_a_placement_is_stable_and_ignores_input_order(world):
    claims, limits = world
    placed = place(claims, limits)
    assert place(claims[::-1], dict(reversed(limits.items()))) == placed
    assert place(settled(claims, limits), limits) == placed


@given(worlds(), st.integers(-2, 2))
def test_one_new_pin_displaces_at_most_one(world, priority):
    claims, limits = world
    before = pins_of(place(claims, limits))
    after = pins_of(place([*settled(claims, limits), claim("new", priority)], limits))
    assert len(before - after) <= 1


def test_files_spread_evenly():
    placed = place([claim(str(i), pinned=False) for i in range(30)], dict.fromkeys("wxyz", 1))
    assert set(Counter(a for p in placed.values() for a in p.holders).values()) == {15}


def test_the_loser_names_the_one_that_took_its_pin_for_as_long_as_that_holds_one():
    limits = {"x": 1, "y": 1}
    claims = [claim("urgent", 90), claim("mid", 20, "x"), claim("low", 10, "y")]
    for _ in range(2):
        assert "lost to urgent." in place(claims, limits)["low"].shortfall.message
        claims = settled(claims, limits)
    assert place([*claims[1:], claim("next", 50)], limits)["low"].outranked_by == "mid"


def test_a_namespace_cap_goes_to_its_highest_priorities_and_leaves_the_room_to_others():
    def capped(*arguments, **options):
        return replace(claim(*arguments, **options), max_pins=3)

    claims = [capped("a/wide", 9, replicas=2), capped("a/mid", 8, "xy", 2), capped("a/low", 7, "x")]
    placed = place([*claims, capped("b/one", -5)], {"x": 2, "y": 2})
    assert {name: len(p.pins) for name, p in placed.items()} == {
        "a/wide": 2, "a/mid": 1, "a/low": 0, "b/one": 1,
    }  # fmt: skip
    assert placed["a/low"].shortfall.code == placed["a/mid"].shortfall.code == "NamespaceCap"
    assert "namespace a may hold 3" in placed["a/low"].shortfall.message


# Two zones of two nodes. The first node has two agents.
SITES = {
    "a": Site("n1", "east"),
    "b": Site("n1", "east"),
    "c": Site("n2", "east"),
    "d": Site("n3", "west"),
    "e": Site("n4", "west"),
}


@pytest.mark.parametrize(
    ("agents", "on", "replicas", "expected"),
    [
        ("abcde", "", 2, "ad"),
        ("abcde", "", 4, "acde"),
        ("abc", "", 2, "ac"),
        ("ab", "", 2, "ab"),
        pytest.param("abc", "ab", 2, "bc", id="a node returns"),
        pytest.param("abcd", "ac", 2, "cd", id="a zone returns"),
        pytest.param("abcde", "abd", 2, "ad", id="scaling in keeps the spread"),
    ],
)
def test_replicas_spread_over_zones_then_nodes(agents, on, replicas, expected):
    placed = place([claim("one", on=on, replicas=replicas)], dict.fromkeys(agents, 1), SITES)
    assert "".join(placed["one"].pins) == expected


def test_a_zone_that_returns_to_a_full_pool_goes_first_to_the_higher_priority():
    claims = [claim("high", 9, "ac", 2), claim("low", 1, "", 2)]
    placed = place(claims, dict.fromkeys("acde", 1), SITES)
    for placement in placed.values():
        assert {SITES[agent].zone for agent in placement.pins} == {"east", "west"}


@pytest.mark.parametrize("on", ["", "ab", "abc"])
def test_the_two_copies_of_the_files_are_on_two_nodes(on):
    placed = place(
        [claim(str(i), on=on, pinned=False) for i in range(20)], dict.fromkeys("abc", 1), SITES
    )
    assert all("c" in placement.holders for placement in placed.values())


@given(worlds(), st.permutations(list(SITES.values())))
def test_spreading_costs_no_pin_and_comes_to_rest(world, sites):
    claims, limits = world
    sites = dict(zip("wxyz", sites, strict=False))
    owed = {name: len(placement.pins) for name, placement in place(claims, limits).items()}
    history = []
    for _ in range(5):
        history.append(placed := place(claims, limits, sites))
        assert {name: len(placement.pins) for name, placement in placed.items()} == owed
        for agent, count in Counter(agent for _, agent in pins_of(placed)).items():
            assert count <= limits[agent]
        claims = [replace(c, previous=placed[c.name]) for c in claims]
    assert history[-1] == history[-2]


@pytest.mark.parametrize("agents", [1, 2, 3, 7, 20])
def test_a_new_agent_takes_about_its_share_and_nothing_else_moves(agents):
    limits = {f"old-{n}": 16 for n in range(agents)}
    claims = [claim(str(i), i % 7, pinned=i < 10 * agents) for i in range(50 * agents)]
    claims = settled(claims, limits)
    after = place(claims, limits | {"new": 16})
    for field in ("pins", "holders"):
        total = sum(len(getattr(placement, field)) for placement in after.values())
        arrivals = [
            agent
            for c in claims
            for agent in getattr(after[c.name], field)
            if agent not in getattr(c.previous, field)
        ]
        share = total // (agents + 1)
        assert set(arrivals) == {"new"} and 0.9 * share <= len(arrivals) <= share


@given(worlds(), st.permutations(list(SITES.values())), st.data())
def test_an_agent_that_failed_gets_no_pin_and_files_only_as_a_last_resort(world, sites, data):
    claims, limits = world
    sites = dict(zip("wxyz", sites, strict=False))
    failed = st.dictionaries(st.sampled_from("wxyz"), st.just(Failure("StoreFull", "no room")))
    claims = [replace(c, failed_on=data.draw(failed)) for c in claims]
    history = []
    for _ in range(6):
        history.append(placed := place(claims, limits, sites))
        claims = [replace(c, previous=placed[c.name]) for c in claims]
        for c in claims:
            fit = limits.keys() - c.failed_on.keys()
            holders = set(c.previous.holders)
            assert set(c.previous.pins) <= fit & holders
            assert len(holders) == min(max(c.replicas, 2), len(limits))
            assert holders <= fit or fit <= holders
    assert history[-1] == history[-2]
