"""Adapters of different sizes share one budget, on a virtual clock."""

from unittest import mock

import pytest

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_core.protocol.load import RequestProgress
from lorakeet_node_agent.admission.adapter_memory import MAX_SLOTS, AdapterMemory
from lorakeet_node_agent.admission.queue import DRAIN_AFTER_SECONDS, Admission
from lorakeet_node_agent.admission.ticket import OVERSIZE_WAIT_SLICES, TIME_SLICE_SECONDS, Ticket

ROOM = Footprint(100, 100, 0, MAX_SLOTS)


class Known(dict):
    """Gives every revision a priority, by default 0."""

    def get(self, revision, _):
        return super().get(revision.name, 0)


class Pool:
    """An adapter is named `tenant/name`, and its revision's digest is its size."""

    def __init__(self, kv_tokens=10**9, room=ROOM, **memory):
        memory = AdapterMemory(room, 40, **memory)
        pin_room = memory.pin_room(None, counts_slots=False)
        self.admission = Admission(
            memory, 256, 300, kv_tokens, lambda r: Footprint.of_adapter(int(r.digest)), pin_room
        )
        self.table = self.admission.slots
        self.priorities = Known()
        self.now = 0.0
        self.pin()

    def pin(self, *pins, warmed=()):
        revisions = (
            [RevisionId(name, str(size)) for name, size in each] for each in (pins, warmed)
        )
        self.table.set_policy(self.priorities, *revisions)
        self.settle()

    def start(self, name, size=0, tokens=10, prompt=()):
        self.now += 0.001
        revision = RevisionId(name, str(size)) if size else None
        progress = RequestProgress(1, SamplingParams(tokens))
        ticket = Ticket(revision, self.now, progress, name.partition("/")[0], prompt)
        self.admission.enqueue(ticket)
        self.settle()
        return ticket

    def finish(self, *tickets):
        for ticket in tickets:
            self.admission.leave(ticket, self.now)
            self.settle()

    def settle(self):
        while (moves := self.admission.advance(self.now)).loads or moves.paused:
            for load in moves.loads:
                self.table.loaded(load.slot, self.now)
            for ticket in moves.paused:
                self.admission.leave(ticket, self.now)
                self.admission.requeue(ticket, self.now)

    def runs(self, ticket):
        return ticket in self.admission.running

    @property
    def resident(self):
        return {slot.revision.name.partition("/")[2] for slot in self.table}


def test_a_large_adapter_evicts_only_what_it_needs_by_priority_and_then_by_age():
    pool = Pool()
    pool.priorities["t/0"] = 1
    for number in range(10):
        pool.finish(pool.start(f"t/{number}", 10))
    pool.start("t/large", 25)
    assert pool.resident == {"large", *"0456789"}


def test_nothing_is_evicted_for_a_load_that_must_wait_anyway():
    pool = Pool()
    pool.finish(pool.start("t/spare", 10))
    pool.start("t/busy", 80)
    assert not pool.runs(pool.start("t/large", 40))
    assert pool.resident == {"spare", "busy"}


def test_small_adapters_cannot_starve_a_large_one_which_drains_only_what_it_needs():
    pool = Pool()
    running = [pool.start(f"t/{number}", 10, tokens=1 + number) for number in range(10)]
    large = pool.start("t/large", 30)
    pool.now += DRAIN_AFTER_SECONDS
    assert pool.runs(pool.start("t/3", 10)), "this one is not in the way"
    for number in range(3):
        assert not pool.runs(large)
        pool.finish(running[number])
        if number < 2:
            assert not pool.runs(pool.start(f"t/{number}", 10))
            assert not pool.runs(pool.start(f"t/new-{number}", 1))
    assert pool.runs(large)


def test_no_tenant_takes_the_memory_that_comes_free_for_a_pin():
    pool = Pool()
    running = [pool.start(f"a/{number}", 10, tokens=1 + number) for number in range(10)]
    pool.pin(("b/pin", 30))
    for number in range(3):
        pool.finish(running[number])
        pool.start(f"a/new-{number}", 10)
    assert "pin" in pool.resident


def test_a_tenants_share_is_of_the_memory_however_few_its_adapters():
    pool = Pool()
    greedy = [pool.start(f"greedy/{number}", 33) for number in range(3)]
    modest = [pool.start(f"modest/{number}", 1) for number in range(30)]
    assert all(map(pool.runs, modest)) and sum(map(pool.runs, greedy)) == 2
    assert not pool.runs(pool.start("modest/large", 40)), "that would take it over its share"


def test_tenants_take_turns_at_a_number_of_slots_though_each_adapter_fills_one():
    pool = Pool(room=Footprint(80, 80, 0, 2))
    *_, last = (pool.start(f"{tenant}/a", 40) for tenant in "xyz")
    pool.now += TIME_SLICE_SECONDS
    pool.settle()
    assert pool.runs(last)


def test_other_tenants_short_requests_cannot_starve_an_adapter_larger_than_a_share():
    pool = Pool()
    running = [pool.start(f"busy/{number}", 10) for number in range(10)]
    large = pool.start("large/a", 60)
    for number in range(10, 10 + 4 * (OVERSIZE_WAIT_SLICES + 1) * int(TIME_SLICE_SECONDS)):
        pool.now += 0.25
        running.append(pool.start(f"busy/{number}", 10))
        pool.finish(running.pop(0))
    assert pool.runs(large)


def test_an_adapter_that_is_due_a_time_slice_keeps_the_slot_that_it_was_loading_into():
    pool = Pool()
    with mock.patch.object(pool, "settle"):
        large = pool.start("large/a", 80)
        (load,) = pool.admission.advance(pool.now).loads
        pool.now += OVERSIZE_WAIT_SLICES * TIME_SLICE_SECONDS
        small = pool.start("small/a", 30)
        pool.admission.advance(pool.now)
    pool.table.loaded(load.slot, pool.now)
    pool.settle()
    assert pool.runs(large) and not pool.runs(small)
    pool.now += TIME_SLICE_SECONDS
    pool.settle()
    assert pool.runs(small)


def test_a_tenant_with_a_reply_under_way_holds_up_no_other_tenants_loads():
    pool = Pool()
    running = [pool.start(f"busy/{number}", 10) for number in range(10)]
    pool.start("large", tokens=1000)
    large = pool.start("large/a", 60)
    pool.now += OVERSIZE_WAIT_SLICES * TIME_SLICE_SECONDS
    for ticket in running:
        ticket.admitted_at = pool.now  # None can be paused for a time slice yet.
    pool.finish(running[0])
    assert large.is_oversize and pool.runs(pool.start("busy/new", 10))


def test_pins_take_half_of_the_memory_and_their_successors_leave_room_for_the_largest():
    pool = Pool()
    pins = [("t/a", 30), ("t/b", 30), ("t/c", 20)]
    pool.pin(*pins, warmed=[("t/d", 20), ("t/e", 10)])
    assert [pin.name for pin in pool.table.pins] == ["t/a", "t/c"]
    assert pool.resident == set("ace")


def test_spare_adapters_leave_when_replies_need_their_memory_but_not_for_a_shared_prefix():
    pool = Pool(kv_tokens=3200, kv_token_bytes=1 / 16)
    for number in range(10):
        pool.finish(pool.start(f"t/{number}", 10))
    for _ in range(4):
        pool.start("t", prompt=[1] * 1024)
    assert len(pool.resident) == 10
    pool.start("t", prompt=[2] * 1024)
    assert pool.resident == set("456789")


def test_adapters_that_are_loaded_for_waiting_requests_leave_less_kv_to_share():
    pool = Pool(kv_tokens=4000, kv_token_bytes=1 / 16)
    for number in range(20):
        pool.start(f"flood/{number}", 5, prompt=[number] * 384)
    assert pool.runs(pool.start("quiet", prompt=[99] * 384))
    left_by_adapters = 4000 - 16 * pool.table.used.bytes
    assert sum(ticket.kv_tokens for ticket in pool.admission.running) <= left_by_adapters


@pytest.mark.parametrize(("kv_token_bytes", "left"), [(1, {"new"}), (0, {"old", "new"})])
def test_an_idle_adapter_leaves_if_kv_could_use_its_memory(kv_token_bytes, left):
    pool = Pool(kv_token_bytes=kv_token_bytes)
    pool.finish(pool.start("t/old", 10))
    pool.now += 300
    pool.finish(pool.start("t/new", 10))
    assert pool.resident == left


def test_on_a_cpu_only_adapters_in_use_may_exceed_the_ram_for_adapters():
    pool = Pool(idle_bytes=25)
    running = [pool.start(f"t/{number}", 10) for number in range(10)]
    assert all(map(pool.runs, running))
    pool.finish(*running)
    assert pool.resident == {"8", "9"}


@pytest.mark.parametrize("ram", [50, 100])
def test_on_a_cpu_a_tenant_within_its_share_of_the_ram_keeps_its_adapters_until_idle(ram):
    pool = Pool(idle_bytes=ram)
    pool.finish(pool.start("quiet/own", 20))

    def sweep():
        pool.now += 200
        for number in range(12):
            pool.finish(pool.start(f"sweep/{number}", 10))
        assert pool.table.used.bytes == ram

    sweep()
    assert "own" in pool.resident
    sweep()
    assert "own" not in pool.resident


def test_on_a_cpu_a_tenants_share_of_the_ram_holds_up_no_load():
    pool = Pool(idle_bytes=100)
    pool.finish(pool.start("quiet/own", 40))
    pool.now += 10
    assert all(pool.runs(pool.start(f"busy/{number}", 40)) for number in range(2))


@pytest.mark.parametrize(
    ("slots", "max_pinned", "pins"),
    [(8, None, 4), (8, 7, 7), (8, 0, 0), (None, 7, 7), (1, None, 0)],
)
def test_a_number_of_slots_or_pins_holds_for_adapters_of_the_highest_rank(slots, max_pinned, pins):
    lora_bytes = (slots or 8) * 10
    memory = AdapterMemory(Footprint(lora_bytes + 6, lora_bytes, 6, slots or MAX_SLOTS), 10)
    room = memory.pin_room(max_pinned, counts_slots=slots is not None)
    assert room.slots == pins
    assert Footprint(pins * 10 + 3, pins * 10, 3, pins).fits_in(room)
    assert not pins or Footprint.of_adapter(10).fits_in(memory.room.minus(room))
