"""One light client for every server, since it shares the cores with them."""

import asyncio
import json
import time

import aiohttp

from workload import Reply, Request


def stream_all(url: str, requests: list[Request], addresses: list[dict]) -> list[Reply]:
    """`addresses` has, for each request, the fields by which this server knows its adapter."""
    bodies = [_body(*pair) for pair in zip(requests, addresses, strict=True)]
    streams = asyncio.run(_read_all(f"{url}/v1/completions", bodies))
    return [_reply(*pair) for pair in zip(requests, streams, strict=True)]


def _body(request: Request, address: dict) -> str:
    greedy = {"max_tokens": request.count, "temperature": 0, "ignore_eos": True}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return json.dumps({"prompt": request.prompt} | greedy | streamed | address)


async def _read_all(url: str, bodies: list[str]) -> list[list[tuple[float, bytes]]]:
    async def read(body: str) -> list[tuple[float, bytes]]:
        async with session.post(url, data=body) as response:
            if response.status != 200:
                raise RuntimeError(f"{url} answered {response.status}: {await response.text()}")
            # Parsing waits until the clock has stopped.
            return [(time.perf_counter() - started, line) async for line in response.content]

    headers = {"Content-Type": "application/json"}
    patience = aiohttp.ClientTimeout(total=900)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=patience
    ) as session:
        started = time.perf_counter()
        return await asyncio.gather(*map(read, bodies))


def _reply(request: Request, lines: list[tuple[float, bytes]]) -> Reply:
    events = [(at, json.loads(line[6:])) for at, line in lines if line.startswith(b"data: {")]
    last = events[-1][1]
    usage = last.get("usage") or {}
    done = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if done != (len(request.prompt), request.count):
        raise RuntimeError(f"the server did other work than was asked, and ended with {last}")
    pieces = [(at, event["choices"][0]["text"]) for at, event in events if event["choices"]]
    # Some servers say why the reply ended in an event of its own, which is no token.
    arrivals = [at for at, _ in pieces[: request.count]]
    return Reply("".join(text for _, text in pieces), arrivals)
