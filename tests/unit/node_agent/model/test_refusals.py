"""An adapter is applied whole, or refused with the cause."""

import json
import os
import pickle
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_node_agent.model.config import read_model_config
from lorakeet_node_agent.model.peft.adapter import read_peft
from support.models import make_adapter, make_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KEY = "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"


@pytest.fixture
def adapter(tiny_adapters, tmp_path):
    return shutil.copytree(tiny_adapters["a"], tmp_path / "adapter")


@pytest.fixture
def refusal(tiny_model):
    def refusal(folder, model=tiny_model, dtype=torch.float32):
        with pytest.raises(AdapterRefused) as caught:
            read_peft(folder, read_model_config(model), 16, dtype)
        return f"{caught.value.reason}: {caught.value}"

    return refusal


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": 17}, "RankTooHigh: its rank, 17, is above the pool's maxRank of 16"),
        ({"rank_pattern": {"v_proj": 17}}, "RankTooHigh"),
        ({"modules_to_save": ["mlp"]}, "a whole copy of model.layers.0.mlp"),
        ({"modules_to_save": ["o_proj"]}, "a whole copy of model.layers.0.self_attn.o_proj"),
        ({"init_lora_weights": "pissa"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "olora"}, "path_initial_model_for_weight_conversion"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
        ({"vocab_size": 386, "target_modules": ["embed_tokens"]}, "384 has no row in lm_head"),
        (
            {"vocab_size": 386, "trainable_token_indices": [385], "save": False},
            "NoEmbeddingRow: token 384 has no row in model.embed_tokens",
        ),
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
        ({"target_modules": "c_attn"}, "names no module"),
        ({"target_modules": "(q_proj"}, "'(q_proj' in target_modules is not a regular expression"),
        ({"alpha_pattern": {"q": 1, "(.*)*(.*)*!": 2}}, "'(.*)*(.*)*!' in alpha_pattern is still"),
        ({"exclude_modules": ["v_proj"]}, "UnusedTensor"),
        ({"layers_to_transform": 0}, "UnusedTensor"),
        ({"layers_to_transform": [0, 1], "layers_pattern": "h"}, "names no module"),
        ({"layers_to_transform": "0"}, "layers_to_transform should be"),
        ({"rank_pattern": {"v_proj": 2}}, "WrongShape"),
        ({"rank_pattern": {"v_proj": 2.5}}, "rank_pattern['v_proj'] should be"),
        ({"rank_pattern": ["v_proj"]}, "rank_pattern should be"),
        ({"r": 10**400, "use_rslora": True}, "RankTooHigh"),
        ({"r": 10**400}, "RankTooHigh"),
        ({"use_dora": True}, "lack model.layers.0.self_attn.q_proj.lora_magnitude_vector"),
        ({"lora_bias": True}, "lack model.layers.0.self_attn.q_proj.lora_B.bias"),
        ({"modules_to_save": ["lm_head"]}, "lack lm_head.weight"),
        ({"modules_to_save": ["norm"]}, "lack model.norm.weight"),
        ({"trainable_token_indices": [3]}, "lack model.embed_tokens.token_adapter"),
        ({"trainable_token_indices": [3, 3]}, "lists a token twice"),
        ({"trainable_token_indices": [-1]}, "whole numbers"),
        ({"trainable_token_indices": [2**30]}, "1073741825 embedding rows"),
        ({"trainable_token_indices": {"q_proj": [3]}}, "names 'q_proj'"),
        ({"init_lora_weights": "loftq"}, "merge it into the base model"),
        ({"alora_invocation_tokens": []}, "alora_invocation_tokens should be null or a list of 1"),
        ({"alora_invocation_tokens": [5] * 257}, "a list of 1 to 256 token ids"),
        *(
            ({"alora_invocation_tokens": value}, "alora_invocation_tokens should be a list of")
            for value in ([1.0], [True], [-1], ["5"], [[5]], 0, False, "", "<|judge|>", {})
        ),
        ({"alora_invocation_tokens": [5], "task_type": None}, "needs task_type CAUSAL_LM"),
        ({"base_model_name_or_path": 7}, "base_model_name_or_path should be text"),
    ],
)
def test_edited_configs(adapter, refusal, changes, cause):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert cause in refusal(adapter)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop(KEY), "lack model.layers.1.self_attn.v_proj.lora_B.weight"),
        (lambda tensors: tensors[KEY][3].fill_(-torch.inf), "NaN or infinity"),
        (lambda tensors: tensors[KEY].fill_(3e38), "v_proj overflows"),
        (lambda tensors: [t.mul_(1e25) for t in tensors.values()], "the update to model.layers.0"),
        (lambda tensors: tensors.update({"module." + KEY: tensors[KEY] + 1}), "the same weight"),
        (lambda tensors: tensors.update({KEY[:-6] + "bias": torch.ones(32)}), "lora_B.bias"),
        (lambda tensors: tensors.update({KEY[:-13] + "bias": torch.ones(32)}), "v_proj.bias"),
        (lambda tensors: tensors.update({"score.weight": torch.ones(2, 64)}), "'score.weight'"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(384, 8)}), "WrongShape"),
        (lambda tensors: tensors.clear(), "MissingTensor"),
        (lambda tensors: tensors.update({"x." + KEY: tensors.pop(KEY)}), "x.base_model"),
        (lambda tensors: tensors[KEY].fill_(torch.nan), "v_proj.lora_B.weight holds NaN"),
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


def test_weights_that_overflow_the_pools_dtype(tiny_model, tmp_path, refusal):
    folder = make_adapter(tiny_model, tmp_path, seed=0, strength=1e5)
    assert "overflows torch.float16" in refusal(folder, dtype=torch.float16)


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"save": True}, "lm_head.weight"),
        ({"modules_to_save": ["lm_head"], "ensure_weight_tying": True}, "lm_head.weight"),
        ({"target_modules": ["lm_head"], "ensure_weight_tying": True}, "lm_head.lora_A.weight"),
    ],
)
def test_two_values_for_one_tied_weight(tmp_path, refusal, options, key):
    model = make_tiny_model(tmp_path / "model", tie_word_embeddings=True)
    path = make_adapter(model, tmp_path / "adapter", 0, **options) / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors[f"base_model.model.{key}"] += 1
    save_file(tensors, path)
    assert "PEFT keeps only one of the two" in refusal(path.parent, model)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def compressed(path, _):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(100_000))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path, code: torch.save({KEY: code}, path), "holds code, not only tensors"),
        (lambda path, code: torch.save({KEY: code}, path, pickle_protocol=4), "'posix.mkdir'"),
        (lambda path, code: path.write_bytes(pickle.dumps(code)), "'posix.mkdir'"),
        (lambda path, _: torch.save({KEY: bytearray(1)}, path), "holds code"),
        (lambda path, _: torch.save([torch.ones(1)], path), "not a mapping of names to tensors"),
        (lambda path, _: torch.save({KEY: torch.ones(1).expand(10**9)}, path), "claims more"),
        (lambda path, _: torch.save({}, path, _use_new_zipfile_serialization=False), "torch 1.6"),
        (lambda path, _: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (lambda path, _: path.write_bytes(b"PK"), "truncated"),
        (lambda path, _: path.write_bytes(b""), "truncated"),
        (compressed, "is compressed"),
    ],
)
def test_pickles_that_are_not_plain_weights(adapter, refusal, tmp_path, write, cause):
    (adapter / "adapter_model.safetensors").unlink()
    write(adapter / "adapter_model.bin", MakesAFolder(tmp_path / "ran"))
    assert cause in refusal(adapter)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_is_in_the_digest_only_if_it_is_what_is_served(adapter):
    digests = [revision_digest(adapter)]
    for content in ("one", "two"):
        (adapter / "adapter_model.bin").write_text(content)
        digests.append(revision_digest(adapter))
        (adapter / "adapter_model.safetensors").unlink(missing_ok=True)
    (adapter / "adapter_model.bin").write_text("three")
    assert digests[0] == digests[1] and len({*digests, revision_digest(adapter)}) == 3
