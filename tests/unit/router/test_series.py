"""Plain counters and histograms make the same page as prometheus_client's own."""

import random
from itertools import chain

import pytest
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from lorakeet_router.telemetry.scrape import render
from lorakeet_router.telemetry.series import Counters, Histograms

BUCKETS = (0.005, 0.25, 1, 30)
LABELS = ("tenant", "side")


@pytest.mark.parametrize("updates", [0, 1, 2000])
async def test_the_page_is_the_same(updates):
    rng = random.Random(updates)
    registry = CollectorRegistry()
    counter = Counter("tokens", "Some.", LABELS, registry=registry)
    histogram = Histogram("seconds", "More.", LABELS, registry=registry, buckets=BUCKETS)
    counters = Counters("tokens", "Some.", LABELS)
    histograms = Histograms("seconds", "More.", LABELS, BUCKETS)
    for _ in range(updates):
        labels = str(rng.randrange(150)), rng.choice(["", 'a "b"\n'])
        tokens = rng.choice([0, 1, 10**7])
        seconds = rng.choice([0, *BUCKETS, rng.lognormvariate(0, 4)])
        counter.labels(*labels).inc(tokens)
        counters.series[labels] += tokens
        histogram.labels(*labels).observe(seconds)
        histograms.observe(labels, seconds)
    expected = [line for line in generate_latest(registry).splitlines() if b"_created" not in line]
    pieces = await render(chain(counters.parts(), histograms.parts()))
    assert b"".join(pieces).splitlines() == expected
