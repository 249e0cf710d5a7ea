"""The Triton kernels and the graphs against transformers + PEFT."""

import pytest
import torch

from integration.gpu.rigs import (
    DEVICE,
    TritonLayers,
    assert_near,
    graphed,
    needs_gpu,
    running_kernels,
    sequence_of,
    shuffled,
    spoiled_slots,
)
from lorakeet_node_agent.engines.native.checkpoint import Checkpoint
from lorakeet_node_agent.engines.native.kv_cache import allocate_blocks
from lorakeet_node_agent.engines.native.layers import row_order
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.lora_bind import bind
from lorakeet_node_agent.engines.native.model_runner import ModelRunner
from lorakeet_node_agent.engines.native.scheduler import Chunk
from lorakeet_node_agent.model.config import read_model_config
from lorakeet_node_agent.model.peft.adapter import read_peft
from support.models import make_adapter, make_tiny_model, random_prompt
from support.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MAX_RANK = 20
MIXED_RANKS = {"rank": 3, "rank_pattern": {"v_proj": 18, "layers.1.mlp.up_proj": 7}}
WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
OWN_NORMS = {"modules_to_save": ["k_norm", "1.self_attn.q_norm", "input_layernorm"]}
CASES = {
    "biases and mixed ranks": (
        {"attention_bias": True, "mlp_bias": True},
        [MIXED_RANKS, {"lora_bias": True, "target_modules": ["k_proj", "down_proj"]}],
    ),
    "a window, head norms and DoRA": (
        {"family": "qwen3", "head_dim": 24} | WINDOW,
        [{"target_modules": ["q_proj"]}, {"use_dora": True} | OWN_NORMS],
    ),
}


@pytest.fixture(autouse=True)
def kernels():
    with running_kernels():
        yield


@torch.inference_mode()
def assert_equals_peft(folder, adapters, dtype, length, tolerance, wrap=lambda layers: layers):
    """One sequence on the base and one on each adapter: a prompt, and then a token."""
    config = read_model_config(folder)
    model = Llama(config, Checkpoint(folder, dtype, DEVICE))
    blocks = allocate_blocks(config, 128, dtype, DEVICE)
    slots = spoiled_slots(config, len(adapters), MAX_RANK, dtype)
    runner = ModelRunner(model, blocks, slots, wrap(TritonLayers(model, blocks, slots)))
    blocks.fill_(torch.nan)
    for slot, adapter in enumerate(adapters):
        slots.load(slot, bind(read_peft(adapter, config, MAX_RANK, dtype), model))
    free = shuffled(len(blocks))
    expected = {}
    for index, (slot, adapter) in enumerate([(None, None), *enumerate(adapters)]):
        tokens = random_prompt(length + index, index)
        logits = Reference(folder, adapter).logits(tokens, [0])
        expected[sequence_of(tokens, slot, free)] = logits
    for start, end in ((0, -1), (-1, None)):
        spans = {s: range(len(s.tokens))[start:end] for s in expected}
        chunks = sorted((Chunk(s, r.start, r.stop) for s, r in spans.items()), key=row_order)
        tokens = [token for chunk in chunks for token in chunk.sequence.tokens[start:end]]
        pieces = runner.forward(torch.tensor(tokens, device=DEVICE), chunks)
    assert_near(
        torch.cat(pieces).cpu(), torch.cat([expected[c.sequence] for c in chunks]), tolerance
    )


def make_adapters(model, folder, forms):
    return [make_adapter(model, folder / str(n), n, **form) for n, form in enumerate(forms)]


@pytest.mark.parametrize(("changes", "forms"), CASES.values(), ids=CASES)
def test_tiny_models(tmp_path, changes, forms):
    model = make_tiny_model(tmp_path / "model", **changes)
    assert_equals_peft(model, make_adapters(model, tmp_path, forms), torch.float32, 9, 1e-4)


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.08), (torch.float32, 1e-3)])
def test_graphs_at_the_shape_of_llama_3_8b(tmp_path, dtype, tolerance):
    model = make_tiny_model(
        tmp_path / "model",
        dtype=torch.bfloat16,
        hidden_size=4096,
        intermediate_size=14_336,
        num_attention_heads=32,
        num_key_value_heads=8,
        initializer_range=0.015,
    )
    forms = [form | {"strength": 0.05} for form in (MIXED_RANKS, {"rank": 16})]
    adapters = make_adapters(model, tmp_path, forms)
    assert_equals_peft(model, adapters, dtype, 300, tolerance, lambda x: graphed(x, 8, 512))
