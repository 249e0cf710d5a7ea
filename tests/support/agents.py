"""A real agent in this process, called over its own protocol."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from unittest import mock

from lorakeet_core.client.watch import AgentWatch
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_core.protocol.generate import GenerateRequest, SamplingParams
from support.models import random_prompt
from support.waiting import until

TOKEN = "secret"
PROMPT = random_prompt(40)


class Running:
    def __init__(self, agent, engine, client, url):
        self.agent = agent
        self.engine = engine
        self.client = client
        self.url = url
        self.watch = AgentWatch(client, self._note_blocks, serving=True)
        self.blocks = set()
        self.landmarks = defaultdict(set)

    def _note_blocks(self, _, update):
        if update is None:
            self.blocks = set()
            self.landmarks = defaultdict(set)
            return
        self.blocks = self.blocks.difference(update.dropped_blocks).union(update.blocks)
        for tier, keys in update.dropped_landmarks.items():
            self.landmarks[tier].difference_update(keys)
        for tier, keys in update.landmarks.items():
            self.landmarks[tier].update(keys)

    @property
    def state(self):
        return next(iter(self.watch.live.values()))

    def request(self, known, count=8, **changes):
        identity = self.agent.info.model_identity
        revision = known and known.id
        request = GenerateRequest(
            "id", "r", identity, revision, "t", None, PROMPT, SamplingParams(count)
        )
        return replace(request, **changes)

    async def outputs(self, request):
        """Yield a call's outputs. Closing the generator aborts the call."""
        arrived = asyncio.Queue()
        call = asyncio.create_task(self.client.generate(self.url, request, arrived.put_nowait))
        call.add_done_callback(lambda _: arrived.put_nowait(None))
        try:
            while output := await arrived.get():
                yield output
            await call
        finally:
            call.cancel()

    async def generate(self, known, count=8, **changes):
        outputs = []
        await self.client.generate(self.url, self.request(known, count, **changes), outputs.append)
        return [token for output in outputs for token in output.tokens], outputs[-1].cached_tokens

    async def desire(self, *revisions, **more):
        await self.client.put_desired(self.url, DesiredState(revisions=revisions, **more))

    async def sweep(self):
        """Return once the reconciler has expired retired revisions and erased unwanted files."""
        reconciler = self.agent.reconciler
        erase = reconciler._erase_unwanted
        with mock.patch.object(reconciler, "_erase_unwanted", wraps=erase) as sweeps:
            reconciler.sweep_soon()
            await until(lambda: sweeps.called)
