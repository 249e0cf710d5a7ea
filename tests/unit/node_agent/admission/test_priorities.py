"""A tenant's batch work yields to its chats, and no other tenant notices."""

import random

import pytest

from lorakeet_node_agent.admission.slot_table import Moves, Slot
from lorakeet_node_agent.admission.ticket import TIME_SLICE_SECONDS, Ticket
from support.admission import Pool

BATCH = 10
LIMITS = {"seats": {"max_seqs": 4}, "slots": {"slots": 4}, "KV": {"kv_tokens": 4500}}
each_resource = pytest.mark.parametrize("limits", LIMITS.values(), ids=LIMITS)


def start(pool, tenant, adapter, priority=0, **options):
    return pool.start(tenant, adapter, prompt=1000, priority=priority, **options)


@each_resource
@pytest.mark.parametrize("backlog", [4, 100])
def test_a_chat_pauses_batch_work_however_old_which_then_goes_on(limits, backlog):
    pool = Pool(**limits)
    batch = [start(pool, "t", number % 8, BATCH, tokens=80) for number in range(backlog)]
    pool.run(12)
    chat = start(pool, "t", "chat", tokens=4)
    assert pool.runs(chat) and pool.admission.pauses
    pauses = pool.admission.pauses
    pool.run(1)
    assert not chat.progress.most_tokens_left and pool.admission.pauses == pauses
    while pool.admission.running:
        pool.run(5)
    assert not any(ticket.progress.most_tokens_left for ticket in batch)


@each_resource
def test_the_least_urgent_yields_and_an_equal_does_not(limits):
    pool = Pool(**limits)
    tickets = [start(pool, "t", n, priority) for n, priority in enumerate([5, 2**63 - 1, 5, 0])]
    assert pool.runs(start(pool, "t", "first", -(2**63)))
    assert [pool.runs(ticket) for ticket in tickets] == [True, False, True, True]
    assert not pool.runs(start(pool, "t", "equal", 5)) and pool.admission.pauses == 1


@each_resource
def test_a_chat_is_next_if_nothing_can_be_paused(limits):
    pool = Pool(**limits)
    for number in range(20):
        start(pool, "t", number, BATCH, tokens=60, is_resumable=False)
    pool.run(12)
    chats = [start(pool, "t", f"chat {number}", tokens=60) for number in range(4)]
    pool.run(4)
    assert all(map(pool.runs, chats))


def test_replies_that_outgrow_the_kv_are_the_batch_work():
    pool = Pool(kv_tokens=4500)
    batch = start(pool, "t", None, BATCH)
    chats = [start(pool, "t", None) for _ in range(3)]
    pool.run(40)
    assert all(map(pool.runs, chats)) and not pool.runs(batch)


@each_resource
def test_another_tenant_takes_its_share_from_the_batch_work(limits):
    pool = Pool(**limits)
    tickets = []
    for number, priority in enumerate([0, BATCH, 0, 0]):
        tickets.append(start(pool, "t", number, priority))
        pool.run(0.25)
    assert pool.runs(start(pool, "other", "a", 2**63 - 1))
    assert [pool.runs(ticket) for ticket in tickets] == [True, False, True, True]


@each_resource
def test_the_most_urgent_priority_pauses_no_other_tenant(limits):
    pool = Pool(**limits)
    others = [start(pool, "other", number, BATCH) for number in range(2)]
    for number in range(12):
        start(pool, "t", number, -number)
        pool.run(0.5)
    assert [ticket.progress.generated for ticket in others] == [24, 24]
    assert pool.places == {"t": 2, "other": 2}


@pytest.mark.parametrize("limits", [{"max_seqs": 1}, {"slots": 1}], ids=str)
def test_ever_more_urgent_requests_do_not_renew_a_time_slice(limits):
    pool = Pool(**limits)
    start(pool, "t", "a")
    other = start(pool, "other", "a")
    for number in range(round(TIME_SLICE_SECONDS) + 1):
        start(pool, "t", number, -1 - number)
        pool.run(1)
    assert other.progress.generated


def test_a_chat_takes_its_tenants_own_slot_and_not_one_that_another_has_just_used():
    pool = Pool(slots=4)
    warm = [start(pool, "other", number, tokens=1).revision for number in range(2)]
    for number in range(2):
        start(pool, "t", number, BATCH)
    pool.run(1)
    assert pool.runs(start(pool, "t", "chat"))
    assert all(map(pool.admission.slots.is_resident, warm))


def test_a_backlog_of_batch_work_leaves_a_chat_its_own_pass():
    pool = Pool(max_seqs=1)
    for _ in range(70):
        start(pool, "t", None, BATCH)
    pool.admission.advance = lambda now: Moves()
    start(pool, "t", None, BATCH)
    assert "t" in pool.admission.backlogged
    start(pool, "t", None)
    assert "t" not in pool.admission.backlogged


def history(seed, priority_of):
    """Return how far each request of a random load has come after each second."""
    rng = random.Random(seed)
    pool = Pool(rng.randint(2, 6), rng.randint(2, 12), 20_000)
    tickets = []
    progress = []
    for _ in range(40):
        for tenant in rng.choices("aaabc"[: rng.randint(3, 5)], k=rng.randint(0, 3)):
            size = {"tokens": rng.choice([2, 40]), "prompt": rng.choice([10, 3000, 9000])}
            size |= {"is_resumable": rng.random() < 0.9, "priority": priority_of(tenant)}
            tickets.append(pool.start(tenant, rng.choice([None, *range(6)]), **size))
        pool.run(1)
        progress.append([ticket.progress.generated for ticket in tickets])
    for _ in range(200):
        pool.run(5 if pool.admission.running or pool.admission.waiting else 0)
    assert not any(ticket.progress.most_tokens_left for ticket in tickets)
    return progress


@pytest.mark.parametrize("seed", range(4))
def test_one_priority_a_tenant_changes_nothing_and_with_any_mix_all_replies_end(seed, monkeypatch):
    # Ties fall in the order of sets, which would differ from run to run.
    monkeypatch.setattr(Ticket, "__hash__", lambda ticket: ticket.prompt[0])
    monkeypatch.setattr(Slot, "__hash__", lambda slot: slot.index)
    assert history(seed, {"a": -9, "b": 0, "c": 9}.get) == history(seed, lambda _: 0)
    rng = random.Random(seed)
    history(seed, lambda _: rng.randint(-2, 2))
