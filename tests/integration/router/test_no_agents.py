"""Requests for a pool that has no agent."""

import asyncio
import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
from rich.console import Console, Group

from lorakeet_cli.status.tables import overview
from lorakeet_core.client.link import SILENT
from lorakeet_core.errors import Overloaded, Unavailable, UnknownRevision
from lorakeet_core.protocol.adapter import SUSPENDED, AdapterStatus, Condition
from lorakeet_core.protocol.catalog import Access, CatalogEntry, TenantLimits
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.tokenizer import SamplingDefaults
from lorakeet_router.inference import models, waiting_room
from lorakeet_router.inference.waiting_room import LEAST_BYTES, ROOM_BYTES, WaitingRoom
from support.cluster import sum_of_samples
from support.waiting import until

BODY = {"model": "a", "prompt": "hello"}
PATIENT = Access()


def adapters(reason="NoAgents", revision="sha256:1"):
    status = AdapterStatus(*[Condition(False, reason)] * 3, revision=revision)
    return {"default/a": CatalogEntry("default", 0, 0, status)}


async def answers(send):
    await send("fine", finish="length")


async def publish(http, **fields):
    fleet = http.seen.router.fleet
    stamp = Stamp(0, fleet.catalog.stamp.sequence + 1)
    await http.catalogs.publish(replace(fleet.catalog, stamp=stamp, **fields))
    await until(lambda: fleet.catalog.stamp == stamp)


async def scale_to_zero(http):
    """Return the agents that the pool had, once the router has dropped their tokenizer too."""
    agents = http.seen.router.fleet.catalog.agents
    await publish(http, agents=())
    await until(lambda: not http.seen.router.models.cache.bases)
    return agents


async def send_waiting(http, path="/v1/completions", body=BODY):
    waiting = http.seen.router.fleet.awaiting_agent
    before = waiting["default"]
    sent = asyncio.create_task(http.post(path, json=body))
    await until(lambda: waiting["default"] > before)
    return sent


async def metric(http, name, **labels):
    page = (await http.admin.get("/metrics")).text
    return sum_of_samples(page, f"lorakeet_{name}", pool="default", **labels)


async def test_requests_count_as_demand_until_an_agent_answers_with_the_revision_of_then(route):
    async with route(answers, adapters=adapters(), access=PATIENT) as http:
        agents = await scale_to_zero(http)
        assert "default/a" in (await http.get("/v1/models")).text
        sent = [await send_waiting(http)]
        sent.append(await send_waiting(http, "/tokenize", BODY | {"model": "base"}))
        assert await metric(http, "requests_awaiting_agent") == 2
        await publish(http, agents=agents, adapters=adapters(revision="sha256:2"))
        assert [(await each).status_code for each in sent] == [200, 200]
        assert await metric(http, "requests_awaiting_agent") == 0
    assert [call.revision.digest for _, call in http.seen.calls] == ["sha256:2"]


@pytest.mark.parametrize(("later", "status"), [(adapters(SUSPENDED), 403), ({}, 404)])
async def test_an_adapter_that_is_suspended_or_deleted_meanwhile_is_not_served(
    route, later, status
):
    async with route(adapters=adapters(), access=PATIENT) as http:
        agents = await scale_to_zero(http)
        sent = await send_waiting(http)
        await publish(http, agents=agents, adapters=later)
        assert (await sent).status_code == status


async def test_the_wait_ends_at_the_tenants_max_wait(route):
    hasty = Access(limits={"default": TenantLimits(max_wait=0.05)})
    async with route(agents=0, adapters=adapters(), access=hasty) as http:
        response = await http.post("/v1/completions", json=BODY)
    assert response.status_code == 503 and "none came within maxWait" in response.text


async def test_a_full_room_refuses_and_a_client_that_leaves_frees_its_seat(route, monkeypatch):
    monkeypatch.setattr(waiting_room, "ROOM_BYTES", LEAST_BYTES)
    async with route(agents=0, adapters=adapters(), access=PATIENT) as http:
        for count in (1, 2):
            sent = await send_waiting(http)
            refused = await http.post("/v1/completions", json=BODY)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "10")
            sent.cancel()
            await until(lambda: not http.seen.router.limiter.running["default"])
            assert await metric(http, "requests_awaiting_agent") == 0
            # An autoscaler sees by this count a client that left between two scrapes.
            assert await metric(http, "requests_total", outcome="aborted") == count


@pytest.mark.parametrize(
    ("error", "max_wait", "status"),
    [
        (UnknownRevision("it has no desired state yet"), 600, 200),
        (Unavailable(SILENT), 600, 200),
        (Unavailable(SILENT), 1e-9, 503),
        (Unavailable("its files are lost"), 600, 503),
    ],
)
async def test_a_new_agent_has_until_max_wait_to_get_the_adapter(
    route, monkeypatch, error, max_wait, status
):
    errors = [error] * 30

    async def sampling_defaults(*_):
        if errors:
            raise errors.pop()
        return SamplingDefaults()

    monkeypatch.setattr(models, "LOSS_NOTICE_SECONDS", 0)
    monkeypatch.setattr(models.AgentClient, "sampling_defaults", sampling_defaults)
    access = Access(limits={"*": TenantLimits(max_wait=max_wait)})
    options = {"adapters": adapters(), "access": access, "sampling_defaults": SamplingDefaults()}
    async with route(*[answers] * (status == 200), **options) as http:
        assert (await http.post("/v1/completions", json=BODY)).status_code == status


def test_the_room_is_bounded_in_number_and_bytes_and_no_tenant_keeps_another_out():
    room = WaitingRoom()

    def fill(pool, tenant, size):
        count = 0
        with contextlib.suppress(Overloaded):
            while True:
                seats.enter_context(room.seat(pool, tenant, size))
                count += 1
        return count

    for _ in range(2):
        with contextlib.ExitStack() as seats:
            assert fill("large", "a", ROOM_BYTES // 4) == 4
            counts = [fill("small", tenant, 1) for tenant in "abcdefgh"]
            assert counts[:2] == [1024, 512] and sum(counts) == 2048


async def test_status_lists_the_adapters_of_an_installation_at_zero(route, capsys):
    async with route(agents=0, adapters=adapters()) as http:
        routes = "fleet", "adapters", "traffic", "settings"
        told = {name: (await http.admin.get(f"/admin/{name}")).json() for name in routes}
    Console(width=200).print(Group(*overview(SimpleNamespace(get=told.get), None)))
    shown = capsys.readouterr().out
    assert "default/a" in shown and "requests wait" in shown and "starting" not in shown
