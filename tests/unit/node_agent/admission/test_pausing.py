"""A tenant that holds more than its share gives way, on a virtual clock."""

import itertools
import random

import pytest

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_node_agent.admission.ticket import OVERSIZE_WAIT_SLICES, TIME_SLICE_SECONDS
from support.admission import SHARED, STEP_SECONDS, Pool


def test_places_in_the_batch_are_all_taken_alone_shared_equally_and_taken_back():
    pool = Pool()
    for _ in range(64):
        pool.start("greedy")
    assert pool.places == {"greedy": 32}
    pool.run(60)
    for _ in range(40):
        pool.start("other", tokens=20)
    assert pool.places == {"greedy": 16, "other": 16} and pool.admission.pauses == 16
    pool.run(120)
    assert pool.places == {"greedy": 32}


def test_a_tenant_never_pauses_its_own_replies():
    pool = Pool(slots=2, max_seqs=3, kv_tokens=1000)
    for adapter in "abcd":
        pool.start("only", adapter, prompt=600)
    pool.run(60)
    assert not pool.admission.pauses


def test_long_replies_in_every_slot_give_up_one_and_no_more():
    pool = Pool(pins=["third/pinned"])
    greedy = [pool.start("greedy", number % 12) for number in range(24)]
    pool.run(30)
    assert pool.runs(pool.start("other", "a", tokens=8))
    assert pool.admission.pauses == 2, "the replies of one adapter"
    pool.run(30)
    assert len({ticket.revision for ticket in greedy if pool.runs(ticket)}) == 7


def test_a_paused_reply_goes_before_its_tenants_backlog():
    pool = Pool(slots=2, max_seqs=4)
    first = [pool.start("greedy", adapter, tokens=8) for adapter in "ab"]
    pool.run(0.25)
    pool.start("other", "a")
    (paused,) = (ticket for ticket in first if not pool.runs(ticket))
    for ticket in [pool.start("greedy", adapter, tokens=8) for adapter in "ab" * 50]:
        ticket.waiting_since = 0  # As if it had waited for the load.
    pool.run(6)
    assert not paused.progress.most_tokens_left


def test_many_adapters_that_wait_for_slots_do_not_close_anothers():
    pool = Pool(slots=4)
    pool.start("other", "a", prompt=100_000, tokens=400)
    for number in range(20):
        pool.start("greedy", number)
    pool.run(3)
    assert pool.runs(pool.start("other", "a"))


def test_nor_do_they_close_a_shared_adapter_to_others():
    pool = Pool(slots=2)
    for adapter in (SHARED, *range(9)):
        pool.start("greedy", adapter)
    pool.run(30)
    assert pool.runs(pool.start("other", SHARED))


def test_a_prompt_that_fills_the_kv_gives_way_and_goes_on_later():
    pool = Pool(kv_tokens=10_000)
    greedy = pool.start("greedy", prompt=9900, tokens=50)
    assert pool.runs(pool.start("other", prompt=300, tokens=4)) and not pool.runs(greedy)
    pool.run(1)
    assert pool.runs(greedy)


def test_choices_that_share_a_prompt_count_it_once():
    pool = Pool(kv_tokens=10_000)
    for _ in range(20):
        pool.start("greedy", prompt=[5] * 2048)
    pool.start("other", prompt=4000)
    assert pool.places == {"greedy": 20, "other": 1}


def test_replies_that_outgrow_the_kv_are_those_of_the_largest_holder():
    pool = Pool(kv_tokens=10_000)
    for _ in range(9):
        pool.start("greedy", prompt=900)
    other = pool.start("other", prompt=900)
    pool.run(100)
    assert other.progress.generated == 400 and pool.places["greedy"] == 6


@pytest.mark.parametrize("count", [1, 4])
def test_requests_larger_than_a_share_get_time_slices_between_short_ones(count):
    pool = Pool(kv_tokens=10_000)
    pool.start("other", prompt=300, tokens=4)
    large = [pool.start("large", prompt=9900, tokens=60) for _ in range(count)]
    waits = []
    for _ in range(200):
        waits.append(pool.start("other", prompt=300, tokens=4))
        pool.run(0.5)
    pool.run(TIME_SLICE_SECONDS + 2)
    assert sum(ticket.progress.generated for ticket in large) >= 60
    delays = [ticket.admitted_at - ticket.arrived for ticket in waits]
    assert max(delays) <= TIME_SLICE_SECONDS + 1
    assert sum(map(bool, delays)) / len(delays) < 1 / OVERSIZE_WAIT_SLICES


def test_a_light_tenant_keeps_its_slot_between_its_requests():
    pool = Pool()
    for number in range(12):
        pool.start("greedy", number)
    for _ in range(30):
        assert pool.runs(pool.start("other", "a", tokens=1))
        pool.run(1)
    assert pool.admission.pauses == 1 and pool.places == {"greedy": 7}
    pool.run(TIME_SLICE_SECONDS)
    assert pool.places == {"greedy": 8}


@pytest.mark.parametrize("limits", [{"slots": 2}, {"max_seqs": 2}, {"kv_tokens": 9000}], ids=str)
def test_more_tenants_than_there_is_room_for_take_turns(limits):
    pool = Pool(**limits)
    tickets = [pool.start(tenant, "a", prompt=3000) for tenant in "vwxyz"]
    pool.run(200)
    tokens = [ticket.progress.generated for ticket in tickets]
    assert min(tokens) > 0.8 * max(tokens) and sum(tokens) > 0.95 * 2 * 200 / STEP_SECONDS
    assert pool.admission.pauses <= 2 * 200 / TIME_SLICE_SECONDS + 3


def test_a_time_slice_that_yields_no_token_makes_the_next_one_longer():
    pool = Pool(max_seqs=1)
    slow = pool.start("slow")
    pool.start("other")
    steps_run = []
    for _ in range(400):
        slow.progress.generated -= pool.runs(slow)  # It is still in its prompt.
        pool.run(STEP_SECONDS)
        steps_run.append(pool.runs(slow))
    lengths = [len(list(steps)) for is_running, steps in itertools.groupby(steps_run) if is_running]
    assert lengths[1] < lengths[2] < lengths[3]


@pytest.mark.parametrize(
    ("adapters", "prompt", "running"), [(1, 1, 28), (32, 1, 7), (1, 3000, 11)], ids=str
)
def test_replies_that_cannot_be_paused_leave_a_place_a_slot_and_kv(adapters, prompt, running):
    pool = Pool(kv_tokens=40_000)
    for number in range(32):
        pool.start("greedy", number % adapters, prompt=prompt, is_resumable=False, tokens=99)
    pool.run(2)
    assert pool.places["greedy"] == running
    assert pool.runs(pool.start("other", "a", prompt=2000, is_resumable=False))
    assert not pool.admission.pauses


@pytest.mark.parametrize(("is_shared", "running"), [(False, 28), (True, 8)])
def test_among_tenants_such_replies_count_at_their_longest(is_shared, running):
    pool = Pool(kv_tokens=10_000)
    pool.admission.note_tenant("other" if is_shared else "greedy")
    for _ in range(32):
        pool.start("greedy", tokens=1000, is_resumable=False)
    pool.run(240)
    assert pool.places == {"greedy": running}
    assert pool.runs(pool.start("other", prompt=100))


def test_trained_embeddings_wait_for_memory_and_give_way_too():
    extras = {f"greedy/{number}": 30 for number in range(8)} | {"other/a": 45}
    pool = Pool(extras=extras)
    for number in range(8):
        pool.start("greedy", number)
    pool.run(2)
    assert pool.places == {"greedy": 3} and pool.runs(pool.start("greedy", "plain"))
    assert pool.runs(pool.start("other", "a")) and pool.admission.pauses == 2
    assert pool.admission.slots.used.extras_bytes == 75


def test_pins_take_only_half_of_that_memory():
    extras = dict.fromkeys(["t/a", "t/b"], 30) | {"t/large": 80}
    pool = Pool(extras=extras, pins=["t/a", "t/b", "t/plain"])
    assert pool.runs(pool.start("t", "b"))
    assert [pin.name for pin in pool.admission.slots.pins] == ["t/a", "t/plain"]
    assert not pool.admission.slots.could_ever_load(RevisionId("t/large", "t/large"))


@pytest.mark.parametrize("seed", range(8))
def test_beside_any_flood_a_small_request_starts_at_once_and_every_reply_ends(seed):
    rng = random.Random(seed)
    extras = {f"greedy/{number}": rng.choice([0, 0, 20, 45]) for number in range(12)}
    pool = Pool(rng.randint(2, 8), rng.randint(2, 32), 20_000, extras | {"other/a": 10})
    tickets = []
    for _ in range(60):
        for _ in range(rng.randint(0, 3)):
            size = {"tokens": rng.choice([2, 40]), "prompt": rng.choice([10, 3000, 9000])}
            tickets.append(pool.start("greedy", rng.choice([None, *range(12)]), **size))
        if rng.random() < 0.3:
            tickets.append(pool.start("other", "a", tokens=2, prompt=rng.choice([10, 5000])))
            assert pool.runs(tickets[-1])
        pool.run(0.5)
    while pool.admission.running:
        pool.run(5)
    assert not any(ticket.progress.most_tokens_left for ticket in tickets)
