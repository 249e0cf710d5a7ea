"""An adapter is applied whole, or refused with the cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.tokenizer_files import read_bundle
from lorakeet_node_agent.adapter_tokenizer import TokenizerCheck
from lorakeet_node_agent.engine.model_config import read_model_config
from lorakeet_node_agent.engine.peft_weights import read_lora
from support.models import make_adapter, make_tiny_model

KEY = "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"


@pytest.fixture
def adapter(tiny_adapters, tmp_path):
    return shutil.copytree(tiny_adapters["a"], tmp_path / "adapter")


@pytest.fixture
def refusal(tiny_model):
    def refusal(folder):
        with pytest.raises(AdapterRefused) as caught:
            read_lora(folder, read_model_config(tiny_model), 16, torch.float32)
        return f"{caught.value.reason}: {caught.value}"

    return refusal


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": 17}, "RankTooHigh: its rank, 17, is above the pool's maxRank of 16"),
        ({"use_dora": True}, "sets use_dora"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"bias": "all"}, "sets bias"),
        ({"rank_pattern": {"v_proj": 2}}, "sets rank_pattern"),
        ({"alpha_pattern": {"v_proj": 2}}, "sets alpha_pattern"),
        ({"layers_to_transform": 0}, "sets layers_to_transform"),
        ({"exclude_modules": ["v_proj"]}, "sets exclude_modules"),
        ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ({"trainable_token_indices": [0]}, "sets trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "path_initial_model_for_weight_conversion"),
        ({"target_modules": r".*\.[qv]_proj"}, "target_modules"),
        ({"target_modules": ["v_proj", "lm_head"]}, "UnusedTensor"),
        ({"target_modules": ["v_proj", "embed_tokens"]}, "embed_tokens"),
    ],
)
def test_peft_options_that_are_not_applied(tiny_model, tmp_path, refusal, options, cause):
    assert cause in refusal(make_adapter(tiny_model, tmp_path, seed=0, **options))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"r": 8}, "WrongShape"),
        ({"r": "4"}, "r should be"),
        ({"r": 0}, "r should be"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"target_modules": ["q_proj"]}, "UnusedTensor"),
        ({"target_modules": [1]}, "target_modules"),
    ],
)
def test_edited_configs(adapter, refusal, changes, cause):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert cause in refusal(adapter)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop(KEY), f"lacks {KEY}"),
        (lambda tensors: tensors.clear(), "MissingTensor"),
        (lambda tensors: tensors.update({"x." + KEY: tensors.pop(KEY)}), "x.base_model"),
        (lambda tensors: tensors[KEY].fill_(torch.nan), "v_proj hold NaN"),
        (lambda tensors: tensors.update({KEY: torch.ones(5, 4)}), "has shape [5, 4]"),
        (lambda tensors: tensors.update({KEY: tensors[KEY].to(torch.int8)}), "torch.int8"),
    ],
)
def test_edited_tensors(adapter, refusal, edit, cause):
    path = adapter / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)
    assert cause in refusal(adapter)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("adapter_model.safetensors", lambda data: data[:-100], "truncated"),
        ("adapter_model.safetensors", lambda data: b"", "truncated"),
        ("adapter_model.safetensors", lambda _: b"version https://git-lfs.github.com/", "LFS"),
        ("adapter_config.json", lambda data: data[:50], "not valid JSON"),
        ("adapter_config.json", lambda _: b"[" * 100_000, "not valid JSON"),
        ("adapter_config.json", lambda _: b"[]", "JSON object"),
    ],
)
def test_damaged_files(adapter, refusal, name, damage, cause):
    (adapter / name).write_bytes(damage((adapter / name).read_bytes()))
    assert cause in refusal(adapter)


def test_an_adapter_of_another_base_model(tmp_path, refusal):
    other = make_tiny_model(tmp_path / "other", hidden_size=32)
    assert "another base model?" in refusal(make_adapter(other, tmp_path / "adapter", seed=0))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(adapter, tiny_model, encoding):
    path = adapter / "adapter_config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert read_lora(adapter, read_model_config(tiny_model), 16, torch.float32).rank == 4


@pytest.mark.parametrize(
    ("edit", "difference"),
    [
        (lambda tokenizer: None, None),
        (lambda tokenizer: setattr(tokenizer, "pad_token", "<|endoftext|>"), None),
        (lambda tokenizer: setattr(tokenizer, "chat_template", "x"), "its own chat template"),
        (lambda tokenizer: setattr(tokenizer, "eos_token", "<|endoftext|>"), "its own eos_token"),
        (lambda tokenizer: tokenizer.add_tokens(["<tool>"]), "its own tokenizer"),
    ],
)
async def test_a_tokenizer_that_a_trainer_saved(smollm, tmp_path, edit, difference):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=8)
    edit(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    assert await TokenizerCheck(read_bundle(smollm)).difference(tmp_path) == difference


@pytest.mark.parametrize(
    "text", ["{", "{}", '{"normalizer": {"type": "Precompiled", "precompiled_charsmap": null}}']
)
async def test_a_tokenizer_that_is_damaged_or_makes_the_library_panic(tiny_model, tmp_path, text):
    (tmp_path / "tokenizer.json").write_text(text)
    assert "cannot be loaded" in await TokenizerCheck(read_bundle(tiny_model)).difference(tmp_path)
