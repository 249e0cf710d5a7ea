"""The faults that teams meet most are told with what leads to the fix."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet_core.config.settings import PoolSettings
from lorakeet_node_agent.check import check_source
from support.models import make_adapter, make_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def adapter(tiny_adapters, tmp_path):
    return shutil.copytree(tiny_adapters["a"], tmp_path / "adapter")


@pytest.fixture
def check(tiny_model):
    pool = PoolSettings.model_validate({"model": "org/ours", "acceptedBaseModels": ["*"]})
    return lambda at: check_source(at.as_uri(), None, tiny_model, pool, 2**30, own_tokenizer=True)


def rewrite(folder, change):
    tensors = {key: change(key, tensor) for key, tensor in load_file(folder / WEIGHTS).items()}
    save_file({k: t.clone() for k, t in tensors.items() if t is not None}, folder / WEIGHTS)


@pytest.mark.parametrize(
    "shape", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}]
)
async def test_an_adapter_of_another_model_names_both(check, tmp_path, shape):
    other = make_tiny_model(tmp_path / "theirs", **shape)
    report = await check(make_adapter(other, tmp_path / "adapter", 0))
    assert f"names '{other}', and the pool runs 'org/ours'" in report.refusal.message


async def test_a_folder_that_mlx_wrote(check, adapter):
    config = {"fine_tune_type": "lora", "num_layers": 2, "lora_parameters": {"rank": 8}}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    assert "written by MLX" in (await check(adapter)).refusal.message
    (adapter / WEIGHTS).rename(adapter / "adapters.safetensors")
    assert "written by MLX" in (await check(adapter)).refusal.message


@pytest.mark.parametrize(
    "change",
    [lambda *_: None, lambda *_: torch.empty(0), lambda _, tensor: tensor.flatten()[:9]],
    ids=["no tensors", "ZeRO-3", "FSDP"],
)
async def test_weights_that_sharded_training_did_not_gather(check, adapter, change):
    rewrite(adapter, change)
    assert "gather the weights before" in (await check(adapter)).refusal.message


async def test_a_sharded_checkpoint_with_no_weights_file(check, adapter):
    (adapter / WEIGHTS).unlink()
    assert "zero_to_fp32.py" not in (await check(adapter)).refusal.message
    (adapter / "global_step500").mkdir()
    assert "zero_to_fp32.py" in (await check(adapter)).refusal.message


@pytest.mark.parametrize(
    ("options", "zeroed", "warnings"),
    [
        ({}, "lora_B", ["NoEffect"]),
        ({}, "lora_A", ["NoEffect"]),
        ({"lora_alpha": 0}, "nothing", ["NoEffect"]),
        ({"lora_bias": True}, "lora_B", ["NoEffect"]),
        ({}, "layers.0", []),
        ({"lora_bias": True}, "lora_B.weight", []),
        ({"use_dora": True}, "lora_B", []),
        ({"modules_to_save": ["norm"]}, "lora_B", []),
        ({"trainable_token_indices": [3]}, "lora_B", []),
    ],
)
async def test_weights_that_change_nothing_are_served_with_a_warning(
    check, tiny_model, tmp_path, options, zeroed, warnings
):
    make_adapter(tiny_model, tmp_path, 0, **options)
    rewrite(tmp_path, lambda key, tensor: tensor * (zeroed not in key))
    report = await check(tmp_path)
    assert report.refusal is None and [each.code for each in report.warnings] == warnings
