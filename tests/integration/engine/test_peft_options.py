"""Each option that is applied, made by PEFT and compared with PEFT's logits."""

import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.engines import run_engine
from support.models import VOCABULARY, make_adapter, make_tiny_model, random_prompt
from support.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*did not match")

WEIGHTS = "adapter_model.safetensors"
TABLES = ["embed_tokens", "lm_head"]
GROWN = {"vocab_size": VOCABULARY + 3}
NEW_TOKENS = [VOCABULARY + 2, VOCABULARY, VOCABULARY + 1]
TYING = {"ensure_weight_tying": True}
ANY_BASE = {
    "plain": {},
    "maxRank": {"rank": 16, "strength": 0.03},
    "rsLoRA": {"rank": 16, "lora_alpha": 32, "use_rslora": True, "strength": 0.01},
    "DoRA": {"use_dora": True},
    "DoRA on one of a fused three": {"use_dora": True, "target_modules": ["k_proj"]},
    "patterns": {
        "rank": 8,
        "lora_alpha": 16,
        "rank_pattern": {"v_proj": 4},
        "alpha_pattern": {"layers.1.self_attn.v_proj": 64},
    },
    "the first pattern wins": {
        "use_rslora": True,
        "rank_pattern": {r"^model\.layers\.0\..*": 2, "[qk]_proj": 7, "proj": 9},
        "alpha_pattern": {"up_proj": 1.5, "mlp.*": 12},
    },
    "regex": {"target_modules": r".*\.[qv]_proj"},
    "dotted names": {"target_modules": ["self_attn.v_proj", "1.mlp.down_proj"]},
    "all-linear": {"target_modules": "all-linear", "exclude_modules": ["o_proj"]},
    "excluded by regex": {"exclude_modules": r".*\.0\.mlp.*"},
    "layer zero": {"layers_to_transform": 0, "layers_pattern": "layers"},
    "layers and a whole path": {
        "layers_to_transform": [1],
        "target_modules": ["q_proj", "model.layers.0.mlp.up_proj", "lm_head", "embed_tokens"],
    },
    "lora_bias": {"lora_bias": True, "target_modules": ["v_proj", "down_proj", "lm_head"]},
    "bias all": {"bias": "all", "target_modules": ["q_proj"]},
    "bias with DoRA": {"bias": "lora_only", "use_dora": True},
    "LoRA on the embedding": {"target_modules": ["embed_tokens"]},
    "LoRA on the head": {"target_modules": ["lm_head", "v_proj"]},
    "DoRA on both": {"target_modules": TABLES, "use_dora": True},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head", "score"]},
    "saved both": {"modules_to_save": TABLES},
    "saved norms": {"modules_to_save": ["norm", "input_layernorm", "1.post_attention_layernorm"]},
    "trainable tokens": {"trainable_token_indices": [9, 3, 5]},
    "trainable in the head": {"trainable_token_indices": {"lm_head": [3, 5]}},
    "trainable apart": {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [5, 9]}},
    "trainable under LoRA": {"trainable_token_indices": [3, 5], "target_modules": ["lm_head"]},
    "added tokens": GROWN,
    "added and saved": GROWN | {"modules_to_save": TABLES},
    "added, with the head saved": GROWN | {"modules_to_save": ["lm_head"]},
    "added with LoRA": GROWN | {"target_modules": TABLES},
    "added and trainable": GROWN | {"trainable_token_indices": NEW_TOKENS},
    "only the new rows": GROWN
    | {"trainable_token_indices": dict.fromkeys(TABLES, NEW_TOKENS), "save": False},
    "trimmed": {"vocab_size": VOCABULARY - 10},
    "tying LoRA": TYING | {"target_modules": ["lm_head", "v_proj"]},
    "tying LoRA by regex": TYING | {"target_modules": ".*(embed_tokens|q_proj)", "use_dora": True},
    "tying over other options": TYING
    | {
        "target_modules": TABLES,
        "rank_pattern": {"embed_tokens": 2},
        "exclude_modules": ["lm_head"],
    },
    "tying saved": TYING | {"modules_to_save": ["lm_head"]},
}
BASES = {
    "llama": ({}, ANY_BASE),
    "tied qwen2": (
        {"family": "qwen2", "tie_word_embeddings": True},
        ANY_BASE | {"added, one side saved": GROWN | {"target_modules": ["embed_tokens"]}},
    ),
    "qwen3": (
        {"family": "qwen3", "head_dim": 16},
        {"plain": {}, "head norms": {"modules_to_save": ["q_norm", "k_norm"], "use_dora": True}},
    ),
}


def prompt_for(options, length):
    """With the tokens whose rows an adapter changes."""
    size = options.get("vocab_size", VOCABULARY)
    return [*random_prompt(length, length, size), 3, size - 1, 5, size - 2, 9, size - 3]


@pytest.mark.parametrize(("changes", "forms"), BASES.values(), ids=BASES)
def test_logits_equal_pefts_alone_and_in_one_batch(tmp_path, changes, forms, subtests):
    model = make_tiny_model(tmp_path / "model", **changes)
    cases = [("base", None, {}, Reference(model))]
    for slot, (name, options) in enumerate(forms.items()):
        folder = make_adapter(model, tmp_path / str(slot), slot, **options)
        cases.append((name, slot, options, Reference(model, folder, options.get("vocab_size"))))
    # Two of each, with the base model between, and prompts that are cut between steps.
    asked = [(*case, length) for length in (1, 17) for case in cases]
    for kernels in ("auto", "torch"):
        with run_engine(model, slots=len(forms), step_tokens=200, kernels=kernels) as driver:
            for name, slot, options, reference in cases[1:]:
                with subtests.test(f"{name}, {kernels}"):
                    driver.load(slot, tmp_path / str(slot))
                    (alone,) = driver.run(driver.request(prompt_for(options, 14), 3, slot))
                    alone.assert_matches(reference)
            requests = (driver.request(prompt_for(o, n), 12, s) for _, s, o, _, n in asked)
            results = driver.run(*requests)
        assert max(len(set(slots)) for slots in driver.batches) == len(cases)
        for (name, _, _, reference, _), result in zip(asked, results, strict=True):
            with subtests.test(f"{name}, {kernels}, batched"):
                result.assert_matches(reference)


def test_a_seeded_reply_is_the_same_beside_a_larger_vocabulary(tiny_model, tmp_path):
    with run_engine(tiny_model) as driver:
        driver.load(0, make_adapter(tiny_model, tmp_path, 0, **GROWN))

        def request(slot):
            return driver.request([3, 4], 20, slot, temperature=2.0, seed=1)

        alone = [driver.run(request(slot))[0].tokens for slot in (None, 0)]
        assert [result.tokens for result in driver.run(request(None), request(0))] == alone


def test_a_slot_forgets_what_its_last_adapter_changed(
    tiny_model, tiny_adapters, references, tmp_path
):
    with run_engine(tiny_model) as driver:
        driver.load(0, make_adapter(tiny_model, tmp_path, 0, use_dora=True, **GROWN))
        driver.load(0, tiny_adapters["a"])
        driver.run(driver.request([3, 4], 4, 0))[0].assert_matches(references["a"])


def test_an_adapter_takes_memory_only_for_what_it_changes(tiny_model, tmp_path):
    def read(name, **options):
        folder = make_adapter(tiny_model, tmp_path / name, 0, **options)
        return asyncio.run(driver.engine.read_adapter(folder))

    row = 64 * 4 + 8
    with run_engine(tiny_model) as driver:
        plain = read("plain")
        copies = read("copies", save=True, rank_pattern={"v_proj": 4})
        assert plain.extras is None and copies.extras is None
        assert read("grown", **GROWN).nbytes == plain.nbytes + 2 * 3 * row
        assert read("saved", modules_to_save=["lm_head"]).nbytes == plain.nbytes + VOCABULARY * row


@pytest.fixture(scope="module")
def driver(tiny_model):
    with run_engine(tiny_model) as driver:
        yield driver


@pytest.fixture(scope="module")
def rich(tiny_model, tmp_path_factory):
    """One adapter with every kind of key."""
    options = {
        "use_dora": True,
        "target_modules": ["v_proj", "embed_tokens"],
        "modules_to_save": ["lm_head", "norm"],
        "alpha_pattern": {"^model.layers.1.self_attn.v_proj": 32},
    }
    folder = make_adapter(tiny_model, tmp_path_factory.mktemp("rich"), 0, **options)
    return folder, Reference(tiny_model, folder)


def assert_serves(driver, folder, reference):
    driver.load(0, folder)
    request = driver.request(random_prompt(10), 3, 0, root=bytes(folder))
    driver.run(request)[0].assert_matches(reference)


def resaved(original, folder, rename=str, dtype=torch.float32):
    tensors = load_file(original / WEIGHTS)
    shutil.copytree(original, folder)
    save_file({rename(key): t.to(dtype) for key, t in tensors.items()}, folder / WEIGHTS)
    return folder


def with_adapter_name(key):
    for part in ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"):
        key = key.replace(part, f"{part}.default")
    key = key.replace("magnitude_vector", "magnitude_vector.default.weight")
    return key.replace("lm_head.weight", "lm_head.modules_to_save.default.weight")


RENAMES = {
    "no prefix": lambda key: key.removeprefix("base_model.model."),
    "a bare backbone": lambda key: key.replace("model.model.", "model."),
    "a language model": lambda key: key.replace("_model.model.", "_model.model.language_model."),
    "a language model inside": lambda key: key.replace(
        "model.model.", "model.model.language_model."
    ),
    "half of them": lambda key: key.replace("model.layers.1", "language_model.model.layers.1"),
    "wrapped twice": "base_model.model.{}".format,
    "DDP and torch.compile": "module._orig_mod.{}".format,
    "a value head": "pretrained_model.{}".format,
    "FSDP": lambda key: key.replace(
        ".self", "._fsdp_wrapped_module._checkpoint_wrapped_module.self"
    ),
    "the adapter's name": with_adapter_name,
}


@pytest.mark.parametrize("rename", RENAMES.values(), ids=RENAMES)
def test_keys_as_trainers_write_them(driver, rich, tmp_path, rename):
    assert_serves(driver, resaved(rich[0], tmp_path / "a", rename), rich[1])


def test_patterns_may_name_modules_as_the_trainer_saw_them(driver, rich, tmp_path):
    folder = resaved(rich[0], tmp_path / "a", RENAMES["a bare backbone"])
    config = json.loads((folder / "adapter_config.json").read_text())
    config |= {
        "alpha_pattern": {"^layers.1.*": 32},
        "target_modules": "embed_tokens|layers.*v_proj",
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    assert_serves(driver, folder, rich[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_width_files(driver, tiny_model, rich, tmp_path, dtype):
    folder = resaved(rich[0], tmp_path / "a", dtype=dtype)
    assert_serves(driver, folder, Reference(tiny_model, folder))


def test_a_trainers_checkpoint_with_pickled_weights(driver, rich, tmp_path):
    folder = shutil.copytree(rich[0], tmp_path / "a")
    rich[1].model.save_pretrained(folder, safe_serialization=False)
    (folder / WEIGHTS).unlink()
    for name in ("optimizer.pt", "training_args.bin", "trainer_state.json", "config.json"):
        (folder / name).write_text("never read")
    assert_serves(driver, folder, rich[1])


def test_keys_that_trainers_add_and_peft_passes_over(driver, rich, tmp_path):
    path = shutil.copytree(rich[0], tmp_path / "a") / "adapter_config.json"
    notes = {"unsloth_training_method": "qlora", "merge_weights": True, "enable_lora": None}
    path.write_text(
        json.dumps(json.loads(path.read_text()) | notes | {"init_lora_weights": "Gaussian"})
    )
    assert_serves(driver, path.parent, rich[1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(driver, rich, tmp_path, encoding):
    path = shutil.copytree(rich[0], tmp_path / "a") / "adapter_config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_serves(driver, path.parent, rich[1])


def test_half_width_dora_stays_near_the_reference(tiny_model, rich, references):
    with run_engine(tiny_model, dtype="bfloat16") as driver:
        driver.load(0, rich[0])
        (result,) = driver.run(driver.request(random_prompt(40), 6, 0))
    own, base = (
        (torch.stack(result.logits) - reference.logits(result.prompt, result.tokens)).abs().mean()
        for reference in (rich[1], references[None])
    )
    assert own < base / 8
