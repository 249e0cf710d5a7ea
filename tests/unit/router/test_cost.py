from dataclasses import replace

import pytest

from lorakeet_core.protocol.codec import decode, encode
from lorakeet_core.protocol.footprint import UNLIMITED
from lorakeet_core.protocol.state_stream import Load, Rates
from lorakeet_router.routing.cost import NO_SLOT, Candidate, CostModel
from support.fleets import RATES


def cost(load=None, rates=RATES, max_seqs=32, spare_bytes=UNLIMITED, weight=1, **fields):
    """Of a 1,000-token prompt."""
    costs = CostModel([RATES, rates])
    *work, prompts = vars(load or Load()).values()
    backlog = costs.backlog(*work, rates, max_seqs, spare_bytes=spare_bytes, passable=prompts)
    return costs.cost(Candidate("it", backlog, **fields), 1000, weight)


def wins(**changes):
    """Whether an agent that differs so beats an idle, cold one."""
    return cost(**changes) < cost()


def test_the_terms_add_up_in_seconds():
    busy = {"load": Load(16, 500, 1600), "hit_tokens": 800, "adapter_level": "absent"}
    assert cost(**busy, weight=0) == pytest.approx(1 + 3.2 + 0.4)
    assert cost(**busy) == pytest.approx(4.6 + (0.4 + 0.3) * (1 + 0.5 * 16))
    assert cost(adapter_level="absent", weight=0) == pytest.approx(1.11 + 2)


def test_a_hit_is_worth_a_queue_of_twice_its_prefill():
    assert wins(hit_tokens=800, load=Load(1, prefill_tokens=1500))
    assert not wins(hit_tokens=800, load=Load(1, prefill_tokens=1700))


def test_one_running_reply_does_not_push_a_short_conversation_away():
    assert wins(hit_tokens=32, load=Load(1, decode_tokens=128))


def test_noise_in_measured_rates_does_not_outweigh_a_hit():
    costs = CostModel([RATES, slow := replace(RATES, prefill_token=0.003)])
    idle, slower = (costs.backlog(0, 0, 0, r, 32) for r in (RATES, slow))
    assert costs.cost(Candidate("", slower, 16), 1000, 1) < costs.cost(Candidate("", idle), 1000, 1)


def test_the_nearer_an_adapter_is_the_better():
    slot, ram, disk, absent = (cost(adapter_level=at) for at in ("slot", "ram", "disk", "absent"))
    assert slot < ram < disk < absent


def test_waiting_for_a_slot_or_for_room_in_the_batch_counts():
    busy = {"hit_tokens": 320, "load": Load(2, decode_tokens=200), "adapter_level": "ram"}
    assert wins(**busy)
    assert not wins(**busy, spare_bytes=NO_SLOT)
    assert wins(**busy, spare_bytes=100, adapter_bytes=100)
    assert not wins(**busy, spare_bytes=100, adapter_bytes=101)
    assert not wins(**busy, max_seqs=2)


def test_a_restore_runs_during_the_queue():
    below = {"hit_tokens": 800, "restore": 0.4, "weight": 0}
    assert cost(**below) == pytest.approx(0.4 + 0.4)
    assert cost(**below, load=Load(1, prefill_tokens=500)) == pytest.approx(1 + 0.4)


def test_a_reply_is_charged_for_the_prompts_it_passes_as_the_batch_fills():
    def behind(requests, prompt_tokens):
        return cost(Load(requests, prompt_tokens, prompts=1), hit_tokens=900)

    for requests, weight in [(1, 1 / 32), (8, 1 / 4), (16, 1 / 2), (30, 1 / 2)]:
        more = behind(requests, 9000) - behind(requests, 8000)
        assert more == pytest.approx(weight * 1000 * RATES.prefill_token)


def test_rates_may_arrive_in_any_order_and_with_fields_left_out():
    sparse = decode(Rates, encode({"prefill_token": 3.0, "decode_token": 5.0}))
    costs = CostModel([Rates(decode_token=1.0, prefill_token=1.0), sparse])
    assert (costs.prefill_token, costs.decode_token) == (2.0, 3.0)
