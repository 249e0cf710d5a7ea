"""On a CPU, a repeated prompt runs only its last token."""

from dataclasses import replace

import pytest

from lorakeet_core.protocol.block_keys import Activation, RevisionId
from lorakeet_core.protocol.generate import LogitsParams
from lorakeet_node_agent.engines.native import last_blocks
from support.engines import run_engine
from support.models import BLOCK_BYTES, random_prompt


@pytest.fixture(params=["auto", "torch"])
def driver(request, tiny_model, tiny_adapters, monkeypatch):
    monkeypatch.setattr(last_blocks, "_MAX_BLOCKS", 4)
    with run_engine(tiny_model, kv_bytes=12 * BLOCK_BYTES, kernels=request.param) as driver:
        driver.load(0, tiny_adapters["a"])
        yield driver


def run(driver, request):
    """Return the result, and how many tokens its first step ran."""
    steps = len(driver.sizes)
    (result,) = driver.run(request)
    return result, driver.sizes[steps]


@pytest.mark.parametrize("length", [2, 15, 16, 18, 47, 48])
def test_a_repeat_equals_the_reference_after_its_block_was_reused(driver, references, length):
    prompt = random_prompt(length, seed=length)
    run(driver, driver.request(prompt, 1, 0))
    run(driver, driver.request(random_prompt(30, seed=100), 20))
    result, size = run(driver, driver.request(prompt, 20, 0))
    assert (size, result.cached) == (1, (length - 1) // 16 * 16)
    result.assert_matches(references["a"])


@pytest.mark.parametrize("length", [10, 42])
def test_only_the_very_same_prompt_finds_it(driver, length):
    prompt = random_prompt(length)
    first = driver.request(prompt, 1, 0)
    run(driver, first)
    activation = Activation(RevisionId("t/a", "1"), length - 1)
    for changes, expected in [
        ({"root_key": b"another tenant"}, length),
        ({"prompt": [*prompt[:-1], prompt[-1] + 1]}, 10),
        ({"activation": activation}, 9),
    ]:
        assert run(driver, replace(driver.request(prompt, 1, 0), **changes))[1] == expected


def test_a_repeat_that_is_scored_runs_whole(driver):
    prompt = random_prompt(10)
    run(driver, driver.request(prompt, 1))
    (result,) = driver.run(driver.request(prompt, 1, logits_params=LogitsParams(prompt_logprobs=0)))
    assert len(result.scores) == 9


def test_a_repeat_whose_earlier_blocks_were_evicted_runs_them(driver, references):
    prompt = random_prompt(42)
    run(driver, driver.request(prompt, 1))
    run(driver, driver.request(random_prompt(11 * 16, seed=1), 1))
    result, size = run(driver, driver.request(prompt, 5))
    assert size == 42 - 16
    result.assert_matches(references[None])


def test_only_the_latest_prompts_are_kept(driver):
    prompts = [random_prompt(10, seed) for seed in range(5)]
    for prompt in prompts:
        run(driver, driver.request(prompt, 1))
    assert [run(driver, driver.request(prompt, 1))[1] for prompt in prompts[::-1]] == [1] * 4 + [10]
