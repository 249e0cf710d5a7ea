"""The figure that agents are scaled by."""

import math
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.state_stream import Gauges, Load, Rates, TierStats
from lorakeet_operator.planner.demand import Capacity, demand_of, grantable
from support.paths import ROOT

SETTINGS = PoolSettings.model_validate({"model": "m", "slots": 8, "maxPinned": 2, "maxSeqs": 10})
POOL = Capacity.of_settings(SETTINGS)
AUTO = Capacity(256, Footprint(200, 200, 200, 4096), Footprint(100, 100, 100, 2048))
RATES = Rates(prefill_token=1 / 1024)


def agent(running=0, waiting=0, prefill=0, in_use=""):
    load = {"router": Load(running + waiting, prefill)}
    return Gauges(running, waiting, load=load, rates=RATES, in_use=tuple(in_use))


@pytest.mark.parametrize(
    ("agents", "pins", "term", "wanted"),
    [
        ([agent(), agent()], {}, "seats", 0),
        ([agent(10, 15), agent(5)], {}, "seats", 3),
        ([agent(4, prefill=4096), agent(1, prefill=1024)], {}, "prefill", 2.5),
        ([agent(1, prefill=10**6)], {}, "prefill", 1),
        ([agent(7, 0, 0, "abcdefg"), agent(6, 0, 0, "fghijk")], {"a": 1, "z": 1}, "slots", 1.5),
        ([], dict.fromkeys("abcde", 1), "pins", 2.5),
        ([agent()], {"a": 3}, "pins", 3),
    ],
    ids=["idle", "a queue", "long prompts", "one prompt", "adapters", "no agents", "replicas"],
)
def test_demand_is_what_would_run_out_first(agents, pins, term, wanted):
    demand = demand_of(POOL, agents, pins, {})
    assert demand.agents == getattr(demand, term) == wanted


@pytest.mark.parametrize(
    ("agents", "pins", "wanted"), [([], {"a": 6}, 6), ([agent(10, 50)], {"a": 6}, 8)]
)
def test_the_example_autoscaler_adds_headroom_to_load_and_none_to_pins(agents, pins, wanted):
    example = ROOT / "examples/kubernetes/keda.yaml"
    terms = vars(demand_of(POOL, agents, pins, {}))
    counts = []
    for trigger in yaml.safe_load(example.read_text())["spec"]["triggers"][:2]:
        sign, named = re.search(r'term([!=])~"([\w|]+)"', trigger["metadata"]["query"]).groups()
        value = max(n for term, n in terms.items() if (term in named.split("|")) == (sign == "="))
        counts.append(math.ceil(value / float(trigger["metadata"]["threshold"])))
    assert max(counts) == wanted


def test_pins_that_no_number_of_agents_would_hold_ask_for_none():
    wanted = {"a/best": 2, "b/free": 50, "a/next": 2, "a/last": 900, "c/none": 1}
    granted = grantable(wanted, {"a": 3, "b": None, "c": 0})
    assert granted == {"a/best": 2, "b/free": 50, "a/next": 1}


@pytest.mark.parametrize(
    ("size", "count", "wanted"), [(1, 300, 3), (60, 3, 3), (33, 3, 1), (0, 4096, 2)]
)
def test_pins_ask_for_as_many_agents_as_would_hold_them_whole(size, count, wanted):
    pins = dict.fromkeys(map(str, range(count)), 1)
    sizes = dict.fromkeys(pins, Footprint.of_adapter(size))
    assert demand_of(AUTO, [], pins, sizes).pins == wanted


def test_adapters_in_use_count_by_their_size():
    sizes = {"a": Footprint.of_adapter(100), "b": Footprint.of_adapter(10)}
    assert demand_of(AUTO, [agent(2, in_use="ab")], {}, sizes).agents == 0.55


@pytest.mark.parametrize(
    ("running", "waiting", "prompts", "held", "wanted"),
    [(8, 0, 0, 90, 0.9), (8, 16, 16, 90, 2.7), (24, 0, 16, 90, 2.7), (24, 0, 23, 20, 0.2)],
    ids=["full", "a queue in the agent", "a queue in the engine", "a burst that has room"],
)
def test_long_contexts_are_demand_though_most_seats_are_empty(
    running, waiting, prompts, held, wanted
):
    load = {"router": Load(running + waiting, prompts=prompts)}
    tiers = {"device": TierStats(size=100, held_bytes=held)}
    demand = demand_of(AUTO, [Gauges(running, waiting, load=load, tiers=tiers)], {}, {})
    assert demand.agents == demand.kv == pytest.approx(wanted)


@given(
    requests=st.lists(st.tuples(st.sampled_from("abcdef"), st.integers(0, 5000)), max_size=40),
    pins=st.dictionaries(st.sampled_from("abc"), st.integers(1, 3)),
    agents=st.integers(1, 9),
    routers=st.integers(1, 4),
)
def test_the_same_work_is_the_same_demand_on_any_agents_and_routers(
    requests, pins, agents, routers
):
    def spread(agents, routers):
        for own in (requests[number::agents] for number in range(agents)):
            shares = (own[number::routers] for number in range(routers))
            load = {str(n): Load(len(s), sum(t for _, t in s)) for n, s in enumerate(shares)}
            in_use = tuple({name for name, _ in own})
            yield Gauges(len(own), load=load, rates=RATES, in_use=in_use)

    alone = demand_of(POOL, list(spread(1, 1)), pins, {})
    assert demand_of(POOL, list(spread(agents, routers)), pins, {}) == alone
