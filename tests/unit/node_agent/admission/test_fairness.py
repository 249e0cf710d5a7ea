"""Tenants' fair order in the queue and in the engine, and the watchdog of an engine that hangs."""

from collections import Counter

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.common import HEARTBEAT_SECONDS
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_core.protocol.load import RequestProgress
from lorakeet_core.protocol.state_stream import Rates
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory
from lorakeet_node_agent.admission.fair_order import AGEING_SECONDS, TokenUsage, fair_order
from lorakeet_node_agent.admission.queue import Admission
from lorakeet_node_agent.admission.ticket import Ticket
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.watchdog import HANG_SECONDS, Watchdog
from support.fake_tier_io import device_only, step


def ticket(tenant, tokens=100, arrived=0.0, revision=None):
    return Ticket(revision, arrived, RequestProgress(tokens - 1, SamplingParams(1)), tenant)


def serve(admission, count):
    """Admit and finish one request at a time."""
    for _ in range(count):
        ((admitted, _),) = admission.advance(0).admitted
        admission.leave(admitted, 0)
        yield admitted


def test_tenants_get_equal_tokens_whatever_the_size_and_number_of_their_requests():
    admission = Admission(AdapterMemory.of_slots(1), 1, 300)
    for tenant, tokens, count in [("small", 10, 900), ("large", 100, 90), ("flood", 50, 1000)]:
        for _ in range(count):
            admission.enqueue(ticket(tenant, tokens))
    served = Counter()
    for each in serve(admission, 520):
        served[each.tenant] += each.tokens
    assert len(served) == 3 and max(served.values()) < 1.15 * min(served.values())


def test_replies_that_run_long_count_in_full():
    admission = Admission(AdapterMemory.of_slots(1), 8, 300)
    admission.enqueue(ticket("quiet", 8000))
    next(serve(admission, 1))
    for _ in range(50):
        admission.enqueue(
            Ticket(None, 0, RequestProgress(10, SamplingParams(9000, stop_tokens=(1,))), "flood")
        )
    running = [each for each, _ in admission.advance(0).admitted]
    for each in running:
        each.progress.generated = 3000
    admission.enqueue(quiet := ticket("quiet", 8000, arrived=1))
    admission.leave(running[0], 1)
    assert admission.advance(1).admitted == [(quiet, None)]


def test_a_lighter_tenant_cannot_keep_the_only_slot_from_a_heavier_one():
    x = RevisionId("a/x", "1")
    y = RevisionId("b/y", "2")
    admission = Admission(AdapterMemory.of_slots(1), 16, 300)
    last = None
    admission.slots.set_policy({x: 0, y: 0}, [])
    admission.enqueue(ticket("a", 16_000))
    next(serve(admission, 1))
    heavy = ticket("a", arrived=1, revision=x)
    for now in range(int(AGEING_SECONDS) + 4):
        admission.enqueue(light := ticket("b", arrived=now, revision=y))
        if now == 1:
            admission.enqueue(heavy)
        admission.advance(now)
        if last:
            admission.leave(last, now)
        while (slot := admission.advance(now) and admission.slots[0]).loading:
            admission.slots.loaded(slot.index, now)
        last = light
    assert heavy in admission.running


def test_priority_orders_a_tenants_own_requests_until_one_has_aged():
    high = RevisionId("a/high", "1")
    low = RevisionId("a/low", "2")
    tickets = [
        ticket("b"),
        ticket("a", 100, 1, low),
        *(ticket("a", 100, at, high) for at in (2, 3)),
    ]

    def order(now):
        found = fair_order(tickets, TokenUsage(1000), lambda t: 1000 * (t.revision == high), now)
        return [each.arrived for each in found]

    assert order(4) == [0, 2, 3, 1]
    assert order(1 + AGEING_SECONDS) == [0, 1, 2, 3]


def add(scheduler, name, tokens):
    request = EngineRequest(name, [2] * tokens, SamplingParams(1), name.encode(), tenant=name[0])
    scheduler.add(request)


def test_a_quiet_tenants_prompt_runs_alone_ahead_of_a_long_one_whose_steps_then_shorten():
    scheduler = device_only(200, step_tokens=32)
    add(scheduler, "long", 2000)
    assert [step(scheduler) for _ in range(8)] == [{"long": 32}] * 8
    add(scheduler, "quiet", 40)
    steps = [step(scheduler) for _ in range(4)]
    assert steps == [{"quiet": 32}, {"quiet": 8}, {"long": 8}, {"long": 8}]


def test_a_full_batch_of_a_heavy_tenant_misses_at_most_every_second_step():
    scheduler = device_only(200, step_tokens=32)
    for number in range(8):
        scheduler.add(EngineRequest(f"h{number}", [number], SamplingParams(99), b"", tenant="h"))
    for _ in range(30):
        step(scheduler)
    sizes = []
    for number in range(5):
        add(scheduler, f"light {number}", 3)
        sizes.append(len(step(scheduler)))
    assert sizes == [9, 1, 9, 1, 9], "until the light tenant has had a token, nobody is heavy"


def test_equal_tenants_share_a_step_and_none_starves():
    scheduler = device_only(400, step_tokens=32)
    for name in "abcd":
        add(scheduler, name, 8)
    assert step(scheduler) == dict.fromkeys("abcd", 8)
    add(scheduler, "x", 3000)
    for _ in range(20):
        step(scheduler)
    add(scheduler, "y", 3000)
    assert sum("x" in step(scheduler) for _ in range(200)) > 40


def test_an_engine_has_hung_after_far_longer_than_its_steps_take():
    def seconds_to_notice(prefill_token):
        watchdog = Watchdog()
        beats = 0
        watchdog.note_report(Rates(prefill_token=prefill_token))
        while not watchdog.has_hung:
            watchdog.note_beat()
            beats += 1
        watchdog.note_report(Rates())
        assert not watchdog.has_hung
        return beats * HEARTBEAT_SECONDS

    assert HANG_SECONDS < seconds_to_notice(1e-4) < 2 * HANG_SECONDS
    assert seconds_to_notice(0.1) > 512 * 0.1 * 10
