"""What the tiers keep, pass on and drop, on a `TierIO` that moves no data."""

import random

import pytest

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.runtime.free_memory import free_memory
from lorakeet_node_agent.kv import eviction
from lorakeet_node_agent.kv.disk.write_budget import DAY, WriteBudget
from support.fake_tier_io import START
from support.paper_tiers import BLOCK, conversation, held, tiers

FAVOURED = RevisionId("team/favoured", "1")


def test_nothing_moves_until_the_device_has_no_room_for_another_long_conversation():
    paper = tiers({}, device=64, fast={})
    for name in "abc":
        paper.serve(conversation(name, 16))
    assert not paper.kv_cache.store.ram.used
    paper.serve(conversation("d", 3))
    assert [held(paper, name) for name in "ab"] == [{"device": 16, "ram": 16}, {"device": 16}]


def test_a_conversation_far_longer_than_the_queue_is_saved_while_its_blocks_wait_to_be_filled():
    paper = tiers(device=400, queue_blocks=4, fast={})
    paper.serve(conversation("a", 200))
    paper.kv_cache.device.acquire([], 400)
    paper.pass_time(0)
    assert held(paper, "a", 200) == {"fast": 200}


def test_an_offer_that_can_wait_outlasts_a_failing_disk():
    paper = tiers(fast={})
    paper.kv_cache.store.disks[0].writer.breaker.trip(OSError())
    paper.serve(conversation("a", 20))
    paper.pass_time(10)
    paper.evict_device()
    assert (held(paper, "a"), paper.kv_cache.store.stats()["fast"].drops) == ({"fast": 20}, {})


def test_a_failed_write_empties_the_queue_even_if_a_long_step_follows():
    paper = tiers(fast={})
    paper.io.widths["fast-write"] = 0
    paper.serve(conversation("a", 20))
    (write,) = paper.io.queues["fast-write"]
    paper.io.run("fast-write", write)
    write.error = OSError()
    paper.io.settle()
    paper.pass_time(10)
    assert (paper.kv_cache.store.pool.in_use, paper.kv_cache.store.stats()["fast"].drops) == (
        0,
        {"failing": 20},
    )


def test_a_short_conversation_passes_by_the_tiers_that_do_not_want_it():
    paper = tiers({"min_tokens": 160}, fast={"min_tokens": 200}, cold={"min_tokens": 64})
    for name, blocks in [("long", 10), ("short", 9), ("tiny", 3), ("last", 20)]:
        paper.serve(conversation(name, blocks))
    assert [held(paper, name) for name in ("long", "short", "tiny")] == [
        {"ram": 10},
        {"cold": 9},
        {},
    ]
    assert paper.kv_cache.store.stats()["ram"].drops == {"short": 3}


def test_slots_count_conversations_however_they_branch_and_grow():
    paper = tiers({"slots": 2}, fast={})
    shared = conversation("shared", 5)
    for name, blocks in [("a", 10), ("b", 12), ("a", 15), ("a", 15)]:
        paper.serve(shared + conversation(name, blocks))
        paper.evict_device()
    assert (paper.kv_cache.store.ram.conversations, paper.kv_cache.store.stats()["fast"].bytes) == (
        2,
        0,
    )
    paper.serve(shared + conversation("c", 15))
    assert [set(held(paper, name)) for name in "ab"] == [{"ram"}, {"fast"}]
    assert held(paper, "shared") == {"device": 5, "ram": 5, "fast": 5}


@pytest.mark.parametrize("name", ["ram", "fast"])
def test_a_reply_that_the_next_turn_left_out_takes_no_slot_and_no_write(name):
    paper = tiers({"slots": 1}, device=40, fast={}) if name == "ram" else tiers(device=40, fast={})
    paper.serve(conversation("a", 10) + conversation("thoughts", 8), prompt_blocks=10)
    if name == "ram":
        paper.evict_device()
    paper.serve(conversation("a", 14))
    paper.evict_device()
    assert (held(paper, "a"), held(paper, "thoughts")) == ({name: 14}, {})
    assert paper.kv_cache.store.stats()[name].drops == {"superseded": 8}


def test_a_conversation_larger_than_ram_reaches_the_disk_whole():
    paper = tiers({"size": 8}, fast={})
    paper.serve(conversation("a", 20))
    assert held(paper, "a") == {"device": 20, "ram": 8, "fast": 20}


def test_off_the_end_a_conversation_is_dropped_from_its_leaf():
    paper = tiers({"size": 32})
    for name in "ab":
        paper.serve(conversation(name, 20))
    assert (held(paper, "a"), paper.kv_cache.store.stats()["ram"].drops) == (
        {"ram": 12},
        {"full": 8},
    )


@pytest.mark.parametrize("tier", ["device", "ram", "fast"])
@pytest.mark.parametrize(("idle", "survivor"), [(0, "favoured"), (301, "b")])
def test_a_higher_rank_goes_later_until_it_is_idle(tier, idle, survivor):
    below = {"device": {}, "ram": {"ram": {"size": 20}}, "fast": {"fast": {"size": 30}}}[tier]
    paper = tiers(**below)
    paper.serve(conversation("favoured", 10), owner=FAVOURED)
    paper.kv_cache.store.set_policy({FAVOURED: 1}, lambda _: True)
    for name, seconds in [("b", 1), ("c", idle)]:
        if below:
            paper.evict_device()
        paper.pass_time(seconds)
        paper.serve(conversation(name, 10))
    if below:
        paper.evict_device()
    assert [name for name in ("favoured", "b") if held(paper, name).get(tier) == 10] == [survivor]


def test_under_the_floor_ram_is_given_back_with_no_write(caplog):
    paper = tiers({}, free_floor=100 * BLOCK, fast={})
    for name in "abc":
        paper.serve(conversation(name, 20))
    paper.io.free = 80 * BLOCK
    paper.pass_time(1)
    assert paper.kv_cache.store.pool.committed <= 40
    assert held(paper, "a") == {} and held(paper, "c")["ram"] == 20
    paper.io.free = 0
    paper.pass_time(1)
    paper.serve(conversation("d", 20))
    paper.evict_device()
    stats = paper.kv_cache.store.stats()
    assert (paper.kv_cache.store.pool.committed, stats["fast"].written_bytes) == (0, 0)
    assert stats["ram"].drops == {"memory": 80}
    assert ["freeFloor" in message for message in caplog.messages] == [True]


def test_ram_grows_only_into_what_the_host_can_spare():
    paper = tiers({}, free_floor=100 * BLOCK, fast={})
    for name in "abcdefgh":
        paper.io.free = (180 - paper.kv_cache.store.pool.committed) * BLOCK
        paper.pass_time(1)
        paper.serve(conversation(name, 20))
    assert paper.kv_cache.store.pool.committed <= 80
    assert held(paper, "a") == {"fast": 20}


def test_ram_that_has_grown_to_the_floor_turns_over_quietly(caplog):
    paper = tiers({})
    for name in "abcdefgh":
        paper.io.free = (50 - paper.kv_cache.store.pool.committed) * BLOCK
        paper.pass_time(1)
        paper.serve(conversation(name, 20))
    assert set(paper.kv_cache.store.stats()["ram"].drops) == {"full"} and not caplog.messages


def test_a_small_shortfall_of_memory_costs_ram_little():
    paper = tiers({"size": 400}, device=1, free_floor=BLOCK)
    rng = random.Random(0)
    for _ in range(3000):
        paper.serve(conversation(rng.randrange(600), 1))
    paper.io.free = 0
    before = paper.kv_cache.store.ram.used
    paper.pass_time(1)
    assert before - 8 * BLOCK <= paper.kv_cache.store.ram.used
    assert paper.kv_cache.store.pool.headroom >= 0


def test_memory_that_is_taken_and_not_yet_written_to_is_not_counted_as_free():
    paper = tiers({})
    paper.io.widths["kv-copy-out"] = 0
    paper.io.free = 50 * BLOCK
    for name in "abcdef":
        paper.pass_time(1)
        paper.serve(conversation(name, 20))
    assert 40 <= paper.kv_cache.store.pool.committed <= 52


def test_a_slow_disks_queue_gives_way_to_ram():
    paper = tiers({"size": 40}, queue_blocks=10, fast={})
    paper.io.widths["fast-write"] = 0
    for name in "abcdef":
        paper.serve(conversation(name, 20))
    assert held(paper, "e")["ram"] == 20
    assert paper.kv_cache.store.stats()["fast"].drops["queue"]


def test_ttl_counts_from_the_last_use_and_hands_down():
    paper = tiers(queue_blocks=4, fast={"ttl": 100}, cold={"ttl": 1000})
    for name in "ab":
        paper.serve(conversation(name, 20))
    paper.pass_time(90)
    paper.serve(conversation("a", 20))
    paper.pass_time(90)
    paper.pass_time(2)
    assert (held(paper, "a"), held(paper, "b")) == ({"device": 20, "fast": 20}, {"cold": 20})
    paper.pass_time(850)
    assert (held(paper, "b"), paper.kv_cache.store.stats()["cold"].drops) == ({}, {"expired": 20})


@pytest.mark.parametrize(("always", "restored"), [(False, 0), (True, 20)])
def test_a_tier_slower_than_recomputing_is_read_only_if_told_to(always, restored):
    paper = tiers(always_restore=always, fast={})
    paper.kv_cache.store.loader.prefill_seconds_per_token = 0.001
    paper.io.read_seconds = 1

    def come_back():
        paper.evict_device()
        return paper.serve(conversation("a", 20))

    assert [come_back() for _ in range(3)] == [0, 20, restored]
    assert (paper.kv_cache.store.stats()["fast"].restore_token is None) == (not always)
    spent = paper.kv_cache.store.stats()["fast"].restore_seconds
    assert spent == pytest.approx(2 if always else 1), "it is counted even with no rate"
    paper.io.read_seconds = 0.01
    paper.pass_time(301)
    assert [come_back() for _ in range(2)] == [20, 20], "it is measured again"
    assert paper.kv_cache.store.stats()["fast"].restore_token == pytest.approx(
        0.01 / 320, rel=always or 0.01
    )


@pytest.mark.parametrize("cold", [{}, {"cold": {"min_tokens": 8192}}, {"cold": {}}])
def test_a_flush_saves_the_best_that_fit_on_the_faster_disk_and_only_once(cold):
    paper = tiers({}, device=40, fast={"size": 30}, **cold)
    paper.kv_cache.store.set_policy({FAVOURED: 1}, lambda _: True)
    for name in ("favoured", "b", "c", "d", "e"):
        paper.pass_time(1)
        paper.serve(conversation(name, 10), owner=FAVOURED if name == "favoured" else None)
    paper.flush()
    saved = {name: held(paper, name).get("fast") for name in ("favoured", "b", "c", "d", "e")}
    assert {name: blocks for name, blocks in saved.items() if blocks} == {"favoured": 10, "e": 10}
    before = paper.kv_cache.store.stats()
    paper.flush()
    assert paper.kv_cache.store.stats() == before
    assert ("cold" in held(paper, "b")) == (cold == {"cold": {}})


def test_a_flush_saves_all_of_a_conversation_that_is_half_evicted():
    paper = tiers({}, fast={})
    for name in "ab":
        paper.serve(conversation(name, 15))
    paper.flush()
    assert held(paper, "a") == {"device": 5, "ram": 15, "fast": 15}


def test_the_budget_prefers_later_turns_and_remembers_those_it_dropped():
    paper = tiers(fast={"daily_write_budget": 4000 * BLOCK, "size": 10**6})
    for index in range(1500):
        paper.pass_time(DAY / 1500)
        paper.serve(conversation(f"{index}-", 16))
        if index % 20 == 0:
            for blocks in (17, 18):
                paper.evict_device()
                paper.serve(conversation(f"{index}-", blocks))
    kept = [index for index in range(750, 1500) if "fast" in held(paper, f"{index}-")]
    stats = paper.kv_cache.store.stats()["fast"]
    assert set(range(760, 1500, 20)) <= set(kept) and len(kept) < 150
    assert 3500 * BLOCK < stats.written_bytes <= 4000 * BLOCK and stats.drops["budget"]


def test_the_budget_lasts_every_day_and_no_24_hours_exceed_it():
    daily = 10**6
    rng = random.Random(0)
    writes = []
    budget = WriteBudget(daily, START)
    for minute in range(3 * 1440):
        now = START + 60 * minute
        if minute % 200 == 0:
            budget_state = budget.state()
            budget = WriteBudget(daily, now)
            assert budget.resume(budget_state, now) and len(budget_state) < 4096
        size = rng.randrange(1000, 15_000)
        if size <= budget.allowance(rng.random(), size, now):
            budget.charge(size, now)
            writes.append((minute, size))

    def spent(start, minutes):
        return sum(size for minute, size in writes if start <= minute < start + minutes)

    assert max(spent(start, 1440) for start, _ in writes) <= daily
    assert spent(0, 3 * 1440) > 2.7 * daily
    assert min(spent(start, 240) for start in range(0, 3 * 1440 - 240, 60)) > daily / 6 / 3


@pytest.mark.parametrize(
    "budget_state", [b"{", b"[]", b"\xff", b'{"version": 1, "spent": [[1, Infinity]]}']
)
def test_a_damaged_budget_state_is_no_crash(budget_state):
    assert not WriteBudget(1, START).resume(budget_state, START)


def test_history_is_bounded(monkeypatch):
    monkeypatch.setattr(eviction, "REMEMBERED_PROMPTS", 2)
    record = eviction.History().record
    turns = [round(record(conversation(name, 3), bytes(48), None, 0).promise) for name in "aabcab"]
    assert turns == [1, 2, 1, 1, 1, 1]


def test_a_shared_preamble_is_no_earlier_turn():
    preamble = conversation("preamble", 3)
    remembered = eviction.History()

    def record(keys, rest=b""):
        return remembered.record(keys, bytes(16 * len(keys)) + rest, None, 0)

    for index in range(50):
        short = record(preamble, b"why?")
        first = record(preamble + conversation(f"{index}-", 2))
    assert not (short.superseded or first.superseded)
    second = record(preamble + conversation("49-", 4))
    assert first.promise < 3 and second.promise == pytest.approx(first.promise + 1, abs=0.01)
    assert first.superseded


V2 = {
    "memory.max": "1000",
    "memory.current": "900",
    "memory.stat": "active_file 50\ninactive_file 7",
}
V1 = {
    "memory.limit_in_bytes": "1000",
    "memory.usage_in_bytes": "900",
    "memory.stat": "total_active_file 50\ntotal_inactive_file 7",
}


@pytest.mark.parametrize(
    ("own", "groups", "free"),
    [
        ("0::/", {"": V2}, 157),
        ("0::/pod/app", {"pod": V2, "pod/app": V2 | {"memory.max": "max"}}, 157),
        ("4:memory:/docker/abc\n0::/", {"memory": V1}, 157),
        ("4:memory:/", {"memory": V1 | {"memory.limit_in_bytes": str(2**63 - 4096)}}, 2048),
        ("0::/", {"": V2 | {"memory.max": "99999"}}, 2048),
    ],
)
def test_free_memory_is_the_least_of_the_machines_and_each_cgroups(tmp_path, own, groups, free):
    files = {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable: 2 kB", "proc/self/cgroup": own}
    for group, contents in groups.items():
        files |= {f"sys/fs/cgroup/{group}/{name}": text for name, text in contents.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_memory(tmp_path) == free


def test_a_run_that_finds_no_memory_takes_its_shorter_child_with_it(monkeypatch):
    paper = tiers({"size": 32})
    store = paper.kv_cache.store
    monkeypatch.setattr(store.pool, "has_room", lambda blocks: blocks <= 2)
    paper.serve(conversation("a", 6))
    paper.evict_device()
    assert held(paper, "a") == {}
    assert not store.ram.used
