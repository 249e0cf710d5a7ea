import os
import threading

import pytest

from lorakeet_core.errors import RateLimited
from lorakeet_core.protocol.catalog import TenantLimits
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.telemetry import logs
from lorakeet_router.tenants.auth import Caller
from lorakeet_router.tenants.limits import Limiter


def caller(tenant="a", **limits):
    return Caller(tenant, "key", TenantLimits(**limits))


def retry_after(limiter, who, now):
    try:
        limiter.enter(who, now)
    except RateLimited as error:
        return error.retry_after
    return None


@pytest.mark.parametrize("rate", [1, 7, 1000])
def test_a_minutes_worth_of_requests_may_come_at_once_and_then_they_are_paced(rate):
    limiter = Limiter()
    a = caller(requests_per_minute=rate)
    start = 1e6
    assert [retry_after(limiter, a, start) for _ in range(rate)] == [None] * rate
    for _ in range(3):
        assert retry_after(limiter, a, start) == pytest.approx(60 / rate, rel=1e-3)
    assert retry_after(limiter, caller("b", requests_per_minute=rate), start) is None
    assert retry_after(limiter, a, start + 60 / rate) is None
    assert retry_after(limiter, a, start + 60 / rate)


def test_a_prompt_over_the_token_limit_is_served_and_paid_off():
    limiter = Limiter()
    a = caller(tokens_per_minute=600)
    assert retry_after(limiter, a, 0) is None
    limiter.spend_tokens(a, 1000, 0)
    assert retry_after(limiter, a, 10) == pytest.approx(30)
    assert retry_after(limiter, caller(tokens_per_minute=6000), 10) is None, "it was raised"
    assert retry_after(limiter, a, 41) is None


def test_requests_at_once_count_those_on_other_routers():
    limiter = Limiter()
    a = caller(max_requests=3)
    limiter.running_elsewhere = {"a": 1}
    assert [retry_after(limiter, a, 0) for _ in range(3)] == [None, None, 1]
    limiter.leave(a)
    limiter.leave(a)
    assert limiter.running["a"] == 0


def test_a_usage_log_that_is_not_read_holds_up_nothing_and_tears_no_line(monkeypatch):
    monkeypatch.setattr(logs, "MAX_UNWRITTEN_BYTES", 200_000)
    monkeypatch.setattr(logs, "CLOSE_SECONDS", 60)
    reading, writing = os.pipe()
    log = logs.UsageLog(writing)
    lines = []
    for number in range(5000):
        log.observe(RequestRecord(str(number)))
    with os.fdopen(reading, "rb") as pipe:
        reader = threading.Thread(target=lambda: lines.extend(pipe))
        reader.start()
        log.close()
        os.close(writing)
        reader.join()
    assert 0 < log.dropped == 5000 - len(lines)
    assert all(line.startswith(b'{"version":1,') and line.endswith(b"}\n") for line in lines)
