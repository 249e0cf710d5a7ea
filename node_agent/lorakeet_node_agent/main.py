"""Builds an agent on its pool's engine, serves it, and drains it on SIGTERM."""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.names import http_url
from lorakeet_core.protocol.auth import ClusterToken
from lorakeet_core.runtime.tasks import cancelling_new_tasks, spawn
from lorakeet_core.telemetry.tracing import tracing
from lorakeet_core.transport.tls import Tls
from lorakeet_node_agent.agent import Agent
from lorakeet_node_agent.engines.base import Engine
from lorakeet_node_agent.engines.native.engine import NativeEngine
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.launch import FLUSH_SECONDS, Launch
from lorakeet_node_agent.reconcile.kv_settings import tier_options
from lorakeet_node_agent.server import start_server
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

POLL_SECONDS = 0.05
# This lets a request that a router has already sent arrive, and a last token leave.
LINGER_SECONDS = 0.3

log = logging.getLogger(__name__)


def serve(
    launch: Launch,
    on_listening: Callable[[str], None],
    token: ClusterToken | None = None,
    tls: Tls | None = None,
) -> None:
    """A `token` that may change takes the place of the launch's."""
    token = token or ClusterToken(launch.token)
    # Tracing outlives the loop, since the loop's end is what ends the last requests' spans.
    with tracing("lorakeet-agent", launch.name) as tracer:
        asyncio.run(_serve(launch, on_listening, tracer, token, tls))


async def _serve(
    launch: Launch,
    on_listening: Callable[[str], None],
    tracer: "Tracer | None",
    token: ClusterToken,
    tls: Tls | None,
) -> None:
    settings = PoolSettings.model_validate(launch.settings)
    tokenizer = read_base_tokenizer(Path(launch.model_dir), settings.chat_template)
    state_dir = Path(launch.state_dir)
    peers = AgentClient(token, tls)
    # A vLLM takes seconds to end, and no task of the agent may call it meanwhile.
    async with aclosing(peers), open_engine(settings, launch) as engine, cancelling_new_tasks():
        # Otherwise each full collection would scan all of torch's objects, and stall the batch.
        gc.freeze()
        agent = Agent(launch.name, settings, engine, tokenizer, state_dir, peers, launch.kv_folder)
        if tracer:
            from lorakeet_node_agent.requests.tracing import RequestSpans

            agent.requests.observers.append(RequestSpans(tracer))
        running = asyncio.create_task(agent.run())
        stopped = asyncio.create_task(_until_stopped(agent, launch.drain_seconds))
        server = await start_server(agent, token, launch.host, launch.port, launch.pool, tls)
        try:
            on_listening(http_url(launch.host, server.addresses[0][1]))
            done, _ = await asyncio.wait([running, stopped], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            await server.cleanup()
        if launch.drain_seconds is None:
            await agent.flush(FLUSH_SECONDS)


def open_engine(settings: PoolSettings, launch: Launch) -> AbstractAsyncContextManager[Engine]:
    tiers = tier_options(settings, launch.kv_folder or launch.name)
    if settings.engine == "vllm":
        from lorakeet_node_agent.engines.vllm.launch import open_vllm

        return open_vllm(settings, launch, tiers)
    options = NativeOptions(
        kv_bytes=settings.kv.device.size,
        slots=settings.fixed_slots,
        max_rank=settings.max_rank,
        max_model_len=settings.max_model_len,
        max_seqs=settings.fixed_max_seqs,
        adapter_device_bytes=settings.adapters.device_size,
        adapter_ram_bytes=settings.adapters.ram_size,
        dtype=settings.dtype,
        kernels=settings.kernels,
        threads=launch.threads,
        device_index=launch.device_index,
        agents=launch.agents,
        tiers=tiers,
    )
    return nullcontext(NativeEngine(Path(launch.model_dir), options))


async def _until_stopped(agent: Agent, drain_seconds: float | None) -> None:
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    await terminated.wait()
    if drain_seconds is not None:
        await drain(agent, drain_seconds)


async def drain(agent: Agent, seconds: float) -> None:
    """Hand the pins and files over within half of the time, then finish requests and save KV."""
    start = time.monotonic()

    def is_released() -> bool:
        desired = agent.reconciler.received
        # With neither an operator nor a router left, all of Lorakeet is being removed.
        return bool(desired and desired.released) or not agent.feed.is_followed

    log.info("stopping: waiting for other agents to take the pins and files")
    agent.announce_leaving(closed=False)
    if not await _until(is_released, start + seconds / 2):
        log.warning("the operator has not confirmed the handover")
    agent.announce_leaving(closed=True)
    # Saving KV begins now, since a long reply may leave no time for it later.
    first_flush = spawn(agent.flush(start + seconds - time.monotonic()))
    await asyncio.sleep(LINGER_SECONDS)
    if not await _until(lambda: len(agent.requests) == 0, start + seconds):
        log.warning("out of time, with %d requests running", agent.requests.running)
    await first_flush
    last_flush = agent.flush(max(start + seconds - time.monotonic(), LINGER_SECONDS))
    await asyncio.gather(last_flush, asyncio.sleep(LINGER_SECONDS))


async def _until(condition: Callable[[], bool], deadline: float) -> bool:
    while not condition():
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(POLL_SECONDS)
    return True
