"""Tokenising only what was added gives what tokenising it all would."""

import asyncio
import functools
import random
import string
import threading
from dataclasses import replace
from itertools import pairwise

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers, trainers

from lorakeet_core.errors import ContextTooLong
from lorakeet_core.protocol.block_keys import block_keys, pack_tokens, unpack_tokens
from lorakeet_core.protocol.tokenizer import AddedTokenSpec, PromptFrame, TokenizerBundle
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.renderer import ChatRenderer
from lorakeet_router.text import cuts, prompt_cache, word_cache
from lorakeet_router.text import vocabulary as vocabulary_module
from lorakeet_router.text.prompt_cache import PromptCache
from lorakeet_router.text.tokenizer import PromptScope, Tokenizer
from lorakeet_router.text.vocabulary import (
    THREADS_PER_TENANT,
    OwnVocabulary,
    SharedVocabulary,
    off_loop,
)
from lorakeet_router.text.word_ends import PATTERNS, WordEnds
from support import chat_templates as templates

ROOT = b"root"
PARTS = [*" \n\tabx<>[]|/_1", "the", "e\u0301", "🦜", "  ", "<m>", "[M]", "<s>", "</s>", "<|end|>"]
PARTS += [*"\r\xa0\x85\x1c\u2003\u0301.'S日", "'ll", " 1234", " the", " \n", "r\n"]
PARTS += ["<|start|>", "<|im_start|>", "<|im_end|>", "<|im_"]
PARTS += [
    "a ",
    "the b",
    "x  t",
    "é ",
    "語。",
    "語、a",
    "▁",
    "a▁",
    "\u3000 ",
    "ﬁ ",
    "A\n/",
    "\u1100 ",
]
TURNS = st.lists(st.lists(st.sampled_from(PARTS), max_size=16).map("".join), max_size=6)
FLAGS = dict.fromkeys(("special", "normalized", "single_word", "lstrip", "rstrip"), st.booleans())
CONTENTS = [
    "<m>",
    "[M]",
    "<m>a",
    "a<m",
    "x[",
    "<<m>>",
    "m>",
    "b",
    "> ",
    "<s><m>",
    "]<",
    " <",
    "a b",
    "a▁",
    " t",
    "語。",
    "e\u0301 ",
]
ADDED = st.lists(st.builds(AddedTokenSpec, st.sampled_from(CONTENTS), **FLAGS), max_size=3)


FIXTURES = ["tiny_model", "smollm", "sentencepiece", "mistral", "qwen"]
MARKS = normalizers.Replace(" ", "▁")
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def metaspace(scheme, split=False):
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split)


def by_pattern(pattern):
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, BYTES])


# Each has its normaliser and pre-tokenizer, and the one it is trained with if that is another.
# What is trained with no splitting has tokens that span words.
WORDS = metaspace("never", split=True)
CUT_AT_WORDS = {
    **{family: (normalizers.NFC(), by_pattern(each), BYTES) for family, each in PATTERNS.items()},
    "split first": (None, metaspace("first", split=True), metaspace("never")),
    "split always": (None, metaspace("always", split=True), metaspace("never")),
    "unsplit": (None, metaspace("first"), WORDS),
    "gemma": (MARKS, pre_tokenizers.Split(" ", "merged_with_previous"), WORDS),
    "unigram": (None, metaspace("always", split=True), WORDS),
}
NOT_CUT_AT_WORDS = {
    "phrases": (None, metaspace("first"), metaspace("never")),
    "gemma's phrases": (MARKS, None, metaspace("never")),
    "prepended": (normalizers.Sequence([normalizers.Prepend("▁"), MARKS]), None, WORDS),
    "stripped": (normalizers.Strip(), by_pattern(PATTERNS["Qwen"]), BYTES),
    "folded": (normalizers.NFKC(), by_pattern(PATTERNS["Qwen"]), BYTES),
    "another pattern": (None, by_pattern(r"\S+\s*|\s+"), BYTES),
    "prefixed": (None, pre_tokenizers.ByteLevel(add_prefix_space=True), BYTES),
}


@functools.cache
def trained(kind):
    normalizer, pre_tokenizer, while_learning = (CUT_AT_WORDS | NOT_CUT_AT_WORDS)[kind]
    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "show_progress": False}
    options |= {"vocab_size": 900, "initial_alphabet": list(string.ascii_letters)}
    if kind == "unigram":
        backend = tokenizers.Tokenizer(models.Unigram())
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    else:
        backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
        trainer = trainers.BpeTrainer(**options)
    rng = random.Random(0)
    backend.pre_tokenizer = while_learning
    backend.train_from_iterator(("".join(rng.choices(PARTS, k=12)) for _ in range(1000)), trainer)
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizer
    return Tokenizer.of_base(TokenizerBundle(backend.to_str(), None, {}, ()))


@pytest.fixture(scope="module", params=[*FIXTURES, *CUT_AT_WORDS, *NOT_CUT_AT_WORDS])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def base(request, kind):
    if kind not in FIXTURES:
        return trained(kind)
    return Tokenizer.of_base(read_base_tokenizer(request.getfixturevalue(kind)).bundle)


@pytest.fixture(scope="module")
def tiny(tiny_model):
    return Tokenizer.of_base(read_base_tokenizer(tiny_model).bundle)


@settings(max_examples=60)
@given(
    TURNS,
    TURNS,
    ADDED,
    st.permutations([PromptFrame(), PromptFrame((1, 2), (3,)), PromptFrame((1,) * 17)]),
    st.integers(600, 60_000),
    st.integers(1, 40),
    st.sampled_from([4, 8, 16]),
)
def test_incremental_equals_whole(base, turns, branch, added, frames, capacity, long, search):
    backend = base.vocabulary._backend
    kept = [
        AddedTokenSpec(t.content, t.special) for t in backend.get_added_tokens_decoder().values()
    ]
    vocabulary = base.vocabulary.with_tokens([*kept, *added]) if added else base.vocabulary
    cache = PromptCache(capacity)
    texts = ["".join(turns[:count]) for count in range(len(turns) + 1)]
    texts += [texts[len(texts) // 2] + "".join(branch), texts[-1]]

    async def check():
        for text, frame in [*((text, frames[0]) for text in texts), (texts[-1], frames[1])]:
            try:
                (whole,) = vocabulary._backend.encode_batch_fast([text], add_special_tokens=False)
            except BaseException:  # The library panics on some added tokens that overlap.
                continue
            expected = [*frame.before, *whole.ids, *frame.after]
            prompt = await cache.encode(text, vocabulary, frame, ROOT, "tenant", 1000)
            assert (unpack_tokens(prompt.packed), prompt.keys) == (
                expected,
                block_keys(ROOT, expected),
            )
            assert max(whole.ids, default=0) < vocabulary.size
            assert cache.size <= capacity

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompt_cache, "SHORT_PIECE_BYTES", 1)
        patch.setattr(prompt_cache, "LONG_PIECE_BYTES", long)
        patch.setattr(prompt_cache, "_CUT_AT_ONCE_BYTES", 100)
        patch.setattr(prompt_cache, "_WORDWISE_BYTES", 50)
        patch.setattr(cuts, "_SEARCH_BYTES", search)
        asyncio.run(check())


def test_every_word_end_is_a_tokens_end(base, kind):
    backend = base.vocabulary._backend
    word_end = base.vocabulary.cuts.word_end
    assert (word_end is None) == (kind in (*NOT_CUT_AT_WORDS, "sentencepiece", "mistral"))
    data = "".join(random.Random(1).choices(PARTS, k=20_000)).encode()
    places = [match.start() for match in word_end.finditer(data)] if word_end else []
    pieces = [data[start:end].decode() for start, end in pairwise([0, *places, len(data)])]
    whole, *parts = backend.encode_batch_fast([data.decode(), *pieces], add_special_tokens=False)
    assert [token for part in parts for token in part.ids] == whole.ids


def chat(turns, topic="foxes"):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": f"{n} on {topic}. " * 40} for n in range(turns)]


@pytest.mark.parametrize("content", CONTENTS)
@pytest.mark.parametrize("family", ["Qwen", "unsplit", "gemma"])
def test_no_added_token_is_cut_or_changed_by_a_cut(family, content):
    base = trained(family)
    rng = random.Random(content)
    text = "".join(rng.choices([*PARTS, *[content] * 20, *" a" * 10], k=400))
    data = text.encode()
    for flag in (None, "lstrip", "rstrip", "single_word"):
        for is_normalized in (False, True):
            flags = dict.fromkeys(FLAGS, False) | {"normalized": is_normalized}
            token = AddedTokenSpec(content, **flags | ({flag: True} if flag else {}))
            vocabulary = base.vocabulary.with_tokens([token])
            word_end = vocabulary.cuts.word_end
            places = [match.start() for match in word_end.finditer(data)] if word_end else []
            pieces = [data[start:end].decode() for start, end in pairwise([0, *places, len(data)])]
            whole, *parts = vocabulary._backend.encode_batch_fast([text, *pieces])
            assert [token for part in parts for token in part.ids] == whole.ids, token


async def test_a_turn_tokenises_only_itself_and_nothing_is_shared_across_roots(base, monkeypatch):
    cache = PromptCache()
    lengths = []
    encode = base.vocabulary.encode

    async def counting(new, **more):
        lengths.append(sum(map(len, new)))
        return await encode(new, **more)

    monkeypatch.setattr(base.vocabulary, "encode", counting)
    monkeypatch.setattr(base.vocabulary, "splits_into_words", False)
    marker = min(base.vocabulary.cuts.markers).decode()
    texts = [marker.join(message["content"] for message in chat(turns)) for turns in (8, 9)]
    for text, root in [(texts[0], ROOT), (texts[1], ROOT), (texts[1], b"another")]:
        await base.encode_text(text, PromptScope(cache, root, "tenant", 8000))
    assert lengths == [len(texts[0]), len(marker + chat(9)[-1]["content"]), len(texts[1])]


@pytest.mark.parametrize("sentence", ["The {}th fox. ", "Лиса номер {}-я идёт ", "第{}隻狐狸。"])
async def test_a_text_with_no_marker_is_tokenised_once_as_it_grows(tiny, sentence):
    cache = PromptCache()
    scope = PromptScope(cache, ROOT, "tenant", 500_000)
    text = "".join(map(sentence.format, range(9000)))
    await tiny.encode_text(text, scope)
    for _ in range(12):
        text += sentence * 50
        before = cache.reused_tokens
        prompt = await tiny.encode_text(text, scope)
        assert len(prompt) - (cache.reused_tokens - before) < 4000
    assert unpack_tokens(prompt.packed) == tiny.vocabulary._backend.encode(text).ids
    assert prompt.keys == block_keys(ROOT, unpack_tokens(prompt.packed))


def test_byte_level_tokenizers_go_word_by_word(base, kind):
    is_byte_level = kind in ("tiny_model", "smollm", "qwen", *PATTERNS)
    assert base.vocabulary.splits_into_words == is_byte_level


async def test_words_are_each_tenants_own_and_bounded(monkeypatch):
    monkeypatch.setattr(word_cache, "CAPACITY_WORDS", 5)
    cache = word_cache.WordCache()
    asked = []

    async def encode(new):
        asked.append("".join(new))
        return [[len(word)] for word in new]

    for tenant, text in [
        ("a", "x y y"),
        ("a", "x z y"),
        ("b", "x"),
        ("c", "1 2 3 4"),
        ("b", "x y"),
    ]:
        expected = pack_tokens([1] + [2] * text.count(" "))
        assert await cache.encode([text], tenant, 0, encode) == [expected]
    assert asked == ["x y", " z", "x", "1 2 3 4", " y"] and cache._count == 5


async def test_a_vocabulary_in_a_worker_and_a_long_prompt_take_the_same_way(tiny, tiny_model):
    own = await OwnVocabulary.load((tiny_model / "tokenizer.json").read_bytes(), 1024**3)
    backend = tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    cache = PromptCache()
    for vocabulary in (own, tiny.vocabulary):
        for turns in (150, 151):
            text = "<|end|>".join(message["content"] for message in chat(turns))
            before = cache.reused_tokens
            prompt = await cache.encode(text, vocabulary, PromptFrame(), ROOT, "tenant", 100_000)
            assert unpack_tokens(prompt.packed) == backend.encode(text).ids
            assert prompt.keys == block_keys(ROOT, unpack_tokens(prompt.packed))
            assert (cache.reused_tokens > before) == (turns == 151)


@pytest.mark.parametrize("template", templates.ALL.values(), ids=templates.ALL)
async def test_a_chat_that_grows_has_the_tokens_of_a_fresh_one(tiny, template, monkeypatch):
    """Several of these templates rewrite earlier turns, and some only write markup, not markers."""
    monkeypatch.setattr(prompt_cache, "LONG_PIECE_BYTES", 300)
    monkeypatch.setattr(cuts, "_SEARCH_BYTES", 64)
    tokenizer = replace(tiny, template=template)
    scope = PromptScope(PromptCache(), ROOT, "tenant", 16_000)
    renderer = ChatRenderer(tokenizer, scope, None, "")
    messages = [{"role": "system", "content": "Be brief."}]
    for place, message in enumerate(chat(7)):
        thought = {"reasoning": f"Thought {place}."} if message["role"] == "assistant" else {}
        messages.append(message | thought)
        if not thought:
            text = await renderer.render(Conversation(messages))
            prompt = await tokenizer.encode_text(text, scope)
            expected = tiny.vocabulary._backend.encode(text).ids
            assert unpack_tokens(prompt.packed) == expected
            assert prompt.keys == block_keys(ROOT, expected)


async def test_a_flood_evicts_only_its_own_prompts(tiny):
    async def encode(messages, scope):
        return await tiny.encode_text(await tiny.render_chat(messages, scope), scope)

    cache = PromptCache(100_000)
    quiet = PromptScope(cache, b"quiet", "quiet", 8000)
    tokens = await encode(chat(4), quiet)
    flood = [encode(chat(15, n // 2), PromptScope(cache, b"f", "flood", 8000)) for n in range(40)]
    await asyncio.gather(*flood)
    assert 50_000 < cache.size <= 100_000
    before = cache.reused_tokens
    await encode(chat(4), quiet)
    assert cache.reused_tokens - before == len(tokens)


async def test_text_far_beyond_the_context_is_not_tokenised_whole(tiny):
    class Counting:
        characters = 0
        normalizer = None
        pre_tokenizer = None
        decoder = None

        def encode_batch_fast(self, texts, **options):
            self.characters += sum(map(len, texts))
            return tiny.vocabulary._backend.encode_batch_fast(texts, **options)

        def get_added_tokens_decoder(self):
            return {}

        def get_vocab_size(self, with_added_tokens):
            return 1

    backend = Counting()
    vocabulary = SharedVocabulary(backend, 100, WordEnds.UNKNOWN)
    with pytest.raises(ContextTooLong, match="10000000 characters"):
        await vocabulary.encode(["\x01" * 10_000_000], 100_000, "tenant")
    assert backend.characters < 200_000


async def test_a_tenant_whose_threads_are_busy_holds_up_only_itself():
    release = threading.Event()
    hogs = [asyncio.create_task(off_loop("hog", release.wait)) for _ in range(THREADS_PER_TENANT)]
    assert await off_loop("other", int, "1") == await off_loop("other", int, "1") == 1
    for hog in hogs:
        hog.cancel()
    await asyncio.wait(hogs)
    late = asyncio.create_task(off_loop("hog", release.is_set))
    await asyncio.sleep(0)  # It has now asked for a thread.
    assert vocabulary_module._shares["hog"].locked()
    assert await off_loop("other", int, "1") == 1
    release.set()
    assert await late, "it waited for the threads of callers that had left"
