"""An activated adapter is accepted only if it is the base model before its invocation."""

import json

import pytest
import torch
from peft import PeftModel

from lorakeet_core.errors import AdapterRefused
from lorakeet_node_agent.model.config import read_model_config
from lorakeet_node_agent.model.peft.adapter import read_peft
from support.models import (
    INVOCATION,
    VOCABULARY,
    invoking_prompt,
    load_base,
    make_activated_adapter,
    make_adapter,
    make_tiny_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

WITH_HEAD = {"target_modules": ["q_proj", "lm_head"]}


def read(folder, model):
    return read_peft(folder, read_model_config(model), 16, torch.float32)


def activated(folder, invocation=INVOCATION):
    """Edit the config, since PEFT itself refuses to make some of these."""
    file = folder / "adapter_config.json"
    changes = {"alora_invocation_tokens": invocation}
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


@pytest.mark.parametrize("options", [{}, {"lora_bias": True}, WITH_HEAD | {"save": False}])
def test_what_peft_turns_off_is_accepted(tiny_model, tmp_path, options):
    folder = make_activated_adapter(tiny_model, tmp_path, 0, **options)
    assert read(folder, tiny_model).config.invocation == INVOCATION
    prompt = torch.tensor([invoking_prompt(5)])
    base = load_base(tiny_model)(prompt).logits[0]
    adapted = PeftModel.from_pretrained(load_base(tiny_model), folder)(prompt).logits[0]
    assert torch.equal(adapted[:5], base[:5])
    assert not torch.allclose(adapted[5], base[5])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"target_modules": ["embed_tokens"], "save": False}, "LoRA on embed_tokens"),
        ({"target_modules": [], "target_parameters": ["q_proj.weight"]}, "target_parameters"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"vocab_size": VOCABULARY + 2, "save": True}, "resized vocabulary"),
        (WITH_HEAD, "saved embeddings"),
    ],
)
def test_what_stays_on_is_refused_by_name(tiny_model, tmp_path, options, cause):
    read(make_adapter(tiny_model, tmp_path, 0, **options), tiny_model)
    with pytest.raises(AdapterRefused, match=f"alora_invocation_tokens and {cause},"):
        read(activated(tmp_path), tiny_model)


def test_trained_biases_are_refused(tmp_path):
    model = make_tiny_model(tmp_path / "model", family="qwen2")
    with pytest.raises(AdapterRefused, match="alora_invocation_tokens and bias,"):
        read(make_activated_adapter(model, tmp_path / "adapter", 0, bias="all"), model)


def test_invocation_tokens_lie_in_the_vocabulary(tiny_model, tmp_path):
    make_adapter(tiny_model, tmp_path, 0)
    read(activated(tmp_path, [VOCABULARY - 1]), tiny_model)
    with pytest.raises(AdapterRefused, match=f"has the token {VOCABULARY},"):
        read(activated(tmp_path, [3, VOCABULARY]), tiny_model)
