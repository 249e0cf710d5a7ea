"""The figures that the admin port puts together from two routers, for all and for one tenant."""

import contextlib
import json
import time
from dataclasses import replace

import pytest

from lorakeet_core.catalog.api_keys import hash_key
from lorakeet_core.errors import NotFound
from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import Access, ApiKey, CatalogEntry
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.generate import Timings
from lorakeet_router.admin.auth import AdminAuth
from lorakeet_router.admin.traffic import Traffic
from lorakeet_router.http.large_json import object_pieces
from lorakeet_router.telemetry import request_history
from lorakeet_router.telemetry.request_history import Listing
from support.waiting import until

YES = Condition(True, "Yes")
READY = AdapterStatus(YES, YES, YES, revision="sha256:1")
ADAPTERS = {
    "a/shared": CatalogEntry("default", 0, 0, READY, shared_with=("*",)),
    "a/idle": CatalogEntry("default", 0, 0, READY),
    "b/own": CatalogEntry("default", 0, 0, READY),
}
ACCESS = Access(True, {hash_key(t.encode()): ApiKey(t, f"keys/{t}") for t in "ab"})


async def answers(send):
    await send("fine", finish="length")


async def decoded(reply):
    return json.loads(b"".join(object_pieces(await reply)))


async def ask(http, tenant, model, client_id="", **fields):
    body = {"model": model, "prompt": "hello", "max_tokens": 20} | fields
    headers = {"Authorization": f"Bearer {tenant}", "x-request-id": client_id}
    response = await http.post("/v1/completions", json=body, headers=headers)
    await until(lambda: not http.seen.router._handler.observer.history._records._running)
    return response.headers["x-request-id"]


@pytest.fixture
def two_routers(route):
    """Yields the first router's Traffic, and a client of each router."""

    @contextlib.asynccontextmanager
    async def start(first_replies, second_replies):
        options = {"adapters": ADAPTERS, "access": ACCESS, "guard": AdminAuth("admin")}
        async with (
            route(*[answers] * first_replies, **options) as first,
            route(*[answers] * second_replies, **options) as second,
        ):
            router = first.seen.router
            routers = {"second": str(second.admin.base_url)}
            catalog = replace(router.fleet.catalog, stamp=Stamp(1, 1), routers=routers)
            await router.fleet._catalogs.publish(catalog)
            await until(lambda: router.fleet.catalog is catalog)
            yield Traffic(router.fleet, router._handler.observer.history, "admin"), first, second

    return start


async def test_a_tenant_gets_only_the_requests_of_its_keys_from_every_router(two_routers):
    async with two_routers(3, 3) as (traffic, first, second):
        made = {"a": [], "b": []}
        for http in (first, second):
            for tenant, model in (("a", "a/shared"), ("b", "a/shared"), ("b", "b/own")):
                made[tenant].append(await ask(http, tenant, model, "same"))
        await ask(second, "nobody", "base")
        made["c"] = []
        used = {"a": {"a/shared": 2}, "b": {"a/shared": 2, "b/own": 2}, "c": {}}
        sides = {"stable": RevisionId("a/shared", "sha256:1")}
        for tenant, own in made.items():
            total = (await decoded(traffic.over_time(0, tenant)))["total"]
            assert (total["requests"], total["agents"]) == (len(own), {})
            listed = await traffic.requests(Listing("recent", None, 50), tenant)
            assert [each["id"] for each in listed["requests"]] == own[::-1]
            rows = (await decoded(traffic.by_adapter(tenant)))["adapters"]
            assert {row["name"]: row["requests"] for row in rows} == used[tenant]
            stable = (await traffic.by_side(sides, tenant))["traffic"]["stable"]
            assert stable["requests"] == used[tenant].get("a/shared", 0)
        assert (await traffic.explain("same", "a"))["id"] == made["a"][-1]
        for other in made["b"]:
            for text in (other, other[:8]):
                assert (await traffic.explain(text, "b"))["id"] == other
                with pytest.raises(NotFound):
                    await traffic.explain(text, "a")
        assert (await decoded(traffic.over_time(0)))["total"]["requests"] == 7


async def test_a_tenants_key_opens_its_narrow_view_of_another_routers_requests(two_routers):
    async def get(path):
        return await first.admin.get(f"/admin/{path}", headers={"Authorization": "Bearer a"})

    async with two_routers(0, 3) as (_, first, second):
        own = await ask(second, "a", "shared")
        theirs = [await ask(second, "b", model) for model in ("a/shared", "own")]
        (listed,) = (await get("requests")).json()["requests"]
        told = (await get(f"requests/{own}")).json()
        assert listed["id"] == told["id"] == own
        assert "predictedSeconds" not in listed and "attempts" not in told
        for other in theirs:
            assert (await get(f"requests/{other}")).status_code == 404
        (used,) = (await get("usage")).json()["adapters"]
        stable = (await get("adapters/shared")).json()["traffic"]["stable"]
        total = (await get("traffic")).json()["total"]
        assert [each["requests"] for each in (used, stable, total)] == [1, 1, 1]


async def test_an_adapters_figures_are_summed_and_say_since_when_they_are_complete(two_routers):
    async with two_routers(1, 1) as (traffic, first, second):
        await ask(first, "a", "shared")
        await ask(second, "b", "a/shared")
        before = time.time()
        await ask(second, "a", "shared", max_tokens=10**6)
        usage = await decoded(traffic.by_adapter())
        restarted = second.seen.router._handler.observer.history._started
    (row,) = usage["adapters"]
    assert (row["name"], row["requests"], row["errors"], row["refused"]) == ("a/shared", 3, 0, 1)
    assert row["causes"] == {"context_length_exceeded": 1} and row["firstToken"]["p50"] > 0
    assert usage["completeSince"] == restarted < before < row["lastUsed"]


async def test_the_start_of_an_id_finds_its_request_unless_a_client_gave_that_id(two_routers):
    async with two_routers(1, 1) as (traffic, first, second):
        own = await ask(first, "a", "base")
        assert (await traffic.explain(f"cmpl-{own[:6]}"))["id"] == own
        with pytest.raises(NotFound):
            await traffic.explain(own[:5])
        named = await ask(second, "a", "base", own[:8])
        assert (await traffic.explain(own[:8]))["id"] == named
        for limit, has_more in ((1, True), (2, False)):
            listed = await traffic.requests(Listing("recent", None, limit))
            assert (len(listed["requests"]), listed["hasMore"]) == (limit, has_more)


async def test_a_polls_total_covers_the_steps_that_it_did_not_ask_for(two_routers):
    async with two_routers(1, 1) as (traffic, first, second):
        for http in (first, second):
            await ask(http, "a", "base")
        later = time.time() + 2 * request_history.TENANT_STEP_SECONDS
        for tenant in (None, "a"):
            polled = await decoded(traffic.over_time(later, tenant))
            assert (polled["points"], polled["total"]["requests"]) == ([], 2)


async def test_an_adapter_that_is_not_ready_has_the_errors_of_those_who_may_call_it(route):
    no = Condition(False, "SourceNotFound")
    adapters = {"a/broken": CatalogEntry("default", 0, 0, AdapterStatus(no, no, no))}
    async with route(adapters=adapters, access=ACCESS) as http:
        await ask(http, "a", "broken")
        await ask(http, "b", "a/broken")
        (row,) = (await http.admin.get("/admin/usage")).json()["adapters"]
    assert (row["name"], row["causes"]) == ("a/broken", {"model_not_ready": 1})


async def test_a_lost_reply_says_who_finished_and_has_the_device_time_of_both(route):
    async def dies(send):
        await send("a", timings=Timings(prefill=1e-5), device_seconds=1)
        await send("bc", device_seconds=1.5)
        await send("d")
        send.die()

    async def finishes(send):
        await send("e", finish="length", device_seconds=10)

    async with route(dies, finishes, agents=2) as http:
        told = (await http.admin.get(f"/admin/requests/{await ask(http, 'a', 'base')}")).json()
    lost, last = (name for name, _ in http.seen.calls)
    assert f", {lost} lost the reply. {last} finished it. The first token" in told["verdict"]
    assert told["verdict"].endswith("which includes the move.")
    assert (told["agent"], told["lastAgent"], told["deviceSeconds"]) == (lost, last, 11.75)
