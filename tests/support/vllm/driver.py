"""Drives any engine through the agent's interface alone."""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from hashlib import sha256

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.launch import Launch
from lorakeet_node_agent.main import open_engine
from support.waiting import until

# Room for 12 of vLLM's CPU blocks.
SETTINGS = {"slots": 4, "maxRank": 16, "maxSeqs": 4, "maxModelLen": 512}
DEVICE_SIZE = {"kv": {"device": {"size": "1536Ki"}}}


def root_of(name):
    return sha256(name.encode()).digest()


@dataclass
class Reply:
    id: str
    device_time: object
    outputs: list = field(default_factory=list)

    @property
    def last(self):
        return self.outputs[-1] if self.outputs and self.outputs[-1].is_last else None

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.tokens]

    @property
    def scores(self):
        first, *later = self.outputs
        assert not any(output.prompt_logprobs for output in later)
        return first.prompt_logprobs

    @property
    def logprobs(self):
        return [each for output in self.outputs for each in output.logprobs]


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.reports = []
        self.crashes = []
        self.blocks = defaultdict(set)
        self._replies = {}
        self._ids = map(str, itertools.count())

    def take(self, report):
        self.reports.append(report)
        for tier, changes in report.blocks.items():
            self.blocks[tier] -= changes.keys()
            self.blocks[tier] |= {key for key, is_held in changes.items() if is_held}
        for request_id, output in report.outputs:
            self._replies[request_id].outputs.append(output)

    async def load(self, slot, folder):
        await self.engine.load_adapter(slot, await self.engine.read_adapter(folder))

    def submit(
        self,
        prompt,
        count,
        slot=None,
        root="root",
        revision=None,
        activation=None,
        tenancy=("", ""),
        **sampling,
    ):
        tenant, purge = tenancy
        how = SamplingParams(count, **sampling)
        request = EngineRequest(
            next(self._ids),
            prompt,
            how,
            root_of(root),
            slot,
            revision,
            activation=activation,
            tenant=tenant,
            purge=purge,
        )
        self.engine.expect(request)
        reply = self._replies[request.id] = Reply(request.id, request.device_time)
        self.engine.submit(request)
        return reply

    async def run(self, *arguments, **options):
        reply = self.submit(*arguments, **options)
        await until(lambda: reply.last)
        assert reply.last.failure is None
        return reply


@contextlib.asynccontextmanager
async def driving(model, state_dir, settings, open_engine=open_engine):
    pool = PoolSettings.model_validate({"model": str(model)} | SETTINGS | settings)
    launch = Launch("one", {}, str(model), str(state_dir), "token", threads=1)
    async with open_engine(pool, launch) as engine:
        driver = Driver(engine)
        later = asyncio.get_running_loop().call_soon_threadsafe
        engine.start(lambda report: later(driver.take, report), driver.crashes.append)
        try:
            yield driver
        finally:
            engine.stop()


def attached_to(url, **vllm):
    return {"engine": "vllm", "vllm": {"url": url} | vllm}
