"""`make bench-agent`: an agent's CPU time for a cached turn of a long chat.

Each turn adds 100 tokens to its chat, and has a reply of one. The time is that of all the agent's
threads, and of the call that brings the request. The built-in engine's layers return at once, and
vLLM is a process of its own, so no model's arithmetic is counted.
"""

import argparse
import asyncio
import contextlib
import gc
import os
import tempfile
import time
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from contestants import vllm_cpu
from figures import machine, report
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.protocol.block_keys import pack_tokens
from lorakeet_core.protocol.generate import GenerateRequest, SamplingParams
from lorakeet_node_agent.agent import Agent
from lorakeet_node_agent.launch import Launch
from lorakeet_node_agent.main import open_engine
from lorakeet_node_agent.server import start_server
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from support.models import VOCABULARY, make_tiny_model, random_prompt
from support.paths import ROOT

LENGTHS = (10_000, 100_000)
CHATS = 2
NEW_TOKENS = 100
TURNS = 10
ROUNDS = 7
CONTEXT = 2**17
VLLM = ROOT / ".venv/vllm"
SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT,
}


class InstantLayers:
    def run(self, hidden, chunks):
        return hidden[: sum(chunk.samples for chunk in chunks)]


@contextlib.asynccontextmanager
async def running_agent(model, state_dir, engine_name):
    """Yield a function that sends the agent a prompt, and returns its cached tokens."""
    given = {"model": str(model), "maxModelLen": CONTEXT, "kv": {"device": {"size": "256Mi"}}}
    if engine_name == "vllm":
        given |= {"engine": "vllm", "vllm": {"python": str(VLLM / "bin/python")}}
        os.environ |= vllm_cpu.environment(VLLM)
    settings = PoolSettings.model_validate(given)
    launch = Launch("one", {}, str(model), str(state_dir), "token", threads=1)
    async with (
        contextlib.aclosing(AgentClient("token")) as client,
        open_engine(settings, launch) as engine,
    ):
        if engine_name != "vllm":
            engine.runner.layers = InstantLayers()
        gc.freeze()  # As an agent does.
        agent = Agent("one", settings, engine, read_base_tokenizer(model), state_dir, client)
        running = asyncio.create_task(agent.run())
        server = await start_server(agent, "token", "127.0.0.1", 0)
        url = f"http://127.0.0.1:{server.addresses[0][1]}"

        async def ask(packed):
            identity = agent.info.model_identity
            request = GenerateRequest(
                "id", "r", identity, None, "t", None, [], SamplingParams(1), packed_prompt=packed
            )
            outputs = []
            await client.generate(url, request, outputs.append)
            return outputs[-1].cached_tokens

        try:
            yield ask
        finally:
            await server.cleanup()
            running.cancel()
            await asyncio.wait([running])


async def milliseconds_a_turn(ask, length):
    def tokens(count, seed):
        return pack_tokens(random_prompt(count, f"{length} {seed}", VOCABULARY))

    chats = [tokens(length, chat) for chat in range(CHATS)]
    for chat in chats:
        await ask(chat)
    for number in range(ROUNDS):
        additions = [tokens(NEW_TOKENS, (number, turn)) for turn in range(TURNS)]
        before = time.process_time()
        for turn, addition in enumerate(additions):
            chats[turn % CHATS] += addition
            assert await ask(chats[turn % CHATS]) > 0.98 * length
        yield 1000 * (time.process_time() - before) / TURNS


async def measure(scratch, engine_name):
    model = make_tiny_model(scratch / "model", **SHAPE)
    async with running_agent(model, scratch / "state", engine_name) as ask:
        for length in LENGTHS:
            found = [each async for each in milliseconds_a_turn(ask, length)]
            report(f"{length:,} tokens", found, "ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=("torch", "vllm"), default="torch")
    options = parser.parse_args()
    disable_progress_bar()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(measure(Path(scratch), options.engine))


if __name__ == "__main__":
    main()
