"""Tokenising, detokenising and stop strings."""

import itertools
import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.tokenizer_files import read_bundle
from lorakeet_router.text.chat_template import ChatTemplate
from lorakeet_router.text.detokenizer import Detokenizer
from lorakeet_router.text.stop_strings import StopStrings
from lorakeet_router.text.tokenizer import Tokenizer
from support.models import CHAT_TEMPLATE, VOCABULARY

TEXTS = ["Steps:\n\n1. mix  250 g", " the thing", "日本語 🦜 naïve", "<s>a</s> b", "x " * 3000]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """In the form that Llama 2 ships: word marks from a normalizer, and byte fallback."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "b")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abehtx"]
    vocabulary = {piece: id_ for id_, piece in enumerate([*pieces, *map("".join, merges)])}
    model = tokenizers.models.BPE(vocabulary, merges, byte_fallback=True, fuse_unk=True)
    tokenizer, normalizers, decoders = (
        tokenizers.Tokenizer(model),
        tokenizers.normalizers,
        tokenizers.decoders,
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    config["chat_template"] = "{{ bos_token }}" + CHAT_TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module", params=["tiny_model", "smollm", "sentencepiece"])
def pair(request):
    folder = request.getfixturevalue(request.param)
    return Tokenizer(read_bundle(folder)), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
async def test_prompt_tokens_are_those_of_transformers(pair, text):
    ours, theirs = pair
    assert await ours.encode_text(text, 8192) == theirs.encode(text)
    chat = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
    expected = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert await ours.encode_chat(chat, 8192) == expected
    assert theirs.eos_token_id in ours.stop_tokens


async def test_text_that_cannot_fit_is_refused_untokenised(pair):
    with pytest.raises(ContextTooLong):
        await pair[0].encode_text("a" * 10_000_000, 8192)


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
    return Tokenizer(read_bundle(tiny_model))


ANY_TOKENS = st.lists(st.integers(0, VOCABULARY + 5), max_size=40)


@settings(max_examples=1000)
@given(ANY_TOKENS, ANY_TOKENS)
def test_any_tokens_stream_as_they_decode(byte_level, tokens, context):
    assert "".join(stream(byte_level, tokens, context)) == byte_level.decode(tokens)


def cut(pieces, stops):
    stopper = StopStrings(stops)
    sent = [stopper.add(p) for p in itertools.takewhile(lambda _: not stopper.stopped, pieces)]
    return [*sent, stopper.finish()], stopper.stopped


def test_no_piece_of_a_stop_string_is_sent():
    assert cut(["x", " EN", "D", " OF", "more"], ["END OF"]) == (["x", " ", "", "", ""], True)
    assert cut(["x", " EN"], ["END OF"]) == (["x", " ", "EN"], False)


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1), max_size=3))
def test_stop_strings_cut_where_a_search_of_the_text_so_far_would(pieces, stops):
    expected = "".join(pieces), False
    for text in itertools.accumulate(pieces):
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
    assert ChatTemplate(source, {}).render(chat) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if", "refused"),
    ],
)
def test_a_template_that_fails_is_a_bad_request(source, cause):
    with pytest.raises(BadRequest, match=cause):
        ChatTemplate(source, {}).render([])
