"""`make bench-host`: whether the host keeps up with a GPU.

docs/reference/benchmarks.md has the method.
"""

import asyncio
import contextlib
import gc
import multiprocessing
import queue
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from figures import machine, report
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.protocol.generate import GenerateRequest, LogitsParams, SamplingParams
from lorakeet_node_agent.agent import Agent
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native import model_runner
from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.engine import NativeEngine
from lorakeet_node_agent.engines.native.kernels.triton.plan import PackedPlan
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.engines.native.sampler import sample
from lorakeet_node_agent.server import start_server
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from support.cluster import eventually
from support.models import make_tiny_model, random_prompt

SEQUENCES = 256
STEPS = 100
ROUNDS = 5
REPLY_TOKENS = 4000
# An H100 takes 5 ms just to read Llama-3-8B's weights, and about 10 for a step of this many.
SIMULATED_STEPS_MS = (10, 5)
# So small that the CPU's arithmetic costs about as much as launching it on a GPU would.
VOCABULARY = 16
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
SAMPLINGS = {
    "greedy": {},
    "temperature": {"temperature": 0.7},
    "penalties and logprobs": {
        "temperature": 0.7,
        "logits_params": LogitsParams(repetition_penalty=1.1, frequency_penalty=0.5, logprobs=5),
    },
}


class SimulatedGpu:
    """Takes a fixed time for each step, one after another, while the host goes on."""

    def __init__(self, step_seconds):
        self.step_seconds = step_seconds
        self.steps = 0
        self.rows = 0
        self.busy_until = 0.0

    def run(self, hidden, chunks):
        """The host's part of a graph's replay."""
        packed = PackedPlan(chunks, SEQUENCES)
        packed.over(upload(packed.numbers, hidden.device, torch.int32).clone())
        self.busy_until = max(self.busy_until, time.perf_counter()) + self.step_seconds
        self.steps += 1
        self.rows = len(hidden)
        return hidden[: sum(chunk.samples for chunk in chunks)]


class SimulatedEvent:
    def __init__(self, gpu, device):
        self._at = max(gpu.busy_until, time.perf_counter())

    def wait(self):
        time.sleep(max(self._at - time.perf_counter(), 0))

    def seconds_since(self, earlier):
        return self._at - earlier._at


@contextlib.contextmanager
def engine_on(gpu, model):
    options = NativeOptions(
        2**29, 1, 1, max_seqs=SEQUENCES, kernels="torch", step_tokens=16384, overlaps=True
    )
    engine = NativeEngine(model, options)
    engine.runner.layers = gpu
    # As on a GPU, all rows get their noise in one launch.
    engine.runner.sample = partial(sample, add_noise=add_any_noise)
    gc.freeze()  # As an agent does.
    with mock.patch.object(model_runner, "DeviceEvent", partial(SimulatedEvent, gpu)):
        yield engine


def add_any_noise(scores, seeds):
    upload(seeds, scores.device)
    scores.add_(torch.rand_like(scores))


def milliseconds_a_step(model, context, settings):
    """CPU time on the engine's thread, once every sequence is decoding."""
    reports = queue.SimpleQueue()

    def note_report(report):
        if len(report.outputs) == SEQUENCES:
            reports.put(time.thread_time())

    with engine_on(SimulatedGpu(0), model) as engine:
        for number in range(SEQUENCES):
            prompt = random_prompt(context, number, VOCABULARY)
            sampling = SamplingParams(REPLY_TOKENS, seed=number, **settings)
            engine.submit(EngineRequest(str(number), prompt, sampling, b""))
        engine.start(note_report, reports.put)
        times = [reports.get(timeout=120) for _ in range(ROUNDS * STEPS + 1)]
        engine.stop()
    return [
        1000 * (times[at + STEPS] - times[at]) / STEPS for at in range(0, ROUNDS * STEPS, STEPS)
    ]


def read_streams(port, requests):
    """In a process of its own, like a router. It only drains the replies."""

    async def read():
        client = AgentClient("token")
        url = f"http://127.0.0.1:{port}"
        await asyncio.gather(*(client.generate(url, each, lambda _: None) for each in requests))

    asyncio.run(read())


async def behind_an_agent(model, state_dir, step_seconds):
    """The share of the time that the GPU is busy, and the event loop's CPU time for a step."""
    gpu = SimulatedGpu(step_seconds)
    settings = PoolSettings.model_validate({"model": "tiny", "maxSeqs": SEQUENCES})
    with engine_on(gpu, model) as engine:
        async with contextlib.aclosing(AgentClient("token")) as peers:
            agent = Agent("one", settings, engine, read_base_tokenizer(model), state_dir, peers)
            running = asyncio.create_task(agent.run())
            server = await start_server(agent, "token", "127.0.0.1", 0)
            requests = [new_request(agent, number) for number in range(SEQUENCES)]
            reader = multiprocessing.get_context("spawn").Process(
                target=read_streams, args=(server.addresses[0][1], requests)
            )
            reader.start()
            try:
                await asyncio.to_thread(eventually, lambda: gpu.rows == SEQUENCES)
                rounds = [await watch(gpu) for _ in range(ROUNDS + 1)][1:]
            finally:
                reader.kill()
                await server.cleanup()
                running.cancel()
                await asyncio.wait([running])
    return zip(*rounds, strict=True)


def new_request(agent, number):
    prompt = random_prompt(128, number, VOCABULARY)
    sampling = SamplingParams(REPLY_TOKENS, temperature=0.7, seed=number)
    identity = agent.info.model_identity
    return GenerateRequest("id", "r", identity, None, "t", None, prompt, sampling)


async def watch(gpu):
    steps_before = gpu.steps
    loop_before = time.thread_time()
    started = time.perf_counter()
    await asyncio.sleep(STEPS * gpu.step_seconds)
    steps = gpu.steps - steps_before
    busy = steps * gpu.step_seconds / (time.perf_counter() - started)
    return 100 * busy, 1000 * (time.thread_time() - loop_before) / steps


def main():
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        model = make_tiny_model(Path(scratch, "model"), **SHAPE)
        for context in (128, 8000):
            print(f"The engine's thread, for a step of {SEQUENCES} sequences at {context} tokens")
            for label, settings in SAMPLINGS.items():
                report(label, milliseconds_a_step(model, context, settings), "ms")
        for step_ms in SIMULATED_STEPS_MS:
            print(f"{SEQUENCES} streams through an agent, on a simulated step of {step_ms} ms")
            busy, loop = asyncio.run(behind_an_agent(model, Path(scratch), step_ms / 1000))
            report("the GPU is busy", busy, "%")
            report("the event loop, a step", loop, "ms")


if __name__ == "__main__":
    main()
