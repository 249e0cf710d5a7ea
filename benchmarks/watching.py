"""`make bench-watching`: what being watched costs a router. docs/benchmarks.md has the method."""

import argparse
import asyncio
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import aiohttp
import uvloop

from chat_load import Chats, run_load
from figures import machine, ratios, report
from instant_backend import Backend
from router_rig import ADMIN_TOKEN, CONNECTIONS, STREAMED_TOKENS, Rig, cpu_seconds, once_it_works

# The last commit with no dashboard, explanations or timings.
BEFORE = "74f6ffe"
POLL_SECONDS, SCRAPE_SECONDS = 2, 10
BASELINE = "Before"


def sources_at(commit, folder):
    packages, root = ("cli", "core", "router"), Path(__file__).parents[1]
    archive = subprocess.check_output(["git", "archive", commit, *packages], cwd=root)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": ":".join(f"{folder}/{package}" for package in packages)}


async def keep_asking(router, paths, seconds):
    """As Prometheus does, or the dashboard's pages."""
    url, tags = f"http://127.0.0.1:{router.admin_port}", {}
    headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
    async with aiohttp.ClientSession(url, headers=headers, raise_for_status=True) as session:
        while True:
            for path in paths:
                asked = path.format(since=time.time() - 10)
                async with session.get(
                    asked, headers={"If-None-Match": tags.get(path, "")}
                ) as reply:
                    await reply.read()
                    tags[path] = reply.headers.get("etag", "")
            await asyncio.sleep(seconds)


async def cpu_for_each(router, chats, tokens, seconds):
    before = cpu_seconds(router)
    times, _ = await run_load(router.port, chats, CONNECTIONS, tokens, seconds)
    return 1e6 * (cpu_seconds(router) - before) / (len(times) * tokens)


async def compare(options, rig):
    async def start(env=None, *, is_new=True):
        urls = [
            await Backend(rig.bundle, tells_timings=is_new).serve() for _ in range(options.agents)
        ]
        return await rig.start_router(urls, options.adapters - 1, env)

    env = (
        {"OTEL_EXPORTER_OTLP_ENDPOINT": await Backend(rig.bundle).serve()} if options.traced else {}
    )
    routers = {
        BASELINE: await start(sources_at(options.before, rig.scratch), is_new=False),
        "Now": await start(env),
    }
    chats, found = {name: Chats() for name in routers}, defaultdict(list)
    for name, router in routers.items():
        await once_it_works(lambda r=router, own=chats[name]: run_load(r.port, own, 1, 1, 0))
        # Long enough to fill what it keeps of its requests.
        await run_load(router.port, chats[name], CONNECTIONS, 1, 12)
    pages = ["/admin/fleet", "/admin/traffic?since={since}", "/admin/adapters", "/admin/requests"]
    async with asyncio.TaskGroup() as tasks:
        watchers = [
            keep_asking(router, ["/metrics"], SCRAPE_SECONDS) for router in routers.values()
        ]
        watchers.append(keep_asking(routers["Now"], pages, POLL_SECONDS))
        watching = list(map(tasks.create_task, watchers))
        for _ in range(options.rounds):
            for label, tokens in (("request", 1), ("streamed token", STREAMED_TOKENS)):
                # At once and on one core, so that a noisy host slows both alike.
                loads = (
                    cpu_for_each(routers[n], chats[n], tokens, options.seconds) for n in routers
                )
                for name, cost in zip(routers, await asyncio.gather(*loads), strict=True):
                    found[label, name].append(cost)
        for task in watching:
            task.cancel()
    for label in ("request", "streamed token"):
        print(f"CPU for each {label}")
        for name in routers:
            report(name, found[label, name], "µs")
        report(
            "Added",
            [100 * (r - 1) for r in ratios(found[label, "Now"], found[label, BASELINE])],
            "%",
        )
    print("Memory")
    for name, router in routers.items():
        print(f"  {name:<24}{router.memory_info().rss / 1e6:>8.0f} MB")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--before", default=BEFORE, help="the commit to compare with")
    parser.add_argument("--traced", action="store_true", help="with every request traced")
    parser.add_argument("--agents", type=int, default=4)
    parser.add_argument("--adapters", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=SCRAPE_SECONDS)
    options = parser.parse_args()
    print(machine())
    with Rig() as rig:
        uvloop.run(compare(options, rig))


if __name__ == "__main__":
    main()
