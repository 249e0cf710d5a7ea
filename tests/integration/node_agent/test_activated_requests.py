"""An agent finds an activated adapter's invocation in the prompt, and only there."""

import asyncio
import contextlib

import pytest

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import KnownRevision
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_core.protocol.generate import LogitsParams, SamplingParams
from support.models import INVOCATION, invoking_prompt, make_activated_adapter, random_prompt
from support.reference import NEAR_TIE, Reference
from support.waiting import until

# With so short an invocation, a bias can put it in a reply.
SHORT = (0,)


@pytest.fixture(scope="module")
def judge(tiny_model, tmp_path_factory):
    def judge(name, invocation):
        folder = make_activated_adapter(tiny_model, tmp_path_factory.mktemp(name), 0, invocation)
        known = KnownRevision(RevisionId(f"t/{name}", revision_digest(folder)), folder.as_uri())
        return known, Reference(tiny_model, folder)

    return judge


async def read(one, request, into):
    async with contextlib.aclosing(one.outputs(request)) as outputs:
        async for output in outputs:
            into += [output] * bool(output.tokens)
    return into


def scored(count, **params):
    return SamplingParams(count, logits_params=LogitsParams(logprobs=0, **params))


def assert_scores(outputs, reference, prompt, earlier=()):
    reply = [*earlier, *(token for output in outputs for token in output.tokens)]
    wanted = reference.logits(prompt, reply).log_softmax(-1)[range(len(reply)), reply].tolist()
    scores = [logprobs.chosen for output in outputs for logprobs in output.logprobs]
    assert scores == pytest.approx(wanted[len(earlier) :], abs=NEAR_TIE)
    return reply


async def test_who_shares_a_context(start, judge):
    known, reference = judge("mood", INVOCATION)
    prompt = invoking_prompt(50, after=20)
    async with start() as one:
        await one.desire(known)

        async def cached(known, prompt=prompt, **changes):
            tokens, cached = await one.generate(known, prompt=prompt, **changes)
            if known:
                reference.assert_greedy(prompt, tokens)
            return cached

        # With no invocation it is the base model, and takes no slot.
        assert [await cached(who, prompt[:50]) for who in (known, None)] == [0, 48]
        assert one.agent.pool.holdings()[known.id].level != "slot"
        assert [await cached(who) for who in (known, known, None)] == [48, 64, 48]
        for other in ({"tenant": "other"}, {"salt": "salt"}):
            assert [await cached(who, **other) for who in (known, None)] == [0, 48]
        await until(lambda: one.state.holding(known.id).invocation == INVOCATION)


async def test_an_invocation_in_a_moved_reply_turns_nothing_on(start, judge):
    known, reference = judge("mood", INVOCATION)
    earlier = [*random_prompt(20, seed=7), *INVOCATION, 5]
    async with start() as one:
        await one.desire(known)
        for prompt in (invoking_prompt(20), random_prompt(20), [5, *INVOCATION[:2]]):
            # In the last case, the reply would complete the invocation.
            reply = earlier if len(prompt) > 3 else INVOCATION[2:]
            moved = {"prompt": [*prompt, *reply], "reply_tokens": len(reply)}
            outputs = await read(one, one.request(known, sampling=scored(6), **moved), [])
            assert_scores(outputs, reference, prompt, reply)


@pytest.mark.parametrize("prompt", [invoking_prompt(20, 3, invocation=SHORT), random_prompt(20)])
async def test_a_paused_reply_that_has_the_invocation_keeps_its_position(start, judge, prompt):
    known, reference = judge("short", SHORT)
    sampling = scored(16_000, logit_bias=((0, 100.0),))
    streams = [[], []]
    async with start(maxSeqs=2) as one:
        await one.desire(known)
        request = one.request(known, prompt=prompt, sampling=sampling)
        readers = [asyncio.create_task(read(one, request, into)) for into in streams]

        async def advance():
            before = list(map(len, streams))
            await until(lambda: all(len(s) > n + 3 for s, n in zip(streams, before, strict=True)))

        await advance()
        await one.generate(None, tenant="other")
        assert one.agent.pool.admission.pauses
        await advance()
        for reader in readers:
            reader.cancel()
    for outputs in streams:
        assert set(assert_scores(outputs, reference, prompt)) == {0}
