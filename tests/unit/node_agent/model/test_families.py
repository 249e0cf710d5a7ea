"""The families that only vLLM runs: their configs, and what vLLM is given of their adapters."""

import functools
import json
import re

import pytest
import torch
from safetensors.torch import load, load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from lorakeet_cli.models import find_model
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import AdapterRefused, SetupError
from lorakeet_node_agent.check import check_source
from lorakeet_node_agent.engines.vllm.adapters import plain_lora, refuse_unless_plain
from lorakeet_node_agent.model.config import read_model_shapes
from lorakeet_node_agent.model.layout import module_name
from lorakeet_node_agent.model.peft.adapter import read_peft
from lorakeet_node_agent.model.peft.patterns import match_paths
from support.vllm.families import FAMILIES, adapt, make_family, text_only

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

STACKED = ["experts.gate_up_proj", "experts.down_proj"]
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def family(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, make_family(name, folder)

    return family


def rewritten(model_folder, folder, modules=None):
    """Return the update that vLLM is given for each module, by its path."""
    shapes = read_model_shapes(model_folder)
    adapter = read_peft(folder, shapes, 16, torch.float32)
    refuse_unless_plain(adapter, shapes, modules)
    plain = plain_lora("digest", adapter.loras, shapes)
    config = json.loads(plain.config)
    tensors = load(plain.weights)
    paths = {key.rsplit(".", 2)[0] for key in tensors}
    assert {len(tensors[f"{path}.lora_A.weight"]) for path in paths} == {config["r"]}
    return {
        path.removeprefix("base_model.model."): config["lora_alpha"]
        / config["r"]
        * (tensors[f"{path}.lora_B.weight"] @ tensors[f"{path}.lora_A.weight"])
        for path in paths
    }


def merged(base, adapted):
    """Return what PEFT adds to each weight, by its path below the text part, with experts apart."""
    before = base.state_dict()
    updates = {}
    for key, weight in adapted.merge_and_unload().state_dict().items():
        if not (update := weight - before[key]).any():
            continue
        path = inner(key).removesuffix(".weight")
        if update.ndim == 2:
            updates[path] = update
            continue
        owner, _, name = path.rpartition(".")
        names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
        for expert, whole in enumerate(update):
            for part, rows in zip(names, whole.chunk(len(names)), strict=True):
                updates[f"{owner}.{expert}.{part}"] = rows
    return updates


def inner(path):
    return re.sub(r"^((model|language_model)\.)+", "", path)


def as_vllm_has_them(name, updates):
    if name == "mixtral":
        names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
        return {".".join(names.get(p, p) for p in k.split(".")): v for k, v in updates.items()}
    if name.startswith("gemma4"):
        return updates | {"layers.1.self_attn.v_proj": updates["layers.1.self_attn.k_proj"]}
    if name == "llama4":
        for path in filter(re.compile(r".*\.[qk]_proj").match, updates):
            heads = updates[path].split(64)
            updates[path] = torch.cat([head[start::2] for head in heads for start in (0, 1)])
    return updates


def assert_same(ours, expected):
    torch.testing.assert_close({inner(k): v for k, v in ours.items() if v.any()}, expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_all_linear_gives_vllm_the_updates_that_peft_merges(family, tmp_path, name):
    folder, base = family(name)
    is_multimodal = bool(FAMILIES[name][2])
    prefix = "language_model.model." if name == "llama4" else "model.language_model."
    for trained_on in [base, text_only(base)] if is_multimodal else [base]:
        adapted = adapt(trained_on, tmp_path)
        ours = rewritten(folder, tmp_path)
        assert_same(ours, as_vllm_has_them(name, merged(trained_on, adapted)))
        assert all(path.startswith(prefix if is_multimodal else "model.layers.") for path in ours)


@pytest.mark.parametrize(
    "options",
    [
        {"target_parameters": STACKED, "alpha_pattern": {"down_proj": 3}, "use_rslora": True},
        {"target_parameters": STACKED[:1], "rank_pattern": {"experts.gate_up_proj": 2}},
        {"target_parameters": ["language_model.layers.1.mlp.experts.down_proj"]},
    ],
)
def test_target_parameters_gives_every_expert_of_a_layer_all_three_modules(
    family, tmp_path, options
):
    folder, base = family("qwen3_5_moe")
    adapted = adapt(base, tmp_path, target_modules=[], **options)
    ours = rewritten(folder, tmp_path)
    assert_same(ours, merged(base, adapted))
    assert sum(".layers.1." in path for path in ours) == 3 * 4


@pytest.mark.parametrize(
    ("name", "block", "modules"),
    [
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
    ],
)
def test_an_adapter_of_transformers_4_has_a_module_for_each_expert(
    family, tmp_path, name, block, modules
):
    folder, base = family(name)
    width = base.model.layers[0].mlp.experts.down_proj.shape[-1]
    shapes = dict(zip(modules, [(width, 128), (width, 128), (128, width)], strict=True))
    shapes = {f"experts.{e}.{module}": shapes[module] for e in range(4) for module in modules}
    tensors = {}
    expected = {}
    for layer in range(2):
        for module, (outputs, inputs) in (shapes | {"gate": (4, 128)}).items():
            path = f"layers.{layer}.{block}.{module}"
            a = tensors[f"base_model.model.model.{path}.lora_A.weight"] = torch.randn(2, inputs)
            b = tensors[f"base_model.model.model.{path}.lora_B.weight"] = torch.randn(outputs, 2)
            expected[path] = 2 * b @ a
    save_file(tensors, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": [*modules, "gate"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert_same(rewritten(folder, tmp_path), expected)
    with pytest.raises(AdapterRefused, match=f"LoRA on experts.{modules[0]}"):
        rewritten(folder, tmp_path, modules={"gate", STACKED[1]})
    stacked = "base_model.model.model.layers.0.mlp.experts.lora_A.weight"
    save_file(tensors | {stacked: torch.ones(8, width)}, tmp_path / WEIGHTS)
    with pytest.raises(AdapterRefused, match="would go unused"):
        rewritten(folder, tmp_path)


async def test_a_small_adapter_that_padding_would_make_huge_is_refused(family, tmp_path):
    folder, _ = family("qwen3_moe")
    sizes = {"mlp.experts.0.gate_proj": 1, "self_attn.k_proj": 16}
    layout = read_model_shapes(folder).layout
    tensors = {}
    for module, rank in sizes.items():
        path = f"model.layers.0.{module}"
        outputs, inputs = (layout.linears | layout.separate_experts)[path]
        tensors[f"base_model.model.{path}.lora_A.weight"] = torch.ones(rank, inputs)
        tensors[f"base_model.model.{path}.lora_B.weight"] = torch.ones(outputs, rank)
    save_file(tensors, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "rank_pattern": {"k_proj": 16}}
    config["target_modules"] = [f"layers.0.{module}" for module in sizes]
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    refusals = []
    for size in ("1Mi", "16Ki"):
        pool = PoolSettings(model=str(folder), engine="vllm", adapters={"ramSize": size})
        report = await check_source(
            tmp_path.as_uri(), None, folder, pool, 2**30, own_tokenizer=True
        )
        refusals.append(report.refusal and report.refusal.code)
    assert refusals == [None, "OutOfMemory"]


def test_a_pattern_is_matched_against_all_the_experts_of_a_large_model():
    paths = tuple(f"experts.{number}.up_proj" for number in range(18_432))
    (matched,) = match_paths("target_modules", {"last": r".*18431\.up_proj"}, paths)
    assert matched == [paths[-1]]


def test_a_file_may_have_more_tensors_only_for_a_model_with_that_many_experts(family, tmp_path):
    folder, base = family("qwen3_moe")
    config = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_experts": 128}))
    adapt(base, tmp_path)
    save_file({str(key): torch.ones(1) for key in range(17_000)}, tmp_path / WEIGHTS)
    for model, cause in (folder, "has over 16,432 tensors"), (tmp_path, "would go unused"):
        with pytest.raises(AdapterRefused, match=cause):
            rewritten(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("gemma3", {"target_modules": ["q_proj"]}, None),
        ("gemma3", {"trains_towers": True}, "is trained, but only text is served"),
        ("gemma3", {"modules_to_save": ["multi_modal_projector"]}, "multi_modal_projector."),
        ("gemma4", {"target_modules": r".*language_model\..*\.(q_proj|v_proj)"}, None),
        ("qwen3_5", {"target_modules": ["q_proj"], "modules_to_save": ["conv1d"]}, "conv1d"),
        ("qwen3_5", {"target_modules": ["q_proj", "lm_head"]}, "LoRA on lm_head"),
        ("qwen3_moe", {}, None),
        ("llama4", {"target_parameters": STACKED[1:]}, "target_parameters names 'experts.down"),
    ],
)
async def test_check_gives_the_verdict(family, tmp_path, name, options, cause):
    folder, base = family(name)
    adapt(base, tmp_path, **options)
    pool = PoolSettings.model_validate({"model": str(folder), "engine": "vllm"})
    report = await check_source(tmp_path.as_uri(), None, folder, pool, 2**30, own_tokenizer=True)
    assert cause in report.refusal.message if cause else report.refusal is None


def test_in_proj_z_comes_with_the_module_that_vllm_fuses_it_to(family, tmp_path):
    folder, base = family("qwen3_5")
    adapt(base, tmp_path, target_modules=["in_proj_z"])
    ours = {path.rpartition(".")[2]: x.any() for path, x in rewritten(folder, tmp_path).items()}
    assert ours == {"in_proj_qkv": False, "in_proj_z": True}


def test_a_router_is_refused_where_the_trial_found_no_effect(family, tmp_path):
    folder, base = family("qwen3_moe")
    adapt(base, tmp_path)
    with pytest.raises(AdapterRefused, match="it uses LoRA on gate, which"):
        rewritten(folder, tmp_path, {"q_proj", "k_proj", "v_proj", "o_proj", *STACKED})


def test_untrained_lora_on_a_layer_that_shares_its_kv_is_accepted(family, tmp_path):
    folder, base = family("gemma4")
    adapt(text_only(base), tmp_path, target_modules=["k_proj"])
    expected = rewritten(folder, tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / WEIGHTS).items()}
    path = "base_model.model.model.layers.2.self_attn.k_proj"
    tensors |= {f"{path}.lora_A.weight": torch.ones(4, 128)}
    save_file(tensors | {f"{path}.lora_B.weight": torch.zeros(256, 4)}, tmp_path / WEIGHTS)
    torch.testing.assert_close(rewritten(folder, tmp_path), expected)


@pytest.mark.parametrize(
    ("model_type", "text"),
    [
        # Gemma 3 4B gives only these, and Gemma 4 gives the sizes of its global layers at once.
        ("gemma3", {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 3}),
        ("gemma4", {"num_hidden_layers": 8, "num_global_key_value_heads": 2}),
        (
            "gemma4",
            {"num_hidden_layers": 8, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
            | {"global_head_dim": 384, "hidden_size_per_layer_input": 0},
        ),
        ("gemma4_unified", {"num_hidden_layers": 6}),
    ],
)
def test_sizes_that_a_config_leaves_out_are_those_of_transformers(tmp_path, model_type, text):
    config = {"model_type": model_type, "text_config": text, "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(f"{model_type}_text", **text))
    linears = {
        path: tuple(module.weight.shape)
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
    }
    shapes = read_model_shapes(tmp_path)
    assert linears == shapes.layout.linears | {"lm_head": (shapes.vocab_size, shapes.hidden_size)}


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "mistral"])
def test_only_vllm_takes_the_model(family, name):
    folder, _ = family(name)
    assert find_model(str(folder), "vllm") == folder
    with pytest.raises(SetupError, match=f"model_type is '{FAMILIES[name][0]}'.*try engine: vllm"):
        find_model(str(folder), "torch")


def test_modules_with_the_same_last_name_are_tried_apart(family):
    layout = read_model_shapes(family("qwen2_moe")[0]).layout
    names = set(map(module_name, layout.linears | layout.stacked_experts))
    assert {"down_proj", "shared_expert.down_proj", "experts.down_proj", "gate"} <= names
