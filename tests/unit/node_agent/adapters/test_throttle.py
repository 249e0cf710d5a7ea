"""When background work may start. The clock is virtual."""

import asyncio
import selectors
from types import SimpleNamespace

import pytest

from lorakeet_node_agent.adapters import throttle
from lorakeet_node_agent.adapters.throttle import Throttle


class Clock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout):
        self.now += timeout
        return []


@pytest.fixture
def starts(monkeypatch):
    """Return when each task begins. Requests are in flight during the spans in `busy`."""
    clock = Clock()
    monkeypatch.setattr(throttle, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def run(seconds, busy, count, is_on):
        pacer = throttle.Pacer()
        began = []
        pacer.is_on = is_on
        for span in busy:
            for at, requests in zip(span, (1, 0), strict=True):
                loop.call_at(at, pacer.note_requests, requests)

        async def work(limit):
            async with limit.take("t/a"):
                began.append(clock.now - 100)
                await asyncio.sleep(seconds)

        await asyncio.sleep(100)
        await asyncio.gather(*map(work, ([Throttle(1, pacer), Throttle(1, pacer)] * count)[:count]))
        return pytest.approx(began)

    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    yield lambda seconds, *busy, is_on=True: loop.run_until_complete(run(seconds, busy, 3, is_on))
    loop.close()


def test_with_no_recent_request_it_runs_at_full_speed(starts):
    assert starts(0.25, (0, 80)) == [0, 0, 0.25]


def test_an_agent_that_has_just_started_is_not_held_back(starts):
    assert starts(0.25, (0, 1000), is_on=False) == [0, 0, 0.25]


def test_between_requests_it_goes_a_task_at_a_time_and_waits_for_a_gap(starts):
    assert starts(0.25, (0, 99), (101, 102)) == [0, 0.75, 2]


@pytest.mark.parametrize(("seconds", "gap"), [(0.25, 2.25), (500, 9)])
def test_it_still_gets_done_with_no_gap_and_past_a_task_that_hangs(starts, seconds, gap):
    assert starts(seconds, (0, 1000)) == [0, gap, 2 * gap]
