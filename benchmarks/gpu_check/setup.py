"""The model's shape, and our engine and transformers + PEFT on its files."""

import contextlib
import functools
import gc
import itertools
import time
from dataclasses import dataclass

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, LlamaConfig

from gpu_check import random_files
from gpu_check.limits import DEVICE, measure_limits
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_node_agent.engines.native.engine import NativeEngine
from lorakeet_node_agent.engines.native.kv_cache import block_bytes
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.model.config import read_model_config
from support.engines import Driver
from support.models import random_prompt


@dataclass(frozen=True)
class Shape:
    name: str
    model: LlamaConfig
    adapters: int
    zipf_adapters: int
    streams: int
    reply: int
    context: int
    """The context length of each sequence of a batch."""
    prefill: int
    long_prompt: int
    probe_side: int
    """The side of the square matrices that measure the limits."""
    rounds: int


LLAMA_3_8B = Shape(
    "Llama-3-8B",
    LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=32_768,
        rope_theta=500_000.0,
    ),
    adapters=64,
    zipf_adapters=1000,
    streams=256,
    reply=128,
    context=1024,
    prefill=4096,
    long_prompt=32_000,
    probe_side=8192,
    rounds=3,
)
TINY = Shape(
    "tiny",
    LlamaConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
    ),
    adapters=4,
    zipf_adapters=100,
    streams=8,
    reply=256,
    context=512,
    prefill=512,
    long_prompt=2048,
    probe_side=512,
    rounds=2,
)


class Setup:
    def __init__(self, shape, scratch, out, kernels):
        self.shape = shape
        self.out = out
        self.kernels = kernels
        self.dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
        self.model = random_files.model(scratch / shape.name, shape.model)
        self.config = read_model_config(self.model)
        self.kv_bytes_per_token = block_bytes(self.config, self.dtype) // BLOCK_TOKENS
        self._seeds = itertools.count()

    @functools.cached_property
    def limits(self):
        limits = measure_limits(self.shape.probe_side, self.dtype)
        print(f"The limits: {limits.bandwidth / 1e9:,.0f} GB/s, {limits.flops / 1e12:.3g} TFLOP/s")
        return limits

    def prompt(self, length):
        """Return a prompt that is never the same twice, so that no cache has it."""
        return random_prompt(length, next(self._seeds), self.config.vocab_size)

    def adapter(self, index):
        return random_files.adapter(self.model.parent, self.config, index)

    def peft(self, dtype, **options):
        """Return transformers + PEFT with the first adapter."""
        base = AutoModelForCausalLM.from_pretrained(self.model, dtype=dtype, device_map=DEVICE)
        return PeftModel.from_pretrained(base, self.adapter(0), **options).eval()

    @contextlib.contextmanager
    def engine(self, kv_tokens, adapters=0, recording=False, **options):
        """Run an engine with the first `adapters` in its slots."""
        slots = max(adapters, 1)
        options = {"max_seqs": slots, "kernels": self.kernels} | options
        size = kv_tokens * self.kv_bytes_per_token
        started = time.monotonic()
        engine = NativeEngine(self.model, NativeOptions(size, slots, random_files.RANK, **options))
        seconds = time.monotonic() - started
        print(f"An engine started in {seconds:.0f} s, with kernels: {engine.kernels}")
        gc.freeze()  # As an agent does.
        with Driver(engine).running(recording=recording) as driver:
            for slot in range(adapters):
                driver.load(slot, self.adapter(slot))
            yield driver
