"""`make bench-tls` measures the router's CPU time with TLS to its agents, against none."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import uvloop

from chat_load import Chats, run_load
from figures import machine, ratios, report, report_mean
from instant_backend import Backend
from proxying import BACKENDS, STEP_SECONDS, STREAMS
from router_rig import CONNECTIONS, STREAMED_TOKENS, Rig, cpu_seconds, once_it_works
from support.certificates import NAME, issued, loaded
from support.kube.secret_volume import write_secret_folder

# Each has its connections, a reply's tokens, and the agents' pause between steps.
LOADS = {
    "One token, one client": (1, 1, 0),
    "One token, many clients": (CONNECTIONS, 1, 0),
    "Streams, keeping up": (STREAMS, STREAMED_TOKENS, STEP_SECONDS),
    "Streams, flat out": (STREAMS, STREAMED_TOKENS, 0),
}


async def start(rig, *, is_secure):
    """Return a router and its back ends. Redis stays plain, since no request waits for it."""
    files = issued()
    folder = tempfile.mkdtemp(dir=rig.scratch)
    write_secret_folder(Path(folder), files)
    backends = [Backend(rig.bundle) for _ in range(BACKENDS)]
    urls = [await each.serve(loaded(files).server if is_secure else None) for each in backends]
    env = {"LORAKEET_TLS_DIR": folder, "LORAKEET_TLS_NAME": NAME} if is_secure else {}
    return await rig.start_router(urls, env), backends


async def compare(options, rig):
    routers = {"TLS": await start(rig, is_secure=True), "plain": await start(rig, is_secure=False)}
    chats = {name: Chats() for name in routers}
    for name, (router, _) in routers.items():
        await once_it_works(lambda port=router.port: run_load(port, Chats(), 1, 1, 0))
        await run_load(router.port, chats[name], CONNECTIONS, 1, 3)
    for label, (connections, tokens, step_seconds) in LOADS.items():
        costs = defaultdict(list)
        for turn in range(options.rounds):
            for name in sorted(routers, reverse=turn % 2):
                router, backends = routers[name]
                for backend in backends:
                    backend.step_seconds = step_seconds
                before = cpu_seconds(router)
                load = connections, tokens, options.seconds
                times, _ = await run_load(router.port, chats[name], *load)
                costs[name].append(1e6 * (cpu_seconds(router) - before) / len(times) / tokens)
        print(f"{label}: CPU time for a token")
        for name in routers:
            report(name, costs[name], "µs")
        report("Ratio", ratios(costs["TLS"], costs["plain"]), "x")
        report_mean(ratios(costs["TLS"], costs["plain"]))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()
    print(machine())
    with Rig() as rig:
        uvloop.run(compare(options, rig))


if __name__ == "__main__":
    main()
