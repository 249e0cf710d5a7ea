"""What a tenant's key and the read-only token get from every route of the admin port.

A new route needs a line in `CASES`, or these tests fail.
"""

import asyncio
import re
from dataclasses import dataclass, replace

import pytest

from lorakeet_core.catalog.api_keys import hash_key
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import SetupError, Unavailable
from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import Access, ApiKey, CanaryEntry, CatalogEntry, Problem
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.desired_state import OverrideResponse
from lorakeet_core.protocol.generate import Timings
from lorakeet_core.protocol.state_stream import Gauges, RevisionState, StateUpdate
from lorakeet_router.admin import tenant_view, views
from lorakeet_router.admin.auth import MAX_TENANT_READS, AdminAuth
from lorakeet_router.admin.traffic import PEER_PATH
from support.waiting import until

CHAT = {"model": "base", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 9}


@dataclass
class Case:
    """A route's status for a tenant, and for the read-only token."""

    tenant: int
    reader: int
    url: str = ""
    """This is needed only if the route's path has a parameter."""
    body: dict | None = None
    probes: tuple[str, ...] = ()
    """A tenant also tries these urls. `{theirs}` is the id of a request of another tenant's."""


CASES = {
    "GET /": Case(307, 307),
    "GET /ui": Case(200, 200),
    "GET /ui/{name:path}": Case(200, 200, "/ui/icon.svg"),
    "GET /admin/viewer": Case(200, 200),
    "GET /admin/state": Case(200, 200),
    "GET /admin/adapters": Case(200, 200),
    "GET /admin/adapters/{name:path}": Case(
        200,
        200,
        "/admin/adapters/team/sql",
        probes=tuple(
            f"/admin/adapters/{name}"
            for name in ("sql", "lent", "owner/lent", "rival/chat", "chat", "team/chatt", "nick")
        ),
    ),
    "GET /admin/traffic": Case(200, 200, probes=("/admin/traffic?since=1",)),
    "GET /admin/usage": Case(200, 200),
    "GET /admin/requests": Case(
        200,
        200,
        probes=tuple(
            f"/admin/requests?{query}"
            for query in ("show=failed", "show=slowest", "model=rival/chat", "model=sql&limit=1")
        ),
    ),
    "GET /admin/requests/{request_id:path}": Case(
        200,
        200,
        "/admin/requests/same-id",
        probes=("/admin/requests/{theirs}", "/admin/requests/{theirs:.8}"),
    ),
    "GET /admin/models": Case(200, 403),
    "POST /admin/purges/{namespace:path}": Case(403, 403, "/admin/purges/team", {}),
    "GET /admin/purges/{namespace:path}": Case(403, 403, "/admin/purges/team"),
    "POST /admin/chat": Case(404, 403, body=CHAT | {"model": "rival/chat"}),
    "GET /admin/fleet": Case(403, 200),
    "GET /admin/settings": Case(403, 200),
    "GET /admin/targets": Case(403, 200),
    "GET /metrics": Case(403, 200),
    f"POST {PEER_PATH}": Case(403, 200, body={"listing": None}),
    "PATCH /admin/settings/{pool}": Case(403, 403, "/admin/settings/default", {"kv.ram.slots": 1}),
}

YES = Condition(True, "Yes")
READY = AdapterStatus(YES, YES, Condition(False, "NotRequested"), revision="sha256:1")
KEYS = {hash_key(f"hush-{t}".encode()): ApiKey(t, f"keys/{t}") for t in ("team", "rival")}
GUARD = AdminAuth("hush-admin", read_token="hush-reader")


def bearer(who):
    return {"Authorization": f"Bearer hush-{who}"}


def outranked_by(winner):
    pin = Condition(False, "Outranked", f"0 of 1 replicas are pinned: it lost to {winner}")
    canary = CanaryEntry("default", "sha256:2", 0, "base")
    return CatalogEntry(
        "default", 1, 0, replace(READY, pinned=pin), canary=canary, shared_with=("*",)
    )


LENT = CatalogEntry("default", 5, 0, READY, aliases=("loan",), shared_with=("team",))
BEFORE = {"team/sql": outranked_by("owner/lent, priority 5"), "owner/lent": LENT}
AFTER = {
    "rival/chat": CatalogEntry("default", 777, 0, READY, aliases=("nick",)),
    "default/sql": CatalogEntry("default", 0, 0, READY, aliases=("nick",)),
    "team/sql": outranked_by("rival/chat, priority 777"),
    "owner/lent": replace(LENT, priority=9, shared_with=("team", "rival")),
}


async def answers(send):
    await send("fine", finish="length", timings=Timings(0.25, 0.5, 1, adapter_level="disk"))


async def publish(http, **changes):
    fleet = http.seen.router.fleet
    catalog = replace(fleet.catalog, stamp=Stamp(1, fleet.catalog.stamp.sequence + 1), **changes)
    await fleet._catalogs.publish(catalog)
    await until(lambda: fleet.catalog is catalog)


async def report(http, sequence, names, in_use=()):
    """Have the agent say that these adapters are in its slots."""
    held = tuple(RevisionState(RevisionId(name, "sha256:1"), "slot") for name in names)
    gauges = Gauges(running=len(in_use), in_use=in_use)
    http.seen.updates["0"].put_nowait(StateUpdate("epoch", sequence, gauges, holdings=held))
    live = http.seen.router.fleet.live
    await until(lambda: all(state.sequence == sequence for state in live.values()))


async def chat(http, tenant, model, **headers):
    body = CHAT | {"model": model}
    response = await http.post("/v1/chat/completions", json=body, headers=bearer(tenant) | headers)
    await until(lambda: not http.seen.router._handler._exchanges)
    return response.headers["x-request-id"]


def app_of(http):
    return http.seen.router._admin_server._app


def cases_of(http):
    """Yield the method, url and case of each route that the app has."""
    routes = [
        f"{method} {route.path}"
        for route in app_of(http).routes
        for method in route.methods - {"HEAD"}
    ]
    assert sorted(routes) == sorted(CASES)
    for name, case in CASES.items():
        method, path = name.split()
        yield method, case.url or path, case


@pytest.fixture
def shared(route):
    """Starts a router with the tenant `team`, and an adapter that is shared with it."""

    def start(*scripts):
        return route(*scripts, adapters=BEFORE, access=Access(True, KEYS), guard=GUARD)

    return start


async def test_nothing_that_a_tenant_is_shown_depends_on_another_tenant(shared):
    # The start of the time that is counted would otherwise move between the two looks.
    clocks = re.compile(r'"(now|since)":[\d.]+')

    async def look(theirs):
        seen = {}
        for method, url, case in cases_of(http):
            if method != "GET":
                continue
            for each in (url, *case.probes):
                asked = each.format(theirs=theirs)
                response = await http.admin.get(asked, headers=bearer("team"))
                assert each != url or response.status_code == case.tenant, url
                text = clocks.sub("", response.text).replace(asked.rpartition("/")[2], "ASKED")
                seen[each] = response.status_code, response.headers.get("etag"), text
        return seen

    async with shared(*[answers] * 7) as http:
        await report(http, 1, ["team/sql"])
        await chat(http, "team", "owner/lent")
        await chat(http, "team", "sql", **{"x-request-id": "same-id"})
        await chat(http, "team", "missing")
        alone = await look("f" * 32)

        await publish(http, adapters=AFTER, problems=(Problem("rival.yaml", "is broken"),))
        await report(http, 2, ["rival/chat"], in_use=("rival/chat", "team/sql"))
        for model in ("base", "team/sql", "owner/lent", "missing"):
            await chat(http, "rival", model)
        await chat(http, "rival", "team/sql", **{"x-lorakeet-side": "canary"})
        theirs = await chat(http, "rival", "chat", **{"x-request-id": "same-id"})
        assert await look(theirs) == alone

        for method, url, case in cases_of(http):
            response = await http.admin.request(method, url, json=case.body, headers=bearer("team"))
            assert response.status_code == case.tenant, url
            if case.tenant != 404:  # That repeats the name that was asked for.
                assert not re.search("rival|lost to|loan|priority [5-9]", response.text), url
        for path in ("state", "usage", "requests", f"requests/{theirs}", "viewer"):
            assert "rival" in (await http.admin.get(f"/admin/{path}", headers=bearer("admin"))).text
    assert alone["/admin/adapters/owner/lent"][0] == 404
    assert alone["/admin/adapters/sql"][0] == 200


async def test_the_read_only_token_changes_nothing(shared, monkeypatch):
    changes = []

    async def change_overrides(_, url, change):
        changes.append(change)
        return OverrideResponse()

    monkeypatch.setattr(AgentClient, "change_overrides", change_overrides)
    async with shared(answers) as http:
        await chat(http, "team", "sql", **{"x-request-id": "same-id"})
        # With a key beside it, nothing but the token is in the way of a chat.
        headers = bearer("reader") | {"x-lorakeet-api-key": "hush-rival"}
        for method, url, case in cases_of(http):
            response = await http.admin.request(method, url, json=case.body, headers=headers)
            assert response.status_code == case.reader, url
            assert method == "GET" or url == PEER_PATH or case.reader == 403
        assert not changes and len(http.seen.calls) == 1
        await http.admin.patch("/admin/settings/default", json={}, headers=bearer("admin"))
        assert len(changes) == 1
        refused = await http.post("/v1/chat/completions", json=CHAT, headers=bearer("reader"))
        assert refused.status_code == 401


async def test_a_tenant_has_only_so_many_reads_under_way_and_holds_up_no_other(shared, monkeypatch):
    may_answer = asyncio.Event()
    asked = []

    async def answer_slowly(query):
        asked.append(query)
        await may_answer.wait()
        return await answer(query)

    def read(who, path="requests/unknown"):
        return asyncio.create_task(http.admin.get(f"/admin/{path}", headers=bearer(who)))

    async with shared() as http:
        history = http.seen.router._handler.observer.history
        answer = history.answer
        monkeypatch.setattr(history, "answer", answer_slowly)
        reads = [read(who) for who in ("team", "reader") for _ in range(MAX_TENANT_READS)]
        await until(lambda: len(asked) == len(reads))
        for who, status in {"team": 429, "rival": 200, "reader": 200}.items():
            assert (await read(who, "adapters")).status_code == status
        may_answer.set()
        assert {each.status_code for each in await asyncio.gather(*reads)} == {404}
        assert (await read("team", "adapters")).is_success


async def test_the_route_for_peers_lists_no_more_than_a_router_asks_for(shared):
    async with shared() as http:
        for limit, status in {201: 200, 202: 400, -1: 400}.items():
            query = {"listing": {"show": "recent", "model": None, "limit": limit}}
            response = await http.admin.post(PEER_PATH, json=query, headers=bearer("reader"))
            assert response.status_code == status


async def test_a_revoked_key_opens_nothing(shared):
    async with shared() as http:
        assert (await http.admin.get("/admin/adapters", headers=bearer("team"))).is_success
        for access in (Access(True, {}), Access(False, KEYS)):
            await publish(http, access=access)
            for method, url, case in cases_of(http):
                if url != "/" and not url.startswith("/ui"):
                    options = {"json": case.body, "headers": bearer("team")}
                    assert (await http.admin.request(method, url, **options)).status_code == 401


async def test_a_route_or_a_field_that_does_not_say_otherwise_is_hidden(shared, monkeypatch):
    row = views.adapter_row
    monkeypatch.setattr(views, "adapter_row", lambda *adapter: row(*adapter) | {"newField": 1})
    async with shared() as http:
        app_of(http).get("/admin/new")(lambda: {})
        for who, status in {"admin": 200, "reader": 403, "team": 403, "nobody": 401}.items():
            assert (await http.admin.get("/admin/new", headers=bearer(who))).status_code == status
        for path in ("/admin/state", "/admin/adapters/team/sql"):
            assert "newField" in (await http.admin.get(path, headers=bearer("admin"))).text
            assert "newField" not in (await http.admin.get(path, headers=bearer("team"))).text
    assert tenant_view.keep([{"a": {"b": 1, "c": 2}}], {"a": {"b": None}}) == [{"a": {"b": 1}}]


async def test_a_tenant_is_told_only_what_was_measured_of_its_own_request(shared):
    async def cannot_load(send):
        name = send.request.revision.name
        error = Unavailable(f"{name} cannot be loaded: s3://private is gone")
        await send(failure=replace(error.failure, code="internal_error"))

    async def explain(model):
        url = f"/admin/requests/{await chat(http, 'team', model)}"
        return (await http.admin.get(url, headers=bearer("team"))).json()

    async with shared(answers, answers, cannot_load, cannot_load) as http:
        own, lent, own_failure, lent_failure = [await explain(m) for m in ("sql", "owner/lent") * 2]
    assert not {"attempts", "predicted", "predictedSeconds", "choice"} & set(own)
    assert not {"queue", "slotWait"} & set(own["actual"])
    assert [own["actual"][key] for key in ("wait", "adapterLoad")] == [0.75, 1]
    assert "went to loading its adapter" in own["verdict"]
    # Whether a shared adapter was loaded would tell whether its owner uses or pins it.
    assert lent["actual"]["wait"] == 1.75 and "adapter" not in str(lent)
    assert "s3://private" in own_failure["verdict"] and "s3://private" not in str(lent_failure)


async def test_a_tenant_chats_as_itself_and_its_listing_follows_its_own_changes(shared):
    async with shared(answers) as http:
        headers = bearer("team") | {"x-lorakeet-api-key": "hush-rival"}
        listed = (await http.admin.get("/admin/models", headers=headers)).json()
        assert listed == {"tenant": "team", "models": ["base", "team/sql", "owner/lent"]}
        assert (await http.admin.post("/admin/chat", json=CHAT, headers=headers)).is_success
        assert http.seen.calls[0][1].tenant == "team"

        tag = (await http.admin.get("/admin/adapters", headers=headers)).headers["etag"]
        headers["if-none-match"] = tag
        for adapters, status in ((AFTER, 304), (AFTER | {"team/new": LENT}, 200)):
            await publish(http, adapters=adapters)
            assert (await http.admin.get("/admin/adapters", headers=headers)).status_code == status


@pytest.mark.parametrize("admin_token", [None, "hush"])
def test_a_read_only_token_that_would_limit_nothing_is_refused(admin_token):
    with pytest.raises(SetupError, match="LORAKEET_READ_TOKEN needs a LORAKEET_ADMIN_TOKEN"):
        AdminAuth(admin_token, read_token="hush")


async def test_a_tenant_is_told_that_another_agent_took_its_reply_over(route):
    async def begins(send):
        await send("fi", timings=Timings(prefill=1e-5))

    async with route(begins, answers, agents=2, access=Access(True, KEYS), guard=GUARD) as http:
        url = f"/admin/requests/{await chat(http, 'team', 'base')}"
        told = (await http.admin.get(url, headers=bearer("team"))).json()
    first, last = (name for name, _ in http.seen.calls)
    assert f"{first} lost it, and {last} took over" in told["verdict"]
