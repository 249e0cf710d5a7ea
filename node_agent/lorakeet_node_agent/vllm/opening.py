"""Gets an agent its vLLM: one that it starts, its pod's, or one that a user runs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path

from lorakeet_core.background import in_background
from lorakeet_core.errors import Unreachable
from lorakeet_core.settings import PoolSettings
from lorakeet_node_agent.engine.model_config import read_model_shapes
from lorakeet_node_agent.launch import Launch
from lorakeet_node_agent.vllm.client import Refusal, VllmClient
from lorakeet_node_agent.vllm.engine import VllmEngine
from lorakeet_node_agent.vllm.handshake import Handshake
from lorakeet_node_agent.vllm.identity import model_identity
from lorakeet_node_agent.vllm.process import run_vllm

POLL_SECONDS = 0.25

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_vllm(pool: PoolSettings, launch: Launch) -> AsyncIterator[VllmEngine]:
    model_dir, state_dir = Path(launch.model_dir), Path(launch.state_dir)
    state_dir.mkdir(parents=True, exist_ok=True)  # noqa: ASYNC240
    shapes, identity = read_model_shapes(model_dir), in_background(model_identity, model_dir, pool)
    async with AsyncExitStack() as stack:
        if url := launch.vllm_url or pool.vllm.url:
            client = await stack.enter_async_context(aclosing(VllmClient(url)))
            if launch.vllm_url:
                log.info("waiting for vLLM at %s", url)
                await _until_healthy(client, lambda: None)
        else:
            process = await stack.enter_async_context(run_vllm(pool, launch))
            client = await stack.enter_async_context(aclosing(VllmClient(process.url)))
            await _until_healthy(client, process.require_alive)
        folder = state_dir / "vllm"
        server = await Handshake(client, pool, model_dir, shapes, folder).run()
        stack.callback(server.events.close)
        engine = VllmEngine(
            client, server, pool, shapes, await asyncio.wrap_future(identity), folder
        )
        stack.callback(engine.stop)
        await engine.calibrate()
        yield engine


async def _until_healthy(client: VllmClient, require_alive: Callable[[], None]) -> None:
    while True:
        with suppress(Refusal, Unreachable):
            await client.text("/health")
            return
        require_alive()
        await asyncio.sleep(POLL_SECONDS)
