"""An adapter that is read again by its plan is the same adapter, or is not returned at all."""

import asyncio
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet_node_agent.engines.native import lora_stacks
from lorakeet_node_agent.model.layout import layer_path
from lorakeet_node_agent.model.peft.adapter import read_peft
from support.engines import run_engine
from support.models import make_adapter, make_tiny_model
from support.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = "adapter_model.safetensors"
# A file has its layers in the order of their names, so layer 10 comes before layer 2.
LAYERS = 12
UNEVEN = {
    "lora_alpha": 7,
    "layers_to_transform": [0, 1, 2, 3, 5, 9, 10, 11],
    "rank_pattern": {"layers.2.mlp.up_proj": 7, "layers.(9|10).self_attn.q_proj": 1},
    "alpha_pattern": {"layers.1.self_attn.v_proj": 4},
    "use_dora": True,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def engine(model, request):
    with run_engine(model, dtype=request.param, kernels="torch") as driver:
        yield driver.engine


def read(engine, folder):
    return asyncio.run(engine.read_adapter(folder))


def read_again(weights, folder):
    return asyncio.run(weights.read_plan().read(folder))


def with_mixed_types(folder):
    kinds = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    tensors = load_file(folder / WEIGHTS).items()
    return {key: tensor.to(kinds[int(key.split(".")[4]) // 3]) for key, tensor in tensors}


@pytest.mark.parametrize("form", ["as saved", "mixed types", "pickled"])
def test_both_reads_give_every_matrix_exactly(engine, model, tmp_path, monkeypatch, form):
    monkeypatch.setattr(lora_stacks, "_GROUP_BYTES", 50_000)
    monkeypatch.setattr(lora_stacks, "_MOST_BUFFERS", 5)
    make_adapter(model, tmp_path, 0, **UNEVEN)
    if form == "mixed types":
        save_file(with_mixed_types(tmp_path), tmp_path / WEIGHTS)
    elif form == "pickled":
        torch.save(with_mixed_types(tmp_path), tmp_path / "adapter_model.bin")
        (tmp_path / WEIGHTS).unlink()
    first = read(engine, tmp_path)
    again = read_again(first, tmp_path)
    assert (again.extras, again.footprint) == (first.extras, first.footprint)
    base = engine.runner.model
    loras = read_peft(tmp_path, base.config, 16, base.dtype).loras
    for module in base.config.projection_shapes:
        shrink = torch.zeros_like(first.shrink[module])
        expand = torch.zeros_like(first.expand[module])
        for layer in range(LAYERS):
            if lora := loras.get(layer_path(layer, module)):
                shrink[layer, : lora.rank] = lora.a
                expand[layer, : lora.rank] = lora.b.T.float() * lora.scale
        for weights in (first, again):
            assert torch.equal(weights.shrink[module], shrink)
            assert torch.equal(weights.expand[module], expand)


def test_no_damaged_matrix_is_returned(engine, model, tmp_path):
    weights = read(engine, make_adapter(model, tmp_path, 0, layers_to_transform=[0, 10]))
    base = engine.runner.model
    sound = (file := tmp_path / WEIGHTS).read_bytes()
    offsets = read_peft(tmp_path, base.config, 16, base.dtype).offsets
    assert len(offsets) == 28
    for at in [start + tensor.nbytes - 4 for tensor, start in offsets.items()]:
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        assert read_again(weights, tmp_path) is None
    file.write_bytes(sound)
    assert read_again(weights, tmp_path) is not None
    os.truncate(file, len(sound) - 1)
    assert read_again(weights, tmp_path) is None
    file.unlink()
    assert read_again(weights, tmp_path) is None


def test_a_pickle_of_transposed_views_is_served_with_no_plan(engine, model, tmp_path):
    expected = read(engine, make_adapter(model, tmp_path, 0))
    views = {key: each.T.contiguous().T for key, each in load_file(tmp_path / WEIGHTS).items()}
    torch.save(views, tmp_path / "adapter_model.bin")
    (tmp_path / WEIGHTS).unlink()
    weights = read(engine, tmp_path)
    assert weights.read_plan() is None
    assert all(map(torch.equal, weights.tensors(), expected.tensors()))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_dora_equals_peft_where_the_update_all_but_cancels_a_row(tiny_model, tmp_path, kernels):
    make_adapter(tiny_model, tmp_path, 0, use_dora=True, lora_alpha=4)
    tensors = load_file(tmp_path / WEIGHTS)
    path = layer_path(0, "self_attn.v_proj")
    row = load_file(tiny_model / "model.safetensors")[f"{path}.weight"][3]
    tensors[f"base_model.model.{path}.lora_A.weight"][0] = row
    tensors[f"base_model.model.{path}.lora_B.weight"][3] = torch.tensor([-0.998, 0, 0, 0])
    save_file(tensors, tmp_path / WEIGHTS)
    with run_engine(tiny_model, kernels=kernels) as driver:
        driver.load(0, tmp_path)
        (result,) = driver.run(driver.request([3, 4, 5, 6], 2, 0))
    result.assert_matches(Reference(tiny_model, tmp_path))
