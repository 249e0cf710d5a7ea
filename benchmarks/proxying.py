"""`make bench-router`: the router beside vllm-router. docs/benchmarks.md has the method."""

import argparse
import asyncio
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from contextlib import ExitStack, aclosing, suppress

import psutil
import uvloop

from chat_load import KEY, Chats, run_load
from figures import machine, ratios, report
from instant_backend import REVISION, Backend
from lorakeet_cli.models import find_model
from lorakeet_core.adapter import AdapterStatus, Condition
from lorakeet_core.api_keys import hash_key
from lorakeet_core.catalog import Access, AgentAddress, ApiKey, Catalog, CatalogEntry, TenantLimits
from lorakeet_core.errors import Unreachable
from lorakeet_core.redis_catalog import RedisCatalog
from lorakeet_core.redis_link import RedisAccess
from lorakeet_core.wire import Stamp
from lorakeet_node_agent.text.base import read_base_tokenizer
from support.cluster import LORAKEET
from support.ports import free_port
from support.programs import find_programs

BACKENDS, CONNECTIONS, STREAMED_TOKENS = 4, 64, 256
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def catalog_of(urls):
    status = AdapterStatus(*[Condition(True, "Ready")] * 3, revision=REVISION.digest)
    limits = TenantLimits(None, 10**9, 10**12, 10**6)
    return Catalog(
        Stamp(1, 1),
        agents=tuple(AgentAddress(str(n), "default", url) for n, url in enumerate(urls)),
        adapters={REVISION.name: CatalogEntry("default", 0, 0, status, "adapter")},
        access=Access(True, {hash_key(KEY.encode()): ApiKey("team", "keys/a")}, {"*": limits}),
    )


async def once_it_works(attempt):
    async with asyncio.timeout(60):
        while True:
            with suppress(OSError, ValueError, Unreachable):
                return await attempt()
            await asyncio.sleep(0.2)


async def measure(port, process, chats, seconds):
    async def load(*shape):
        before = sum(process.cpu_times()[:2])
        times, elapsed = await run_load(port, chats, *shape, seconds)
        return times, elapsed, sum(process.cpu_times()[:2]) - before

    many, elapsed, busy = await load(CONNECTIONS, 1)
    streams, _, streaming = await load(CONNECTIONS, STREAMED_TOKENS)
    return {
        "Requests/s": len(many) / elapsed,
        "Share of its core": busy / elapsed,
        "Median alone, ms": 1000 * statistics.median((await load(1, 1))[0]),
        "Tokens/CPU second": len(streams) * STREAMED_TOKENS / streaming,
    }


async def compare(options, start, scratch):
    bundle = read_base_tokenizer(find_model(MODEL)).bundle
    urls = [await Backend(bundle).serve() for _ in range(BACKENDS)]
    redis_port, ours, theirs = free_port(), free_port(), free_port()
    redis = f"redis://127.0.0.1:{redis_port}"
    start([find_programs()["redis-server"], "--bind", "127.0.0.1", "--port", redis_port], 1)
    async with aclosing(RedisCatalog(RedisAccess(redis))) as store:
        await once_it_works(lambda: store.publish(catalog_of(urls)))
    own = [LORAKEET, "router", "--name=bench", f"--port={ours}", "--admin-port=0"]
    peer = [options.peer, "--host=127.0.0.1", f"--port={theirs}", "--policy=cache_aware"]
    peer += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}", "--log-level=error"]
    secrets = {"LORAKEET_TOKEN": "a", "LORAKEET_ADMIN_TOKEN": "b", "LORAKEET_REDIS_URL": redis}
    routers = {
        "Lorakeet": (ours, start([*own, f"--usage-log={scratch}/usage"], 0, secrets)),
        "vllm-router": (theirs, start([*peer, "--worker-urls", *urls], 0)),
    }
    chats, found = Chats(), defaultdict(list)
    for port, _ in routers.values():
        await once_it_works(lambda port=port: run_load(port, chats, 1, 1, 0))
        await run_load(port, chats, CONNECTIONS, 1, 3)
    for _ in range(options.rounds):
        direct, _ = await run_load(int(urls[0].rpartition(":")[2]), chats, 1, 1, 1)
        for name, (port, process) in routers.items():
            figures = await measure(port, process, chats, options.seconds)
            figures["Added, ms"] = figures.pop("Median alone, ms") - 1000 * statistics.median(
                direct
            )
            for label, value in figures.items():
                found[name, label].append(value)
    for label in figures:
        print(label)
        for name in routers:
            report(name, found[name, label], "")
        report("Ratio", ratios(*(found[name, label] for name in routers)), "x")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("peer", type=os.path.abspath, help="the vllm-router command")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=4)
    options = parser.parse_args()
    print(machine())
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[1:2])
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:

        def start(command, core, env=None):
            process = psutil.Popen(
                ["taskset", "-c", *map(str, (cores[core], *command))],
                cwd=scratch,
                env=os.environ | (env or {}),
                stdout=subprocess.DEVNULL,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        uvloop.run(compare(options, start, scratch))


if __name__ == "__main__":
    main()
