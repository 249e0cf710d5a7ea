"""Builds an agent on its pool's engine, and serves it."""

import asyncio
import gc
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.names import http_url
from lorakeet_core.settings import PoolSettings
from lorakeet_core.tasks import ending_new_tasks
from lorakeet_core.tracing import tracing
from lorakeet_node_agent.agent import Agent
from lorakeet_node_agent.drain import drain
from lorakeet_node_agent.engine.interface import Engine
from lorakeet_node_agent.engine.options import TorchOptions
from lorakeet_node_agent.engine.torch_engine import TorchEngine
from lorakeet_node_agent.launch import FLUSH_SECONDS, Launch
from lorakeet_node_agent.server import start_server
from lorakeet_node_agent.text.base import read_base_tokenizer
from lorakeet_node_agent.tier_settings import tier_options

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


def serve(launch: Launch, on_listening: Callable[[str], None]) -> None:
    # Outside the loop, whose end is what ends the last requests and their spans.
    with tracing("lorakeet-agent", launch.name) as tracer:
        asyncio.run(_serve(launch, on_listening, tracer))


async def _serve(
    launch: Launch, on_listening: Callable[[str], None], tracer: "Tracer | None"
) -> None:
    settings = PoolSettings.model_validate(launch.settings)
    tokenizer = read_base_tokenizer(Path(launch.model_dir), settings.chat_template)
    state_dir, peers = Path(launch.state_dir), AgentClient(launch.token)
    # A vLLM takes seconds to end, and no task of the agent may call it meanwhile.
    async with aclosing(peers), open_engine(settings, launch) as engine, ending_new_tasks():
        # Or each full collection goes through all that torch has loaded, and stalls the batch.
        gc.freeze()
        agent = Agent(launch.name, settings, engine, tokenizer, state_dir, peers, launch.kv_folder)
        if tracer:
            from lorakeet_node_agent.spans import JobSpans

            agent.jobs.observers.append(JobSpans(tracer))
        running = asyncio.create_task(agent.run())
        stopped = asyncio.create_task(_until_stopped(agent, launch.drain_seconds))
        server = await start_server(agent, launch.token, launch.host, launch.port, launch.pool)
        try:
            on_listening(http_url(launch.host, server.addresses[0][1]))
            done, _ = await asyncio.wait([running, stopped], return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            await server.cleanup()
        if launch.drain_seconds is None:
            await agent.flush(FLUSH_SECONDS)


def open_engine(settings: PoolSettings, launch: Launch) -> AbstractAsyncContextManager[Engine]:
    if settings.engine == "vllm":
        from lorakeet_node_agent.vllm.opening import open_vllm

        return open_vllm(settings, launch)
    options = TorchOptions(
        kv_bytes=settings.kv.device.size,
        slots=settings.slots,
        max_rank=settings.max_rank,
        max_model_len=settings.max_model_len,
        max_seqs=settings.max_seqs,
        adapter_ram_bytes=settings.adapters.ram_size,
        dtype=settings.dtype,
        kernels=settings.kernels,
        threads=launch.threads,
        device_index=launch.device_index,
        agents=launch.agents,
        tiers=tier_options(settings, launch.kv_folder or launch.name),
    )
    return nullcontext(TorchEngine(Path(launch.model_dir), options))


async def _until_stopped(agent: Agent, drain_seconds: float | None) -> None:
    told = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
    await told.wait()
    if drain_seconds is not None:
        await drain(agent, drain_seconds)
