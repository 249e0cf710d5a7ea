"""What a change of each setting does to running tiers, on a `TierIO` that moves no data."""

import pytest

from lorakeet_node_agent.kv import maintenance
from lorakeet_node_agent.kv.disk.tier import OPENING_SECONDS
from lorakeet_node_agent.kv.disk.write_budget import DAY
from support.paper_tiers import BLOCK, conversation, held, tiers
from support.tiers import changed

OFF = {"size": 0}
LARGE = {"size": 10_000 * BLOCK}


def change(paper, **changes):
    paper.options = changed(paper.options, **changes)
    paper.kv_cache.configure(paper.options)
    paper.pass_time(0)


def fill(paper, names, blocks=20):
    for name in names:
        paper.pass_time(1)
        paper.serve(conversation(name, blocks))
    paper.evict_device()


def where(paper, names):
    """The nearest tier that has all of each conversation."""
    whole = ([tier for tier, count in held(paper, name).items() if count == 20] for name in names)
    return [tiers[0] if tiers else None for tiers in whole]


def drops(paper):
    return {
        name: stats.drops for name, stats in paper.kv_cache.store.stats().items() if stats.drops
    }


@pytest.mark.parametrize(
    ("smaller", "kept"), [({"size": 40 * BLOCK}, 2), ({"slots": 1}, 1), (OFF, 0)]
)
def test_ram_that_shrinks_demotes_its_oldest_and_gives_the_memory_back(smaller, kept):
    paper = tiers({}, queue_blocks=4, fast=OFF, cold={})
    fill(paper, "abcdef")
    change(paper, ram=smaller)
    assert where(paper, "abcdef") == ["cold"] * (6 - kept) + ["ram"] * kept
    assert (paper.kv_cache.store.pool.committed, drops(paper)) == (20 * kept, {})


def test_what_stays_in_ram_is_moved_together_so_that_slabs_go_back():
    paper = tiers({}, device=1)
    fill(paper, map(str, range(40)), blocks=1)
    fill(paper, kept := [str(name) for name in range(0, 40, 4)], blocks=1)
    change(paper, ram={"size": 10 * BLOCK})
    assert [held(paper, name, 1) for name in kept] == [{"ram": 1}] * 10
    assert (paper.kv_cache.store.pool.committed, drops(paper)) == (12, {"ram": {"full": 30}})


@pytest.mark.parametrize(("size", "kept"), [(50 * BLOCK, 2), (0, 0)])
def test_a_disk_that_shrinks_loses_nothing_through_a_short_queue(size, kept):
    paper = tiers(queue_blocks=16, fast={}, cold={})
    fill(paper, "abcdef")
    change(paper, fast={"size": size})
    assert where(paper, "abcdef") == ["cold"] * (6 - kept) + ["fast"] * kept
    stats = paper.kv_cache.store.stats()["fast"]
    assert (stats.size, drops(paper)) == (size, {}) and stats.bytes <= size


def test_every_tier_may_change_at_once():
    paper = tiers({"size": 40}, queue_blocks=4, fast={}, cold=OFF)
    fill(paper, "abcde")
    paper.serve(conversation("f", 20))
    change(paper, device_size=0, ram=OFF, fast={"size": 30 * BLOCK}, cold=LARGE)
    assert set(where(paper, "abcdef")) == {"fast", "cold"} and not drops(paper)


def test_a_disk_that_never_opens_holds_up_a_shrink_only_for_a_while():
    paper = tiers({}, fast=OFF)
    fill(paper, "a")
    paper.io.widths["fast-write"] = 0
    change(paper, ram=OFF, fast=LARGE)
    assert where(paper, "a") == ["ram"] and not paper.kv_cache.store.stats()["fast"].failing
    paper.pass_time(OPENING_SECONDS)
    assert paper.kv_cache.store.stats()["fast"].failing and not paper.kv_cache.store.pool.committed


@pytest.mark.parametrize("limit", [OFF, {"ttl": 1}])
def test_one_tick_moves_little_of_a_large_excess(limit):
    paper = tiers(device=1, fast={}, cold={})
    fill(paper, map(str, range(100)), blocks=1)
    paper.pass_time(1)
    paper.kv_cache.configure(changed(paper.options, fast=limit))
    paper.kv_cache.tick()
    fast, cold = paper.kv_cache.store.disks
    assert len(cold.runs) == maintenance.RUNS_PER_TICK and paper.kv_cache.has_pending_work
    paper.pass_time(0)
    assert (len(fast.runs), len(cold.runs)) == (0, 100)


def test_a_tier_shrinks_even_while_new_conversations_outrun_the_disk_below():
    paper = tiers({}, queue_blocks=4, fast={})
    fill(paper, "abcdef")
    paper.io.widths["fast-write"] = 0
    change(paper, ram={"size": 40 * BLOCK})
    assert paper.kv_cache.store.ram.used > 100 * BLOCK
    fill(paper, "ghijkl")
    assert paper.kv_cache.store.ram.used <= 40 * BLOCK


@pytest.mark.parametrize("name", ["ram", "fast"])
def test_a_tier_is_switched_on_off_and_on_again_and_keeps_its_counts(name):
    paper = tiers(fast=OFF)
    paper.serve(conversation("a", 20))
    for offloads in (1, 2):
        change(paper, **{name: LARGE})
        paper.evict_device()
        assert paper.serve(conversation("a", 20)) == 20
        change(paper, **{name: OFF})
        stats = paper.kv_cache.store.stats()[name]
        assert (stats.size, stats.bytes, stats.restore_token, stats.failing) == (0, 0, None, False)
        assert (stats.spills, stats.hit_tokens) == (offloads, offloads * 320)


def test_ram_that_grows_is_used():
    paper = tiers({"size": 20, "slots": 1}, queue_blocks=4)
    change(paper, ram={"size": 80 * BLOCK, "slots": 4})
    fill(paper, "abcd")
    assert where(paper, "abcd") == ["ram"] * 4


def test_what_was_handed_to_a_disk_that_is_now_off_is_handed_down_again():
    paper = tiers({"size": 40}, fast={}, cold=OFF)
    fill(paper, "ab")
    assert held(paper, "a") == {"ram": 20, "fast": 20}
    change(paper, fast=OFF)
    change(paper, ram=OFF, cold=LARGE)
    assert where(paper, "ab") == ["cold", "cold"]


@pytest.mark.parametrize("name", ["ram", "fast"])
def test_min_tokens_holds_for_what_comes_and_leaves_what_is_there(name):
    paper = tiers(**{name: {}}, cold={})
    for conversation_name, min_tokens in [("a", 0), ("b", 400), ("c", 320)]:
        change(paper, **{name: {"min_tokens": min_tokens}})
        fill(paper, conversation_name)
    assert where(paper, "abc") == [name, "cold", name]


def test_a_higher_floor_takes_memory_back_and_a_lower_one_lets_ram_fill():
    paper = tiers({})
    paper.io.free = 100 * BLOCK
    fill(paper, "a")
    change(paper, free_floor=200 * BLOCK)
    assert not paper.kv_cache.store.pool.committed
    change(paper, free_floor=0)
    fill(paper, "b")
    assert where(paper, "ab") == [None, "ram"]


def test_a_ttl_counts_from_the_last_use_whenever_it_is_set():
    paper = tiers(fast={"ttl": 100}, cold={})
    fill(paper, "a")
    change(paper, fast={"ttl": 1000})
    paper.pass_time(500)
    fill(paper, "b")
    assert where(paper, "ab") == ["fast", "fast"]
    change(paper, fast={"ttl": 300})
    assert where(paper, "ab") == ["cold", "fast"]


def test_what_was_written_today_counts_against_any_later_budget():
    paper = tiers(fast={})

    def left_with(blocks):
        change(paper, fast={"daily_write_budget": blocks and blocks * BLOCK})
        left = paper.kv_cache.store.stats()["fast"].budget_left
        return left and left // BLOCK

    fill(paper, "a")
    assert [left_with(blocks) for blocks in (None, 1000, 100)] == [None, 979, 0]
    fill(paper, "b")
    assert left_with(1000) == 979
    fill(paper, "c")
    assert where(paper, "abc") == ["fast", None, "fast"]
    paper.pass_time(1.1 * DAY)
    assert left_with(100) == 100


def test_the_devices_cap_bounds_what_is_cached_and_not_what_runs():
    paper = tiers({}, device=100)
    for name in "abcd":
        paper.serve(conversation(name, 20))
    change(paper, device_size=40 * BLOCK)
    assert where(paper, "abcd") == ["ram", "ram", "device", "device"]
    device = paper.kv_cache.device
    paper.kv_cache.release([], device.acquire([], 5), [], None)
    assert device.occupied == 35, "it evicts, though it has empty blocks"
    paper.serve(conversation("long", 100))
    assert held(paper, "long", 100) == {"device": 40, "ram": 100}
    change(paper, device_size=None)
    assert [paper.serve(conversation(name, 20)) for name in "abc"] == [20] * 3
    assert device.occupied == 100
