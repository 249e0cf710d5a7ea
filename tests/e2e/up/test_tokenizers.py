"""Adapters with their own tokenizers, through the `openai` client."""

import json
import os
import shutil
import signal

import openai
import pytest
from transformers import AutoTokenizer, GenerationConfig

from support.cluster import Cluster, adapter_yaml, eventually
from support.models import VOCABULARY, make_adapter, random_prompt
from support.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OWN = "{% for m in messages %}<user>{{ m.content }}{{ eos_token }}{% endfor %}<bot>"
POOLS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}#"
CHAT = [{"role": "user", "content": "The quick brown fox asks about <user> rainbows. " * 3}]
GROWN = VOCABULARY + 3


@pytest.fixture(scope="module")
def folder(tiny_model, tiny_adapters, sentencepiece, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    options = {"vocab_size": GROWN, "modules_to_save": ["embed_tokens", "lm_head"]}
    make_adapter(tiny_model, folder / "grown", 0, use_dora=True, **options)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model, chat_template=OWN)
    tokenizer.add_special_tokens(
        {"eos_token": "<eot>", "extra_special_tokens": ["<user>", "<bot>"]}
    )
    tokenizer.save_pretrained(folder / "grown")
    shutil.copytree(tiny_adapters["a"], folder / "foreign")
    AutoTokenizer.from_pretrained(sentencepiece).save_pretrained(folder / "foreign")
    config = shutil.copytree(tiny_adapters["b"], folder / "plain") / "adapter_config.json"
    config.write_text(config.read_text().replace(str(tiny_model), "someone/else"))
    for name in ("grown", "foreign", "plain"):
        (folder / f"{name}.yaml").write_text(adapter_yaml(name, name, pinned=name == "foreign"))
    return folder


@pytest.fixture(scope="module")
def cluster(tiny_model, folder):
    settings = ["slots=2", "maxSeqs=3", "maxRank=16", f"chatTemplate={POOLS}"]
    flags = [part for setting in settings for part in ("--set", setting)]
    with Cluster(folder, "--model", tiny_model, "--agents", 1, *flags) as cluster:
        yield cluster


def ask(cluster, model, count=12):
    return cluster.client.chat.completions.create(
        model=model, messages=CHAT, temperature=0, max_tokens=count
    )


def assert_answers_as(cluster, model, reference, template=None):
    prompt = reference.tokenizer.apply_chat_template(
        CHAT, chat_template=template, add_generation_prompt=True, return_dict=False
    )
    reply = ask(cluster, model)
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.choices[0].message.content == reference.text(prompt, 12, ignore_eos=False)
    return reply


def test_a_pinned_adapters_tokenizer_is_loaded_before_its_first_request(cluster):
    eventually(lambda: cluster.metric("tokenizers") == 1)
    assert cluster.metric("tokenizer_capacity") == 3


def test_each_model_has_its_own_template_and_tokens(cluster, folder, tiny_model, references):
    models = {
        "grown": (Reference(tiny_model, folder / "grown", GROWN), None),
        "foreign": (Reference(tiny_model, folder / "foreign"), None),
        "plain": (references["b"], POOLS),
        "base:default": (references[None], POOLS),
    }
    for name, (reference, template) in models.items():
        assert_answers_as(cluster, name, reference, template)
    for name, (reference, template) in models.items():
        usage = assert_answers_as(cluster, name, reference, template).usage
        assert usage.prompt_tokens_details.cached_tokens == (usage.prompt_tokens - 1) // 16 * 16
    assert cluster.metric("tokenizer_loads_total") == 3


def test_token_ids_are_checked_against_each_models_own_rows(cluster):
    cluster.complete("grown", [GROWN - 1])
    for model, token in (("grown", GROWN), ("plain", VOCABULARY), ("base:default", VOCABULARY)):
        with pytest.raises(openai.BadRequestError, match=f"from 0 to {token - 1}"):
            cluster.client.completions.create(model=model, prompt=[token])


def test_another_base_is_served_with_a_warning(cluster):
    adapter = cluster.adapter("plain")
    assert adapter["ready"] and "names the base model 'someone/else'" in adapter["message"]
    assert "someone/else" in cluster.output and not cluster.adapter("grown")["message"]


def test_a_reply_ends_at_the_adapters_stop_token(cluster, folder, tiny_model, tmp_path):
    reference = Reference(tiny_model, folder / "grown", GROWN)
    reply = reference.greedy(reference.chat_prompt(CHAT), 4)
    source = shutil.copytree(folder / "grown", tmp_path / "stops")
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": reply[-1]}))
    (folder / "stops.yaml").write_text(adapter_yaml("stops", source))
    cluster.wait_ready("stops")
    answer = ask(cluster, "stops")
    assert answer.choices[0].finish_reason == "stop"
    assert answer.usage.completion_tokens == reply.index(reply[-1]) + 1


def test_a_chat_with_tools_gets_the_adapters_template_for_them(
    cluster, folder, tiny_model, tiny_adapters, tmp_path
):
    source = shutil.copytree(tiny_adapters["a"], tmp_path / "tools")
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    for_tools = "You may call {{ tools | tojson }} in <tool_call> tags." + POOLS
    tokenizer.chat_template = {"default": OWN, "tool_use": for_tools}
    tokenizer.save_pretrained(source)
    (folder / "tools.yaml").write_text(adapter_yaml("tools", source))
    cluster.wait_ready("tools")
    reference = Reference(tiny_model, source)
    assert_answers_as(cluster, "tools", reference)
    function = {"name": "unlock", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": function}]
    prompt = reference.tokenizer.apply_chat_template(
        CHAT, tools, add_generation_prompt=True, return_dict=False
    )
    body = {"model": "tools", "messages": CHAT, "tools": tools}
    assert cluster.http.post(f"{cluster.url}/tokenize", json=body).json()["tokens"] == prompt


def test_fields_that_a_request_leaves_out_come_from_generation_config(
    cluster, folder, tiny_model, tiny_adapters, tmp_path
):
    source = shutil.copytree(tiny_adapters["b"], tmp_path / "penalised")
    GenerationConfig(do_sample=False, repetition_penalty=1.1).save_pretrained(source)
    (folder / "penalised.yaml").write_text(adapter_yaml("penalised", source))
    cluster.wait_ready("penalised")
    reference = Reference(tiny_model, source)
    prompts = [random_prompt(60, seed) for seed in range(5)]
    plain = [reference.text(prompt, 16, ignore_eos=False) for prompt in prompts]
    reference.model.generation_config = GenerationConfig.from_pretrained(source)
    penalised = [reference.text(prompt, 16, ignore_eos=False) for prompt in prompts]
    assert plain != penalised
    for fields, expected in (({}, penalised), ({"repetition_penalty": 1}, plain)):
        reply = cluster.client.completions.create(
            model="penalised", prompt=prompts, max_tokens=16, extra_body=fields
        )
        assert [choice.text for choice in reply.choices] == expected


def test_a_deleted_adapters_tokenizer_is_freed(cluster, folder, tiny_model, tmp_path):
    source = shutil.copytree(folder / "plain", tmp_path / "brief")
    spec = json.loads((tiny_model / "tokenizer.json").read_text())
    spec["model"]["merges"].pop()
    (source / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "brief.yaml").write_text(adapter_yaml("brief", source))
    cluster.wait_ready("brief")
    ask(cluster, "brief", 1)
    with_it = cluster.metric("tokenizers")
    (folder / "brief.yaml").unlink()
    eventually(lambda: cluster.metric("tokenizers") == with_it - 1)


def test_tokenizer_base_takes_effect_on_the_same_revision(cluster, folder, references):
    revision = cluster.adapter("foreign")["revision"]
    tokens = ask(cluster, "foreign").usage
    (folder / "foreign.yaml").write_text(adapter_yaml("foreign", "foreign", tokenizer="base"))
    eventually(lambda: ask(cluster, "foreign").usage.prompt_tokens != tokens.prompt_tokens)
    assert_answers_as(cluster, "foreign", references["a"], POOLS)
    assert cluster.adapter("foreign")["revision"] == revision


def test_a_restarted_agent_still_serves_it_with_its_own(cluster, folder, tiny_model):
    reference = Reference(tiny_model, folder / "grown", GROWN)
    os.kill(cluster.agents()["default-0"]["pid"], signal.SIGKILL)
    assert_answers_as(cluster, "grown", reference)
