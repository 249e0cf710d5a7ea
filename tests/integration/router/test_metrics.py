"""The router's metrics stay few, whatever clients send and however many adapters come and go."""

import asyncio
import hashlib
import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import (
    Access,
    ApiKey,
    CanaryEntry,
    Catalog,
    CatalogEntry,
    TenantLimits,
)
from lorakeet_core.runtime import batches
from lorakeet_router.fleet.directory import Directory, Target
from lorakeet_router.inference.request_record import RequestRecord, Usage
from lorakeet_router.telemetry import request_metrics
from lorakeet_router.telemetry.fleet_metrics import MAX_UNMET_PINS
from lorakeet_router.telemetry.metric_groups import IDLE_SECONDS
from lorakeet_router.telemetry.observer import RequestObserver
from lorakeet_router.telemetry.request_metrics import MAX_CANARIES
from lorakeet_router.telemetry.scrape import SAMPLES_AT_A_TIME
from lorakeet_router.tenants.auth import Caller
from lorakeet_router.tenants.limits import Limiter

READY = Condition(True, "Ready")
OUTRANKED = Condition(False, "Outranked")


def digest(text):
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def entry(name, priority=0):
    """With all that gives an adapter series of its own: a canary, and an unmet pin."""
    canary = CanaryEntry("default", digest(f"next {name}"), 50, "base")
    status = AdapterStatus(READY, READY, OUTRANKED, revision=digest(name))
    return CatalogEntry("default", priority, 0.0, status, canary=canary)


def samples_in(page):
    families = text_string_to_metric_families(page.decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def owners(samples, name):
    return {key[1] for key in samples if key[0] == name}


@pytest.fixture
def bare():
    """Metrics with no router around them."""
    catalog = Catalog(base_models={"base": "default"})
    fleet = SimpleNamespace(catalog=catalog, pools={}, live={}, awaiting_agent=Counter())
    limiter = Limiter()
    tokenizers = SimpleNamespace(own={}, capacity=lambda: 1, loads=0, evictions=0)
    observer = RequestObserver("r", fleet, tokenizers, limiter)

    def end(tenant="t", adapter=None, **fields):
        target = Target("default", adapter and RevisionId(adapter, digest(adapter)))
        caller = Caller(tenant, None, TenantLimits())
        fields = {"outcome": "ok", "usage": Usage(10, 4, 3)} | fields
        record = RequestRecord("id", caller=caller, target=target, **fields)
        observer.begin(record, {})
        observer.end(record)

    async def scrape():
        return samples_in(b"".join(await observer.scrape()))

    return SimpleNamespace(fleet=fleet, limiter=limiter, observer=observer, end=end, scrape=scrape)


async def test_unknown_models_add_no_series_and_those_of_deleted_adapters_go(route):
    async def answer(send):
        await send("x", finish="length")

    async def ask(models):
        async def post(model):
            body = {"model": model, "prompt": "x", "max_tokens": 1}
            async with client.post(
                str(http.base_url.join("/v1/completions")), json=body
            ) as response:
                ids.add(response.headers["x-request-id"])
                return response.status

        return Counter([await post(model) for model in models])

    def publish(adapters):
        fleet._directory = Directory(replace(fleet.catalog, adapters=adapters))

    names = [f"default/a{number}" for number in range(500)]
    ids = set()
    async with route(*[answer] * len(names)) as http, aiohttp.ClientSession() as client:
        fleet = http.seen.router.fleet

        async def scrape():
            return samples_in((await http.admin.get("/metrics")).content)

        await ask(["first"])
        before = await scrape()
        assert await ask(digest(str(number)) for number in range(5000)) == {404: 5000}
        after = await scrape()
        assert after.keys() == before.keys()
        assert not any(key[0].endswith("_created") for key in after)
        assert after["lorakeet_requests_total", "model_not_found", ""] == 5001

        publish({name: entry(name) for name in names})
        assert await ask(names) == {200: 500}
        used = await scrape()
        assert owners(used, "lorakeet_canary_percent") == set(names)
        values = {value for key in used for value in key[1:]}
        assert not values & ids and not re.search("[0-9a-f]{12}", " ".join(values))

        publish({})
        assert (await scrape()).keys() - before.keys() == {
            ("lorakeet_tenant_requests_total", "ok", "default")
        }


async def test_a_scrape_of_ten_thousand_adapters_is_capped_and_shares_the_loop(bare, monkeypatch):
    monkeypatch.setattr(batches, "TURN_SECONDS", 0)
    names = [f"t{number % 5000}/a{number}" for number in range(10_000)]
    adapters = {name: entry(name, priority=number // 10) for number, name in enumerate(names)}
    bare.fleet.catalog = replace(bare.fleet.catalog, adapters=adapters)
    for name in names:
        bare.end(name.partition("/")[0], name, first_token_seconds=0.1)

    turns = 0
    scrape = asyncio.create_task(bare.observer.scrape())
    while not scrape.done():
        turns += 1
        await asyncio.sleep(0)
    page = b"".join(scrape.result())
    assert set(Counter(re.findall(rb"(?m)^# TYPE .*", page)).values()) == {1}
    samples = samples_in(page)
    assert turns > len(samples) / SAMPLES_AT_A_TIME and len(samples) < 40_000
    assert owners(samples, "lorakeet_adapter_pin_unmet") == set(names[-MAX_UNMET_PINS:])
    assert len(owners(samples, "lorakeet_canary_percent")) == MAX_CANARIES
    tokens = {k[1]: n for k, n in samples.items() if k[0] == "lorakeet_tenant_output_tokens_total"}
    assert len(tokens) == request_metrics.MAX_TENANTS + 2
    assert (tokens["t0"], tokens["_other"], sum(tokens.values())) == (6, 24_000, 30_000)
    tokens = {k[1]: n for k, n in samples.items() if k[0] == "lorakeet_adapter_output_tokens_total"}
    assert tokens == dict.fromkeys(names[: request_metrics.MAX_ADAPTERS], 3) | {"_other": 27_000}


async def test_a_suspended_adapter_has_a_state_of_its_own(bare):
    reasons = "Ready", "Suspended", "Suspended", "WrongShape"
    conditions = [Condition(reason == "Ready", reason) for reason in reasons]
    adapters = {
        f"t/{number}": CatalogEntry("default", 0, 0.0, AdapterStatus(*[condition] * 3))
        for number, condition in enumerate(conditions)
    }
    bare.fleet.catalog = replace(bare.fleet.catalog, adapters=adapters)
    samples = await bare.scrape()
    states = {key[1]: count for key, count in samples.items() if key[0] == "lorakeet_adapters"}
    assert states == {"ready": 1, "suspended": 2, "not_ready": 1}


async def test_an_idle_adapter_gives_up_its_series_only_for_room(bare, monkeypatch):
    async def adapters():
        return owners(await bare.scrape(), "lorakeet_adapter_last_used_timestamp_seconds")

    monkeypatch.setattr(request_metrics, "MAX_ADAPTERS", 2)
    names = "t/idle", "t/busy", "t/late"
    bare.fleet.catalog = replace(bare.fleet.catalog, adapters={n: entry(n) for n in names})
    bare.end(adapter="t/idle", started=-2 * IDLE_SECONDS)
    assert await adapters() == {"t/idle"}
    bare.end(adapter="t/busy")
    bare.end(adapter="t/late")
    assert await adapters() == {"t/busy", "_other"}
    bare.end(adapter="t/late")
    assert await adapters() == {"t/busy", "t/late", "_other"}


async def test_an_idle_tenant_is_forgotten_only_for_room_or_with_its_last_key(bare, monkeypatch):
    async def tenants():
        return owners(await bare.scrape(), "lorakeet_tenant_prompt_tokens_total") - {"", "_other"}

    monkeypatch.setattr(request_metrics, "MAX_TENANTS", 4)
    long_ago = -2 * IDLE_SECONDS
    for tenant in ("idle", "gone", "running"):
        bare.end(tenant, started=long_ago)
    bare.limiter.running["running"] = 2
    assert await tenants() == {"idle", "gone", "running"}
    access = Access(requires_keys=True, keys={"hash": ApiKey("idle", "keys/one")})
    bare.fleet.catalog = replace(bare.fleet.catalog, access=access)
    assert await tenants() == {"idle", "running"}
    for tenant in ("third", "fourth", "fifth"):
        bare.end(tenant)
    assert await tenants() == {"running", "third", "fourth"}
    bare.end("fifth")
    bare.limiter.running.update(sixth=1, seventh=2)
    samples = await bare.scrape()
    in_flight = "lorakeet_tenant_requests_in_flight"
    assert [samples[in_flight, tenant] for tenant in ("running", "fifth", "_other")] == [2, 0, 3]


async def test_a_reply_is_timed_against_its_prediction_and_a_cut_one_only_to_its_first_token(bare):
    assert (await bare.scrape())["lorakeet_requests_total", "agent_lost", "default"] == 0
    chosen = SimpleNamespace(agent="a")
    context = SimpleNamespace(candidates=[])
    attempts = [SimpleNamespace(predicted_seconds=0.25, chosen=chosen, context=context)]
    for outcome in ("ok", "aborted"):
        times = {"started": 100.0, "first_token_seconds": 0.5, "ended": 102.5}
        bare.end(outcome=outcome, attempts=attempts, **times)
    bare.end(outcome="overloaded", attempts=attempts, usage=Usage())
    samples = await bare.scrape()
    for name, count, total in (
        ("time_to_first_token_seconds", 2, 1.0),
        ("predicted_time_to_first_token_seconds", 2, 0.5),
        ("first_token_actual_to_predicted_ratio", 2, 4.0),
        ("request_duration_seconds", 1, 2.5),
        ("time_per_output_token_seconds", 1, 1.0),
    ):
        found = (samples[f"lorakeet_{name}_{part}", "default"] for part in ("count", "sum"))
        assert tuple(found) == (count, total), name
    bucket = "lorakeet_time_to_first_token_seconds_bucket"
    assert [samples[bucket, edge, "default"] for edge in ("0.25", "0.5", "+Inf")] == [0, 2, 2]
