"""An adapter's tokenizer files give the tokens that transformers gives."""

import json
import shutil

import pytest
import tokenizers
from transformers import AddedToken, AutoTokenizer

from lorakeet_router.text.detokenizer import Detokenizer
from lorakeet_router.text.vocabulary import OwnVocabulary
from support.text import encode_chat, encode_text
from support.tokenizers import TEXTS

TEMPLATE = "{{ bos_token }}{% for m in messages %}\n[{{ m.role }}] {{ m.content }}{{ eos_token }}\n"
TEMPLATE += "{% endfor %}{% if add_generation_prompt %}<tool>{% endif %}"
PROMPTS = [*TEXTS, "a<tool> b <call>  the<|stop|>x"]


async def assert_equals_transformers(ours, theirs):
    for text in PROMPTS:
        tokens = await encode_text(ours, text, 8192)
        assert tokens == theirs.encode(text)
        detokenizer = Detokenizer(ours)
        streamed = "".join([*map(detokenizer.add, [*tokens, 10**6]), detokenizer.finish()])
        assert streamed == theirs.decode(tokens, skip_special_tokens=True)
        chat = [{"role": role, "content": text} for role in ("system", "user")]
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert await encode_chat(ours, chat, 16384) == expected
    assert theirs.eos_token_id in ours.stop_tokens


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def trained(tokenizer):
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=8)


def with_tokens(tokenizer):
    tokenizer.add_tokens(["<tool>", AddedToken("<call>", lstrip=True, rstrip=True)])
    tokenizer.add_special_tokens({"eos_token": "<|stop|>"})


EDITS = {
    "a trainer's copy": (trained, ()),
    "template": (lambda t: setattr(t, "chat_template", TEMPLATE), ("chat template",)),
    "tokens": (with_tokens, ("added tokens", "stop tokens")),
    "an end after each text": (lambda t: setattr(t, "add_eos_token", True), ("special tokens",)),
}


@pytest.mark.parametrize("base", ["tiny_model", "smollm", "sentencepiece", "mistral", "qwen"])
async def test_tokenizers_that_trainers_save(request, pipeline_for, tmp_path, base, subtests):
    model = request.getfixturevalue(base)
    pipeline = pipeline_for(model)
    for name, (edit, differences) in EDITS.items():
        with subtests.test(name):
            edit(tokenizer := AutoTokenizer.from_pretrained(model))
            tokenizer.save_pretrained(tmp_path / name)
            assert (await pipeline.checker.read(tmp_path / name)).differences == differences
            ours = await pipeline.tokenizer(tmp_path / name)
            assert not isinstance(ours.vocabulary, OwnVocabulary)
            await assert_equals_transformers(ours, AutoTokenizer.from_pretrained(tmp_path / name))
    await assert_equals_transformers(pipeline.base, AutoTokenizer.from_pretrained(model))


@pytest.mark.parametrize("other", ["smollm", "sentencepiece", "qwen"])
async def test_another_vocabulary_or_way_to_split(request, pipeline, tmp_path, other):
    with_tokens(tokenizer := AutoTokenizer.from_pretrained(request.getfixturevalue(other)))
    tokenizer.save_pretrained(tmp_path)
    assert "vocabulary" in (await pipeline.checker.read(tmp_path)).differences
    ours = await pipeline.tokenizer(tmp_path)
    await assert_equals_transformers(ours, AutoTokenizer.from_pretrained(tmp_path))
    # The base's stop token has id 1, which is another token in two of these.
    assert (1 in ours.stop_tokens) == (other == "qwen")


@pytest.mark.parametrize(
    "tokens",
    [[f"<{index}>" for index in range(1100)], ["x" * 65], [AddedToken("\n", rstrip=True)]],
    ids=["many", "long", "stripping its own kind"],
)
async def test_added_tokens_that_could_slow_a_router(pipeline, tiny_model, tmp_path, tokens):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.add_tokens([*tokens, "<tool>"])
    tokenizer.save_pretrained(tmp_path)
    ours = await pipeline.tokenizer(tmp_path)
    assert isinstance(ours.vocabulary, OwnVocabulary)
    await assert_equals_transformers(ours, tokenizer)


@pytest.mark.parametrize(
    "options",
    [
        {"extra_special_tokens": {"tool_token": "<tool>"}, "chat_template": "{{ tool_token }}"},
        {
            "added_tokens_decoder": {"384": {"content": "<tool>", "special": False}},
            "additional_special_tokens": ["<tool>", "<call>"],
        },
        {"pad_token": "<tool>", "unk_token": "<call>", "eos_token": "<|stop|>"},
    ],
)
async def test_special_tokens_as_transformers_4_saved_them(pipeline, tiny_model, tmp_path, options):
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    config = usual | {"chat_template": TEMPLATE} | options
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours = await pipeline.tokenizer(tmp_path)
    await assert_equals_transformers(ours, AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("listed_in", ["tokenizer_config.json", "added_tokens.json"])
async def test_the_files_of_a_slow_tokenizer(pipeline_for, qwen, tmp_path, listed_in):
    tokenizers.Tokenizer.from_file(str(qwen / "tokenizer.json")).model.save(str(tmp_path))
    options = json.loads((qwen / "tokenizer_config.json").read_text())
    options["additional_special_tokens"] = ["<|start|>"]
    if listed_in == "added_tokens.json":
        (tmp_path / listed_in).write_text(json.dumps({"<call>": 385, "<tool>": 384}))
    else:
        options["added_tokens_decoder"] = {
            "385": {"content": "<call>"},
            "384": {"content": "<tool>"},
        }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    ours = await pipeline_for(qwen).tokenizer(tmp_path)
    assert await encode_text(ours, "<tool><call>", 10) == [384, 385]
    await assert_equals_transformers(ours, AutoTokenizer.from_pretrained(tmp_path))


async def test_a_sentencepiece_file_must_be_the_bases(pipeline_for, sentencepiece, tmp_path):
    pipeline = pipeline_for(sentencepiece)
    for name in ("tokenizer.model", "tokenizer_config.json"):
        shutil.copy(sentencepiece / name, tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", lambda c: c.update(add_bos_token=True))
    assert await pipeline.tokenizer(tmp_path) is pipeline.base
    (tmp_path / "tokenizer.model").write_text("other pieces")
    assert "is not the base model's" in await pipeline.refusal(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": TEMPLATE},
        {"chat_template.jinja": "\ufeff" + TEMPLATE.replace("\n", "\r\n")},
        {"chat_template.json": {"chat_template": TEMPLATE}},
        {"tokenizer_config.json": {"chat_template": TEMPLATE}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": TEMPLATE}]}},
        {"tokenizer_config.json": {"chat_template": "older"}, "chat_template.jinja": TEMPLATE},
    ],
)
async def test_a_template_alone_keeps_the_rest_of_the_bases(pipeline, tiny_model, tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    theirs = AutoTokenizer.from_pretrained(tiny_model, chat_template=TEMPLATE)
    await assert_equals_transformers(await pipeline.tokenizer(tmp_path), theirs)


@pytest.mark.parametrize(
    ("name", "content", "stop_tokens"),
    [
        ("generation_config.json", {"eos_token_id": [7, 9]}, (1, 7, 9)),
        ("generation_config.json", {"temperature": 0.7}, (1,)),
        ("tokenizer_config.json", {"eos_token": "<|start|>"}, (0, 1)),
        ("special_tokens_map.json", {"eos_token": {"content": "<|start|>"}}, (0, 1)),
    ],
)
async def test_stop_tokens(pipeline, tmp_path, name, content, stop_tokens):
    (tmp_path / name).write_text(json.dumps(content), encoding="utf-16")
    assert (await pipeline.tokenizer(tmp_path)).stop_tokens == stop_tokens


async def test_a_pools_template_yields_only_to_an_adapters(pipeline_for, tiny_model, tmp_path):
    pipeline = pipeline_for(tiny_model, chat_template=TEMPLATE)
    theirs = AutoTokenizer.from_pretrained(tiny_model, chat_template=TEMPLATE)
    await assert_equals_transformers(pipeline.base, theirs)
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    assert await pipeline.tokenizer(tmp_path) is pipeline.base
    shutil.copy(tiny_model / "chat_template.jinja", tmp_path)
    theirs = AutoTokenizer.from_pretrained(tiny_model)
    await assert_equals_transformers(await pipeline.tokenizer(tmp_path), theirs)


@pytest.mark.parametrize(
    ("model_type", "named"),
    [
        ("gemma3", "GemmaTokenizer"),
        ("gemma4", "GemmaTokenizer"),
        ("mistral3", "LlamaTokenizerFast"),
        ("qwen3_5", "Qwen2Tokenizer"),
        ("qwen3_moe", "Qwen2Tokenizer"),
        ("llama4", "PreTrainedTokenizer"),
    ],
)
async def test_the_families_that_only_vllm_runs(
    sentencepiece, qwen, pipeline_for, tmp_path, model_type, named
):
    is_byte_level = model_type.startswith(("qwen", "llama"))
    model = shutil.copytree(qwen if is_byte_level else sentencepiece, tmp_path / "model")
    edit_json(model / "tokenizer_config.json", lambda saved: saved.update(tokenizer_class=named))
    if is_byte_level:
        edit_json(model / "tokenizer.json", merge_a_letter_with_a_mark)
    config = {"model_type": model_type, "text_config": {"eos_token_id": 7}}
    (model / "config.json").write_text(json.dumps(config))
    pipeline = pipeline_for(model)
    theirs = AutoTokenizer.from_pretrained(model)
    await assert_equals_transformers(pipeline.base, theirs)
    assert await encode_text(pipeline.base, "q\u0301", 99) == theirs.encode("q\u0301")
    assert 7 in pipeline.base.stop_tokens
    theirs.save_pretrained(tmp_path / "adapter")
    assert not (await pipeline.checker.read(tmp_path / "adapter")).differences


def merge_a_letter_with_a_mark(spec):
    """The merge applies only if the two are in one word, as they are for Qwen3.5."""
    spec["model"]["vocab"]["qÌ"] = len(spec["model"]["vocab"])
    spec["model"]["merges"].append(["q", "Ì"])
