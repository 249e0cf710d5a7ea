"""What a large fleet costs a router: following busy agents, and routes over many adapters.

`busy_agent.py` says what busy means, and `loop_probe.py` how a pause of the loop is measured.
"""

import argparse
import asyncio
import hashlib
import itertools
import statistics
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

import aiohttp
import uvloop

import loop_probe
from busy_agent import PREFILL_TOKENS_PER_SECOND, STEP_SECONDS, BusyAgent
from chat_load import KEY, Chats, run_load
from figures import machine, report
from instant_backend import Backend
from lorakeet_core.catalog.redis import RedisAccess, RedisCatalog
from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress, CatalogEntry
from lorakeet_core.protocol.common import Stamp
from router_rig import ADMIN_TOKEN, Rig, cpu_seconds, once_it_works
from support.cluster import LORAKEET

POOL = "large"
COPIES = 2
# With more at once, a turn of the loop would be long only for the number of requests in it.
CONNECTIONS = 2
CLIENT_ROUTES = "/v1/models", "/v1/models/team/adapter-1", "/openapi.json", "/readyz"
ADMIN_ROUTES = (
    "/admin/state",
    "/admin/fleet",
    "/admin/adapters",
    "/admin/adapters/team/adapter-1",
    "/admin/adapters/misspelt",
    "/admin/traffic",
    "/admin/usage",
    "/admin/requests?limit=200",
    "/admin/requests?show=slowest",
    "/admin/requests?model=nickname-1",
    "/admin/requests/unknown",
    "/admin/settings",
    "/admin/targets",
    "/metrics",
    "/ui",
)


class ProbedRig(Rig):
    """Starts its router under the probe, and keeps the addresses that it was given."""

    def start(self, command, core=0, env=None):
        if command[0] == LORAKEET:
            options = dict(each.split("=", 1) for each in command if "=" in each)
            self.admin_port = options["--admin-port"]
            self.redis = RedisAccess(env["LORAKEET_REDIS_URL"])
            command = [sys.executable, loop_probe.__file__, *command[1:]]
        return super().start(command, core, env)


class Catalogs:
    """Plays the operator: publishes a catalog, and waits until the router has applied it."""

    def __init__(self, store, first):
        self._store = store
        self.newest = first

    async def publish(self, **changes):
        stamp = Stamp(1, self.newest.stamp.sequence + 1)
        self.newest = replace(self.newest, stamp=stamp, **changes)
        await self._store.publish(self.newest)
        async with asyncio.timeout(60):
            while True:
                await asyncio.sleep(0.02)
                if await self._store.receipts(["bench"]) == [stamp]:
                    return

    async def change(self, count):
        """Give the first `count` adapters a new priority."""
        adapters = self.newest.adapters
        changed = {
            name: replace(entry, priority=entry.priority + 1)
            for name, entry in itertools.islice(adapters.items(), count)
        }
        await self.publish(adapters=adapters | changed)


def adapter(number, agents):
    digest = "sha256:" + hashlib.sha256(b"%d" % number).hexdigest()
    ready = Condition(True, "Ready")
    holders = tuple(f"busy-{(number + copy) % agents}" for copy in range(COPIES))
    status = AdapterStatus(ready, ready, Condition(False, "NotRequested"), 1, digest, holders)
    aliases = (f"nickname-{number}",) if number % 10 == 1 else ()
    return f"team/adapter-{number}", CatalogEntry(POOL, 0, time.time(), status, aliases=aliases)


async def keep_stepping(agents, steps):
    """Step the agents in turn, as they would on machines of their own, and list each step."""
    started = time.monotonic()
    for number, agent in enumerate(itertools.cycle(agents)):
        await asyncio.sleep(
            max(started + number * STEP_SECONDS / len(agents) - time.monotonic(), 0)
        )
        agent.step()
        steps.append(number)


async def measure_following(options, router, agents):
    steps = []
    stepping = asyncio.create_task(keep_stepping(agents, steps))
    await asyncio.sleep(3)
    shares = []
    rates = []
    for _ in range(options.rounds):
        steps.clear()
        before = cpu_seconds(router)
        started = time.monotonic()
        await asyncio.sleep(options.seconds)
        elapsed = time.monotonic() - started
        shares.append(100 * (cpu_seconds(router) - before) / elapsed)
        rates.append(len(steps) / len(agents) / elapsed)
    stepping.cancel()
    assert all(agent.is_followed for agent in agents)
    print(f"Following {len(agents)} busy agents")
    report("Share of a core", shares, "%")
    report("Steps of each", rates, "a second")


async def measure_pauses(options, rig, router, catalogs, http):
    pauses = defaultdict(list)

    async def note(label, work):
        pauses[label].append(1000 * await loop_probe.longest_turn(rig.scratch, work))

    async def get(port, path, token):
        headers = {"Authorization": f"Bearer {token}"}
        async with http.get(f"http://127.0.0.1:{port}{path}", headers=headers) as response:
            await response.read()
            expected = 404 if path.endswith(("misspelt", "unknown")) else 200
            assert response.status == expected, (path, response.status)

    chats = Chats()
    await once_it_works(lambda: run_load(router.port, chats, 1, 1, 0))
    routes = [(router.port, path, KEY) for path in CLIENT_ROUTES]
    routes += [(rig.admin_port, path, ADMIN_TOKEN) for path in ADMIN_ROUTES]
    for _ in range(options.rounds):
        await note("4 kB chats", run_load(router.port, chats, CONNECTIONS, 1, options.seconds))
        await note("A catalog with all changed", catalogs.change(options.adapters))
        for port, path, token in routes:
            await note("A catalog with one changed", catalogs.change(1))
            await note(path, get(port, path, token))
    print(f"The loop's longest turn in ms, with {options.adapters:,} adapters in a new catalog")
    for label, values in pauses.items():
        print(f"  {label:<36}median {statistics.median(values):5.1f}, worst {max(values):5.1f}")


async def measure(options, rig):
    adapters = dict(adapter(number, options.agents) for number in range(options.adapters))
    held = {f"busy-{number}": [] for number in range(options.agents)}
    for name, entry in adapters.items():
        for holder in entry.status.agents:
            held[holder].append(RevisionId(name, entry.status.revision))
    agents = {
        name: BusyAgent(rig.bundle, revisions, name, options.prefill)
        for name, revisions in held.items()
    }
    router = await rig.start_router([await Backend(rig.bundle).serve()])
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(aclosing(RedisCatalog(rig.redis)))
        http = await stack.enter_async_context(aiohttp.ClientSession())
        catalogs = Catalogs(store, first := await store.newest())
        busy = [AgentAddress(name, POOL, await each.serve(stack)) for name, each in agents.items()]
        await catalogs.publish(agents=(*first.agents, *busy), adapters=adapters | first.adapters)
        await once_it_works(lambda: run_load(router.port, Chats(), 1, 1, 0))
        if options.only != "pauses":
            await measure_following(options, router, list(agents.values()))
        if options.only != "following":
            beating = asyncio.create_task(keep_beating(agents.values()))
            await measure_pauses(options, rig, router, catalogs, http)
            beating.cancel()


async def keep_beating(agents):
    """Keep the streams open with few updates, so that a turn holds only the work in question."""
    for agent in itertools.cycle(agents):
        agent.step()
        await asyncio.sleep(1 / len(agents))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--agents", type=int, default=32)
    parser.add_argument("--adapters", type=int, default=5000)
    parser.add_argument("--prefill", type=int, default=PREFILL_TOKENS_PER_SECOND, help="tokens/s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--only", choices=["following", "pauses"])
    options = parser.parse_args()
    print(machine())
    with ProbedRig() as rig:
        uvloop.run(measure(options, rig))


if __name__ == "__main__":
    main()
