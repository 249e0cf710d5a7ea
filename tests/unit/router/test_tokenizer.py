"""Tokenising, detokenising and stop strings."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.protocol.tokenizer import AddedTokenSpec
from lorakeet_core.text.chat_template import Templates
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from lorakeet_router.fleet.directory import Target
from lorakeet_router.inference.models import ServedModel
from lorakeet_router.inference.prompts import PromptEncoder
from lorakeet_router.text.detokenizer import Detokenizer, StopStrings
from lorakeet_router.text.prompt_cache import PromptCache
from lorakeet_router.text.tokenizer import Tokenizer
from support.models import VOCABULARY
from support.text import encode_chat, encode_text
from support.tokenizers import TEXTS


@pytest.fixture(scope="module", params=["tiny_model", "smollm", "sentencepiece", "mistral", "qwen"])
def pair(request):
    folder = request.getfixturevalue(request.param)
    return Tokenizer.of_base(read_base_tokenizer(folder).bundle), AutoTokenizer.from_pretrained(
        folder
    )


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
async def test_prompt_tokens_are_those_of_transformers(pair, text):
    ours, theirs = pair
    assert await encode_text(ours, text, 8192) == theirs.encode(text)
    chat = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
    expected = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert await encode_chat(ours, chat, 20_000) == expected
    assert theirs.eos_token_id in ours.stop_tokens


async def test_text_that_cannot_fit_is_refused_untokenised(pair):
    with pytest.raises(ContextTooLong):
        await encode_text(pair[0], "a" * 10_000_000, 8192)


def stream(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(tokenizer, context)
    return [*map(detokenizer.add, tokens), detokenizer.finish()]


@given(st.text(st.sampled_from(" \nabthe.é語🦜\ufffd"), max_size=30), st.data())
def test_streamed_text_equals_whole_text(pair, text, data):
    ours, theirs = pair
    tokens = theirs.encode(text)
    assert "".join(stream(ours, tokens)) == theirs.decode(tokens, skip_special_tokens=True)
    cut = data.draw(st.integers(0, len(tokens)))
    if "\ufffd" not in (head := ours.decode(tokens[:cut])):
        assert head + "".join(stream(ours, tokens[cut:], tokens[:cut])) == ours.decode(tokens)


@pytest.fixture(scope="module")
def byte_level(tiny_model):
    return Tokenizer.of_base(read_base_tokenizer(tiny_model).bundle)


ANY_TOKENS = st.lists(st.integers(0, VOCABULARY + 5), max_size=40)


@settings(max_examples=1000)
@given(ANY_TOKENS, ANY_TOKENS)
def test_any_tokens_stream_as_they_decode(byte_level, tokens, context):
    assert "".join(stream(byte_level, tokens, context)) == byte_level.decode(tokens)


def cut(pieces, stops):
    stopper = StopStrings(stops)
    sent = [stopper.add(p) for p in itertools.takewhile(lambda _: not stopper.found, pieces)]
    return [*sent, stopper.finish()], stopper.found is not None


def test_no_piece_of_a_stop_string_is_sent():
    assert cut(["x", " EN", "D", " OF", "more"], ["END OF"]) == (["x", " ", "", "", ""], True)
    assert cut(["x", " EN"], ["END OF"]) == (["x", " ", "EN"], False)


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1), max_size=3))
def test_stop_strings_cut_where_a_search_of_the_text_so_far_would(pieces, stops):
    expected = "".join(pieces), False
    for text in itertools.accumulate("".join(pieces)):
        if found := [text.index(stop) for stop in stops if stop in text]:
            expected = text[: min(found)], True
            break
    sent, stopped = cut(pieces, stops)
    assert ("".join(sent), stopped) == expected


def test_templates_get_what_transformers_gives_them(pair):
    source = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ tools is none }}{{ strftime_now('%%') }}"
    )
    chat = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}] * 2
    expected = pair[1].apply_chat_template(chat, chat_template=source, tokenize=False)
    assert Templates().render(source, {}, chat, 1000) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages['__class__'] }}", "unsafe"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ '%c' % 55296 }}", "surrogates"),
        ("{% if", "refused"),
    ],
)
def test_a_template_that_fails_is_a_bad_request(source, cause):
    with pytest.raises(BadRequest, match=cause):
        Templates().render(source, {}, [], 1000)


async def test_a_render_that_leaves_the_event_loop_is_whole(byte_level, monkeypatch):
    chat = [{"role": "user", "content": str(number)} for number in range(300)]
    expected = await encode_chat(byte_level, chat, 10_000)
    monkeypatch.setattr("lorakeet_router.text.tokenizer._INLINE_SECONDS", -1)
    assert await encode_chat(byte_level, chat, 10_000) == expected
    late = replace(byte_level, template=byte_level.template + "{{ raise_exception('too late') }}")
    with pytest.raises(BadRequest, match="too late"):
        await encode_chat(late, chat, 10_000)


async def test_a_token_that_the_model_lacks_is_refused(byte_level):
    vocabulary = byte_level.vocabulary.with_tokens([AddedTokenSpec("<image>", True)])
    base = SimpleNamespace(model_identity="model", max_model_len=100)
    tokenizer = replace(byte_level, vocabulary=vocabulary)
    model = ServedModel(Target("pool", None), base, vocabulary, tokenizer, VOCABULARY, None)
    prompts = PromptEncoder(model, "tenant", None, PromptCache())
    prompts.check_tokens(await prompts.encode("a fox", "prompt", framed=False), "prompt")
    for _ in ("afresh", "from the cache"):
        prompt = await prompts.encode("an <image>", "prompt", framed=False)
        with pytest.raises(BadRequest, match=f"from 0 to {VOCABULARY - 1}"):
            prompts.check_tokens(prompt, "prompt")


async def test_a_salted_prompt_shares_no_words_with_its_tenants_others(byte_level, monkeypatch):
    vocabulary = byte_level.vocabulary
    encode = vocabulary.encode
    tokenised = []

    async def noting(pieces, **more):
        tokenised.append("".join(pieces))
        return await encode(pieces, **more)

    monkeypatch.setattr(vocabulary, "encode", noting)
    base = SimpleNamespace(model_identity="model", max_model_len=100)
    model = ServedModel(Target("pool", None), base, vocabulary, byte_level, VOCABULARY, None)
    cache = PromptCache()
    for salt, text in [("x", "a fox"), (None, "my fox"), ("y", "no fox"), (None, "one fox")]:
        await PromptEncoder(model, "tenant", salt, cache).encode(text, "prompt", framed=False)
    assert tokenised == ["a fox", "my fox", "no fox", "one"]


async def test_a_model_with_no_template_takes_no_chat(byte_level):
    with pytest.raises(BadRequest, match="no chat template"):
        await encode_chat(replace(byte_level, template=None), [], 10)
