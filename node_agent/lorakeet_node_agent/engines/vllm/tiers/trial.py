"""Finds vLLM's connector, and proves that a block comes back from the tiers as it went in."""

import asyncio
import logging
import math
import random
import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import msgspec

from lorakeet_connector.messages import DESCRIBE, Description
from lorakeet_core.errors import EngineHung, EngineLost, SetupError, Unreachable
from lorakeet_core.protocol.generate import LogitsParams, SamplingParams
from lorakeet_core.quantities import format_size
from lorakeet_core.types import Json
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.vllm.client import (
    VllmClient,
    VllmError,
    completion_body,
    hang_deadline,
    whole_reply,
)
from lorakeet_node_agent.engines.vllm.probe import PROBE_SECONDS, ServerInfo
from lorakeet_node_agent.engines.vllm.tiers.ranks import NoTiers, Ranks
from lorakeet_node_agent.engines.vllm.tiers.service import TierService
from lorakeet_node_agent.engines.vllm.tiers.transfers import Ticket
from lorakeet_node_agent.kv.options import RamOptions, TierOptions, aligned

TRIAL_SECONDS = 120.0
# Some GPU kernels add in no fixed order. Wrong KV moves log-probabilities far more than this.
TOLERANCE = 0.05
_SAMPLING = SamplingParams(max_tokens=1, logits_params=LogitsParams(logprobs=5))

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_tiers(
    client: VllmClient, server: ServerInfo, vocab_size: int, identity: str, options: TierOptions
) -> AsyncIterator[TierService | NoTiers]:
    """Yield the tiers, or the reason why this vLLM runs without them."""
    try:
        ranks: Ranks | NoTiers = await _connect(client, server, vocab_size)
    except NoTiers as cause:
        ranks = cause
    except EngineHung:
        raise
    except (VllmError, Unreachable, EngineLost) as error:
        raise SetupError(f"vLLM failed in the trial of the KV connector: {error}") from None
    if isinstance(ranks, NoTiers):
        if options.ram.size or options.disks:
            log.warning("this agent has no KV tiers below the device: %s", ranks)
            yield ranks
        else:
            yield NoTiers("its pool was started with kv.ram off and no disk")
        return
    if 0 < options.ram.size <= (on_device := server.blocks * ranks.block_bytes):
        log.warning(
            "kv.ram.size is no more than vLLM's %s of KV, and RAM also holds what the device does, "
            "so it will seldom be hit",
            format_size(on_device),
        )
    with ExitStack() as stack:
        tiers = TierService(ranks, identity, options)
        stack.callback(tiers.stop)
        stack.callback(ranks.close)  # It goes first, to end any copy that a thread waits for.
        await tiers.open_disks()
        yield tiers


async def _connect(client: VllmClient, server: ServerInfo, vocab_size: int) -> Ranks:
    """Return vLLM's ranks once they have passed the trial, or raise NoTiers."""
    body = {"model": server.base_model, "prompt": [0], "max_tokens": 1}
    async with hang_deadline(PROBE_SECONDS):
        reply = await client.complete_at_once(body | {"kv_transfer_params": {DESCRIBE: True}})
    if not (fields := (reply.get("kv_transfer_params") or {}).get(DESCRIBE)):
        raise NoTiers(
            "vLLM was started without the connector: run `lorakeet connector FOLDER`, "
            "and start vLLM with the variable and the flag that it prints"
        )
    description = msgspec.convert(fields, Description)
    if description.fault:
        raise NoTiers(description.fault)
    if description.block_tokens != server.block_tokens:
        raise NoTiers("vLLM's KV events and its cache have blocks of different sizes")
    ranks = await asyncio.to_thread(Ranks, description.sockets, description.block_tokens)
    try:
        await _try_round_trip(client, server, ranks, vocab_size)
    except BaseException:
        ranks.close()
        raise
    return ranks


async def _try_round_trip(
    client: VllmClient, server: ServerInfo, ranks: Ranks, vocab_size: int
) -> None:
    # The prompt is new each time, so that no block of an earlier trial can stand in for a load.
    prompt = random.choices(range(vocab_size), k=server.block_tokens + 1)
    request = EngineRequest("trial", prompt, _SAMPLING, b"")
    options = TierOptions(RamOptions(8 * aligned(ranks.block_bytes)), always_restore=True)
    tiers = TierService(ranks, "trial", options)

    async def scores(salt: str, extra: Json) -> tuple[list[float], int]:
        body = completion_body(server.base_model, prompt, _SAMPLING, salt) | extra
        (output,) = await whole_reply(client, body)
        return [value for _, value in output.logprobs[0].top], output.cached_tokens

    async def through_tiers(salt: str) -> tuple[list[float], int]:
        ticket = Ticket(request)
        values, _ = await scores(salt, await tiers.begin(ticket))
        tiers.end(ticket, has_replied=True)
        await tiers.flush()
        return values, ticket.loaded_tokens.total()

    async def compare() -> None:
        salt = secrets.token_hex(8)
        await through_tiers(salt)
        on_device, cached = await scores(salt, {})
        # With a draft model vLLM computes the last block again, which rounds in another way.
        tolerance = TOLERANCE if cached else 10 * TOLERANCE
        # vLLM shares no block between two salts, so this one can only hit in RAM.
        from_ram, loaded = await through_tiers(secrets.token_hex(8))
        if loaded != server.block_tokens:
            raise NoTiers("in a trial, vLLM did not load the block that it had saved")
        if not (error := math.dist(on_device, from_ram)) <= tolerance:
            raise NoTiers(f"in a trial, a loaded block moved log-probabilities by {error:.2g}")

    trial = asyncio.create_task(compare())
    crashes: list[Exception] = []

    def on_crash(error: Exception) -> None:
        crashes.append(error)
        trial.cancel()

    tiers.start(lambda *_: None, on_crash)
    try:
        await asyncio.wait([trial], timeout=TRIAL_SECONDS)
        if crashes:
            raise NoTiers(f"in a trial, a copy failed ({crashes[0]}): see vLLM's log")
        if not trial.done():
            raise NoTiers(f"a trial's copies did not end within {TRIAL_SECONDS:g} s")
        trial.result()
    finally:
        trial.cancel()
        tiers.stop()
    ranks.memory.clear()
