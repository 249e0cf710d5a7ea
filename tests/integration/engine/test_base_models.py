"""Each family of base model against transformers."""

import json
import shutil

import pytest
import torch

from lorakeet_core.errors import SetupError
from lorakeet_node_agent.engines.native.checkpoint import model_identity
from lorakeet_node_agent.model.config import read_model_config
from support.engines import run_engine
from support.models import BLOCK_BYTES, make_adapter, make_tiny_model, random_prompt
from support.reference import Reference


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | parameters}


def edit_config(model, changes, removed=()):
    config = json.loads((model / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in removed}
    (model / "config.json").write_text(json.dumps(kept))


TRAINED = {"original_max_position_embeddings": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
WINDOW = {"use_sliding_window": True, "sliding_window": 20}
MODELS = {
    "tied": {"tie_word_embeddings": True},
    "head size": {"num_key_value_heads": 4, "head_dim": 8},
    "sharded": {"shard_size": "100KB", "dtype": torch.bfloat16},
    "float16 files": {"dtype": torch.float16},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "theta": rope("default"),
    "linear": rope("linear", factor=4.0),
    "dynamic": rope("dynamic", factor=4.0),
    "llama3": rope("llama3", **LLAMA3),
    "mistral": {"family": "mistral", "sliding_window": None, "shard_size": "100KB"},
    "mistral window": {"family": "mistral", "sliding_window": 20},
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True, "sliding_window": 20},
    "qwen2 window": {"family": "qwen2", "max_window_layers": 1, "shard_size": "100KB"} | WINDOW,
    "qwen2 yarn": {"family": "qwen2"} | rope("yarn", factor=256.0, **TRAINED),
    "qwen3": {"family": "qwen3", "head_dim": 32, "shard_size": "100KB"},
    "qwen3 biases": {"family": "qwen3", "head_dim": 16, "attention_bias": True},
    "yarn options": rope(
        "yarn", factor=256.0, beta_fast=8, truncate=False, mscale=2.0, mscale_all_dim=1.0, **TRAINED
    ),
}


def assert_equals_transformers(model, adapter):
    """Prompts longer and shorter than a window, whole and in chunks, then from cached blocks."""
    references = {None: Reference(model), 0: Reference(model, adapter)}
    asked = [(40, None), (5, 0), (100, 0), (15, None)]
    for kernels in ("auto", "torch"):
        with run_engine(model, step_tokens=48, kernels=kernels, threads=2) as driver:
            has_odd_head_size = (
                read_model_config(model).head_size % 16 and not driver.engine.runner.blocks.is_cuda
            )
            assert (driver.engine.kernels == "torch") == bool(
                kernels == "torch" or has_odd_head_size
            )
            driver.load(0, adapter)
            for _ in range(2):
                results = driver.run(*(driver.request(random_prompt(n), 10, s) for n, s in asked))
                for result, (_, slot) in zip(results, asked, strict=True):
                    result.assert_matches(references[slot], tolerance=2e-3)
        assert results[2].cached == 96


@pytest.mark.parametrize("changes", MODELS.values(), ids=MODELS)
def test_logits_equal_those_of_transformers(tmp_path, changes):
    model = make_tiny_model(tmp_path / "model", **changes)
    assert (model / "model.safetensors").exists() != ("shard_size" in changes)
    assert_equals_transformers(model, make_adapter(model, tmp_path / "adapter", seed=1))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3"} | LLAMA3}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2", {"max_window_layers": 1} | WINDOW),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 20, "max_window_layers": 0}),
    ],
)
def test_configs_that_transformers_4_wrote(tmp_path, family, changes):
    model = make_tiny_model(tmp_path / "model", family=family)
    edit_config(model, changes, removed=("rope_parameters", "layer_types", "head_dim"))
    assert_equals_transformers(model, make_adapter(model, tmp_path / "adapter", seed=1))


def test_yarn_lengthens_the_context(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    edit_config(model, {"rope_scaling": {"type": "yarn", "factor": 4.0}})
    assert read_model_config(model).max_positions == 4 * 16384


def test_model_identity_follows_weights_and_dtype_but_not_the_path(tiny_model, tmp_path):
    identity = model_identity(tiny_model, torch.float32)
    assert model_identity(shutil.copytree(tiny_model, tmp_path / "c"), torch.float32) == identity
    assert model_identity(tiny_model, torch.bfloat16) != identity
    assert model_identity(make_tiny_model(tmp_path / "other", seed=1), torch.float32) != identity


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"model_type": "gpt2"}, {}, "model_type is 'gpt2'"),
        ({"model_type": "qwen3_moe"}, {}, "model_type is 'qwen3_moe'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, {}, "RoPE scaling 'longrope'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {}, "lacks 'low_freq_factor'"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, {}, "quantization_config"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 2}, {}, "layer_types"),
        ({"attention_bias": True}, {}, "lack model.layers.0.self_attn.q_proj.bias"),
        ({"num_hidden_layers": 3}, {}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, {}, "hold model.layers.1"),
        ({"intermediate_size": 97}, {}, r"config.json says \[97, 64\]"),
        ({}, {"kv_bytes": 100}, "kv.device.size"),
        ({}, {"kv_bytes": 2**60}, "too little .* memory"),
        ({}, {"kv_bytes": BLOCK_BYTES, "max_model_len": 17}, "kv.device.size holds 16 tokens"),
        ({}, {"max_model_len": 20000}, "maxModelLen"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tiny_model, tmp_path, config, options, cause):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    edit_config(model, config)
    with pytest.raises(SetupError, match=cause):
        run_engine(model, **options)
