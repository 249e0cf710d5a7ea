"""Routers on one core, with their Redis, back ends and clients on another."""

import asyncio
import os
import subprocess
import tempfile
from contextlib import ExitStack, aclosing, suppress

import psutil

from chat_load import KEY
from instant_backend import REVISION
from lorakeet_cli.models import find_model
from lorakeet_core.catalog.api_keys import hash_key
from lorakeet_core.catalog.redis import RedisAccess, RedisCatalog
from lorakeet_core.errors import Unreachable
from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.catalog import (
    Access,
    AgentAddress,
    ApiKey,
    Catalog,
    CatalogEntry,
    TenantLimits,
)
from lorakeet_core.protocol.common import Stamp
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from support.cluster import LORAKEET
from support.models import SMOLLM
from support.ports import free_port
from support.programs import find_programs

CONNECTIONS = 64
STREAMED_TOKENS = 256
ADMIN_TOKEN = "admin"


class Rig(ExitStack):
    def __init__(self):
        super().__init__()
        self._cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, self._cores[1:2])
        self.scratch = self.enter_context(tempfile.TemporaryDirectory())
        self.bundle = read_base_tokenizer(find_model(SMOLLM)).bundle

    def start(self, command, core=0, env=None):
        process = psutil.Popen(
            ["taskset", "-c", *map(str, (self._cores[core], *command))],
            cwd=self.scratch,
            env=os.environ | (env or {}),
            stdout=subprocess.DEVNULL,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    async def start_router(self, agents, env=None):
        """Start a router and its Redis, and return the router's process with its `port`."""
        redis_port = free_port()
        port = free_port()
        redis = f"redis://127.0.0.1:{redis_port}"
        self.start(
            [find_programs()["redis-server"], "--bind", "127.0.0.1", "--port", redis_port], 1
        )
        async with aclosing(RedisCatalog(RedisAccess(redis))) as store:
            await once_it_works(lambda: store.publish(_catalog(agents)))
        options = ["--name=bench", f"--port={port}", f"--admin-port={free_port()}"]
        secrets = {
            "LORAKEET_TOKEN": "a",
            "LORAKEET_ADMIN_TOKEN": ADMIN_TOKEN,
            "LORAKEET_REDIS_URL": redis,
        }
        process = self.start(
            [LORAKEET, "router", *options, f"--usage-log=usage-{port}"], env=secrets | (env or {})
        )
        process.port = port
        return process


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


async def once_it_works(attempt):
    async with asyncio.timeout(60):
        while True:
            with suppress(OSError, ValueError, Unreachable):
                return await attempt()
            await asyncio.sleep(0.2)


def _catalog(urls):
    status = AdapterStatus(*[Condition(True, "Ready")] * 3, revision=REVISION.digest)
    limits = TenantLimits(None, 10**9, 10**12, 10**6)
    return Catalog(
        Stamp(1, 1),
        agents=tuple(AgentAddress(str(n), "default", url) for n, url in enumerate(urls)),
        adapters={REVISION.name: CatalogEntry("default", 0, 0, status, "adapter")},
        access=Access(True, {hash_key(KEY.encode()): ApiKey("team", "keys/a")}, {"*": limits}),
    )
