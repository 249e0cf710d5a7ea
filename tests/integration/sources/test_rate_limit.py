"""The hub's RateLimit header, against a hub on loopback."""

from types import SimpleNamespace

import pytest
from huggingface_hub.utils import parse_ratelimit_headers

from lorakeet_core.config.secrets import read_secret
from lorakeet_core.errors import SourceFault
from lorakeet_core.protocol.desired_state import Credentials, SourcePolicy
from lorakeet_node_agent.sources import http, rate_limits
from lorakeet_node_agent.sources.access import SourceAccess, SourceLocation
from support.sites import Answer, Hub, Site

USED_UP = {"RateLimit": '"api";r=0;t=200', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}


@pytest.fixture
def hub(monkeypatch, a):
    with Site() as storage, Hub(storage) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr(http, "FIRST_PAUSE_SECONDS", 0.001)
        hub.push("team/sql", {"": a})
        yield hub


async def test_a_used_up_token_asks_nothing_until_the_reset_and_holds_up_no_other(hub, monkeypatch):
    async def list_files(secret):
        async with access.open(SourceLocation("hf://team/sql", secret=secret)) as source:
            return await source.list_files()

    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(rate_limits, "time", clock)
    access = SourceAccess()
    secrets = {name: read_secret({"stringData": {"token": f"hush-{name}"}}) for name in "ab"}
    access.update(SourcePolicy(), Credentials(secrets))
    hub.fail("/revision/", Answer(429, headers=USED_UP))
    for _ in range(2):
        with pytest.raises(SourceFault, match="until the hub's rate limit resets") as caught:
            await list_files("a")
        assert caught.value.retry_after == parse_ratelimit_headers(USED_UP).reset_in_seconds + 1
    assert len(hub.requests) == 1
    assert await list_files("b")
    clock.monotonic = lambda: 201
    assert await list_files("a")


async def test_a_429_with_requests_left_is_retried_as_any_other(hub, fetch):
    hub.fail("/revision/", Answer(429, headers={"RateLimit": '"api";r=10;t=200'}))
    assert await fetch("hf://team/sql")
