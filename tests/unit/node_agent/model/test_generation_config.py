"""The sampling defaults of a generation_config.json, as tools and people write it."""

import json
import shutil

import pytest
import transformers

from lorakeet_core.protocol.tokenizer import SamplingDefaults
from lorakeet_node_agent.model.generation_config import GenerationConfig, read_generation_config
from support.models import load_base

BASE = GenerationConfig({"temperature": 0.5, "top_k": 20})
OF_BASE = SamplingDefaults(temperature=0.5, top_k=20)


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "generation_config.json").write_text(text, encoding=encoding)
        return read_generation_config(tmp_path).over(BASE)

    return read


def test_an_adapters_keys_overlay_the_models_as_in_generate(tiny_model, tmp_path):
    model = load_base(tiny_model)
    model.generation_config.update(do_sample=True, temperature=0.7, top_p=0.8, top_k=20)
    model.generation_config.save_pretrained(tmp_path / "base")
    own = {"top_k": 0, "min_p": 0.1, "repetition_penalty": 1.1, "max_new_tokens": 9}
    transformers.GenerationConfig(do_sample=True, **own).save_pretrained(tmp_path / "own")
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "own")
    used, _ = model._prepare_generation_config(saved)
    ours = read_generation_config(tmp_path / "own").over(read_generation_config(tmp_path / "base"))
    keys = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
    expected = {key: getattr(used, key) for key in keys}
    assert ours.sampling_defaults() == SamplingDefaults(**expected, max_tokens=used.max_new_tokens)
    assert not ours.warnings


def test_a_model_that_sets_nothing_has_the_apis_defaults(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    for folder in (tiny_model, tmp_path):
        assert read_generation_config(folder) == GenerationConfig()
    assert GenerationConfig().sampling_defaults() == SamplingDefaults()


def test_do_sample_false_is_greedy_until_an_adapter_says_otherwise(read):
    greedy = read({"do_sample": False, "temperature": 0.9})
    assert greedy.sampling_defaults() == SamplingDefaults(temperature=0, top_k=20)
    assert GenerationConfig({"do_sample": True}).over(greedy).sampling_defaults().temperature == 0.9


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_as_people_write_them(read, encoding):
    saved = {"do_sample": "True", "temperature": 1, "top_p": "0.9", "top_k": 40.0, "min_p": None}
    saved |= {"presence_penalty": 1.5, "frequency_penalty": -1}
    saved |= {"num_beams": 1, "typical_p": 1.0, "suppress_tokens": [], "max_length": 20}
    config = read(json.dumps(saved, indent=2).replace("\n", "\r\n"), encoding)
    expected = SamplingDefaults(1.0, 0.9, 40, presence_penalty=1.5, frequency_penalty=-1.0)
    assert repr(config.sampling_defaults()) == repr(expected)
    assert not config.warnings


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("temperature", v) for v in (-1, 70, "0,7", "\ud800", [0.7], float("nan"), "inf")),
        *(("top_k", v) for v in (0.5, -2, 10**30)),
        ("top_p", 10**400),
        ("repetition_penalty", 0),
        ("max_new_tokens", 0),
        ("do_sample", "maybe"),
        ("no_repeat_ngram_size", 3),
        ("num_beams", 4),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_value_that_cannot_be_used_is_named_and_the_rest_apply(read, key, value):
    config = read({key: value, "min_p": 0.25})
    assert config.sampling_defaults() == SamplingDefaults(temperature=0.5, top_k=20, min_p=0.25)
    (warning,) = config.warnings
    assert warning.startswith(f"{key} in generation_config.json is not applied")


@pytest.mark.parametrize("text", ["", "[]", '{"top_k": 5,}', "[" * 10**5, " " * 2**20], ids=len)
def test_a_file_that_cannot_be_read_leaves_the_models_defaults(read, text):
    config = read(text)
    assert config.sampling_defaults() == OF_BASE
    assert "generation_config.json" in config.warnings[0]
