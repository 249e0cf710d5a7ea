"""Activated adapters of the steady model, and checks of replies against PEFT's."""

import pytest

from lorakeet_core.protocol.block_keys import RevisionId, find_activation, pack_tokens
from lorakeet_core.protocol.generate import LogitsParams
from support.models import INVOCATION
from support.vllm.models import prompt_of

JUDGES = ("judge", "critic")


def invoking(position, after=0, seed=40):
    """Prompts with one seed have the same tokens before the invocation."""
    return [*prompt_of(position, seed), *INVOCATION, *prompt_of(after, seed + 1)]


def revision_of(name):
    return RevisionId(f"default/{name}", "sha256:1")


def activation_of(name, prompt):
    return find_activation(revision_of(name), INVOCATION, pack_tokens(prompt))


async def load_judges(driver, adapters):
    for slot, name in enumerate(JUDGES):
        await driver.load(slot, adapters[name])


async def judge(driver, name, prompt, root, count=2, reply=()):
    """Run a judge that `load_judges` loaded. With `reply`, it goes on as after a pause."""
    return await driver.run(
        [*prompt, *reply],
        count,
        JUDGES.index(name),
        root,
        revision_of(name),
        activation_of(name, prompt),
        logits_params=LogitsParams(logprobs=2),
    )


def assert_scores_match(reply, prompt, reference, earlier=()):
    expected = reference.logits(prompt, [*earlier, *reply.tokens]).log_softmax(-1)[len(earlier) :]
    for row, token, scores in zip(expected, reply.tokens, reply.logprobs, strict=True):
        assert scores.chosen == pytest.approx(float(row[token]), abs=1e-3)
        values, tokens = row.topk(len(scores.top))
        assert [token for token, _ in scores.top] == tokens.tolist()
        assert [value for _, value in scores.top] == pytest.approx(values.tolist(), abs=1e-3)
