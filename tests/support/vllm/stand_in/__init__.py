"""A stand-in for vLLM's side of the connector, in a process of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lorakeet_node_agent.engines.vllm.client import VllmClient
from lorakeet_node_agent.engines.vllm.engine import VllmEngine
from lorakeet_node_agent.engines.vllm.kv_events import KvEvents
from lorakeet_node_agent.engines.vllm.probe import ServerInfo
from lorakeet_node_agent.engines.vllm.tiers.trial import open_tiers
from lorakeet_node_agent.model.config import read_model_shapes
from lorakeet_node_agent.reconcile.kv_settings import tier_options
from support.models import ALL_PROJECTIONS

# These are what real vLLM has for the tiny model.
BLOCKS = 12
BLOCK_TOKENS = 128
BLOCK_BYTES = 128 * 1024


@dataclass
class StandIn:
    url: str
    process: subprocess.Popen


@contextlib.contextmanager
def stand_in_vllm():
    """Yield a server. A POST to /restart gives it a new cache, of the `Shape` in the body."""
    with tempfile.TemporaryDirectory() as sockets:
        path = os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")])
        with subprocess.Popen(
            [sys.executable, "-m", f"{__name__}.server", sockets],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": path},
        ) as process:
            try:
                yield StandIn(json.loads(process.stdout.readline()), process)
            finally:
                process.kill()


@contextlib.asynccontextmanager
async def open_stand_in(pool, launch):
    """Do what `open_vllm` does after its handshake, which the stand-in would not pass."""
    shapes = read_model_shapes(Path(launch.model_dir))
    options = tier_options(pool, launch.name)
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(contextlib.aclosing(VllmClient(pool.vllm.url)))
        events = KvEvents("inproc://silent", None, "")
        stack.callback(events.close)
        server = ServerInfo(
            base_model="base",
            max_model_len=pool.max_model_len,
            max_seqs=pool.max_seqs,
            max_rank=pool.max_rank,
            slots=pool.slots,
            slot_bytes=1024,
            modules=frozenset(ALL_PROJECTIONS),
            can_mix=True,
            no_activation_because=None,
            block_tokens=BLOCK_TOKENS,
            blocks=BLOCKS,
            block_bytes=BLOCK_BYTES,
            cache_group=None,
            events=events,
            evicts_on_purge=True,
        )
        opening = open_tiers(client, server, shapes.vocab_size, "stand-in", options)
        tiers = await stack.enter_async_context(opening)
        yield VllmEngine(client, server, pool, shapes, "stand-in", Path(launch.state_dir), tiers)
