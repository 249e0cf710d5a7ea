"""A real router in front of scripted agents, for orders of events that real ones rarely show."""

import asyncio
import contextlib
import json
from dataclasses import replace

import httpx
import pytest
from aiohttp import web

from lorakeet_cli.host import listen
from lorakeet_core import wire
from lorakeet_core.adapter import AdapterStatus, Condition
from lorakeet_core.agent_client import AgentClient
from lorakeet_core.catalog import AgentAddress, Catalog, CatalogEntry
from lorakeet_core.catalog_store import LocalCatalogStore
from lorakeet_core.codec import encode
from lorakeet_core.errors import Overloaded, RequestError, UnknownRevision
from lorakeet_core.text.vocabularies import bundle_digest
from lorakeet_node_agent.text.base import read_base_tokenizer
from lorakeet_router import dispatcher, fleet
from lorakeet_router.router import Router
from lorakeet_router.text.tokenizer import Tokenizer

BODY = {"model": "base", "prompt": "hello", "stream": True}


@pytest.fixture
def route(tiny_model, monkeypatch):
    """Each call to any agent runs the next script, which gets a function that sends text."""
    monkeypatch.setattr(dispatcher, "LOSS_NOTICE_SECONDS", 0.01)
    monkeypatch.setattr(fleet, "AGENT_WAIT_SECONDS", 0.01)
    bundle = read_base_tokenizer(tiny_model).bundle
    # The second agent is of another release, or has another chatTemplate.
    bundles = {"1": replace(bundle, chat_template="{{ messages }}")}

    async def state(request):
        digest = bundle_digest(bundles.get(request.match_info["agent"], bundle))
        info = wire.AgentInfo(1, "model", digest, 384, 100, 4, 2, 1)
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(encode(wire.StateUpdate("epoch", 0, wire.Gauges(), info)))
        await asyncio.Event().wait()

    async def tokenizer(request):
        return web.Response(body=encode(bundles.get(request.match_info["agent"], bundle)))

    @contextlib.asynccontextmanager
    async def route(*scripts, agents=1, adapters=None):
        scripts = list(scripts)

        async def generate(request):
            response = web.StreamResponse()
            await response.prepare(request)

            async def send(text="", **fields):
                tokens = await Tokenizer.of_base(bundle).encode_text(text, 100)
                await response.write(encode(wire.Output(tuple(tokens), **fields)))

            await scripts.pop(0)(send)
            return response

        app = web.Application()
        app.router.add_get("/{agent}" + wire.STATE_PATH, state)
        app.router.add_get("/{agent}" + wire.TOKENIZERS_PATH + "/{digest}", tokenizer)
        app.router.add_post("/{agent}" + wire.GENERATE_PATH, generate)
        server = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await server.setup()
        await web.TCPSite(server, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{server.addresses[0][1]}"
        catalogs = LocalCatalogStore()
        addresses = tuple(AgentAddress(str(n), "default", f"{url}/{n}") for n in range(agents))
        await catalogs.publish(
            Catalog(base_models={"base": "default"}, agents=addresses, adapters=adapters or {})
        )
        sockets = listen(0, ""), listen(0, "")
        base_url = f"http://127.0.0.1:{sockets[0].getsockname()[1]}"
        async with (
            contextlib.aclosing(AgentClient("token")) as client,
            httpx.AsyncClient(base_url=base_url, timeout=30, trust_env=False) as http,
        ):
            router = Router(client, catalogs)
            running = asyncio.create_task(router.run(sockets[:1], sockets[1:]))
            while router.not_ready_because():
                await router.fleet.changed.wait()
            try:
                yield http
            finally:
                running.cancel()
                await asyncio.wait([running])
                await server.cleanup()
        assert not scripts, "every script was called"

    return route


def events(response):
    *data, last = response.text.removesuffix("\n\n").split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in data]


def text_of(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


async def hangs_up(send):
    pass


async def answers(send):
    await send("fine", finish="length")


async def test_an_event_reaches_the_client_while_the_agent_still_waits(route):
    seen = asyncio.Event()

    async def waits(send):
        await send("x")
        await seen.wait()
        await send("y", finish="length")

    gzip = {"Accept-Encoding": "gzip"}
    async with (
        route(waits) as http,
        http.stream("POST", "/v1/completions", json=BODY, headers=gzip) as response,
    ):
        lines = response.aiter_lines()
        assert '"text":"x"' in await anext(lines)
        seen.set()
        assert '"text":"y"' in "".join([line async for line in lines])


@pytest.mark.parametrize(
    ("pieces", "text", "finish"),
    [(["x", " EN", "D", " OF", " more"], "x ", "stop"), (["x", " EN"], "x EN", "length")],
)
async def test_stop_strings_streamed_or_not(route, pieces, text, finish):
    async def emits(send):
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                await send(piece, finish="length" if piece == pieces[-1] else None)

    async with route(emits, emits) as http:
        body = BODY | {"stop": ["END OF"]}
        chunks = events(await http.post("/v1/completions", json=body))
        whole = (await http.post("/v1/completions", json=body | {"stream": False})).json()
    for reply in (chunks, [whole]):
        assert (text_of(reply), reply[-1]["choices"][0]["finish_reason"]) == (text, finish)


async def test_before_the_first_token_another_agent_takes_over(route):
    async def is_full(send):
        await send(failure=Overloaded("full").failure)

    async with route(hangs_up, is_full, answers, agents=3) as http:
        assert text_of(events(await http.post("/v1/completions", json=BODY))) == "fine"


async def is_new(send):
    await send(failure=UnknownRevision("no orders").failure)


@pytest.mark.parametrize(("last", "status"), [(answers, 200), (is_new, 503)])
async def test_a_lone_agent_is_given_a_while_to_hear_its_orders(route, last, status):
    async with route(*[is_new] * dispatcher.MAX_WAITS_FOR_ORDERS, last) as http:
        assert (await http.post("/v1/completions", json=BODY)).status_code == status


async def test_agents_that_have_no_orders_yet_use_up_no_tries(route):
    async with route(*[is_new] * 4, hangs_up, hangs_up, answers, agents=7) as http:
        assert text_of(events(await http.post("/v1/completions", json=BODY))) == "fine"


async def test_an_agent_that_goes_silent_is_given_up_on(route, monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_SECONDS", 1.0)

    async def hangs(send):
        await asyncio.Event().wait()

    async with route(hangs, answers, agents=2) as http:
        monkeypatch.setattr(fleet, "AGENT_WAIT_SECONDS", 30)
        monkeypatch.setattr(dispatcher, "LOSS_NOTICE_SECONDS", 0.5)
        assert text_of(events(await http.post("/v1/completions", json=BODY))) == "fine"


@pytest.mark.parametrize(("agents", "tries"), [(0, 0), (1, 1), (5, 3)])
async def test_retries_are_bounded_and_end_in_a_503(route, agents, tries):
    async with route(*[hangs_up] * tries, agents=agents) as http:
        response = await http.post("/v1/completions", json=BODY)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


async def test_a_failure_of_the_request_itself_is_not_retried(route):
    async def fails(send):
        await send(failure=RequestError("logits are not finite").failure)

    async with route(fails, agents=2) as http:
        response = await http.post("/v1/completions", json=BODY)
    assert (response.status_code, "not finite" in response.text) == (500, True)


async def test_a_stream_that_breaks_ends_in_an_error_and_never_in_a_finish(route):
    async def breaks(send):
        await send("x")

    async with route(breaks, agents=2) as http:
        first, last = events(await http.post("/v1/completions", json=BODY))
    assert first["choices"][0]["finish_reason"] is None
    assert last["error"]["code"] == "unavailable"


async def test_agents_of_the_last_release_serve_all_but_adapters_with_their_own_tokenizer(route):
    status = AdapterStatus(*[Condition(True, "Ready")] * 3, revision="sha256:1")
    adapters = {
        f"default/{name}": CatalogEntry("default", 0, 0, status, "adapter", name == "own")
        for name in ("plain", "own")
    }
    async with route(hangs_up, answers, agents=2, adapters=adapters) as http:
        plain, own = [
            await http.post("/v1/completions", json=BODY | {"model": name})
            for name in ("plain", "own")
        ]
    assert text_of(events(plain)) == "fine"
    assert own.status_code == 503 and "new enough" in own.text
