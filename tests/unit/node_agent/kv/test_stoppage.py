"""A tier says that it has stopped exactly when it keeps nothing."""

from dataclasses import replace

import pytest

from support.paper_tiers import BLOCK, conversation, held, tiers


def causes(paper):
    paper.kv_cache.store.poll()
    stats = paper.kv_cache.store.stats()
    return {name: own.stopped_because for name, own in stats.items() if own.stopped_because}


@pytest.mark.parametrize(
    ("options", "stopped", "cause"),
    [
        ({"ram": {}, "fast": {}}, [], None),
        ({"fast": {"daily_write_budget": 1000 * BLOCK}}, [], None),
        ({"ram": {}, "fast": {}, "free_floor": 2**70}, ["ram", "fast"], "kv.ram.freeFloor"),
        ({"ram": {"size": 0.5}}, ["ram"], "less than one block, which is 4 KiB"),
        ({"fast": {"daily_write_budget": BLOCK}}, ["fast"], "is below the 8 KiB that one write"),
    ],
)
def test_a_tier_that_keeps_nothing_says_why(options, stopped, cause):
    paper = tiers(**options)
    for name in "abc":
        paper.serve(conversation(name, 15))
    found = causes(paper)
    assert list(found) == stopped and all(cause in each for each in found.values())
    assert bool(held(paper, "a").keys() - {"device"}) == (not stopped)


def test_a_minimum_above_the_longest_context_stops_a_tier_until_it_changes():
    paper = tiers(ram={"min_tokens": 2049})
    store = paper.kv_cache.store
    store.configure(replace(store.options, max_model_len=2048))
    assert causes(paper) == {"ram": "kv.ram.minTokens is above the longest context, 2,048 tokens"}
    store.configure(replace(store.options, max_model_len=2049))
    assert not causes(paper)
