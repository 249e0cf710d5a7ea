"""Statuses and problems must say what is so, and lead to the fix."""

import json
import random
import re
from dataclasses import replace

import pytest

from lorakeet_core.protocol.footprint import Footprint
from lorakeet_operator.kube.pods import parse_pod, start_failures
from lorakeet_operator.local.manifests import read_manifests
from lorakeet_operator.planner.claims import Claim
from lorakeet_operator.planner.model import NOWHERE
from support.cluster import key_yaml
from support.planning import World, place


def priority_to_beat(message):
    return int(re.search(r"A priority above (-?\d+) would win", message)[1])


def test_the_priority_to_beat_is_not_that_of_the_winner():
    world = World()
    for name, priority in (("a", 1), ("mid", 10), ("high", 20)):
        world.write(name, name=f"default/{name}", pinned=True, priority=priority)
        status = world.settle()
    assert "lost to default/high." in status.pinned.message
    assert priority_to_beat(status.pinned.message) == 10
    world.write("a", pinned=True, priority=11)
    assert world.settle().pinned.holds


@pytest.mark.parametrize("by_size", [False, True])
def test_one_more_than_the_priority_to_beat_wins_and_for_one_slot_one_less_does_not(by_size):
    rng = random.Random(0)
    room = Footprint(10, 10, 10, 9) if by_size else Footprint.room_for(2)
    rooms = dict.fromkeys("xyz", room)
    checked = 0

    def pins_at(claims, loser, priority):
        edited = [replace(c, priority=priority) if c is loser else c for c in claims]
        return len(place(edited, rooms, {})[loser.name].pins)

    for _ in range(30):
        claims = [
            Claim(str(n), rng.randrange(-20, 20), n, rng.choice((1, 1, 2)), True, NOWHERE)
            for n in range(8)
        ]
        claims = [replace(c, footprint=Footprint.of_adapter(rng.randint(2, 8))) for c in claims]
        placed = place(claims, rooms, {})
        claims = [replace(c, previous=placed[c.name]) for c in claims]
        placed = place(claims, rooms, {})
        for loser in (claim for claim in claims if placed[claim.name].shortfall):
            own = placed[loser.name]
            to_beat = priority_to_beat(own.shortfall.message)
            assert pins_at(claims, loser, to_beat + 1) > len(own.pins)
            if not by_size and not own.pins:
                assert pins_at(claims, loser, to_beat - 1) == 0
            checked += 1
    assert checked > 50


@pytest.mark.parametrize("replicas", [1, 2])
def test_with_every_agent_down_each_condition_says_so(replicas):
    world = World()
    world.write("one", pinned=True, replicas=replicas)
    world.settle()
    world.kill("x")
    world.kill("y")
    status = world.settle()
    assert {(c.holds, c.reason) for c in status.conditions.values()} == {(False, "NoAgents")}
    assert status.revision == "one"


def test_an_agents_failure_to_start_is_shown_only_while_its_pool_has_none_up():
    world = World("x")
    world.write("one")
    world.more["start_failures"] = {"default": "y has no weights"}
    assert world.settle().ready.holds
    world.kill("x")
    assert world.plan().ready.message == "no agent of pool default is up: y has no weights"
    world.more["start_failures"] = {}
    assert world.plan().ready.message == "no agent of pool default is up"


def ended(message="", **fields):
    return {"lastState": {"terminated": {"exitCode": 1, "message": message} | fields}}


OTHERS = json.dumps({"level": "warning", "message": "hush/other is not pinned"})
LAST = json.dumps({"level": "critical", "message": "it has no weights", "exception": "hush"})
TEXT = "2027-01-01 00:00:00,000 CRITICAL it has no weights"


@pytest.mark.parametrize(
    ("container", "cause"),
    [
        (ended(f"{OTHERS[9:]}\n{OTHERS}\n{LAST}\n{OTHERS}\n"), "a has failed: it has no weights"),
        (ended(f"hush\n{TEXT}\n"), "a has failed: it has no weights"),
        (ended(f"{OTHERS}\n[1]\nhush"), "a has failed with code 1: see the log of its container c"),
        (ended(reason="OOMKilled"), "a ran out of memory in its container c"),
        ({"state": {"waiting": {"reason": "ImagePullBackOff"}}}, "c: ImagePullBackOff"),
        ({"state": {"waiting": {"reason": "CrashLoopBackOff"}}} | ended(LAST), "no weights"),
        ({"state": {"waiting": {"reason": "ContainerCreating"}}}, None),
        (ended(LAST) | {"ready": True}, None),
        (ended(exitCode=0), None),
    ],
)
@pytest.mark.parametrize("kind", ["containerStatuses", "initContainerStatuses"])
def test_a_pod_gives_its_cause_and_no_other_line_of_its_log(container, cause, kind):
    metadata = {"name": "a", "labels": {"lorakeet.dev/pool": "p"}}
    status = {kind: [container | {"name": "c"}]}
    found = start_failures([parse_pod({"metadata": metadata, "spec": {}, "status": status})])
    assert cause in found["p"] if cause else not found
    assert "hush" not in str(found)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("api-key", "apikey"),
        ("lorakeet.dev/secret", "lorakeet.io/secret"),
        ("secret: api-key", "secrets: key"),
        ("labels", "annotations"),
    ],
)
def test_a_file_with_a_near_miss_of_the_label_is_told_the_right_one(tmp_path, right, wrong):
    (path := tmp_path / "a.yaml").write_text(key_yaml("a/b", ci="hush").replace(right, wrong))
    (manifest,) = read_manifests(path)
    assert re.search(r"label\W+lorakeet.dev/secret.*api-key", manifest.problem)
    assert manifest.keys == {}
