"""Each family on real vLLM, against transformers + PEFT. Only `make test-vllm` runs these.

With LoRA on, vLLM runs routed experts in a GPU kernel, for which `cpu_experts` stands in.
"""

import json
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, Activation, RevisionId, block_keys
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.generate import Grammar, LogitsParams
from support.models import random_prompt, tiny_tokenizer
from support.paths import ROOT
from support.vllm.driver import driving, root_of
from support.vllm.families import FAMILIES, adapt, make_family, text_only
from support.vllm.server import PYTHON, QUICK_ARGUMENT, QUICK_ENVIRONMENT
from support.waiting import until

pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="it needs real vLLM: run `make test-vllm`"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning"),
]

# It is longer than the sliding windows and Llama 4's chunks.
PROMPT = random_prompt(300)
SCORED = LogitsParams(logprobs=5)
WITH_EXPERTS = ("llama4", "gemma4_moe", "qwen3_5_moe", "qwen3_moe", "qwen2_moe", "mixtral")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    for folder in (ROOT / "tests", ROOT / ".venv/torchvision"):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    for name, value in QUICK_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)

    def serve(family, *arguments):
        arguments = [QUICK_ARGUMENT, *arguments]
        if family in WITH_EXPERTS:
            arguments.append("--worker-extension-cls=support.vllm.cpu_experts.Extension")
        settings = {
            "engine": "vllm",
            "vllm": {"python": PYTHON, "extraArgs": arguments},
            "maxModelLen": 2048,
            "kv": {"device": {"size": "128Mi"}, "ram": {"size": "64Mi"}},
        }
        return driving(tmp_path / "model", tmp_path / "agent", settings)

    return serve


@torch.inference_mode()
def gap(reply, prompt, model):
    """Return how far a reply's log-probabilities are from the model's, at most."""
    tokens = torch.tensor([[*prompt, *reply.tokens[:-1]]])
    rows = model(input_ids=tokens).logits[0, len(prompt) - 1 :].log_softmax(-1)
    return max(
        abs(value - float(row[token]))
        for row, scores in zip(rows, reply.logprobs, strict=True)
        for token, value in scores.top
    )


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "mistral"])
async def test_a_family_equals_peft(serve, tmp_path, family, subtests):
    base = make_family(family, tmp_path / "model")
    # The CPU runs linear attention only in bfloat16.
    tolerance = 0.25 if family.startswith("qwen3_5") else 1e-3
    forms = {"all-linear": (base, {})}
    if FAMILIES[family][2]:
        forms["text-only class"] = text_only(base), {"seed": 1}
    if family in WITH_EXPERTS and family != "llama4":
        both = ["experts.gate_up_proj", "experts.down_proj"]
        for chosen in both, both[:1], both[1:]:
            options = {"target_modules": [], "target_parameters": chosen, "lora_alpha": 24}
            forms[" ".join(chosen)] = base, options
    if family == "qwen3_5":
        halves = {"target_modules": ["in_proj_z", "in_proj_a"], "lora_alpha": 32}
        forms["half of each fused module"] = base, halves
    if family == "mistral3":
        add_mistrals_own_files(tmp_path / "model")
    async with serve(family) as driver:
        reply = await driver.run(PROMPT, 4, logits_params=SCORED)
        assert gap(reply, PROMPT, base) < tolerance
        for name, (trained_on, options) in forms.items():
            with subtests.test(name):
                adapted = adapt(trained_on, tmp_path / name, **options)
                await driver.load(0, tmp_path / name)
                reply = await driver.run(PROMPT, 4, 0, name, logits_params=SCORED)
                assert gap(reply, PROMPT, adapted) < tolerance
                assert gap(reply, PROMPT, base) > max(2 * tolerance, 0.1)
        with subtests.test("a cached prompt's scores"), torch.inference_mode():
            reply = await driver.run(PROMPT, 2, logits_params=LogitsParams(prompt_logprobs=0))
            rows = base(input_ids=torch.tensor([PROMPT])).logits[0].log_softmax(-1)
            expected = rows[range(len(PROMPT) - 1), PROMPT[1:]]
            errors = (torch.tensor([each.chosen for each in reply.scores]) - expected).abs()
            # In bfloat16, transformers too sends three of these tokens to other experts.
            outliers = 3 if family == "qwen3_5_moe" else 0
            assert (errors <= tolerance).sum() >= len(expected) - outliers
        with subtests.test("activated"):
            await assert_activated_equals_peft(driver, base, tmp_path / "activated", tolerance)
        if family.startswith("qwen3_5"):
            # vLLM may keep a linear layer's state only once it has seen the prefix again.
            for _ in range(2):
                await driver.run(random_prompt(1100, seed=1100), 1)
        await assert_hits_are_predicted(driver, 1100)
        if family.startswith(("gemma", "llama4")):
            assert "--disable-hybrid-kv-cache-manager" in driver.engine.info.no_tiers_because
        elif family.startswith("qwen3_5"):
            assert "linear-attention" in driver.engine.info.no_tiers_because
        else:
            await assert_ram_equals_the_device(driver)
        only_x = LogitsParams(grammar=Grammar('start: "x"', (1,)))
        reply = await driver.run(PROMPT, 1, logits_params=only_x)
        assert reply.tokens == tiny_tokenizer().encode("x")
        assert not driver.crashes


async def assert_activated_equals_peft(driver, base, folder, tolerance):
    """The base model then runs on whatever blocks and state the adapter's request has left."""
    prompt = random_prompt(1100, seed=27)
    activation = Activation(RevisionId("a/judge", "1"), 1070)
    # These are in the text part of every family, and one of them shows in the KV or the state.
    modules = r"(?!.*vis).*\.([qkvo]_proj|in_proj_qkv)"
    options = {"target_modules": modules, "lora_alpha": 32}
    adapted = adapt(base, folder, alora_invocation_tokens=prompt[1070:1074], **options)
    await driver.load(0, folder)
    for _ in range(2):
        reply = await driver.run(prompt, 4, 0, "shared", None, activation, logits_params=SCORED)
        assert gap(reply, prompt, adapted) < tolerance
        assert gap(reply, prompt, base) > max(2 * tolerance, 0.1)
    reply = await driver.run(prompt, 4, root="shared", logits_params=SCORED)
    assert reply.last.cached_tokens >= len(prompt) // 2
    assert gap(reply, prompt, base) < tolerance


def add_mistrals_own_files(folder):
    """vLLM would take these, and fail on them, unless it is told to take transformers' files."""
    for name in ("params.json", "tekken.json"):
        (folder / name).write_text("{}")
    save_file({"tok_embeddings.weight": torch.ones(1)}, folder / "consolidated.safetensors")
    with safe_open(folder / "model.safetensors", "pt") as weights:
        index = {"weight_map": dict.fromkeys(weights.keys(), "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


async def assert_hits_are_predicted(driver, length):
    prompt = random_prompt(length, seed=length)
    await driver.run(prompt, 1)
    await until(lambda: block_keys(root_of("root"), prompt)[0] in driver.blocks[DEVICE])
    again = await driver.run(prompt, 1)
    # A hit leaves a token to run, and the CPU's blocks are multiples of 128 tokens.
    reusable = block_keys(root_of("root"), prompt[: (length - 1) // 128 * 128])
    announced = driver.blocks[DEVICE].intersection(reusable)
    assert BLOCK_TOKENS * len(announced) == again.last.cached_tokens >= length // 2


async def assert_ram_equals_the_device(driver):
    prompt = random_prompt(1100, seed=26)
    await driver.run(prompt, 1)
    expected = await driver.run(prompt, 4, logits_params=SCORED)
    await driver.engine.flush()
    driver.engine._index.reset()  # The salts change, so vLLM finds nothing on its device.
    reply = await driver.run(prompt, 4, logits_params=SCORED)
    assert reply.outputs[0].timings.hit_tokens == {"ram": 1024}
    assert reply.logprobs == expected.logprobs


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("mistral", []),
        ("mistral", ["--max-num-batched-tokens=384", "--disable-hybrid-kv-cache-manager"]),
        ("gemma3", ["--disable-hybrid-kv-cache-manager"]),
    ],
    ids=["all layers", "all layers, in chunks", "one cache for both kinds of layer"],
)
async def test_hits_past_a_sliding_window_are_predicted(serve, tmp_path, family, arguments):
    make_family(family, tmp_path / "model")
    async with serve(family, *arguments) as driver:
        for length in (1100, 1024, 256, 150):
            await assert_hits_are_predicted(driver, length)
        if family == "gemma3":
            await assert_ram_equals_the_device(driver)
        else:
            assert "does not keep every token's KV" in driver.engine.info.no_tiers_because
