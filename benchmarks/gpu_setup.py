"""The GPU benchmark's random model and adapters, in our engine and in transformers + PEFT."""

import copy
import itertools
import time
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from transformers import AutoModelForCausalLM, LlamaConfig

from lorakeet_core.block_keys import BLOCK_TOKENS
from lorakeet_node_agent.engine.kv_cache import block_bytes
from lorakeet_node_agent.engine.model_config import read_model_config
from lorakeet_node_agent.engine.options import TorchOptions
from lorakeet_node_agent.engine.torch_engine import TorchEngine
from support.engines import Driver
from support.models import ALL_PROJECTIONS, random_prompt

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RANK = 16


@dataclass(frozen=True)
class Shape:
    name: str
    model: LlamaConfig
    adapters: int
    long_prompt: int
    """The device's cache holds two."""
    probe_bytes: int
    """Of the tensors that measure bandwidth."""
    rounds: int


LLAMA_3_8B = Shape(
    "Llama-3-8B's shape",
    LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=32_768,
    ),
    adapters=64,
    long_prompt=16_384,
    probe_bytes=2 * 1024**3,
    rounds=5,
)
TINY = Shape(
    "a tiny shape",
    LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
    ),
    adapters=4,
    long_prompt=2048,
    probe_bytes=2**24,
    rounds=2,
)


class Setup:
    def __init__(self, shape, folder, kernels):
        self.shape, self.folder, self._kernels = shape, folder, kernels
        self.dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
        self._seeds = itertools.count()
        with DEVICE:
            model = AutoModelForCausalLM.from_config(shape.model, dtype=self.dtype)
        model.save_pretrained(folder / "model")
        self.config = read_model_config(folder / "model")
        self.kv_bytes_per_token = block_bytes(self.config, self.dtype) // BLOCK_TOKENS
        # In the model's precision, which is faster for PEFT than its default of float32.
        self.peer = get_peft_model(model, _lora_config(), autocast_adapter_dtype=False).eval()

    def prompt(self, length):
        """Never the same twice, so that no cache has it."""
        return random_prompt(length, next(self._seeds), self.config.vocab_size)

    def adapter(self, index):
        if not (folder := self.folder / f"adapter-{index}").exists():
            _randomise(self.peer)
            self.peer.save_pretrained(
                folder, selected_adapters=["default"], save_embedding_layers=False
            )
        return folder

    def fill_peer(self):
        """Gives it as many adapters as the engine has, of the same form. Returns their names."""
        names = ["default", *(f"adapter-{index}" for index in range(1, self.shape.adapters))]
        # add_adapter walks every module of every earlier adapter, which would take minutes.
        layers = [module for module in self.peer.modules() if isinstance(module, LoraLayer)]
        fields = [part for layer in layers for part in (*vars(layer).values(), *layer.children())]
        for by_name in (self.peer.peft_config, *fields):
            if isinstance(by_name, dict | torch.nn.ModuleDict) and "default" in by_name:
                by_name.update({name: copy.deepcopy(by_name["default"]) for name in names[1:]})
        _randomise(self.peer)
        return names

    def engine(self, slots=1, **options):
        kv_bytes = 2 * self.shape.long_prompt * self.kv_bytes_per_token
        options |= {"max_seqs": slots, "kernels": self._kernels}
        started = time.monotonic()
        engine = TorchEngine(self.folder / "model", TorchOptions(kv_bytes, slots, RANK, **options))
        seconds = time.monotonic() - started
        print(f"An engine started in {seconds:.0f} s, with kernels: {engine.kernels}", flush=True)
        return Driver(engine).running(recording=False)


def seconds_on_device(work):
    _wait_for_device()
    started = time.perf_counter()
    work()
    _wait_for_device()
    return time.perf_counter() - started


def _wait_for_device():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def _lora_config():
    return LoraConfig(r=RANK, target_modules=ALL_PROJECTIONS, task_type="CAUSAL_LM")


def _randomise(peer):
    for name, weight in peer.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.01)
