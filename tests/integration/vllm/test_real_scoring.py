"""Prompt scores and token bans on real vLLM. Only `make test-vllm` collects these."""

import asyncio
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from lorakeet_core.errors import BadRequest, Unavailable
from lorakeet_core.protocol.generate import Grammar, LogitsParams
from lorakeet_node_agent.engines.bans import NO_TOKEN_LEFT
from lorakeet_node_agent.engines.base import NOT_FINITE
from support.reference import Reference
from support.vllm import models
from support.vllm.activated import activation_of, assert_scores_match, invoking, revision_of
from support.vllm.driver import DEVICE_SIZE, SETTINGS, attached_to, driving
from support.vllm.models import END, make_adapter, prompt_of
from support.vllm.server import ONE_THREAD, QUICK_ARGUMENT, QUICK_ENVIRONMENT, real_vllm
from support.vllm.tiers import PROMPT, Rig, ask, hits
from support.waiting import until


@pytest.fixture(scope="module")
def rig(model, tmp_path_factory):
    steps = "--max-num-batched-tokens=50"
    with real_vllm(model, SETTINGS | DEVICE_SIZE, QUICK_ARGUMENT, steps) as url:
        yield Rig(model, tmp_path_factory.mktemp("scoring"), url)


@pytest.fixture(scope="module")
def spell(model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    return lambda text: tuple(tokenizer.encode(text).ids)


def scored(count, **more):
    return LogitsParams(prompt_logprobs=count, **more)


async def test_a_batch_in_chunks_equals_peft_though_vllm_preempts(rig, adapters, reference):
    async def check(seed):
        name = [None, "a", "judge"][seed % 3]
        count = [0, 1, 20, None][seed % 4]
        length = [1, 2, 51, 380, 381][min(seed, 3 + seed % 2)]
        prompt = invoking(length, 2, seed) if name == "judge" else prompt_of(length, seed)
        reply = await driver.run(
            prompt,
            [1, 60, 60, 60, 1][seed % 5],
            {"a": 0, "judge": 1}.get(name),
            "a" if name == "a" else "base",
            name and revision_of(name),
            activation_of(name, prompt) if name == "judge" else None,
            logits_params=scored(count, logprobs=2),
        )
        assert_scores_match(reply, prompt, reference(name))
        if count is None:
            assert not reply.scores
        else:
            reference(name).assert_scores(prompt, reply.scores, count)
            assert reply.last.cached_tokens == 0

    async with rig.agent() as driver:
        await driver.load(0, adapters["a"])
        await driver.load(1, adapters["judge"])
        before = rig.metric("vllm:num_preemptions_total")
        for _ in range(2):
            await asyncio.gather(*map(check, range(15)))
        assert rig.metric("vllm:num_preemptions_total") > before
        await rig.until_no_block_is_held(driver)


@pytest.mark.parametrize("tokens", [1, 3])
async def test_a_prompt_is_saved_to_the_tiers_and_scored_though_they_have_it(
    rig, reference, tokens
):
    async with rig.agent() as driver:
        for _ in range(2):
            reply = await driver.run(PROMPT, tokens, logits_params=scored(3))
            reference(None).assert_scores(PROMPT, reply.scores, 3)
            await rig.flood(driver)
        assert hits(await ask(driver)) == {"ram": 384}


async def test_a_seeded_reply_is_the_same_in_chunks_cached_and_with_scores(rig):
    async with rig.agent() as driver:
        replies = [
            await driver.run(PROMPT, 9, temperature=1.0, seed=7, logits_params=scored(count))
            for count in (None, None, 1)
        ]
    assert replies[0].tokens == replies[1].tokens == replies[2].tokens


async def test_weights_that_overflow_fail_their_own_request(rig, reference, tmp_path):
    file = make_adapter(rig.model, tmp_path, 0) / "adapter_model.safetensors"
    save_file({name: weight * 1e15 for name, weight in load_file(file).items()}, file)
    async with rig.agent() as driver:
        await driver.load(0, tmp_path)
        broken = [driver.submit(PROMPT, n, 0, "huge", logits_params=scored(2)) for n in (1, 3)]
        sound = await driver.run(PROMPT, 1, logits_params=scored(2))
        await until(lambda: all(reply.last for reply in broken))
        # Then every block has held KV that is not finite.
        for seed in range(4):
            await driver.run(prompt_of(500, seed), 1, 0, "huge")
        for length in (3, 9, 131):
            later = await driver.run(prompt_of(length), 5, logits_params=scored(1, logprobs=1))
            assert_scores_match(later, prompt_of(length), reference(None))
    assert [reply.last.failure for reply in broken] == [NOT_FINITE] * 2
    reference(None).assert_scores(PROMPT, sound.scores, 2)


async def test_bans_hold_and_one_that_leaves_no_token_fails_alone(rig, reference, spell):
    def bans(allowed, *words, **more):
        sequences = tuple(map(spell, words))
        return LogitsParams(
            allowed_tokens=spell(allowed), bad_sequences=sequences, bad_words=words, **more
        )

    letter = Grammar('%llguidance {"no_forcing": true}\nstart: "a" "b"', (END,))
    impossible = [
        bans("a", "a"),
        bans("a", "aaa"),
        bans("a", "aaa", prompt_logprobs=1),
        bans("<|end|>", min_tokens=2),
        bans("a", grammar=letter),
        bans("", "ab", grammar=letter),
    ]
    prompt = [*prompt_of(20), *spell("aa")]
    async with rig.agent() as driver:
        other = driver.submit(prompt, 200)
        for how in ({}, {"temperature": 1.0}, {"temperature": 1.0, "top_p": 0.9, "top_k": 5}):
            failing = [
                driver.submit(prompt, 9, stop_tokens=(END,), logits_params=params, **how)
                for params in impossible
            ]
            reply = await driver.run(
                prompt, 30, logits_params=bans("abc", "c", "aaa", "bb", "bab"), **how
            )
            cycle = reply.tokens[reply.tokens.index(*spell("b")) :]
            assert cycle == list(spell("baa" * 10))[: len(cycle)]
            await until(lambda: all(each.last for each in failing))  # noqa: B023
            assert [each.last.failure for each in failing] == [NO_TOKEN_LEFT] * len(failing)
        # The prompt's own tokens start no word, unless they belong to the reply.
        assert (await driver.run(prompt, 2, logits_params=bans("a", "aaa"))).tokens == prompt[-2:]
        with pytest.raises(Unavailable, match="inside one of its bad_words"):
            driver.submit(prompt, 2, logits_params=bans("a", "aaa", continued=1))
        await until(lambda: other.last)
        # The agent's own count may differ from vLLM's.
        long = LogitsParams(bad_sequences=((4,),), bad_words=("a" * 1025,))
        refused = driver.submit(prompt, 1, logits_params=long)
        await until(lambda: refused.last)
        assert "at most 1024 tokens" in refused.last.failure.message
        assert not driver.crashes
    reference(None).assert_greedy(prompt, other.tokens)


async def test_a_long_prompt_over_a_large_vocabulary_takes_little_memory(tmp_path, monkeypatch):
    def peak_bytes():
        lines = (
            line
            for process in set(psutil.Process().children(recursive=True)) - earlier
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
        )
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))

    monkeypatch.setattr(models, "VOCABULARY", 100_000)
    monkeypatch.setitem(models.CONFIG, "vocab_size", 100_000)
    model = models.make_model(tmp_path / "model")
    prompt = prompt_of(2000)
    sizes = {"maxModelLen": 2048, "kv": {"device": {"size": "8Mi"}}}
    earlier = set(psutil.Process().children(recursive=True))
    with real_vllm(model, SETTINGS | sizes, QUICK_ARGUMENT) as url:
        async with driving(model, tmp_path, attached_to(url) | {"maxModelLen": 2048}) as driver:
            await driver.run(prompt, 1)
            before = peak_bytes()
            reply = await driver.run(prompt, 1, logits_params=scored(1))
            # Without the plugin, it takes over 3 GB.
            assert peak_bytes() - before < 2**30
    Reference(model).assert_scores(prompt[:800], reply.scores[:799], 1)


async def test_a_vllm_without_the_plugin_is_not_asked_to_score(model, tmp_path):
    env = ONE_THREAD | QUICK_ENVIRONMENT | {"VLLM_PLUGINS": ""}
    with real_vllm(model, SETTINGS | DEVICE_SIZE, QUICK_ARGUMENT, env=env) as url:
        async with driving(model, tmp_path, attached_to(url)) as driver:
            with pytest.raises(BadRequest, match="vLLM, scores a prompt only with the plugin"):
                driver.submit(PROMPT, 1, logits_params=scored(0))
