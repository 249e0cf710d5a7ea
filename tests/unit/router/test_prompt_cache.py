"""Tokenising only what was added gives what tokenising it all would."""

import asyncio
import json
import threading
from dataclasses import replace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_core.errors import ContextTooLong
from lorakeet_core.protocol.block_keys import block_keys, unpack_tokens
from lorakeet_core.protocol.tokenizer import AddedTokenSpec, PromptFrame
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from lorakeet_router.text import vocabulary as vocabulary_module
from lorakeet_router.text import vocabulary_worker, word_cache
from lorakeet_router.text.prompt_cache import PromptCache
from lorakeet_router.text.tokenizer import PromptScope, Tokenizer
from lorakeet_router.text.vocabulary import (
    THREADS_PER_TENANT,
    OwnVocabulary,
    SharedVocabulary,
    off_loop,
)

ROOT = b"root"
PARTS = [*" \n\tabx<>[]|/_1", "the", "e\u0301", "🦜", "  ", "<m>", "[M]", "<s>", "</s>", "<|end|>"]
PARTS += [*"\r\xa0\x85\x1c\u2003\u0301.'S日", "'ll", " 1234", " the", " \n", "r\n"]
PARTS += ["<|start|>", "<|im_start|>", "<|im_end|>", "<|im_"]
TURNS = st.lists(st.lists(st.sampled_from(PARTS), max_size=12).map("".join), max_size=6)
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
]
ADDED = st.lists(st.builds(AddedTokenSpec, st.sampled_from(CONTENTS), **FLAGS), max_size=3)


@pytest.fixture(
    scope="module", params=["tiny_model", "smollm", "sentencepiece", "mistral", "qwen", "llama3"]
)
def base(request):
    if request.param == "llama3":
        bundle = read_base_tokenizer(request.getfixturevalue("smollm")).bundle
        qwen = json.loads(
            read_base_tokenizer(request.getfixturevalue("qwen")).bundle.tokenizer_json
        )
        steps = json.loads(json.dumps(qwen["pre_tokenizer"]).replace("p{N}|", "p{N}{1,3}|"))
        spec = json.loads(bundle.tokenizer_json) | {"pre_tokenizer": steps}
        return Tokenizer.of_base(replace(bundle, tokenizer_json=json.dumps(spec)))
    return Tokenizer.of_base(read_base_tokenizer(request.getfixturevalue(request.param)).bundle)


@pytest.fixture(scope="module")
def tiny(tiny_model):
    return Tokenizer.of_base(read_base_tokenizer(tiny_model).bundle)


@given(
    TURNS,
    TURNS,
    ADDED,
    st.sampled_from([PromptFrame(), PromptFrame((1, 2), (3,))]),
    st.integers(600, 20_000),
)
def test_incremental_equals_whole(base, turns, branch, added, frame, capacity):
    backend = base.vocabulary._backend
    kept = [
        AddedTokenSpec(t.content, t.special) for t in backend.get_added_tokens_decoder().values()
    ]
    vocabulary = base.vocabulary.with_tokens([*kept, *added]) if added else base.vocabulary
    cache = PromptCache(capacity)
    texts = ["".join(turns[:count]) for count in range(len(turns) + 1)]
    texts += [texts[len(texts) // 2] + "".join(branch), texts[-1]]

    async def check():
        for text in texts:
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
            assert prompt.highest_token == max(expected, default=0)
            assert cache.size <= capacity

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vocabulary_worker, "MIN_PIECE_CHARACTERS", 1)
        asyncio.run(check())


def chat(turns, topic="foxes"):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": f"{n} on {topic}. " * 40} for n in range(turns)]


async def test_a_turn_tokenises_only_itself_and_nothing_is_shared_across_roots(base, monkeypatch):
    cache = PromptCache()
    lengths = []
    encode = base.vocabulary.encode

    async def counting(new, **more):
        lengths.append(sum(map(len, new)))
        return await encode(new, **more)

    monkeypatch.setattr(base.vocabulary, "encode", counting)
    monkeypatch.setattr(base.vocabulary, "splits_into_words", False)
    marker = min(base.vocabulary.markers.texts)
    texts = [marker.join(message["content"] for message in chat(turns)) for turns in (8, 9)]
    for text, root in [(texts[0], ROOT), (texts[1], ROOT), (texts[1], b"another")]:
        await base.encode_text(text, PromptScope(cache, root, "tenant", 8000))
    assert lengths == [len(texts[0]), len(marker + chat(9)[-1]["content"]), len(texts[1])]


def test_byte_level_tokenizers_go_word_by_word(base):
    is_byte_level = "ByteLevel" in base.vocabulary._backend.to_str()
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
        assert await cache.encode([text], tenant, 0, encode) == [[1] + [2] * text.count(" ")]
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

    backend = Counting()
    with pytest.raises(ContextTooLong, match="10000000 characters"):
        await SharedVocabulary(backend, 100).encode(["\x01" * 10_000_000], 100_000, "tenant")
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
