"""The admin port of a real router, in front of scripted agents."""

import asyncio
import json
import re
from dataclasses import replace
from importlib.resources import files

import pytest

from lorakeet_core.catalog.api_keys import hash_key
from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.catalog import Access, AgentAddress, ApiKey, CatalogEntry
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.generate import Timings
from lorakeet_core.protocol.state_stream import Gauges, Rates, TierStats
from lorakeet_core.runtime import batches
from lorakeet_router.admin import settings
from lorakeet_router.admin.auth import AdminAuth
from lorakeet_router.admin.views import describe_adapter, describe_agent
from support.fleets import INFO
from support.waiting import until

BODY = {"model": "base", "prompt": "hush", "max_tokens": 20}
CHAT = {"model": "base", "messages": [{"role": "user", "content": "hush"}], "max_tokens": 9}
TOKEN = {"Authorization": "Bearer admin"}


async def answers(send):
    await send("fine", finish="length", timings=Timings(prefill=1e-5))


async def test_a_request_is_explained_as_it_waits_and_after_its_failovers(route):
    go_on = asyncio.Event()

    async def dies(send):
        await go_on.wait()
        send.die()

    async def begins(send):
        await send("fi", timings=Timings(prefill=1e-5))

    async with route(dies, begins, answers, agents=3) as http:
        asking = asyncio.create_task(http.post("/v1/completions", json=BODY))
        await until(lambda: http.seen.calls)
        (listed,) = (await http.admin.get("/admin/requests")).json()["requests"]
        waiting = (await http.admin.get(f"/admin/requests/{listed['id']}")).json()
        assert waiting["outcome"] == "running" and waiting["verdict"].startswith("It has waited")
        go_on.set()
        response = await http.admin.get(f"/admin/requests/{(await asking).json()['id']}")
    told = response.json()
    agents = [name for name, _ in http.seen.calls]
    assert [(a["agent"], len(a["candidates"]), bool(a["failure"])) for a in told["attempts"]] == [
        (agents[0], 3, True),
        (agents[1], 2, True),
        (agents[2], 1, False),
    ]
    assert told["agent"] == told["predicted"]["agent"] == agents[1] and told["outcome"] == "ok"
    parts = [told["actual"][part] for part in ("router", "retries", "network", "prefill")]
    assert min(parts) > 0 and sum(parts) == pytest.approx(told["firstTokenSeconds"])
    assert "hush" not in response.text and "fine" not in response.text


async def test_a_refusal_is_explained_without_the_body_that_it_quoted(route):
    async with route() as http:
        refused = await http.post("/v1/completions", json=BODY | {"hush": 1})
        assert "hush" in refused.text
        await http.post("/v1/completions", json=BODY | {"model": "nobody"})
        listed = (await http.admin.get("/admin/requests?show=failed")).json()["requests"]
        unknown, bad = [await http.admin.get(f"/admin/requests/{each['id']}") for each in listed]
        total = (await http.admin.get("/admin/traffic")).json()["total"]
    assert "there is no model 'nobody'" in unknown.json()["verdict"]
    assert bad.json()["outcome"] == "invalid_request" and "hush" not in bad.text
    assert (total["requests"], total["errors"], total["agents"]) == (2, 0, {})


async def test_bad_input_is_named(route):
    causes = {
        "/admin/requests/abc": (404, "no router remembers a request 'abc'"),
        "/admin/requests?show=all": (400, "show: "),
        "/admin/requests?limit=201": (400, "limit: "),
        "/admin/traffic?since=nan": (400, "since: "),
        "/admin/adapters/team/sql": (404, "there is no adapter 'team/sql'"),
        "/ui/..%2Frouter.py": (404, "Not Found"),
        "/ui/%00": (404, "Not Found"),
    }
    bodies = {"[]": 400, "{": 400, "[" * 5000: 400, " " * 70_000: 413}
    async with route(guard=AdminAuth("admin", reads_are_open=True)) as http:
        for path, (status, cause) in causes.items():
            response = await http.admin.get(path)
            assert response.status_code == status and cause in response.json()["error"]["message"]
        for body, status in bodies.items():
            response = await http.admin.patch(
                "/admin/settings/default", content=body, headers=TOKEN
            )
            assert response.status_code == status


async def test_every_route_but_the_pages_needs_the_token(route):
    async with route(guard=AdminAuth("admin")) as http:
        routes = [r for r in http.seen.router._admin_server._app.routes if r.path[:3] not in "/ui"]
        assert len(routes) > 10
        for each in routes:
            method = min(each.methods)
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Cookie": "token=admin"}):
                response = await http.admin.request(method, each.path, json={}, headers=headers)
                assert response.status_code == 401, each.path
        page = await http.admin.get("/", follow_redirects=True)
    assert (
        "<title>" in page.text
        and "frame-ancestors 'none'" in page.headers["content-security-policy"]
    )


@pytest.mark.parametrize(
    ("guard", "headers", "status", "cause"),
    [
        (AdminAuth(), TOKEN, 403, "set LORAKEET_ADMIN_TOKEN"),
        (AdminAuth("admin", reads_are_open=True), {}, 401, "needs its token"),
        (AdminAuth("admin"), TOKEN | {"Sec-Fetch-Site": "same-site"}, 403, "another site"),
        (AdminAuth("admin"), TOKEN, 503, "the operator does not answer"),
    ],
)
async def test_who_may_change_a_setting(route, guard, headers, status, cause):
    async with route(guard=guard) as http:
        response = await http.admin.patch("/admin/settings/default", json={}, headers=headers)
    assert response.status_code == status and cause in response.text


async def test_open_reads_need_the_token_once_clients_need_keys(route):
    async with route(access=Access(True), guard=AdminAuth("admin", reads_are_open=True)) as http:
        for path in ("/admin/state", "/admin/requests", "/metrics"):
            assert (await http.admin.get(path)).status_code == 401
            assert (await http.admin.get(path, headers=TOKEN)).status_code == 200


async def test_the_admin_token_calls_no_model_without_a_key(route):
    access = Access(True, {hash_key(b"key"): ApiKey("team", "keys/a")})
    key = {"x-lorakeet-api-key": "key"}
    async with route(answers, access=access, guard=AdminAuth("admin")) as http:
        for headers, code in ((TOKEN, "unauthorized"), (key, "admin_token_needed")):
            response = await http.admin.post("/admin/chat", json=CHAT, headers=headers)
            assert (response.status_code, response.json()["error"]["code"]) == (401, code)
        assert (await http.admin.post("/admin/chat", data=CHAT, headers=TOKEN | key)).is_error
        response = await http.admin.post("/admin/chat", json=CHAT, headers=TOKEN | key)
    assert response.json()["choices"][0]["message"]["content"] == "fine"
    assert http.seen.calls[0][1].tenant == "team"


async def test_an_alias_names_its_adapter_and_a_hint_ignores_the_namespace(route):
    status = AdapterStatus(*[Condition(True, "Yes")] * 3, revision="sha256:1")
    aliases = {"default/sql": ("nick", "org/model"), "default/b": (), "team/chat": ("talk",)}
    adapters = {n: CatalogEntry("default", 0, 0, status, aliases=a) for n, a in aliases.items()}
    async with route(answers, adapters=adapters) as http:

        async def ask(name):
            return (await http.admin.get(f"/admin/adapters/{name}")).json()

        for name in ("nick", "default/nick", "org/model"):
            assert (await ask(name))["name"] == "default/sql"
        assert (await ask("team/talk"))["name"] == "team/chat"
        hints = {"default/nik": "default/sql", "default/talk": "team/chat", "default/x": None}
        for name, hint in hints.items():
            message = (await ask(name))["error"]["message"]
            assert message.endswith(f"(did you mean {hint!r}?)" if hint else f"{name!r}")
        await http.post("/v1/completions", json=BODY | {"model": "nick"})
        (listed,) = (await http.admin.get("/admin/requests?model=default/nick")).json()["requests"]
    assert listed["model"] == "default/sql"


async def test_long_listings_come_whole_and_follow_the_catalog(route, monkeypatch):
    monkeypatch.setattr(batches, "TURN_SECONDS", 0)
    ready = Condition(True, "Yes")
    # The first ones fill whole batches that /v1/models has nothing to say of.
    statuses = [AdapterStatus(ready, ready, ready, revision=r) for r in [None] * 120 + ["d"] * 130]
    adapters = {f"team/{n:03}": CatalogEntry("default", n, 0, s) for n, s in enumerate(statuses)}
    async with route(adapters=adapters) as http:
        fleet = http.seen.router.fleet
        for sequence, count in enumerate([250, 0, 130], 1):
            kept = dict(list(adapters.items())[:count])
            catalog = replace(fleet.catalog, stamp=Stamp(1, sequence), adapters=kept)
            await fleet._catalogs.publish(catalog)
            await until(lambda catalog=catalog: fleet.catalog is catalog)
            paths = "/admin/state", "/admin/state", "/admin/adapters", "/admin/fleet"
            responses = await asyncio.gather(http.get("/v1/models"), *map(http.admin.get, paths))
            models, state, again, rows, overview = (each.json() for each in responses)
            assert [model["id"] for model in models["data"]] == ["base", *list(kept)[120:]]
            plain = [describe_adapter(*each) for each in kept.items()]
            assert state == again and state["adapters"] == json.loads(json.dumps(plain))
            assert [row["name"] for row in rows["adapters"]] == list(kept)
            assert overview["adapters"]["ready"] == overview["adapters"]["total"] == count
            hint = (await http.admin.get("/admin/adapters/other/007")).text
            assert ("did you mean 'team/007'" in hint) == bool(count)


@pytest.mark.parametrize(
    ("stats", "saved"),
    [({"restore_seconds": 1}, 3), ({"restore_seconds": 9}, -5)],
    ids=["off by now", "slow"],
)
def test_time_saved_is_less_what_restores_took(stats, saved):
    gauges = Gauges(rates=Rates(prefill_token=0.5), tiers={"fast": TierStats(0, 8, **stats)})
    told = describe_agent(AgentAddress("a", "default"), AgentState(INFO, gauges=gauges))
    assert told["tiers"]["fast"]["savedSeconds"] == saved


@pytest.mark.parametrize(("size", "is_safe"), [("2Ki", True), ("1Ki", False), ("auto", False)])
def test_no_line_makes_permanent_what_would_cut_the_context(size, is_safe):
    info = replace(INFO, max_model_len=32, device_bytes=4096)
    agent = AgentState(info, gauges=Gauges(tiers={"ram": TierStats(block_bytes=1024)}))
    lines = settings._config_snippets("a", {"kv.device.size": size, "kv.ram.slots": 2}, [agent])
    assert ("device" in lines["flags"]) == is_safe == ("left out" not in lines["values"])
    assert "kv.ram.slots=2" in lines["flags"]


def test_the_page_waits_for_a_change_longer_than_the_router_does():
    script = (files("lorakeet_router") / "ui/api.js").read_text()
    timeout = int(re.search(r"CHANGE_TIMEOUT_MS = ([\d_]+)", script)[1]) / 1000
    assert timeout > settings.OPERATOR_SECONDS + settings.CATALOG_SECONDS
