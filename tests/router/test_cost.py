import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from lorakeet_core.agent_state import AgentState
from lorakeet_core.block_keys import is_landmark
from lorakeet_core.load import Progress, total_load
from lorakeet_core.wire import Gauges, Load, Rates, Sampling, TierStats
from lorakeet_router import dispatches
from lorakeet_router.cost import Candidate, Restore, rank
from lorakeet_router.dispatches import Dispatches
from lorakeet_router.reach import restores

RATES = Rates(step=0.03, decode_token=0.004, prefill_token=0.002, fetch=1.0, read=0.1, copy=0.01)
IDLE = Candidate("idle", RATES, Load(), max_seqs=32, hit_tokens=0)


def wins(**changes):
    """Whether an agent that differs so beats an idle, cold one, for a 1,000-token prompt."""
    return rank([IDLE, replace(IDLE, agent="it", **changes)], 1000)[0].candidate.agent == "it"


def test_the_terms_add_up_in_seconds():
    candidate = replace(IDLE, load=Load(16, 500, 1600), hit_tokens=800, adapter_level="absent")
    (cost,) = rank([candidate], 1000)
    assert (cost.queue, cost.adapter_load, cost.prefill) == pytest.approx((1 + 3.2, 1.11, 0.4))
    assert (cost.first_token, cost.total) == pytest.approx((4.6, 4.6 + 0.4 + 0.3))


def test_a_hit_is_worth_a_queue_of_twice_its_prefill():
    assert wins(hit_tokens=800, load=Load(1, prefill_tokens=1500))
    assert not wins(hit_tokens=800, load=Load(1, prefill_tokens=1700))


def test_one_running_reply_does_not_push_a_short_conversation_away():
    assert wins(hit_tokens=32, load=Load(1, decode_tokens=128))


def test_noise_in_measured_rates_does_not_outweigh_a_hit():
    assert wins(hit_tokens=16, rates=replace(RATES, prefill_token=0.003))


def test_the_nearer_an_adapter_is_the_better():
    levels = ["absent", "disk", "ram", "slot"]
    costs = rank([replace(IDLE, adapter_level=level) for level in levels], 1000)
    assert [cost.candidate.adapter_level for cost in costs] == levels[::-1]


def test_waiting_for_a_slot_or_a_seat_counts():
    busy = {"hit_tokens": 320, "load": Load(2, decode_tokens=200), "adapter_level": "ram"}
    assert wins(**busy)
    assert not wins(**busy, has_spare_slot=False)
    assert not wins(**busy, max_seqs=2)


@pytest.mark.parametrize("noise", [1, 1 / 7])
def test_a_burst_on_one_warm_prefix_spreads(noise):
    rates = dict.fromkeys("yz", RATES) | {
        "x": replace(RATES, decode_token=RATES.decode_token * noise)
    }
    sent = {name: [] for name in "xyz"}
    for _ in range(60):
        candidates = [
            Candidate(name, rates[name], total_load(jobs), 32, 992 if jobs or name == "x" else 0)
            for name, jobs in sent.items()
        ]
        best = rank(candidates, 1010)[0].candidate
        sent[best.agent].append(Progress(1010 - best.hit_tokens, Sampling(200)))
    shares = Counter({name: len(jobs) for name, jobs in sent.items()})
    assert shares.most_common()[0][0] == "x"
    assert all(0 < share <= 30 for share in shares.values())


async def test_a_dispatch_counts_as_a_hit_until_the_agent_can_speak_for_itself(monkeypatch):
    monkeypatch.setattr(dispatches, "PROMISE_SECONDS", 0)
    sent, keys, progress = Dispatches(), [b"1", b"2", b"3"], Progress(48, Sampling(1))
    with sent.track(progress, None, keys[:2]):
        assert sent.cached_blocks(keys, set()) == 2
    assert sent.cached_blocks(keys, set()) == 0, "it failed before its first token"
    with sent.track(progress, None, keys):
        progress.generated = 1
    assert sent.cached_blocks(keys, {b"1"}) == 3
    await asyncio.sleep(0.01)
    assert sent.cached_blocks(keys, {b"1"}) == 1
    assert not (sent.in_flight or sent.revisions or sent._promised)


def test_a_restore_runs_during_the_queue_and_never_costs_more_than_prefill():
    def cost(seconds_per_token, **changes):
        below = (Restore(800, seconds_per_token),)
        return rank([replace(IDLE, hit_tokens=800, restores=below, **changes)], 1000)[0]

    assert cost(0.0005).first_token == pytest.approx(0.4 + 0.4)
    assert cost(0.0005, load=Load(1, prefill_tokens=500)).first_token == pytest.approx(1 + 0.4)
    assert cost(1).first_token == pytest.approx(2.0)


def test_the_faster_tier_wins():
    agents = [
        replace(IDLE, agent=name, hit_tokens=800, restores=(Restore(800, seconds),))
        for name, seconds in [("cold", 1e-3), ("ram", 1e-5), ("fast", 1e-4)]
    ]
    assert [cost.candidate.agent for cost in rank(agents, 1000)] == ["ram", "fast", "cold"]


@pytest.mark.parametrize(
    ("on_device", "held", "expected"),
    [
        (0, {"ram": 5}, [(4, 1)]),
        (0, {"cold": 100}, [(95, 3)]),
        (20, {"ram": 40, "fast": 35, "cold": 70}, [(12, 1), (32, 3)]),
        (50, {"ram": 40}, []),
        (0, {"aside": 90, "cold": 16}, [(16, 3)]),
    ],
)
def test_each_tier_adds_what_its_landmarks_show_beyond_the_nearer_ones(on_device, held, expected):
    keys = [bytes([index]) for index in range(100)]
    rates = {"ram": 1, "fast": None if "aside" in held else 2, "cold": 3}
    state = AgentState(
        None,
        gauges=Gauges(tiers={tier: TierStats(restore_token=r) for tier, r in rates.items()}),
        landmarks={
            tier.replace("aside", "fast"): {keys[at] for at in range(count) if is_landmark(at)}
            for tier, count in held.items()
        },
    )
    found = restores(keys[:96], 96 * 16, on_device, state)
    assert found == tuple(Restore(blocks * 16, rate) for blocks, rate in expected)
