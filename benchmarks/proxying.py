"""`make bench-router` compares the router with vllm-router. See docs/reference/benchmarks.md."""

import argparse
import os
import statistics
from collections import defaultdict

import uvloop

from chat_load import CHAT_ROUTE, ROUTES, Chats, run_load
from figures import machine, ratios, report
from instant_backend import Backend
from router_rig import CONNECTIONS, STREAMED_TOKENS, Rig, cpu_seconds, once_it_works
from support.ports import free_port

BACKENDS = 4
STREAMS = 256
# With no pause between steps, a router falls behind and may write several tokens at once. With
# this one, either router keeps up, so each token is a write of its own.
STEP_SECONDS = 0.02


async def measure(port, process, backends, chats, seconds):
    async def load(*shape):
        before = cpu_seconds(process)
        times, elapsed = await run_load(port, chats, *shape, seconds)
        return times, elapsed, cpu_seconds(process) - before

    async def tokens_a_cpu_second(step_seconds):
        for backend in backends:
            backend.step_seconds = step_seconds
        streams, _, busy = await load(STREAMS, STREAMED_TOKENS)
        return len(streams) * STREAMED_TOKENS / busy

    many, elapsed, busy = await load(CONNECTIONS, 1)
    return {
        "Requests/s": len(many) / elapsed,
        "Share of its core": busy / elapsed,
        "Median alone, ms": 1000 * statistics.median((await load(1, 1))[0]),
        "Tokens/CPU second, keeping up": await tokens_a_cpu_second(STEP_SECONDS),
        "Tokens/CPU second, flat out": await tokens_a_cpu_second(0),
    }


async def compare(options, rig):
    backends = [Backend(rig.bundle) for _ in range(BACKENDS)]
    urls = [await backend.serve() for backend in backends]
    ours = await rig.start_router(urls)
    theirs = free_port()
    peer = [options.peer, "--host=127.0.0.1", f"--port={theirs}", "--policy=cache_aware"]
    peer += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}", "--log-level=error"]
    routers = {
        "Lorakeet": (ours.port, ours),
        "vllm-router": (theirs, rig.start([*peer, "--worker-urls", *urls])),
    }
    chats = Chats()
    found = defaultdict(list)
    for port, _ in routers.values():
        await once_it_works(lambda port=port: run_load(port, chats, 1, 1, 0))
        await run_load(port, chats, CONNECTIONS, 1, 3)
    for _ in range(options.rounds):
        direct, _ = await run_load(int(urls[0].rpartition(":")[2]), chats, 1, 1, 1)
        for name, (port, process) in routers.items():
            figures = await measure(port, process, backends, chats, options.seconds)
            alone = figures.pop("Median alone, ms")
            figures["Added, ms"] = alone - 1000 * statistics.median(direct)
            for label, value in figures.items():
                found[name, label].append(value)
    for label in figures:
        print(label)
        for name in routers:
            report(name, found[name, label], "")
        report("Ratio", ratios(*(found[name, label] for name in routers)), "x")
    await compare_routes(options, ours)


async def compare_routes(options, router):
    """Report the router's CPU time for a request on each route, against the same chat's."""
    chats = {route: Chats(route) for route in ROUTES}
    for label, *shape in (("whole", CONNECTIONS, 1), ("streamed", STREAMS, STREAMED_TOKENS)):
        costs = defaultdict(list)
        for _ in range(options.rounds):
            for route, each in chats.items():
                before = cpu_seconds(router)
                times, _ = await run_load(router.port, each, *shape, options.seconds / 2)
                costs[route].append((cpu_seconds(router) - before) / len(times))
        print(f"CPU time against a chat's, {label}")
        for route in list(ROUTES)[1:]:
            report(route, ratios(costs[route], costs[CHAT_ROUTE]), "x")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("peer", type=os.path.abspath, help="the vllm-router command")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=4)
    options = parser.parse_args()
    print(machine())
    with Rig() as rig:
        uvloop.run(compare(options, rig))


if __name__ == "__main__":
    main()
