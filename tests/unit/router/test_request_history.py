"""What a router remembers of its requests, and what it says of them."""

import asyncio
import itertools
import math
import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_core.errors import ModelNotFound, Unavailable
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.generate import Output, Timings
from lorakeet_core.protocol.state_stream import Load, RevisionState
from lorakeet_core.runtime import batches
from lorakeet_router.admin.traffic import lines_for_peer, read_peer_lines
from lorakeet_router.inference.request_record import Attempt, RequestRecord, Usage
from lorakeet_router.routing.cost import Backlog, Candidate, CostModel
from lorakeet_router.telemetry import request_history
from lorakeet_router.telemetry.explain import explanation
from lorakeet_router.telemetry.observer import RequestObserver
from lorakeet_router.telemetry.request_history import HistoryQuery, HistoryResult, RecordStore
from lorakeet_router.telemetry.traffic_stats import (
    KEPT_SECONDS,
    TrafficCounts,
    TrafficTimeline,
    total,
)
from lorakeet_router.tenants.limits import Limiter
from support.fleets import RATES, FedPool, chain

SQL = RevisionId("team/sql", "sha256:1")
IDS = map(str, itertools.count())


def served(call, seconds=1.0, timings=None):
    record = RequestRecord(next(IDS), outcome="ok", usage=Usage(161, 0, 1))
    record.attempts.append(Attempt(call.context, call.chosen, record.started))
    record.note_first_token(Output(timings=timings))
    record.first_token_seconds = seconds
    record.ended = record.started + seconds
    return record


def pool_of(size, **routing):
    return FedPool([f"agent-{number}" for number in range(size)], **routing)


@given(
    st.tuples(*[st.floats(0, 10)] * 4),
    st.integers(0, 1000),
    st.sampled_from(["slot", "ram", "disk", "absent"]),
)
def test_the_terms_shown_are_those_of_the_cost_that_decides(seconds, hits, level):
    queue, slot_wait, restore, weight = seconds
    costs = CostModel([RATES])
    candidate = Candidate(
        "", Backlog(1, queue, slot_wait, 1, queue / 2, 0.25), hits, restore, level
    )
    terms = costs.terms(candidate, 1000, weight)
    assert terms.first_token + terms.added_work == pytest.approx(
        costs.cost(candidate, 1000, weight)
    )


def test_an_explanation_shows_the_fleet_as_it_was_then():
    pool = pool_of(3)
    pool.report("agent-1", blocks=tuple(chain("chat", 8)))
    record = served(pool.assign(chain("chat", 10)))
    told = explanation(record, "r")
    assert told["choice"].startswith("agent-1 cost least, 132 ms against 644 ms on agent-")
    assert told["choice"].endswith("it held 128 tokens of the prompt.")
    assert [c["chosen"] for c in told["attempts"][0]["candidates"]] == [True, False, False]
    pool.report("agent-1", {"load": {"other": Load(30, 9000, 9000)}}, dropped_blocks=(b"chat 7",))
    pool.view.tick(1.0)
    assert explanation(record, "r") == told


@pytest.mark.parametrize(
    ("report", "routing", "reason"),
    [
        ({"holdings": (RevisionState(SQL, "ram"),)}, {}, "it had the adapter in RAM"),
        ({"gauges": {"load": {"other": Load(1, 5000)}}}, {}, "its queue was shorter"),
        ({"gauges": {"load": {"other": Load(9, 0, 0)}}}, {}, "added less to the time of other"),
        ({}, {}, "cost the same as"),
        ({}, {"policy": "round-robin"}, "The policy round-robin took agent-0"),
    ],
)
def test_the_choice_names_its_reason(report, routing, reason):
    pool = pool_of(2, **routing)
    pool.report("agent-1", **report)
    assert reason in explanation(served(pool.assign(chain("chat", 10), SQL)), "r")["choice"]


@pytest.mark.parametrize(
    ("timings", "cause"),
    [
        (Timings(queue=0.7, prefill=0.2), "700 ms, went to getting started on its agent"),
        (Timings(slot_wait=0.9), "waiting for an adapter slot"),
        (Timings(adapter_load=0.9, adapter_level="disk"), "loading its adapter from disk"),
        (Timings(restore=0.9, hit_tokens={"device": 1, "cold": 9}), "its prefix from cold."),
        (Timings(prefill=0.9), "the prefill of 161 tokens"),
        (Timings(prefill=0.1), "900 ms, went to the way between router and agent"),
    ],
)
def test_the_verdict_names_the_longest_wait(timings, cause):
    told = explanation(served(pool_of(1).assign(chain("chat", 10)), 1.0, timings), "r")
    assert told["verdict"].startswith("The first token took 1 s, against 322 ms predicted.")
    assert cause in told["verdict"]


def test_only_a_busy_agent_is_said_to_have_others_ahead():
    pool = pool_of(1)
    pool.assign(chain("other", 10))
    record = served(pool.assign(chain("chat", 10)), 1.0, Timings(queue=0.9))
    assert "waiting behind other requests" in explanation(record, "r")["verdict"]


async def test_a_record_that_cannot_be_counted_takes_no_other_with_it(caplog):
    observer = RequestObserver("r", SimpleNamespace(catalog=None), None, Limiter())
    call = pool_of(1).assign([])
    bad = served(call)
    good = served(call)
    bad.usage = None
    for record in (bad, good):
        observer.begin(record, {})
        observer.end(record)
    found = await observer.history.answer(HistoryQuery(traffic_since=0, request_id=good.id))
    assert found.explanation and found.traffic and not observer.history._records._running
    assert caplog.messages == [f"the request {bad.id} could not be counted"]


def test_percentiles_of_several_routers_are_those_of_all_their_requests():
    rng = random.Random(0)
    call = pool_of(1).assign([])
    routers = [TrafficCounts(), TrafficCounts()]
    times = sorted(rng.lognormvariate(-2, 1.5) for _ in range(1000))
    for seconds in times:
        routers[seconds > 0.5].add(served(call, seconds))
    for name, found in total(routers).to_json()["firstToken"].items():
        assert found == pytest.approx(times[math.ceil(int(name[1:]) * 10) - 1], rel=0.022)


def test_old_steps_go():
    timeline = TrafficTimeline(5)
    for now in range(1000, 5000):
        timeline.counts("agent", now).requests += 1
    steps = timeline.since(0, now)
    assert sum(step["agent"].requests for step in steps.values()) == KEPT_SECONDS
    assert len(timeline._steps) == len(steps) and list(timeline.since(4993, now)) == [4990, 4995]
    assert not timeline.since(0, now + KEPT_SECONDS)


@pytest.mark.parametrize("agents", [2, 64])
async def test_a_flood_evicts_neither_the_slow_nor_the_failed_and_takes_bounded_room(agents):
    kept = RecordStore()
    call = pool_of(agents).assign([])

    def add(record, error=None):
        kept.begin(record)
        if error:
            record.note_error(error, error)
        kept.end(record, 0)
        return record

    quick = add(served(call, 0.2))
    slow = add(served(call, 9))
    failed = add(served(call), Unavailable("lost"))
    for _ in range(request_history.MAX_SERVED + 1):
        last = add(served(call, 0.1))
        add(RequestRecord(next(IDS), ended=1), ModelNotFound("none"))
    assert await kept.find(quick.id) is None
    for record in (slow, failed, last):
        assert explanation(await kept.find(record.id), "r") == explanation(record, "r")
    assert [r.id for r in await kept.select("slowest", None, 2)] == [slow.id, failed.id]
    room = request_history.MAX_SERVED * 16 // max(agents, 16)
    recent = await kept.select("recent", None, 10**6)
    assert len(recent) == room + request_history.MAX_OF_OTHER_KINDS + 2


async def test_a_listing_is_of_one_moment_though_requests_end_meanwhile(monkeypatch):
    monkeypatch.setattr(batches, "TURN_SECONDS", 0)
    monkeypatch.setattr(request_history, "RECORDS_AT_A_TIME", 7)
    rng = random.Random(0)
    kept = RecordStore()
    call = pool_of(1).assign([])
    records = [served(call, rng.random()) for _ in range(200)]
    for record in records:
        kept.begin(record)
    listing = asyncio.create_task(kept.select("slowest", None, 20))
    for number, record in enumerate(records):
        await asyncio.sleep(0)
        kept.end(record, number)
    slowest = sorted(records, key=lambda record: -record.first_token_seconds)[:20]
    assert await listing == slowest == await kept.select("slowest", None, 20)


@pytest.mark.parametrize("steps", [0, 3])
async def test_a_peer_gets_the_whole_result_in_a_line_for_each_step(steps):
    counts = TrafficCounts(2, 1, first_tokens={-40: 2})
    traffic = {5 * step: {"": TrafficCounts(step), "agent": counts} for step in range(steps)}
    result = HistoryResult(traffic, {"stable": counts}, [{"error": "two\nlines"}], {"id": "a"})
    lines = await lines_for_peer(result)
    assert len(lines) == steps + 1 and await read_peer_lines(b"".join(lines)) == result
