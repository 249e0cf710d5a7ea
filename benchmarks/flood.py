"""`make bench-flood`: what one tenant's flood costs another. docs/benchmarks.md has the method."""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

from figures import machine, ratios, report
from lorakeet_cli.models import find_model
from support.cluster import Cluster, adapter_yaml, eventually, key_yaml
from support.models import SMOLLM, make_adapter, random_prompt

PROMPT_TOKENS, TOKENS_OUT, FLOOD_FACTOR, QUIET_SHARE = 256, 16, 10, 0.15
ADAPTERS = {"flood": 4, "quiet": 1}


class Client:
    def __init__(self, url, session):
        self._url, self._session = url, session
        self.ended = Counter()

    async def first_token(self, tenant, seed):
        prompt = random_prompt(PROMPT_TOKENS, seed, 40_000)
        body = {"model": f"a{prompt[0] % ADAPTERS[tenant]}", "prompt": prompt, "stream": True}
        body |= {"max_tokens": TOKENS_OUT, "ignore_eos": True, "cache_salt": str(time.time_ns())}
        headers, started = {"Authorization": f"Bearer {tenant}"}, time.perf_counter()
        async with self._session.post(self._url, json=body, headers=headers) as reply:
            times = [time.perf_counter() async for line in reply.content if b'"choices"' in line]
        self.ended[tenant, reply.status] += 1
        assert times or tenant == "flood"
        return times[0] - started if times else None

    async def arrivals(self, tenant, rate, seed, count):
        """Poisson, and waiting for no reply."""
        rng, due = random.Random(seed), time.monotonic()
        async with asyncio.TaskGroup() as group:
            calls = []
            for _ in range(count):
                due += rng.expovariate(rate)
                await asyncio.sleep(due - time.monotonic())
                calls.append(group.create_task(self.first_token(tenant, rng.random())))
        return [call.result() for call in calls]

    async def capacity(self):
        started = time.monotonic()
        await self.arrivals("flood", 1000, "capacity", 64)
        return 64 / (time.monotonic() - started)


def p95(seconds):
    return statistics.quantiles(seconds, n=20, method="inclusive")[-1]


async def measure(cluster, options):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        client = Client(f"{cluster.url}/v1/completions", session)
        capacity = await client.capacity()
        print(f"Capacity is {capacity:.2f} requests a second", flush=True)
        quiet, flooded, served = [], [], []
        for seed in range(options.rounds):
            asks = "quiet", QUIET_SHARE * capacity, seed, options.requests
            quiet.append(await client.arrivals(*asks))
            flood = asyncio.create_task(
                client.arrivals("flood", FLOOD_FACTOR * capacity, "f", 10**9)
            )
            await asyncio.sleep(20)
            started, client.ended = time.monotonic(), Counter()
            flooded.append(await client.arrivals(*asks))
            done = client.ended["flood", 200] + client.ended["quiet", 200]
            served.append(done / (time.monotonic() - started) / capacity)
            flood.cancel()
            await asyncio.wait([flood])
            await asyncio.to_thread(eventually, cluster.is_idle)
            print(f"  P95 {p95(flooded[-1]):.2f} s, and {p95(quiet[-1]):.2f} s quiet", flush=True)
    for label, figure in (("P95", p95), ("Median", statistics.median)):
        found = ratios([*map(figure, flooded)], [*map(figure, quiet)])
        report(f"{label}, against quiet", found, "x")
    report("Served, of capacity", served, "x")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=25, help="the quiet tenant's, each round")
    options = parser.parse_args()
    print(machine())
    model = find_model(SMOLLM)
    with tempfile.TemporaryDirectory() as scratch:
        documents = [key_yaml(f"{tenant}/keys", key=tenant) for tenant in ADAPTERS]
        for tenant, count in ADAPTERS.items():
            for n in range(count):
                files = make_adapter(model, Path(scratch, f"{tenant}{n}"), len(documents), 8, 0.02)
                documents.append(adapter_yaml(f"{tenant}/a{n}", files))
        Path(scratch, "all.yaml").write_text("---\n".join(documents))
        with Cluster(scratch, env={"CUDA_VISIBLE_DEVICES": ""}) as cluster:
            asyncio.run(measure(cluster, options))


if __name__ == "__main__":
    main()
