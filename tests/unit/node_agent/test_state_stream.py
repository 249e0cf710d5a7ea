"""A busy agent's news shares updates, and urgent news never waits."""

import asyncio
import random
from contextlib import aclosing

import pytest

from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.state_stream import Gauges, OverrideStatus
from lorakeet_node_agent.reconcile import state_stream
from lorakeet_node_agent.reconcile.state_stream import BURST_UPDATES, AdapterListing, StateFeed
from lorakeet_router.routing.pool import PROVISIONAL_SECONDS
from support.fleets import INFO


def new_feed():
    return StateFeed(INFO, Gauges, lambda: AdapterListing({}, {}, {}))


@pytest.mark.parametrize(
    "urgent",
    [
        StateFeed.send_heartbeats,
        StateFeed.adapters_changed,
        lambda feed: feed.overrides_changed(OverrideStatus()),
    ],
)
async def test_a_burst_goes_at_once_and_later_changes_merge_until_urgent_news(urgent, monkeypatch):
    monkeypatch.setattr(state_stream, "BUSY_INTERVAL_SECONDS", 600)
    rng = random.Random(0)
    feed = new_feed()
    held = set()
    told = set()

    def step():
        changes = {bytes([key]): rng.random() < 0.5 for key in rng.sample(range(30), 5)}
        held.difference_update(changes)
        held.update(key for key, is_cached in changes.items() if is_cached)
        feed.blocks_changed(DEVICE, changes)

    def check(update):
        told.difference_update(update.dropped_blocks)
        told.update(update.blocks)
        assert told == held

    async with aclosing(feed.updates(serving=True)) as updates:
        for _ in range(BURST_UPDATES):
            step()
            check(await anext(updates))
        for _ in range(3):
            waiting = asyncio.ensure_future(anext(updates))
            for _ in range(50):
                step()
                await asyncio.sleep(0)
            assert not waiting.done()
            urgent(feed)
            check(await waiting)


async def test_news_that_was_held_back_goes_by_itself_while_its_blocks_are_provisional(monkeypatch):
    assert 2 * state_stream.BUSY_INTERVAL_SECONDS < PROVISIONAL_SECONDS
    monkeypatch.setattr(state_stream, "BURST_UPDATES", 1)
    feed = new_feed()
    async with aclosing(feed.updates(serving=True)) as updates:
        for key in (b"a", b"b", b"c"):
            feed.blocks_changed(DEVICE, {key: True})
            assert (await anext(updates)).blocks == (key,)
