"""What the agent relies on, of either engine. Under `make test-vllm`, vLLM is not a tape."""

import asyncio
import contextlib
import time
from dataclasses import replace

import pytest
import pytest_asyncio

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, block_keys
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.generate import LogitsParams
from support.vllm.activated import activation_of, assert_scores_match, invoking, judge, load_judges
from support.vllm.driver import DEVICE_SIZE, SETTINGS, attached_to, driving, root_of
from support.vllm.models import make_adapter, prompt_of
from support.vllm.tapes import taped_vllm
from support.waiting import until

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.taped]
PROMPT = prompt_of(20)


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["torch", "vllm"])
async def driver(request, model, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        settings = {"dtype": "float32", "kv": DEVICE_SIZE["kv"] | {"ram": {"enabled": False}}}
        if request.param == "vllm":
            url = stack.enter_context(taped_vllm("contract", model, SETTINGS | DEVICE_SIZE))
            settings = attached_to(url)
        async with driving(model, tmp_path_factory.mktemp("agent"), settings) as driver:
            yield driver
            assert not driver.crashes


async def test_it_tells_its_limits_and_rates_before_any_request(driver):
    info = driver.engine.info
    seen = len(driver.reports)
    assert (info.vocab_size, info.max_model_len, info.device_bytes) == (260, 512, 1536 * 1024)
    await until(lambda: len(driver.reports) > seen + 1)
    report = driver.reports[-1]
    assert report.rates.step > 0 and report.rates.prefill_token > 0
    assert report.tiers[DEVICE].size == info.device_bytes


async def test_a_mixed_batch_gives_the_references_replies(driver, adapters, reference):
    names = ["rslora", "one-module", "patterns"]
    for slot, name in enumerate(names):
        await driver.load(slot, adapters[name])
    slots = dict(zip(names, range(3), strict=True)) | {None: None}
    started = time.monotonic()
    replies = {name: driver.submit(PROMPT, 6, slot, str(name)) for name, slot in slots.items()}
    await until(lambda: all(reply.last for reply in replies.values()))
    shares = [reply.device_time.seconds for reply in replies.values()]
    assert min(shares) > 0 and sum(shares) < time.monotonic() - started
    for name, reply in replies.items():
        reference(name).assert_greedy(PROMPT, reply.tokens)
        assert (len(reply.tokens), reply.last.finish) == (6, "length")
        assert [bool(output.timings) for output in reply.outputs[:2]] in ([True], [True, False])
    assert len({tuple(reply.tokens) for reply in replies.values()}) == len(replies)


async def test_a_slot_takes_new_weights_and_the_others_keep_theirs(driver, adapters, reference):
    names = ["rslora", "one-module", "patterns", "a"]
    for slot, name in enumerate(names):
        await driver.load(slot, adapters[name])
        await driver.run(PROMPT, 1, slot, name)
    prompt = prompt_of(130)
    scored = LogitsParams(logprobs=0)
    for slot, name in [(3, "a"), (3, "b"), (0, "rslora"), (1, "b")]:
        if name == "b":
            await driver.load(slot, adapters[name])
        reply = await driver.run(prompt, 2, slot, name, logits_params=scored)
        assert_scores_match(reply, prompt, reference(name))


async def test_it_announces_our_keys_and_reuses_just_those_blocks(driver, reference):
    prompt = prompt_of(250, seed=1)
    step = driver.engine.info.block_tokens
    first = await driver.run(prompt, 10, root="tenant")
    known = prompt + first.tokens[:-1]
    keys = block_keys(root_of("tenant"), known[: len(known) // step * step])
    await until(lambda: driver.blocks[DEVICE] >= set(keys))
    second_turn = [*prompt, *first.tokens, *prompt_of(20, seed=2)]
    second = await driver.run(second_turn, 3, root="tenant")
    other = await driver.run(second_turn, 3, root="another tenant")
    cached = [reply.last.cached_tokens for reply in (first, second, other)]
    assert cached == [0, len(keys) * BLOCK_TOKENS, 0] and cached[1] == 256
    assert second.outputs[0].timings.hit_tokens == {DEVICE: 256}
    reference(None).assert_greedy(second_turn, second.tokens)


async def test_activated_adapters_share_the_base_models_blocks(driver, adapters, reference):
    await load_judges(driver, adapters)
    step = driver.engine.info.block_tokens
    prompt = invoking(150, after=102)
    first = await judge(driver, "judge", prompt, "judged")
    assert_scores_match(first, prompt, reference("judge"))
    # The second block is filled by the reply, so it has a KV event of its own.
    keys = block_keys(root_of("judged"), prompt + first.tokens, activation_of("judge", prompt))
    await until(lambda: driver.blocks[DEVICE] >= set(keys))
    other = await judge(driver, "critic", prompt, "judged")
    assert_scores_match(other, prompt, reference("critic"))
    base = await driver.run(prompt, 2, root="judged", logits_params=LogitsParams(logprobs=2))
    assert_scores_match(base, prompt, reference(None))
    resumed = await judge(driver, "judge", prompt, "judged", reply=first.tokens)
    assert_scores_match(resumed, prompt, reference("judge"), earlier=first.tokens)
    shared = 150 // step * step
    cached = [reply.outputs[0].cached_tokens for reply in (first, other, base, resumed)]
    assert cached == [0, shared, shared, 256]


async def test_it_takes_back_the_keys_that_it_evicts(driver):
    prompts = [prompt_of(400, seed) for seed in range(10, 16)]
    for prompt in prompts:
        await driver.run(prompt, 1)
    first, last = (block_keys(root_of("root"), prompts[at])[0] for at in (0, -1))
    await until(lambda: last in driver.blocks[DEVICE] and first not in driver.blocks[DEVICE])
    stats = driver.reports[-1].tiers[DEVICE]
    assert 0 < stats.bytes <= stats.size and stats.dropped
    assert (await driver.run(prompts[0], 1)).last.cached_tokens == 0


async def test_a_stop_token_ends_a_reply_unless_it_is_too_short(driver, reference):
    tokens = reference(None).greedy(PROMPT, 3)
    stopped = await driver.run(PROMPT, 9, stop_tokens=(tokens[2],))
    assert (stopped.tokens, stopped.last.finish) == (tokens, "stop")
    longer = await driver.run(
        PROMPT, 4, stop_tokens=(tokens[2],), logits_params=LogitsParams(min_tokens=4)
    )
    assert (
        len(longer.tokens) == 4 and longer.tokens[:2] == tokens[:2] != longer.tokens[:3] != tokens
    )


async def test_an_abort_brings_one_last_output(driver):
    reply = driver.submit(PROMPT, 490)
    while not reply.tokens:  # noqa: ASYNC110
        await asyncio.sleep(0)
    for _ in range(2):
        driver.engine.abort(reply.id)
        await until(lambda: reply.last)
    await driver.run(PROMPT, 1)
    assert [output.finish for output in reply.outputs if output.is_last] == ["abort"]


async def test_log_probabilities_are_the_models_own_under_any_steering(driver, reference):
    logits_params = LogitsParams(logit_bias=((7, 100.0),), logprobs=3)
    reply = await driver.run(PROMPT, 3, temperature=0.5, logits_params=logits_params)
    assert reply.tokens == [7] * 3 and len(reply.logprobs[0].top) == 3
    assert_scores_match(reply, PROMPT, reference(None))


async def test_penalties_are_applied_in_the_same_order(driver, reference):
    logits_params = LogitsParams(((7, 14.0),), 1.3, presence_penalty=0.5, frequency_penalty=2.0)
    tokens = (await driver.run(PROMPT, 8, logits_params=logits_params)).tokens
    assert 1 < tokens.count(7) < 8
    for at, logits in enumerate(reference(None).logits(PROMPT, tokens).tolist()):
        logits[7] += 14
        for token in {*PROMPT, *tokens[:at]}:
            logits[token] = min(logits[token] / 1.3, logits[token] * 1.3)
            logits[token] -= 0.5 * (token in tokens[:at]) + 2 * tokens[:at].count(token)
        assert logits[tokens[at]] > max(logits) - 2e-3


async def test_a_seed_repeats_a_reply_and_each_cut_can_make_it_greedy(driver, reference):
    async def sample(**how):
        return (await driver.run(PROMPT, 5, temperature=2.0, **how)).tokens

    assert await sample(seed=2**64 - 1) == await sample(seed=2**64 - 1) != await sample(seed=2)
    for cut in (
        {"top_k": 1},
        {"top_p": 0.0},
        {"top_p": 1e-4},
        {"logits_params": LogitsParams(min_p=1.0)},
    ):
        reference(None).assert_greedy(PROMPT, await sample(**cut))


async def test_an_adapter_that_does_not_fit_is_refused(driver, adapters):
    with pytest.raises(AdapterRefused, match="above the pool's maxRank of 16"):
        await driver.engine.read_adapter(adapters["rank-32"])


@pytest.mark.parametrize("driver", ["vllm"], indirect=True)
async def test_vllms_own_refusal_is_passed_on_and_remembered(driver, adapters, model):
    folder = make_adapter(model, model.parent / "spoilt", seed=99)
    adapter = await driver.engine.read_adapter(folder)
    await driver.load(0, adapters["a"])
    spoilt = replace(adapter, config=adapter.config.replace('"r": 4', '"r": 32'))
    cause = "vLLM refuses it: .*LoRA rank 32 is greater than max_lora_rank 16"
    with pytest.raises(AdapterRefused, match=cause):
        await driver.engine.load_adapter(1, spoilt)
    with pytest.raises(AdapterRefused, match=cause):
        await driver.engine.read_adapter(folder)
    await driver.load(1, adapters["b"])
    await driver.run(PROMPT, 1, 0, "a")
