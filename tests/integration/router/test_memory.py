"""A router collects garbage seldom, so what a request leaves in a cycle stays for long."""

import asyncio
import gc
import weakref

import pytest

from lorakeet_core.runtime import gc as collector
from lorakeet_router.api import handler
from lorakeet_router.api.reply import Reply
from lorakeet_router.http.exchange import Exchange
from support.waiting import until


@pytest.fixture(autouse=True)
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("ticks", [False, True], ids=["before a tick", "after a tick"])
async def test_a_hang_up_frees_its_request_and_its_reply_at_once(route, monkeypatch, ticks):
    monkeypatch.setattr(handler, "TICK_SECONDS", 0.01 if ticks else 60)

    async def endless(send):
        await send("Hello there")
        await asyncio.Event().wait()

    def alive():
        return {weakref.ref(each) for each in gc.get_objects() if type(each) in (Exchange, Reply)}

    body = {"model": "base", "prompt": "Hi", "stream": True}
    async with route(endless) as http:
        before = alive()
        async with http.stream("POST", "/v1/completions", json=body):
            made = alive() - before
            assert {type(each()) for each in made} == {Exchange, Reply}
            if ticks:
                await until(lambda: any(getattr(each(), "_quiet_seconds", 0) for each in made))
        await until(lambda: not any(each() for each in made))


async def test_a_quiet_router_still_collects_cycles(route, monkeypatch):
    monkeypatch.setattr(collector, "LONGEST_FULL_SECONDS", 0.01)

    class Cycle:
        def __init__(self):
            self.itself = self

    async with route():
        cycle = weakref.ref(Cycle())
        await until(lambda: cycle() is None)
