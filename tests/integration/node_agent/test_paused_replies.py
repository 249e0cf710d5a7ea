"""A real agent pauses one tenant's long replies for another's, and they go on unchanged."""

import asyncio
import contextlib
from collections import Counter

import pytest
import torch
from msgspec import structs

from lorakeet_core.errors import Overloaded
from lorakeet_core.protocol.generate import Grammar, LogitsParams, SamplingParams
from lorakeet_node_agent.admission import slot_claims
from lorakeet_node_agent.engines.native.sampler import add_torch_noise, noise_seed
from lorakeet_node_agent.requests import manager
from support.agents import PROMPT
from support.models import BLOCK_BYTES, random_prompt
from support.reference import NEAR_TIE
from support.waiting import until

ENDLESS = 16_000
PENALTY = 0.3
LETTERS = Grammar('%llguidance {"no_forcing": true}\nstart: /(abc|d)+/ "!"', (1,))


class Stream:
    def __init__(self, one, known, **changes):
        self.request = one.request(known, ENDLESS, **{"tenant": "greedy"} | changes)
        self.outputs = []
        self.task = asyncio.create_task(self._read(one))

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.tokens]

    async def _read(self, one):
        async with contextlib.aclosing(one.outputs(self.request)) as outputs:
            async for output in outputs:
                self.outputs += [output] * bool(output.tokens)


async def interrupt(one, streams, known, reference, times=3):
    """Another tenant gets its answers meanwhile, and then every stream goes on."""
    for _ in range(times):
        await until_all_advance(streams)
        pauses = one.agent.pool.admission.pauses
        tokens, _ = await one.generate(known, 4, tenant="other")
        reference.assert_greedy(PROMPT, tokens)
        assert one.agent.pool.admission.pauses > pauses
    await until_all_advance(streams)
    await hang_up(one, streams)


async def until_all_advance(streams):
    before = [len(stream.outputs) for stream in streams]
    await until(lambda: all(len(s.outputs) > n + 3 for s, n in zip(streams, before, strict=True)))


async def hang_up(one, streams):
    for stream in streams:
        assert not stream.task.done()
        stream.task.cancel()
    await until(lambda: not len(one.agent.requests))
    allocator = one.engine.scheduler.allocator
    await until(lambda: allocator.available == allocator.count)
    assert not any(slot.users for slot in one.agent.pool.admission.slots)
    assert not one.engine.scheduler.expected


def assert_as_if_never_paused(stream, reference):
    how = stream.request.sampling
    prompt = stream.request.prompt
    tokens = stream.tokens
    logits = reference.logits(prompt, tokens).clone()
    if how.logits_params:
        scores = logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
        assert [o.logprobs[0].chosen for o in stream.outputs] == pytest.approx(scores, abs=NEAR_TIE)
        earlier = torch.nn.functional.one_hot(torch.tensor(tokens), logits.shape[1]).cumsum(0)
        logits[1:] -= PENALTY * earlier[:-1]
        logits /= how.temperature
        add_torch_noise(logits, [noise_seed(how, len(prompt) + n) for n in range(len(tokens))])
    assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() < NEAR_TIE
    assert len({output.cached_tokens for output in stream.outputs}) == 1
    assert [bool(output.timings) for output in stream.outputs].count(True) == 1


def sampled(seed):
    logits_params = LogitsParams(frequency_penalty=PENALTY, logprobs=0)
    return SamplingParams(ENDLESS, temperature=0.8, seed=seed, logits_params=logits_params)


async def test_replies_that_fill_the_batch(start, known, references):
    async with start(maxSeqs=3) as one:
        await one.desire(*known.values())
        streams = [Stream(one, known["a"], sampling=sampled(seed)) for seed in range(3)]
        await interrupt(one, streams, known["b"], references["b"])
    for stream in streams:
        assert_as_if_never_paused(stream, references["a"])


async def test_replies_in_every_slot(start, known, references, monkeypatch):
    monkeypatch.setattr(slot_claims, "TIME_SLICE_SECONDS", 0)  # No idle slot is kept for others.
    async with start() as one:
        await one.desire(*known.values())
        names = ["a", "a", "c", "c"]
        streams = [Stream(one, known[name], prompt=random_prompt(9, name)) for name in names]
        await interrupt(one, streams, known["b"], references["b"])
    for name, stream in zip(names, streams, strict=True):
        assert_as_if_never_paused(stream, references[name])


async def test_a_reply_that_keeps_to_a_grammar(start, known, references):
    how = SamplingParams(ENDLESS, 1.0, logits_params=LogitsParams(((2, -100.0),), grammar=LETTERS))
    async with start(maxSeqs=2) as one:
        tokenizer = references[None].tokenizer
        assert tokenizer.decode([2]) == "!"
        streams = [Stream(one, None, sampling=structs.replace(how, seed=seed)) for seed in range(2)]
        await interrupt(one, streams, None, references[None], times=6)
    for stream in streams:
        text = tokenizer.decode(stream.tokens)
        assert text.replace("abc", "").replace("d", "") in ("", "a", "ab") and len(text) > 20


async def test_a_prompt_that_fills_the_device(start, references):
    prompt = random_prompt(8150)
    async with start(kv_bytes=512 * BLOCK_BYTES) as one:
        greedy = Stream(one, None, prompt=prompt, sampling=SamplingParams(5))
        run = one.engine.runner.layers.run
        order = []

        def slowly(hidden, chunks):
            order.extend(chunk.sequence.request.tenant for chunk in chunks)
            # The other request must come while this prompt has all the blocks.
            if len(order) == 2:
                asyncio.run(until(lambda: one.agent.pool.admission.pauses))
            return run(hidden, chunks)

        one.engine.runner.layers.run = slowly
        await until(lambda: len(order) > 1)
        tokens, _ = await one.generate(None, 4, tenant="other", prompt=PROMPT * 3)
        await greedy.task
    assert order.index("other") <= 3 and Counter(order)["greedy"] >= 16
    references[None].assert_greedy(PROMPT * 3, tokens)
    references[None].assert_greedy(prompt, greedy.tokens)
    assert len(greedy.tokens) == 5


@pytest.mark.parametrize("limit", [{"maxSeqs": 2}, {}], ids=["seats", "slots"])
async def test_a_tenants_batch_work_yields_to_its_chats(start, known, references, limit):
    async with start(**limit) as one:
        await one.desire(*known.values())
        streams = [Stream(one, known[name], tenant="other", priority=1) for name in "ac"]
        await interrupt(one, streams, known["b"], references["b"])
    for name, stream in zip("ac", streams, strict=True):
        assert_as_if_never_paused(stream, references[name])


async def test_a_full_queue_refuses_batch_work_in_place_of_a_chat(start, references, monkeypatch):
    monkeypatch.setattr(manager, "MAX_WAITING", 2)
    async with start(maxSeqs=1) as one:
        batch = []
        for priority in (1, 2, 1):
            batch.append(Stream(one, None, tenant="t", priority=priority))
            await until(lambda: len(one.agent.requests) == len(batch))
        with pytest.raises(Overloaded):
            await one.generate(None, priority=2)
        tokens, _ = await one.generate(None)
        with pytest.raises(Overloaded):
            await batch.pop(1).task
        await hang_up(one, batch)
    references[None].assert_greedy(PROMPT, tokens)


async def test_a_scored_reply_with_bans_that_is_paused_in_its_prompt_and_after(start, references):
    prompt = random_prompt(1200)
    # The only way on is 4, 4, 5, 4, 4, 5 and so on, which needs the reply's last two tokens.
    bad = ((4, 4, 4), (5, 5), (5, 4, 5))
    params = LogitsParams(allowed_tokens=(4, 5), bad_sequences=bad, prompt_logprobs=2)
    how = SamplingParams(ENDLESS - len(prompt), logits_params=params)
    async with start(maxSeqs=1) as one:
        run = one.engine.runner.layers.run
        starts = []

        def slowly(hidden, chunks):
            starts.append(chunks[0].start)
            if len(starts) == 2:
                asyncio.run(until(lambda: one.agent.pool.admission.pauses))
            return run(hidden, chunks)

        one.engine.runner.layers.run = slowly
        stream = Stream(one, None, tenant="other", priority=1, prompt=prompt, sampling=how)
        await until(lambda: len(starts) == 2)
        await one.generate(None, tenant="other")
        await interrupt(one, [stream], None, references[None], times=6)
    first, *later = stream.outputs
    references[None].assert_scores(prompt, first.prompt_logprobs, 2)
    assert not any(output.prompt_logprobs for output in later)
    cycle = stream.tokens[stream.tokens.index(5) :]
    assert cycle == ([5, 4, 4] * len(cycle))[: len(cycle)]


async def test_clients_that_leave_while_they_are_paused_hold_nothing(start, known):
    async with start(maxSeqs=4) as one:
        await one.desire(*known.values())
        streams = [Stream(one, known["a"]) for _ in range(4)]
        await until_all_advance(streams)
        others = [Stream(one, known["b"], tenant="other") for _ in range(2)]
        await until_all_advance(others)
        assert (one.agent.requests.running, one.agent.requests.waiting) == (4, 2)
        await hang_up(one, streams + others)
