"""The CPU time of a whole operator process, while slots change among many Ready adapters.

The operator is the real one, of Kubernetes or of `lorakeet up`. The agents and the API server
answer at once. Each slot goes to a random adapter, so nearly every change is news of demand, and
has all other agents make and report a spare copy.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil
import uvloop
from aiohttp import web

from instant_agents import InstantAgent, digest_of
from instant_api_server import GROUP, TIME, InstantApiServer, Json
from lorakeet_core.catalog.store import LocalCatalogStore
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.settings import Settings
from lorakeet_core.names import AGENT_PORT
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.digests import short_digest
from lorakeet_operator.local.operator import LocalOperator
from support.ports import free_port
from support.programs import find_programs

ADAPTERS = 10_000
AGENTS = 20
NAMESPACES = 100
PINNED = 100
CHANGES_A_SECOND = 5
SECONDS = 60  # The operator lists every Adapter once in this time.
SCRAPE_SECONDS = 15
SETTINGS = {"pools": {"default": {"model": "any"}}}
MODES = ("kubernetes", "up")


def manifest(number: int, *, pinned: bool) -> Json:
    metadata = {"namespace": f"team-{number % NAMESPACES}", "name": f"adapter-{number}"}
    spec = {"source": {"uri": f"s3://adapters/{number}"}, "pinned": pinned, "priority": number % 97}
    return {
        "apiVersion": f"{GROUP}/v1alpha1",
        "kind": "Adapter",
        "metadata": metadata,
        "spec": spec,
    }


def revision_of(body: Json) -> RevisionId:
    name = "{namespace}/{name}".format_map(body["metadata"])
    return RevisionId(name, digest_of(body["spec"]["source"]["uri"]))


def ready_status(body: Json, agents: list[str]) -> Json:
    """Return the status that an earlier leader would have left."""
    digest = revision_of(body).digest
    uri = body["spec"]["source"]["uri"]
    common = {"observedGeneration": 1, "lastTransitionTime": TIME}
    answers = f"revision {short_digest(digest)} answers"
    return {
        "observedGeneration": 1,
        "revision": digest,
        "shortRevision": short_digest(digest),
        "source": {"pool": "default", "uri": uri, "tokenizer": "adapter"},
        "history": [{"digest": digest, "uri": uri, "time": TIME, "copies": len(agents)}],
        "priority": body["spec"]["priority"],
        "agents": sorted(agents),
        "replicas": 1,
        "conditions": [
            common | {"type": "Ready", "status": "True", "reason": "Ready"},
            common | {"type": "Serving", "status": "True", "reason": "Serving", "message": answers},
            common | {"type": "Pinned", "status": "False", "reason": "NotRequested"},
        ],
    }


@dataclass
class Rig:
    folder: Path
    stack: contextlib.AsyncExitStack
    agents: list[InstantAgent]
    api: InstantApiServer = field(default_factory=InstantApiServer)
    metrics_url: str = ""

    async def serve(self, routes: list[web.RouteDef], host: str, port: int) -> int:
        app = web.Application(client_max_size=2**28)
        app.add_routes(routes)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        self.stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, host, port).start()
        return int(runner.addresses[0][1])

    def spawn(self, *command: object, **variables: str) -> psutil.Process:
        process = subprocess.Popen(
            list(map(str, command)),
            env={"PATH": os.environ["PATH"], "PYTHONPATH": os.pathsep.join(sys.path)} | variables,
            stdout=subprocess.DEVNULL,
        )
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return psutil.Process(process.pid)

    async def start_in_kubernetes(self, bodies: list[Json]) -> psutil.Process:
        for number, body in enumerate(bodies):
            holders = [self.agents[(number + n) % AGENTS] for n in range(2)]
            for agent in holders:
                agent.store(revision_of(body))
            status = ready_status(body, [agent.name for agent in holders])
            self.api.put("adapters", body | {"status": status})
        labels = {"app.kubernetes.io/component": "agent", f"{GROUP}/pool": "default"}
        for agent in self.agents:
            metadata = {"namespace": "home", "name": agent.name, "labels": labels}
            status = {"podIP": agent.host, "conditions": [{"type": "Ready", "status": "True"}]}
            self.api.put("pods", {"metadata": metadata, "spec": {}, "status": status})
        server = f"http://127.0.0.1:{await self.serve(self.api.routes(), '127.0.0.1', 0)}"
        kubeconfig = {
            "current-context": "own",
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
            "clusters": [{"name": "own", "cluster": {"server": server}}],
            "users": [{"name": "own", "user": {"token": "hush"}}],
        }
        (self.folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        (self.folder / "settings.yaml").write_text(json.dumps(SETTINGS))
        redis = free_port()
        self.spawn(
            find_programs()["redis-server"], "--bind", "127.0.0.1", "--port", redis, "--save", ""
        )
        port = free_port()
        self.metrics_url = f"http://127.0.0.1:{port}/metrics"
        return self.spawn(
            Path(sys.executable).with_name("lorakeet"),
            *f"operator --name=leader --namespace=home --selector=ours --port={port}".split(),
            f"--config={self.folder / 'settings.yaml'}",
            KUBECONFIG=str(self.folder / "kubeconfig"),
            LORAKEET_TOKEN="hush",
            LORAKEET_LOG_LEVEL="warning",
            LORAKEET_REDIS_URL=f"redis://127.0.0.1:{redis}",
        )

    def start_locally(self, bodies: list[Json]) -> psutil.Process:
        for name in ("adapters", "state"):
            (self.folder / name).mkdir()
        for number in range(NAMESPACES):
            self.write_file(f"team-{number}", bodies[number::NAMESPACES])
        hosts = json.dumps({agent.name: agent.host for agent in self.agents})
        return self.spawn(sys.executable, __file__, "--local-operator", self.folder, hosts)

    def write_file(self, name: str, bodies: list[Json]) -> None:
        text = "\n---\n".join(map(json.dumps, bodies))
        (self.folder / "adapters" / f"{name}.yaml").write_text(text)

    def pins(self) -> int:
        return sum(len(agent.desired.pin) for agent in self.agents)


async def run_local_operator(folder: Path, hosts: dict[str, str]) -> None:
    settings = Settings.model_validate(SETTINGS)
    operator = LocalOperator(
        settings,
        [folder / "adapters"],
        folder / "state",
        "installation",
        AgentClient("hush"),
        LocalCatalogStore(),
    )
    operator.reconciler.set_agents(
        AgentAddress(name, "default", f"http://{host}:{AGENT_PORT}") for name, host in hosts.items()
    )
    await operator.run()


def cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


async def until(is_done: Callable[[], bool]) -> None:
    async with asyncio.timeout(600):
        while not is_done():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def until_idle(process: psutil.Process) -> None:
    while True:
        before = cpu_seconds(process)
        await asyncio.sleep(1.5)
        if cpu_seconds(process) - before < 0.06:
            return


async def change_slots(rig: Rig, seconds: float) -> None:
    rng = random.Random(0)
    start = time.monotonic()
    async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as scrapes:

        async def scrape() -> None:
            async with http.get(rig.metrics_url, raise_for_status=True) as response:
                await response.read()

        for count in range(int(seconds * CHANGES_A_SECOND)):
            rng.choice(rig.agents).change_a_slot(rng)
            if rig.metrics_url and count % (SCRAPE_SECONDS * CHANGES_A_SECOND) == 0:
                scrapes.create_task(scrape())
            await asyncio.sleep(start + (count + 1) / CHANGES_A_SECOND - time.monotonic())


async def measure(mode: str, count: int, seconds: float) -> None:
    network = f"127.{100 + secrets.randbelow(100)}.{secrets.randbelow(256)}"
    agents = [InstantAgent(f"agent-{n}", f"{network}.{n + 1}") for n in range(AGENTS)]
    bodies = [manifest(number, pinned=number < PINNED) for number in range(count)]
    async with contextlib.AsyncExitStack() as stack:
        rig = Rig(Path(stack.enter_context(tempfile.TemporaryDirectory())), stack, agents)
        for agent in agents:
            await rig.serve(agent.routes(), agent.host, AGENT_PORT)
        is_local = mode == "up"
        operator = rig.start_locally(bodies) if is_local else await rig.start_in_kubernetes(bodies)
        await until(lambda: rig.pins() == PINNED or operator.status() == psutil.STATUS_ZOMBIE)
        assert rig.pins() == PINNED, "the operator has failed"
        await until_idle(operator)
        print(f"  starting took {cpu_seconds(operator):.1f} CPU s, {rig.api.writes} writes")

        cpu = cpu_seconds(operator)
        start = time.monotonic()
        await change_slots(rig, seconds)
        share = (cpu_seconds(operator) - cpu) / (time.monotonic() - start)
        label = f"{mode}, {count} Adapters on {AGENTS} agents"
        print(f"{label}: {CHANGES_A_SECOND} slot changes a second take {share:.1%} of a core")

        await until_idle(operator)
        cpu = cpu_seconds(operator)
        start = time.monotonic()
        body = manifest(count, pinned=True)
        if is_local:
            rig.write_file("new", [body])
        else:
            rig.api.put("adapters", body)
        await until(lambda: rig.pins() > PINNED)
        waited = time.monotonic() - start
        await until_idle(operator)
        used = cpu_seconds(operator) - cpu
        memory = operator.memory_info().rss / 1e6
        print(f"  one more is pinned after {waited:.2f} s, for {used:.2f} CPU s; {memory:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=MODES)
    parser.add_argument("--adapters", type=int, default=ADAPTERS)
    parser.add_argument("--seconds", type=float, default=SECONDS)
    parser.add_argument("--local-operator", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.local_operator:
        folder, hosts = options.local_operator
        uvloop.run(run_local_operator(Path(folder), json.loads(hosts)))
    for mode in [options.mode] if options.mode else MODES:
        asyncio.run(measure(mode, options.adapters, options.seconds))


if __name__ == "__main__":
    main()
