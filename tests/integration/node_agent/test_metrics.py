"""What an agent shows to Prometheus."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lorakeet_core.errors import BadRequest, Unavailable
from lorakeet_node_agent.stats import WAITS
from support.agents import PROMPT
from support.waiting import until


async def scrape(running):
    """With no token. Values by name, or by name and the values of any further labels."""
    async with httpx.AsyncClient(trust_env=False) as client:
        text = (await client.get(f"{running.url}/metrics")).raise_for_status().text
    values = defaultdict(dict)
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            assert (labels.pop("pool"), labels.pop("agent")) == ("default", "one")
            assert name.startswith("lorakeet_agent_") and not name.endswith("_created")
            if labels:
                values[name.removeprefix("lorakeet_agent_")]["/".join(labels.values())] = value
            else:
                values[name.removeprefix("lorakeet_agent_")] = value
    return dict(values), text


def nonzero(values):
    return {label: value for label, value in values.items() if value}


async def test_requests_are_counted_in_series_that_were_there_from_the_start(start, known):
    async with start(maxSeqs=1) as one:
        await one.desire(known["a"])
        await until(lambda: one.agent.gauges().tiers)
        before, _ = await scrape(one)
        for _ in range(2):
            await one.generate(known["a"], 5, tenant="hush")
        with pytest.raises(BadRequest):
            await one.generate(None, prompt=[])
        served, text = await scrape(one)
        long = [asyncio.create_task(one.generate(None, 16000)) for _ in range(3)]
        await until(lambda: (one.agent.requests.running, one.agent.requests.waiting) == (1, 2))
        busy, _ = await scrape(one)
        for task in long:
            task.cancel()
        await until(lambda: not len(one.agent.requests))
        after, _ = await scrape(one)
    assert (busy["requests_running"], busy["requests_waiting"], busy["seats"]) == (1, 2, 1)
    assert nonzero(after["requests_total"]) == {"ok": 2, "invalid_request": 1, "aborted": 3}
    tokens = [served[f"{kind}_tokens_total"] for kind in ("prompt", "cached", "output")]
    assert tokens == [2 * len(PROMPT), 32, 10]
    assert nonzero(served["kv_hit_tokens_total"]) == {"device": 32}
    assert served["wait_seconds_count"] == dict.fromkeys(WAITS, 2)
    whole = served["time_to_first_token_seconds_sum"]
    assert sum(served["wait_seconds_sum"].values()) == pytest.approx(whole)
    assert served["process_resident_memory_bytes"] and served["process_cpu_seconds_total"]
    for name in ("requests_total", "adapter_loads_total", "kv_dropped_blocks_total"):
        assert before[name].keys() == after[name].keys() and not nonzero(before[name])
    assert before["kv_faults_total"]["slow/ram"] == 0
    for secret in ("hush", known["a"].id.name, known["a"].id.digest[7:19]):
        assert secret not in text


async def test_slots_loads_evictions_and_failures(start, known):
    pinned = replace(known["a"], holders=("one",))
    async with start() as one:
        assert nonzero((await scrape(one))[0]["slots"]) == {"empty": 2}
        await one.desire(pinned, known["b"], known["c"], known["d"], pin=(pinned.id,))
        await until(lambda: one.state.holding(pinned.id).pinned)
        for name in "bcb":
            await one.generate(known[name])
        await until(lambda: not len(one.agent.requests))
        assert nonzero((await scrape(one))[0]["slots"]) == {"pinned": 1, "idle": 1}
        fails = mock.patch.object(one.engine, "read_adapter", side_effect=MemoryError)
        with fails, pytest.raises(Unavailable):
            await one.generate(known["d"])
        one.agent.pool.loader.ram.remove(known["c"].id.digest)
        long = [asyncio.create_task(one.generate(r, 16000)) for r in (pinned, known["c"])]
        await until(lambda: one.agent.requests.running == 2)
        values, _ = await scrape(one)
        for task in long:
            task.cancel()
    assert nonzero(values["slots"]) == {"pinned": 1, "in_use": 1}
    assert values["adapter_loads_total"] == {"ram": 2, "disk": 1, "remote": 2}
    assert (values["adapter_evictions_total"], values["adapter_load_failures_total"]) == (3, 1)
    for place in ("store", "ram"):
        assert 0 < values[f"adapter_{place}_bytes"] < values[f"adapter_{place}_size_bytes"]


async def test_memory_is_counted_by_state_and_leaves_only_so_many_slots_empty(start, known):
    pinned = replace(known["a"], holders=("one",))
    size = 2**20
    async with start(slots="auto", adapters={"deviceSize": size}) as one:
        await one.desire(pinned, known["c"], pin=(pinned.id,))
        await one.generate(known["c"])
        await until(lambda: one.state.holding(pinned.id).pinned and not len(one.agent.requests))
        await until(lambda: one.state.holding(known["c"].id).level == "slot")
        a, c = (one.state.holding(known[name].id).footprint.bytes for name in "ac")
        values, _ = await scrape(one)
    free = size - a - c
    assert 0 < a < c
    assert values["adapter_memory_bytes"] == {"pinned": a, "in_use": 0, "idle": c, "free": free}
    assert values["adapter_memory_size_bytes"] == size
    assert values["adapter_memory_pin_size_bytes"] == size / 2
    assert values["slots"]["empty"] == free // ((a + c) // 2)
