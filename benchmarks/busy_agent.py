"""An agent that reports what a busy H100 would, through the real state feed, and serves nothing.

Busy means an 8B model with a full device, and a batch of 64 that takes a step every 15 ms. So it
decodes 4,300 tokens a second, and by default prefills 4,000, as for chats whose earlier turns are
cached. Each second about 530 blocks come and as many go, with their landmarks in RAM. Two other
routers send it the requests.
"""

import random
from collections import deque
from contextlib import aclosing, suppress

from aiohttp import web

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, LANDMARK_SPACING
from lorakeet_core.protocol.codec import encode
from lorakeet_core.protocol.common import DEVICE, STATE_PATH, TIERS, TOKENIZERS_PATH
from lorakeet_core.protocol.state_stream import (
    AgentInfo,
    Gauges,
    Load,
    Rates,
    RevisionState,
    TierStats,
)
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER
from lorakeet_core.text.vocabulary import bundle_digest
from lorakeet_node_agent.reconcile.state_stream import AdapterListing, StateFeed

STEP_SECONDS = 0.015
BATCH = 64
PREFILL_TOKENS_PER_SECOND = 4000
BLOCK_BYTES = 2 * 1024**2
KEYS_HELD = {DEVICE: 25_000, "ram": 100_000 // LANDMARK_SPACING}
SLOTS = 64


class BusyAgent:
    def __init__(self, bundle, revisions, seed, prefill_rate):
        self._blocks_per_step = round((prefill_rate * STEP_SECONDS + BATCH) / BLOCK_TOKENS)
        self._bundle = bundle
        self._rng = random.Random(seed)
        self._steps = 0
        self._in_use = tuple(revision.name for revision in revisions[: SLOTS // 2])
        self._keys = {tier: deque() for tier in KEYS_HELD}
        holdings = {
            each: RevisionState(
                each, "slot" if at < SLOTS else "disk", vocab_size=49152, tokenizer=BASE_TOKENIZER
            )
            for at, each in enumerate(revisions)
        }
        info = AgentInfo(0, "model", bundle_digest(bundle), 49152, 8192, BATCH, SLOTS, SLOTS // 2)
        self._feed = StateFeed(info, self._gauges, lambda: AdapterListing(holdings, {}, {}))
        for tier, count in KEYS_HELD.items():
            self._store(tier, count)

    async def serve(self, stack):
        app = web.Application()
        app.router.add_get(STATE_PATH, self._state)
        app.router.add_get(TOKENIZERS_PATH + "/{digest}", self._tokenizer)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    @property
    def is_followed(self):
        return self._feed.reaches_a_router

    def step(self):
        self._steps += 1
        self._store(DEVICE, self._blocks_per_step)
        if self._rng.random() < self._blocks_per_step / LANDMARK_SPACING:
            self._store("ram", 1)

    def _store(self, tier, count):
        held = self._keys[tier]
        new = [self._rng.randbytes(32) for _ in range(count)]
        held.extend(new)
        evicted = {held.popleft(): False for _ in range(len(held) - KEYS_HELD[tier])}
        self._feed.blocks_changed(tier, evicted | dict.fromkeys(new, True))

    def _gauges(self):
        noise = self._rng.uniform(0.9, 1.1)
        load = Load(BATCH // 2, int(1000 * noise), int(4000 * noise))
        moved = self._steps * self._blocks_per_step
        size = KEYS_HELD[DEVICE] * BLOCK_BYTES
        stats = TierStats(
            bytes=size,
            size=size,
            hit_tokens=moved,
            written_bytes=moved * BLOCK_BYTES,
            drops={"evicted": moved},
            restore_token=1e-5 * noise,
            held_bytes=int(size * noise / 4),
        )
        return Gauges(
            running=BATCH,
            spare_slots=SLOTS // 2,
            load={"a" * 16: load, "b" * 16: load},
            rates=Rates(step=0.007 * noise, decode_token=1e-4 * noise, prefill_token=3e-5 * noise),
            tiers=dict.fromkeys(TIERS, stats),
            in_use=self._in_use,
        )

    async def _state(self, request):
        response = web.StreamResponse()
        with suppress(ConnectionError):
            await response.prepare(request)
            async with aclosing(self._feed.updates(serving=True)) as updates:
                async for update in updates:
                    await response.write(encode(update))
        return response

    async def _tokenizer(self, _):
        return web.Response(body=encode(self._bundle))
