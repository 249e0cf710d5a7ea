"""`make bench-flood`: what one tenant's flood costs another.

Three rounds take 11 minutes. The baseline is the same cluster when quiet, and is measured in each
round, since a shared host's speed drifts.

Two agents have 8 slots each and no tenant limits. Their capacity is the rate at which they
serve requests of 256 uncached tokens in and 16 out on four adapters: 6.3 a second on two cores.
One tenant sends ten times as much, to 32 adapters. The other sends 0.15 times as much, to its own
unpinned adapter: 25 requests a round, at the same Poisson times as when quiet. The router, the
client and the agents' queues share the cores with the engines, and take a fifth of them.

With endless replies few requests end. What is served is then the flood's tokens against those that
it gets alone, plus the other tenant's part of the capacity.
"""

import argparse
import asyncio
import gc
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp

from figures import machine, ratios, report
from lorakeet_cli.models import find_model
from support.cluster import Cluster, adapter_yaml, eventually, key_yaml
from support.models import SMOLLM, make_adapter, random_prompt

PROMPT_TOKENS = 256
TOKENS_OUT = 16
FLOOD_FACTOR = 10
QUIET_SHARE = 0.15
WARM_UP_SECONDS = 20
# The flood has twice as many adapters as both agents have slots.
ADAPTERS = {"flood": 32, "quiet": 1}


@dataclass(frozen=True)
class Traffic:
    tenant: str
    adapters: int
    long_share: float = 0.0
    """These replies outlast the round, so they soon fill every seat and slot."""


QUIET = Traffic("quiet", 1)
# Capacity is measured where no adapter waits for a slot.
EASY = Traffic("flood", 4)
FLOODS = {
    "short": Traffic("flood", ADAPTERS["flood"]),
    "long": Traffic("flood", ADAPTERS["flood"], long_share=0.25),
}


class Client:
    def __init__(self, url, session):
        self._url = url
        self._session = session
        self.ended = Counter()
        self.tokens = Counter()

    async def first_token(self, traffic, seed):
        rng = random.Random(seed)
        body = {
            "model": f"a{rng.randrange(traffic.adapters)}",
            "prompt": random_prompt(PROMPT_TOKENS, seed, 40_000),
            "max_tokens": 7000 if rng.random() < traffic.long_share else TOKENS_OUT,
            "ignore_eos": True,
            "stream": True,
            "cache_salt": str(time.time_ns()),
        }
        headers = {"Authorization": f"Bearer {traffic.tenant}"}
        started = time.perf_counter()
        seconds = None
        async with self._session.post(self._url, json=body, headers=headers) as reply:
            async for line in reply.content:
                if b'"choices"' in line:
                    self.tokens[traffic.tenant] += 1
                    seconds = seconds or time.perf_counter() - started
        self.ended[traffic.tenant] += reply.status == 200
        assert seconds or traffic.tenant == "flood"
        return seconds

    async def arrivals(self, traffic, rate, seed, count):
        """Poisson, and waiting for no reply."""
        rng = random.Random(seed)
        due = time.monotonic()
        async with asyncio.TaskGroup() as group:
            calls = []
            for _ in range(count):
                due += rng.expovariate(rate)
                await asyncio.sleep(due - time.monotonic())
                calls.append(group.create_task(self.first_token(traffic, rng.random())))
        return [call.result() for call in calls]

    async def capacity(self):
        started = time.monotonic()
        await self.arrivals(EASY, 1000, "capacity", 64)
        return 64 / (time.monotonic() - started)


class Round(NamedTuple):
    first_tokens: list[float]
    seconds: float
    requests: Counter
    tokens: Counter


async def under_flood(cluster, client, traffic, capacity, work):
    gc.collect()
    flood = asyncio.create_task(client.arrivals(traffic, FLOOD_FACTOR * capacity, "f", 10**9))
    await asyncio.sleep(WARM_UP_SECONDS)
    client.ended.clear()
    client.tokens.clear()
    started = time.monotonic()
    result = Round(await work, time.monotonic() - started, +client.ended, +client.tokens)
    flood.cancel()
    await asyncio.wait([flood])
    await asyncio.to_thread(eventually, cluster.is_idle)
    return result


async def share_served(cluster, client, traffic, capacity, flooded):
    if not traffic.long_share:
        return flooded.requests.total() / flooded.seconds / capacity
    # Few of its requests end, so its tokens are set against those that it gets alone.
    alone = await under_flood(cluster, client, traffic, capacity, asyncio.sleep(flooded.seconds))
    quiet_part = flooded.requests["quiet"] / flooded.seconds / capacity
    return flooded.tokens["flood"] / alone.tokens["flood"] + quiet_part


def p95(seconds):
    return statistics.quantiles(seconds, n=20, method="inclusive")[-1]


async def measure(cluster, options):
    floods = {name: FLOODS[name] for name in options.flood or FLOODS}
    quiet = []
    flooded = defaultdict(list)
    served = defaultdict(list)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
        client = Client(f"{cluster.url}/v1/completions", http)
        capacity = await client.capacity()
        print(f"Capacity is {capacity:.2f} requests a second", flush=True)
        for seed in range(options.rounds):
            ask = partial(client.arrivals, QUIET, QUIET_SHARE * capacity, seed, options.requests)
            quiet.append(await ask())
            for name, traffic in floods.items():
                result = await under_flood(cluster, client, traffic, capacity, ask())
                flooded[name].append(result.first_tokens)
                served[name].append(await share_served(cluster, client, traffic, capacity, result))
                print(
                    f"  {name}: P95 {p95(result.first_tokens):.2f} s, and {p95(quiet[-1]):.2f} s "
                    f"quiet; {served[name][-1]:.2f} of capacity",
                    flush=True,
                )
    for name in floods:
        print(f"The flood with {name} replies")
        for label, figure in (("P95", p95), ("Median", statistics.median)):
            found = ratios([*map(figure, flooded[name])], [*map(figure, quiet)])
            report(f"{label}, against quiet", found, "x")
        report("Served, of capacity", served[name], "x")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=25, help="the quiet tenant's, each round")
    parser.add_argument("--flood", action="append", choices=FLOODS, help="default: both")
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
        with Cluster(scratch, "--set=slots=8", env={"CUDA_VISIBLE_DEVICES": ""}) as cluster:
            for tenant, count in ADAPTERS.items():
                for n in range(count):
                    cluster.wait_ready(f"{tenant}/a{n}")
            # With thousands of calls open, a collection stops this client for up to a second.
            gc.disable()
            asyncio.run(measure(cluster, options))


if __name__ == "__main__":
    main()
