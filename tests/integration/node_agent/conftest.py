import asyncio
import contextlib
import shutil
import time
from types import SimpleNamespace

import pytest

from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.desired_state import KnownRevision
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_node_agent import main
from lorakeet_node_agent.adapters import pool
from lorakeet_node_agent.agent import Agent
from lorakeet_node_agent.engines.native.engine import NativeEngine
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.reconcile import reconciler
from lorakeet_node_agent.reconcile.kv_settings import tier_options
from lorakeet_node_agent.requests import manager
from lorakeet_node_agent.server import start_server
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from support.agents import TOKEN, Running
from support.waiting import until


@pytest.fixture
def start(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(reconciler, "TICK_SECONDS", 0.02)

    @contextlib.asynccontextmanager
    async def start(name="one", kv_bytes=2**24, model=tiny_model, **options):
        settings = PoolSettings.model_validate({"model": "tiny", "slots": 2} | options)
        tiers = tier_options(settings, name)
        engine_options = NativeOptions(
            kv_bytes,
            settings.fixed_slots,
            16,
            max_seqs=settings.fixed_max_seqs,
            adapter_device_bytes=settings.adapters.device_size,
            adapter_ram_bytes=settings.adapters.ram_size,
            dtype="float32",
            kernels=settings.kernels,
            tiers=tiers,
        )
        engine = NativeEngine(model, engine_options)
        async with contextlib.aclosing(AgentClient(TOKEN)) as client:
            agent = Agent(
                name, settings, engine, read_base_tokenizer(model), tmp_path / name, client
            )
            task = asyncio.create_task(agent.run())
            server = await start_server(agent, TOKEN, "127.0.0.1", 0)
            running = Running(agent, engine, client, f"http://127.0.0.1:{server.addresses[0][1]}")
            running.watch.follow([AgentAddress(name, "default", running.url)])
            try:
                await until(lambda: running.watch.live)
                yield running
            finally:
                running.watch.follow(())
                await server.cleanup()
                task.cancel()
                await asyncio.wait([task])

    return start


@pytest.fixture
def clock(monkeypatch):
    """Adding seconds to `ahead` puts forward the clock of requests, the pool and draining."""
    clock = SimpleNamespace(ahead=0, monotonic=lambda: time.monotonic() + clock.ahead)
    for module in (main, manager, pool):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def no_grace(monkeypatch):
    """A retired revision is forgotten at the reconciler's next tick."""
    monkeypatch.setattr(pool, "RETIRED_GRACE_SECONDS", 0)


@pytest.fixture
def known(tiny_adapters, tmp_path):
    """Each adapter as a revision, whose source is a copy that a test may spoil."""
    revisions = {}
    for name, original in tiny_adapters.items():
        folder = shutil.copytree(original, tmp_path / "sources" / name)
        revision = RevisionId(f"default/{name}", revision_digest(folder))
        revisions[name] = KnownRevision(revision, folder.as_uri())
    return revisions
