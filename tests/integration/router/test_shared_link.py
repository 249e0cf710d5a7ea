"""Replies that share a link to one agent, as their clients see them."""

import asyncio
import contextlib
import json

import pytest

from lorakeet_core.errors import Overloaded
from lorakeet_core.protocol.catalog import Access, TenantLimits
from lorakeet_router.http.client_socket import ClientSocket
from lorakeet_router.inference import dispatcher
from support.waiting import until

BODY = {"model": "base", "prompt": "hello", "stream": True}


def choices_in(stream):
    lines = [line for line in stream.splitlines() if line.startswith(b"data: {")]
    return [json.loads(line.removeprefix(b"data: "))["choices"][0] for line in lines]


def text_in(stream):
    return "".join(choice["text"] for choice in choices_in(stream))


async def answers(send):
    await send("fine", finish="length")


async def test_a_client_that_stops_reading_delays_no_other_and_loses_nothing(route):
    # Each event repeats the model's name, so a long one soon fills the socket's buffers.
    model = "m" * 100_000
    digits = "0123456789" * 40

    async def floods(send):
        for digit in digits:
            await send(digit)
        await send(".", finish="length")

    body = json.dumps(BODY | {"model": model}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
    async with route(floods, answers) as http:
        router = http.seen.router
        router.fleet.catalog.base_models[model] = "default"
        reader, writer = await asyncio.open_connection("127.0.0.1", http.base_url.port)
        with contextlib.closing(writer):
            writer.write(head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            connections = router._client_server._server.server_state.connections
            await until(lambda: any(each.flow.write_paused for each in connections))
            (stalled,) = connections
            assert text_in((await http.post("/v1/completions", json=BODY)).content) == "fine"
            assert stalled.transport.get_write_buffer_size() < 4 * len(model)
            assert text_in(await reader.read()) == digits + "."


@pytest.mark.parametrize("fate", ["moves", "stops", "is left"])
async def test_one_replys_end_leaves_its_neighbour_on_its_agent(route, monkeypatch, fate):
    monkeypatch.setattr(dispatcher, "healthy_of", lambda up, _: [min(up, key=lambda a: a.name)])
    is_over = asyncio.Event()

    async def stays(send):
        await send("a")
        await is_over.wait()
        await send("b", finish="length")

    async def ends_early(send):
        try:
            await send("x")
            if fate == "moves":
                await send(failure=Overloaded("paused for too long").failure)
            else:
                await send("END" if fate == "stops" else "y")
                await asyncio.Event().wait()
        finally:
            is_over.set()

    async with route(stays, ends_early, *[answers] * (fate == "moves"), agents=2) as http:
        neighbour = asyncio.create_task(http.post("/v1/completions", json=BODY))
        await until(lambda: http.seen.calls)
        async with http.stream("POST", "/v1/completions", json=BODY | {"stop": "END"}) as response:
            if fate != "is left":
                assert text_in(await response.aread()) == ("xfine" if fate == "moves" else "x")
        assert text_in((await neighbour).content) == "ab"
    assert [name for name, _ in http.seen.calls] == ["0", "0", *"1" * (fate == "moves")]


@pytest.mark.parametrize("is_left", [False, True], ids=["ends", "is left"])
async def test_tokens_that_are_counted_in_batches_are_all_counted(route, is_left):
    async def counts(send):
        for _ in range(37):
            await send("x")
        await (asyncio.Event().wait() if is_left else send(finish="stop"))

    access = Access(limits={"*": TenantLimits(tokens_per_minute=60)})
    body = BODY | {"prompt": [7, 8, 9], "max_tokens": 90}
    async with route(counts, access=access) as http:
        limiter = http.seen.router.limiter
        async with http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.aiter_lines()
            for _ in range(2 * 37):
                await anext(lines)
        await until(lambda: not limiter.running.total())
        (agent,) = http.seen.router.fleet.pools["default"].open
    assert sum(limiter.take_unshared().values()) == pytest.approx(3 + 37)
    assert (agent.requests, agent.decode_tokens, agent.prompts) == (0, 0, 0)


async def test_a_stream_is_the_same_with_and_without_the_socket_at_hand(route, monkeypatch):
    async def spells(send):
        for letter in 'a"\\\n語':
            await send(letter)
        await send(".", finish="length")

    async with route(spells, spells) as http:
        direct = (await http.post("/v1/completions", json=BODY)).content
        build = ClientSocket.__init__
        monkeypatch.setattr(
            ClientSocket, "__init__", lambda self, receive, send: build(self, None, send)
        )
        through_asgi = (await http.post("/v1/completions", json=BODY)).content
    assert text_in(direct) == 'a"\\\n語.'
    assert choices_in(direct) == choices_in(through_asgi)
