"""The index, the policies and the counts of work in flight, through one pool's view."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.state_stream import Load, RevisionState, TierStats
from lorakeet_router.routing.agent import FIRST_EJECTION_SECONDS, SUSPECT_SECONDS
from lorakeet_router.routing.pool import PROVISIONAL_SECONDS
from support.fleets import INFO, RATES, FedPool, chain, landmarks_of

P = chain("p", 62)
Q = chain("q", 62)
ADAPTER = RevisionId("team/a", "digest")


def shares(calls):
    return Counter(call.agent.name for call in calls)


@pytest.mark.parametrize("noise", [1, 1 / 7])
def test_a_burst_on_one_warm_prefix_spreads_and_a_single_request_finds_it(noise):
    pool = FedPool("xyz")
    rates = replace(RATES, decode_token=RATES.decode_token * noise)
    pool.report("x", {"rates": rates}, blocks=tuple(P))
    pool.view.tick(0)
    assert pool.ask(P) == ("x", 62)
    sent = shares(pool.assign(chain(n, 63, after=P)) for n in range(60))
    assert sent.most_common()[0][0] == "x"
    assert len(sent) == 3 and max(sent.values()) <= 30


@pytest.mark.parametrize("cold", ["prefix", "adapter"])
def test_a_cold_burst_takes_some_agents_and_more_as_it_grows(cold):
    def burst(size):
        pool = FedPool("abcdefghijklmnop")
        if cold == "prefix":
            return shares(pool.assign(chain(n, 63, after=P)) for n in range(size))
        return shares(pool.assign(chain(n, 2), ADAPTER) for n in range(size))

    assert len(burst(4)) == 1
    assert 1 < len(burst(40)) <= 8 < len(burst(400))


def test_another_routers_load_counts_and_the_report_of_our_own_does_not():
    pool = FedPool("xy")
    pool.report("x", {"load": {"us": Load(9, 90_000, 0)}}, blocks=tuple(P))
    assert pool.ask(P)[0] == "x"
    pool.report("x", {"load": {"them": Load(9, 90_000, 0)}})
    assert pool.ask(P)[0] == "y"


@pytest.mark.parametrize(("runs_short_first", "chosen"), [(True, "x"), (False, "y")])
@pytest.mark.parametrize("sender", ["us", "them"])
def test_a_short_turn_stays_behind_a_long_prompt_if_it_will_pass_it(
    runs_short_first, chosen, sender
):
    pool = FedPool("y")
    pool.start("x", replace(INFO, runs_short_first=runs_short_first), blocks=tuple(P))
    if sender == "us":
        pool.assign(chain("long", 2000), to="x")
    else:
        pool.report("x", {"load": {"them": Load(1, 32_000, 200, prompts=1)}})
    assert pool.ask(chain("next", 64, after=P))[0] == chosen
    assert pool.ask(chain("next", 2000, after=P))[0] == "y"


def test_in_a_busy_pool_long_prompts_stall_few_replies_and_short_ones_avoid_them():
    pool = FedPool("")
    for name, load in [("few", Load(8, 64_000, 0, prompts=1)), ("many", Load(20, 0, 0))]:
        pool.start(name, replace(INFO, runs_short_first=True))
        pool.report(name, {"load": {"them": load}})
    assert pool.ask(chain("long", 2000))[0] == "few"
    assert pool.ask(chain("short", 20))[0] == "many"


def test_a_light_tenant_spreads_its_prompts_whatever_a_flood_has_queued():
    pool = FedPool("xy")
    floods = [pool.assign(chain(n, 16), to="xy"[n % 5 // 3], tenant="flood") for n in range(500)]
    light = [pool.assign(chain(f"light {n}", 16), tenant="light") for n in range(6)]
    assert shares(light) == {"x": 3, "y": 3}
    assert pool.assign(chain("more", 16), tenant="flood").agent.name == "y"
    for call in floods + light:
        pool.view.release(call, 0)
    assert not pool.view.agents["x"].by_tenant


def test_a_restarted_agent_has_nothing_that_it_had():
    pool = FedPool("ab")
    pool.report("a", blocks=tuple(P), holdings=(RevisionState(ADAPTER, "slot"),))
    pool.report("b", blocks=tuple(P[:31]))
    call = pool.assign(chain("more", 70, after=P), ADAPTER)
    pool.start("a", blocks=tuple(Q))
    assert (pool.ask(P), pool.ask(Q), pool.view.holders(ADAPTER)) == (("b", 31), ("a", 62), {})
    pool.view.release(call, 0)
    pool.start("c")
    assert pool.ask(P, to="c") == ("c", 0), "the bit of an agent that is gone is not yet free"
    list(pool.view.sweep())
    pool.start("d")
    assert (pool.view.agents["d"].number, pool.ask(P, to="d")) == (0, ("d", 0))
    assert len(pool.view.prefix_index.tiers["device"]) == 31 + 62


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=12))
def test_each_agent_is_credited_with_just_what_it_holds(spans):
    pool = FedPool(map(str, range(len(spans))))
    for agent, (stored, kept) in enumerate(spans):
        pool.report(str(agent), blocks=tuple(P[:stored]))
        pool.report(str(agent), dropped_blocks=tuple(P[kept:]))
    for agent, span in enumerate(spans):
        assert pool.ask(P[:37], to=str(agent))[1] == min(*span, 37)


def test_a_dispatch_counts_as_a_hit_until_the_agent_can_speak_for_itself():
    pool = FedPool("x")
    pool.report("x", blocks=tuple(P[:1]))
    failing = pool.assign(P[:2], ADAPTER)
    assert pool.ask(P) == ("x", 2)
    pool.view.release(failing, 0)
    assert pool.ask(P) == ("x", 1), "it failed before its first token"
    pool.view.advance(answered := pool.assign(P[:3], ADAPTER), 5)
    pool.view.release(answered, 0)
    assert pool.ask(P) == ("x", 3)
    pool.now += PROVISIONAL_SECONDS
    assert pool.ask(P) == ("x", 1)
    x = pool.view.agents["x"]
    assert not any((x.requests, x.prefill_tokens, x.decode_tokens, x.revisions, x.provisional))
    assert not (pool.view.prefix_index._provisional or pool.view._sent_to)


def with_tiers(pool, name, rates, held, keys=P):
    tiers = {tier: TierStats(restore_token=rate) for tier, rate in rates.items()}
    marks = {tier: landmarks_of(keys[:count]) for tier, count in held.items()}
    pool.report(name, {"tiers": tiers}, landmarks=marks)


def test_the_faster_tier_wins_and_a_slow_one_still_beats_none():
    pool = FedPool(["none", "cold", "fast", "ram"])
    for tier, rate in [("cold", 1.0), ("fast", 1e-3), ("ram", 1e-5)]:
        with_tiers(pool, tier, {tier: rate}, {tier: 48})
        assert pool.ask(P) == (tier, 48)


@pytest.mark.parametrize(
    ("on_device", "held", "blocks", "weighted"),
    [
        (0, {"ram": 5}, 4, 4),
        (0, {"cold": 100}, 95, 95 * 3),
        (20, {"ram": 40, "cold": 70}, 64, 12 + 32 * 3),
        (50, {"ram": 40}, 50, 0),
        (0, {"fast": 90, "cold": 16}, 16, 16 * 3),
    ],
)
def test_each_tier_adds_what_its_landmarks_show_beyond_the_nearer_ones(
    on_device, held, blocks, weighted
):
    pool = FedPool("x")
    keys = chain("k", 100)
    pool.report("x", blocks=tuple(keys[:on_device]))
    with_tiers(pool, "x", {"ram": 1e-4, "fast": None, "cold": 3e-4}, held, keys)
    hits, restores = pool.view.prefix_index.match(keys[:96], 95, 1, {0: pool.view.agents["x"]})
    assert (hits[0], restores.get(0, 0)) == pytest.approx((blocks, weighted * 16e-4))


@pytest.mark.parametrize(
    ("block_tokens", "held", "blocks"), [(16, 5, 4), (128, 8, 8), (128, 40, 32), (48, 99, 96)]
)
def test_an_engine_with_larger_blocks_is_found_by_the_landmarks_that_end_them(
    block_tokens, held, blocks
):
    pool = FedPool(["other"])
    keys = chain("k", 100)
    with_tiers(pool, "other", {"ram": 1e-5}, {"ram": 2}, keys)
    pool.start("x", replace(INFO, block_tokens=block_tokens))
    span = block_tokens // 16
    ends = set(keys[span - 1 : held : span])
    marks = tuple(key for key in landmarks_of(keys) if key in ends)
    pool.report("x", {"tiers": {"ram": TierStats(restore_token=1e-5)}}, landmarks={"ram": marks})
    assert (pool.ask(keys, to="x"), pool.ask(keys, to="other")) == (("x", blocks), ("other", 2))


def test_an_agent_that_cannot_load_the_adapter_or_is_closed_gets_nothing():
    pool = FedPool("xyz")
    pool.report("x", blocks=tuple(P), holdings=(RevisionState(ADAPTER, failure=Failure("No", "")),))
    pool.report("y", {"closed": True}, blocks=tuple(P))
    assert (pool.ask(P)[0], pool.ask(P, ADAPTER)[0]) == ("x", "z")


def test_an_agent_that_is_silent_or_loses_calls_is_ejected_for_longer_each_time():
    pool = FedPool("x")
    x = pool.view.agents["x"]
    assert x.is_healthy(SUSPECT_SECONDS) and not x.is_healthy(SUSPECT_SECONDS + 1)
    for seconds in (FIRST_EJECTION_SECONDS, 2 * FIRST_EJECTION_SECONDS):
        for _ in range(3):
            x.note_lost_call(pool.now)
        pool.now += seconds - 1
        pool.report("x")
        assert not x.is_healthy(pool.now) and x.is_healthy(pool.now + 1)
        pool.now += 1


def test_round_robin_ignores_hits_and_load():
    pool = FedPool("cab", policy="round-robin")
    pool.report("a", {"load": {"them": Load(9, 90_000, 0)}}, blocks=tuple(P))
    assert "".join(pool.ask(P)[0] for _ in range(6)) == "abcabc"


def test_least_loaded_counts_seconds_and_not_requests():
    pool = FedPool("xy", policy="least-loaded")
    pool.report("x", {"load": {"them": Load(1, 900, 0)}}, blocks=tuple(P))
    pool.report("y", {"load": {"them": Load(5, 800, 0)}})
    assert pool.ask(P)[0] == "y"


def test_consistent_hash_moves_only_a_lost_agents_adapters_and_bounds_a_hot_one():
    pool = FedPool("abcd", policy="consistent-hash")
    adapters = [RevisionId(f"team/{n}", "digest") for n in range(200)]
    before = [pool.ask(P, adapter)[0] for adapter in adapters]
    assert min(Counter(before).values()) > 25
    pool.view.remove("d")
    after = [pool.ask(Q, adapter)[0] for adapter in adapters]
    assert all(old in (new, "d") for old, new in zip(before, after, strict=True))
    hot = shares(pool.assign(chain(n, 62), adapters[0]) for n in range(60))
    assert hot.most_common()[0][0] == after[0] and max(hot.values()) < 30


@pytest.mark.parametrize(("queued_tokens", "chosen"), [(1400, "x"), (1600, "y")])
def test_longest_prefix_gives_way_past_its_imbalance(queued_tokens, chosen):
    pool = FedPool("xy", policy="longest-prefix", max_imbalance=3)
    pool.report("x", {"load": {"them": Load(1, queued_tokens, 0)}}, blocks=tuple(P[:1]))
    assert pool.ask(P)[0] == chosen


def held(revision, level, size=1000):
    return RevisionState(revision, level, footprint=Footprint.of_adapter(size))


@pytest.mark.parametrize("sender", ["us", "them"])
@pytest.mark.parametrize(("adapter_byte", "chosen"), [(1e-6, "x"), (0, "y")])
def test_a_rare_adapter_joins_the_batch_that_reads_it_already(sender, adapter_byte, chosen):
    pool = FedPool("xy")
    for name in "xy":
        rates = replace(RATES, adapter_byte=adapter_byte)
        pool.report(name, {"rates": rates}, holdings=(held(ADAPTER, "slot"),))
    pool.view.tick(0)
    if sender == "us":
        pool.view.advance(pool.assign(chain("first", 1), ADAPTER, to="x"), 1)
    else:
        pool.report("x", {"load": {"them": Load(1, 0, 200)}, "in_use": (ADAPTER.name,)})
    call = pool.assign(chain("second", 1), ADAPTER)
    assert call.agent.name == chosen
    for candidate in call.context.candidates:
        terms = call.context.terms(candidate)
        cost = pool.view.costs.cost(candidate, 17, pool.routing.added_work_weight)
        assert terms.first_token + terms.added_work == pytest.approx(cost)
    # A hot one spreads all the same.
    sent = shares(pool.assign(chain(n, 1), ADAPTER) for n in range(40))
    assert min(sent["x"], sent["y"]) >= 15


def test_a_load_waits_for_memory_that_earlier_ones_will_take():
    first, second, small = (RevisionId(f"team/{name}", name) for name in "bcd")
    pool = FedPool("")
    pool.start("x", replace(INFO, adapter_room=Footprint(2500, 1500, 1000, 8)))
    holdings = held(first, "ram"), held(second, "ram"), held(small, "ram", 500)
    pool.report("x", {"spare_bytes": 2500}, holdings=holdings)

    def waits(revision):
        call = pool.assign(Q, revision)
        pool.view.release(call, 0)
        return call.context.terms(call.chosen).slot_wait > 0

    running = pool.assign(P, first)
    assert [waits(each) for each in (first, second, small)] == [False, True, False]
    # Once it is loaded, the agent counts it, and the router no longer does.
    pool.report("x", {"spare_bytes": 1500}, holdings=(held(first, "slot"),))
    assert [waits(each) for each in (second, small)] == [True, False]
    pool.report("x", {"spare_bytes": 2500}, dropped_holdings=(first,))
    pool.view.release(running, 0)
    pool.assign(P)
    assert not waits(second)


@pytest.mark.parametrize(("held_bytes", "chosen"), [(10, "x"), (990, "y")])
def test_a_batch_that_fills_its_kv_is_full_whatever_its_seats(held_bytes, chosen):
    pool = FedPool("")
    for name in "xy":
        pool.start(name, replace(INFO, max_seqs=256))
    for n in range(4):
        pool.view.advance(pool.assign(chain(n, 1), to="x"), 1)
    device = TierStats(size=1000, held_bytes=held_bytes)
    pool.report("x", {"tiers": {"device": device}}, blocks=tuple(P[:20]))
    assert pool.ask(P)[0] == chosen
