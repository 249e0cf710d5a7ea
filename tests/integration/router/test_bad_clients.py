"""Clients that send too much, or send or read too slowly."""

import asyncio
import contextlib
import json
import time
from unittest import mock

import pytest

from lorakeet_router.api.bodies import limits as body_limits
from lorakeet_router.http import exchange, server
from support.waiting import until

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"
PROBE = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
BODY = {"model": "base", "prompt": "hello"}


async def answers(send):
    await send("fine", finish="length")


@contextlib.asynccontextmanager
async def sending(http, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", http.base_url.port)
    with contextlib.closing(writer):
        writer.write(data)
        yield reader, writer


async def until_cut(reader):
    with contextlib.suppress(ConnectionError):
        return await reader.read()
    return b""


@pytest.mark.parametrize("start", [b"", HEAD, PROBE + HEAD])
async def test_a_head_that_never_ends_is_cut_off(route, monkeypatch, start):
    monkeypatch.setattr(server, "STALL_SECONDS", 0.2)
    async with route() as http, sending(http, start) as (reader, writer):
        cut = asyncio.create_task(until_cut(reader))
        async with asyncio.timeout(30):
            while not cut.done():
                writer.write(b"x" * bool(start))
                await asyncio.sleep(0.02)


async def test_an_idle_connection_is_kept_for_a_while_and_then_closed(route):
    async with route() as http, sending(http, b"") as (reader, writer), asyncio.timeout(30):
        cut_stalled = http.seen.router._client_server._cut_stalled
        for idle in (server.STALL_SECONDS - 20, server.STALL_SECONDS + 1):
            writer.write(PROBE)
            await reader.readuntil(b'"ok"}')
            cut_stalled(now := time.monotonic())
            cut_stalled(now + idle)
        assert await until_cut(reader) == b""


async def test_a_reply_that_is_slow_in_coming_is_not_the_clients_fault(route):
    async def is_slow(send):
        for now in (0, 2 * server.STALL_SECONDS):
            http.seen.router._client_server._cut_stalled(time.monotonic() + now)
        await answers(send)

    async with route(is_slow) as http:
        assert (await http.post("/v1/completions", json=BODY)).status_code == 200


async def test_a_head_over_the_limit_is_a_431(route):
    async with route() as http, sending(http, HEAD + b"X: " + b"x" * 70_000) as (reader, _):
        assert (await reader.readline()).startswith(b"HTTP/1.1 431")


async def test_pipelining_is_bounded_and_hides_no_hang_up(route):
    aborted = asyncio.Event()

    async def waits(send):
        try:
            writer.write(PROBE)
            await asyncio.Event().wait()
        finally:
            aborted.set()

    body = json.dumps(BODY).encode()
    async with route(waits) as http, asyncio.timeout(30):
        async with sending(http, PROBE * 3) as (reader, _):
            for _ in range(3):
                await reader.readuntil(b'"ok"')
        async with sending(http, PROBE * 1000) as (reader, _):
            assert (await until_cut(reader)).count(b'"ok"') < 20
        async with sending(http, HEAD + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)) as (
            _,
            writer,
        ):
            await aborted.wait()


@pytest.mark.parametrize("padding", [0, 70_000, 1_000_000])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/admin/chat"])
async def test_a_hang_up_aborts_the_work_whatever_the_size_of_the_body(route, path, padding):
    begun = asyncio.Event()
    aborted = asyncio.Event()

    async def waits(send):
        try:
            begun.set()
            await asyncio.Event().wait()
        finally:
            aborted.set()

    body = json.dumps({"model": "base", "messages": [{"role": "user", "content": "Hi"}]})
    headers = {"content-type": "application/json"}
    async with route(waits) as http, asyncio.timeout(30):
        client = http.admin if path.startswith("/admin") else http
        asking = asyncio.create_task(
            client.post(path, content=body + " " * padding, headers=headers)
        )
        await begun.wait()
        asking.cancel()
        await aborted.wait()


async def test_slow_bodies_take_bounded_memory_and_time_out(route, monkeypatch):
    monkeypatch.setattr(body_limits, "TENANT_BUDGET_BYTES", 1000)
    unfinished = HEAD + b"Content-Length: 999\r\n\r\n" + b" " * 990
    async with route(answers) as http, sending(http, unfinished) as (reader, _):
        held = http.seen.router._handler._bodies._held
        await until(lambda: held)
        assert (await http.post("/v1/completions", json=BODY)).status_code == 429
        with mock.patch.object(exchange, "BODY_SECONDS", 0):
            assert b"did not arrive" in await reader.readuntil(b"}}")
        assert (await http.post("/v1/completions", json=BODY)).status_code == 200
    assert not held


async def test_a_client_that_does_not_read_is_cut_off_and_its_work_aborted(route, monkeypatch):
    monkeypatch.setattr(server, "STALL_SECONDS", 0.3)
    # Each event repeats the model's name, so a long one soon fills the socket's buffers.
    model = "m" * 100_000
    aborted = asyncio.Event()

    async def goes_on(send):
        try:
            while True:
                await send("x")
                await asyncio.sleep(0.001)
        finally:
            aborted.set()

    body = json.dumps(BODY | {"model": model, "stream": True}).encode()
    request = HEAD + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    async with route(goes_on) as http:
        http.seen.router.fleet.catalog.base_models[model] = "default"
        async with sending(http, request), asyncio.timeout(30):
            await aborted.wait()


async def test_complex_bodies_are_read_in_a_worker_with_the_same_results(route, monkeypatch):
    def in_this_process(*_):
        raise AssertionError

    monkeypatch.setattr(body_limits, "parse_body", in_this_process)
    large = BODY | {"metadata": {"text": '[{,"\\' * 300_000}}
    bomb = b'{"model":"base","prompt":[' + b"[[]]," * 3_000_000 + b"[]]}"
    async with route(answers) as http:
        assert (await http.post("/v1/completions", json=large)).json()["choices"][0][
            "text"
        ] == "fine"
        refused = await http.post("/v1/completions", json=large | {"top_p": 2})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "top_p")
        for content, cause in [(bomb, "lists and objects"), (b'"\\' * 2_000_000, "not valid JSON")]:
            refused = await http.post("/v1/completions", content=content)
            assert refused.status_code == 400 and cause in refused.text
