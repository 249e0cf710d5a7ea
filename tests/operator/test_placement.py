from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet_operator.planner.model import Placement
from lorakeet_operator.planner.placement import Claim, place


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
    "a new agent moves nothing": (
        [claim("a", on="x"), claim("b", on="x")],
        {"x": 2, "y": 2},
        {"a": "x", "b": "x"},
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
        ({"x": 1}, "Outranked", "the last is winner, priority 30"),
        ({"x": 0}, "PinsDisabled", "maxPinned is 0"),
        ({"x": 5}, "TooFewAgents", "1 of 2 replicas"),
        ({}, "TooFewAgents", "0 agent(s)"),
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
