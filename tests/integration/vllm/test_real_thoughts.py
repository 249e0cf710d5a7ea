"""Thoughts and grammars on vLLM. It takes only plain LoRA, so the base model has the script."""

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support import thinkers
from support.cluster import Cluster, adapter_yaml
from support.models import VOCABULARY, make_adapter, make_tiny_model
from support.parrot import write_script
from support.vllm.server import PYTHON, QUICK_ARGUMENT, QUICK_ENVIRONMENT


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    root = tmp_path_factory.mktemp("thinkers")
    # vLLM's CPU attention has no kernel for heads under 32.
    model = make_tiny_model(root / "model", hidden_size=128, vocab_size=VOCABULARY + 32)
    tokenizer = AutoTokenizer.from_pretrained(model)
    thinkers.add_tokens(tokenizer)
    tokenizer.save_pretrained(model)
    for name in ("config.json", "generation_config.json"):
        ends = '"eos_token_id": 1', f'"eos_token_id": {tokenizer.eos_token_id}'
        (model / name).write_text((model / name).read_text().replace(*ends))
    weights = load_file(file := model / "model.safetensors")
    write_script(weights, model, tokenizer, thinkers.LINES)
    save_file(weights, file, {"format": "pt"})
    thinkers.copy_with_templates(make_adapter(model, root / "lora", 0), tokenizer, root)
    file = root / "all.yaml"
    file.write_text("---\n".join(adapter_yaml(name, root / name) for name in thinkers.TEMPLATES))
    settings = ["engine=vllm", f"vllm.python={PYTHON}", "slots=4", "maxModelLen=1024"]
    settings += ["kv.device.size=64Mi", f"vllm.extraArgs=[{QUICK_ARGUMENT}]"]
    flags = [f"--set={setting}" for setting in settings]
    with Cluster(file, "--model", model, *flags, env=QUICK_ENVIRONMENT) as cluster:
        yield cluster


@thinkers.every_case
def test_a_thought_is_free_and_apart_from_the_answer(cluster, name, case):
    thinkers.assert_thought_is_free_and_apart(cluster, name, case)
