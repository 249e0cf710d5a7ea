"""Drives a real NativeEngine through its interface, and records the logits that it samples from."""

import asyncio
import contextlib
import itertools
import queue
import threading
import time
from dataclasses import dataclass, field
from unittest import mock

import torch

from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.engine import NativeEngine
from lorakeet_node_agent.engines.native.options import NativeOptions


@dataclass
class Result:
    prompt: list
    tokens: list = field(default_factory=list)
    logits: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    cached: int = 0
    last: object = None

    def assert_matches(self, reference, tolerance=1e-3):
        expected = reference.logits(self.prompt, self.tokens)
        torch.testing.assert_close(torch.stack(self.logits), expected, atol=tolerance, rtol=0)
        reference.assert_greedy(self.prompt, self.tokens)


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.batches = []
        """The slots of the chunks of each forward pass."""
        self.sizes = []
        """The number of tokens in each forward pass."""
        self.tiers = {}
        self._reports = queue.SimpleQueue()
        self._ids = map(str, itertools.count())
        self._logits = {}
        self._results = {}

    def load(self, slot, folder):
        async def load():
            await self.engine.load_adapter(slot, await self.engine.read_adapter(folder))

        asyncio.run(load())

    def request(self, prompt, count, slot=None, root=None, revision=None, **sampling):
        root = root or f"slot {slot}".encode()
        sampling = SamplingParams(count, **sampling)
        return EngineRequest(next(self._ids), prompt, sampling, root, slot, revision)

    def flush(self):
        asyncio.run(self.engine.flush())

    def submit(self, request):
        self._results[request.id] = Result(request.prompt)
        # A new list each time: the address may have been an ended request's.
        self._logits[id(request.sampling)] = self._results[request.id].logits
        self.engine.submit(request)
        return self._results[request.id]

    def run(self, *requests):
        results = [self.submit(request) for request in requests]
        self.until(lambda: all(result.last for result in results))
        for request in requests:
            del self._logits[id(request.sampling)]
        return results

    @contextlib.contextmanager
    def between_steps(self):
        """Hold the engine's thread, so that all that the body submits starts in one step."""
        released = threading.Event()
        self.engine._commands.put(released.wait)
        try:
            yield
        finally:
            released.set()

    def until(self, done):
        deadline = time.monotonic() + 120
        while not done():
            assert time.monotonic() < deadline, self.tiers
            if isinstance(report := self._reports.get(timeout=120), Exception):
                raise report
            self.tiers = report.tiers
            for request_id, output in report.outputs:
                result = self._results[request_id]
                assert result.last is None, "an output came after the last"
                assert not output.prompt_logprobs or (output.tokens and not result.tokens)
                result.scores += output.prompt_logprobs
                result.tokens += output.tokens
                result.cached = output.cached_tokens
                result.last = output if output.is_last else None

    @contextlib.contextmanager
    def running(self, *, recording=True):
        runner = self.engine.runner
        sample = runner.sample
        forward = runner.forward

        def recording_sample(logits, draws):
            for row, (sampling, _) in zip(logits, draws, strict=True):
                self._logits[id(sampling)].append(row.float().cpu())
            return sample(logits, draws)

        def recording_forward(tokens, chunks):
            self.batches.append([chunk.slot for chunk in chunks])
            self.sizes.append(len(tokens))
            return forward(tokens, chunks)

        with contextlib.ExitStack() as patches:
            if recording:
                patches.enter_context(mock.patch.object(runner, "sample", recording_sample))
                patches.enter_context(mock.patch.object(runner, "forward", recording_forward))
            self.engine.start(self._reports.put, self._reports.put)
            try:
                yield self
            finally:
                self.engine.stop()


def run_engine(model, **options):
    options = {"kv_bytes": 16 * 1024**2, "slots": 4, "max_rank": 16, "dtype": "float32"} | options
    return Driver(NativeEngine(model, NativeOptions(**options))).running()
