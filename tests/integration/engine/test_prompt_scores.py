"""The built-in engine scores prompts as PEFT does, however they come to be computed."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from lorakeet_core.protocol.block_keys import RevisionId, find_activation, pack_tokens
from lorakeet_core.protocol.generate import LOWEST_LOGPROB, LogitsParams
from lorakeet_node_agent.engines.base import NOT_FINITE
from lorakeet_node_agent.engines.native import prompt_scores
from lorakeet_node_agent.engines.native.scheduler import Chunk, Sequence
from lorakeet_node_agent.engines.scores import read_scores
from support.engines import run_engine
from support.models import (
    BLOCK_BYTES,
    INVOCATION,
    VOCABULARY,
    invoking_prompt,
    make_activated_adapter,
    make_adapter,
    random_prompt,
)
from support.reference import Reference
from support.tensor_operations import TensorOperations
from support.tiers import push_down_to, tiered

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TABLES = ["embed_tokens", "lm_head"]
FORMS = [
    {},
    {"modules_to_save": [*TABLES, "norm"]},
    {"vocab_size": VOCABULARY + 3, "target_modules": TABLES},
    {"vocab_size": VOCABULARY - 10},
]


def scoring(driver, prompt, count, slot=None, tokens=3, **options):
    params = LogitsParams(prompt_logprobs=count)
    return driver.request(prompt, tokens, slot, logits_params=params, **options)


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(prompt_scores, "_CPU_GROUP_LOGITS", 7 * VOCABULARY)


@pytest.fixture(scope="module")
def adapted(tiny_model, tmp_path_factory):
    """Each slot's folder and reference. The last adapter is an activated one."""
    root = tmp_path_factory.mktemp("scored")
    folders = [make_adapter(tiny_model, root / str(n), n, **form) for n, form in enumerate(FORMS)]
    on_head = {"target_modules": ["v_proj", "lm_head"], "save": False}
    folders.append(make_activated_adapter(tiny_model, root / "judge", 9, **on_head))
    sizes = [*(form.get("vocab_size") for form in FORMS), None]
    return [(f, Reference(tiny_model, f, size)) for f, size in zip(folders, sizes, strict=True)]


@pytest.mark.parametrize(
    ("kernels", "overlaps"), [("auto", False), ("auto", True), ("torch", True)]
)
def test_a_mixed_batch_in_chunks_equals_peft_cached_or_not(
    tiny_model, adapted, references, small_groups, kernels, overlaps
):
    def requests():
        # 51 tokens leave one for a step of its own, which has nothing left to score.
        for number, length in enumerate((1, 2, 17, 51, 130)):
            count = (0, 1, 20)[number % 3]
            for slot, form in [(None, {}), *enumerate(FORMS)]:
                size = form.get("vocab_size", VOCABULARY)
                prompt = [*random_prompt(length - 1, length, size), size - 1]
                yield scoring(driver, prompt, count, slot)
            yield driver.request(random_prompt(length, 99), 9, 0)
            prompt = invoking_prompt(length, after=number)
            activation = find_activation(RevisionId("t/j", "1"), INVOCATION, pack_tokens(prompt))
            request = scoring(driver, prompt, count, len(FORMS), root=b"slot None")
            yield replace(request, activation=activation)

    options = {"slots": 5, "step_tokens": 50, "kernels": kernels, "overlaps": overlaps}
    with run_engine(tiny_model, **options) as driver:
        for slot, (folder, _) in enumerate(adapted):
            driver.load(slot, folder)
        for _ in range(2):
            batch = list(requests())
            for request, result in zip(batch, driver.run(*batch), strict=True):
                reference = references[None] if request.slot is None else adapted[request.slot][1]
                reference.assert_greedy(request.prompt, result.tokens)
                if (count := request.sampling.prompt_logprobs) is None:
                    assert not result.scores
                else:
                    reference.assert_scores(request.prompt, result.scores, count)
                    assert not result.cached
        (plain,) = driver.run(driver.request(batch[-3].prompt, 1, batch[-3].slot))
        assert plain.cached == 128, "a scored prompt fills the cache"


def test_a_prompt_in_a_lower_tier_is_scored_too(tiny_model, references, tmp_path):
    prompt = random_prompt(165)
    with tiered(tiny_model, tmp_path, ["ram"]) as driver:
        driver.run(driver.request(prompt, 1))
        push_down_to(driver, "ram", prompt)
        (result,) = driver.run(scoring(driver, prompt, 2))
    references[None].assert_scores(prompt, result.scores, 2)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_prompt_that_is_preempted_half_way_keeps_its_scores(tiny_model, references, overlaps):
    options = {"kv_bytes": 12 * BLOCK_BYTES, "step_tokens": 10, "overlaps": overlaps}
    prompt = random_prompt(170, 1)
    with run_engine(tiny_model, **options) as driver:
        # The reply needs a second block while the prompt, which has all the others, still runs.
        _, result = driver.run(driver.request(random_prompt(8), 40), scoring(driver, prompt, 2))
        assert driver.engine.scheduler.preemptions
    references[None].assert_scores(prompt, result.scores, 2)
    references[None].assert_greedy(prompt, result.tokens)


def test_few_logits_exist_at_once_and_a_step_that_runs_out_of_memory_loses_no_score(
    tiny_model, references, small_groups
):
    prompt = random_prompt(300)
    rows = []

    def score(logits, tokens, count):
        rows.append(len(logits))
        if len(rows) in (5, 30):
            raise torch.OutOfMemoryError
        return prompt_scores.score(logits, tokens, count)

    with run_engine(tiny_model) as driver, mock.patch.object(driver.engine.runner, "score", score):
        (result,) = driver.run(scoring(driver, prompt, 1))
    assert max(rows) == 7
    references[None].assert_scores(prompt, result.scores, 1)


def test_more_prompts_take_no_more_tensor_operations(tiny_model):
    def operations_for(prompts):
        with TensorOperations() as operations:
            runner = driver.engine.runner
            hidden = torch.ones(9 * prompts, 64)
            sequence = Sequence(scoring(driver, random_prompt(9), 2))
            chunks = [Chunk(sequence, 0, 9)] * prompts
            prompt_scores.PendingScores(runner.model, runner.slots, runner.score, hidden, chunks)
        return operations.count

    with run_engine(tiny_model, kernels="torch") as driver:
        assert operations_for(2) == operations_for(40)


def test_weights_that_overflow_fail_their_own_request(tiny_model, references, tmp_path):
    prompt = random_prompt(60)
    with run_engine(tiny_model, step_tokens=40) as driver:
        driver.load(0, make_adapter(tiny_model, tmp_path, 0, strength=1e37))
        broken, sound = driver.run(scoring(driver, prompt, 2, 0), scoring(driver, prompt, 2))
    assert broken.last.failure == NOT_FINITE
    references[None].assert_scores(prompt, sound.scores, 2)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_logits_that_are_not_finite_and_a_token_that_has_none(tiny_model, kernels):
    def scored(row, token):
        values, numbers = score(torch.tensor([row]), torch.tensor([token]), 3)
        return read_scores(values.numpy(), numbers.numpy(), 3)

    with run_engine(tiny_model, kernels=kernels) as driver:
        score = driver.engine.runner.score
        for token in (1, 3):
            (scores,) = scored([0.0, -math.inf, -200.0], token)
            assert (scores.chosen, scores.rank) == (LOWEST_LOGPROB, 3)
            assert scores.top == ((0, 0), (2, -200), (1, LOWEST_LOGPROB))
        for row in ([0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3):
            assert scored(row, 0) is None
