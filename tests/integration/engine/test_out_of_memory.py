"""An allocation that fails in a step or a load ends no agent, and changes no other reply."""

from unittest import mock

import pytest
import torch

from lorakeet_core.errors import SourceFault
from lorakeet_node_agent.engines.native import engine
from support.engines import run_engine
from support.models import random_prompt


def exhaust_memory(*_):
    """The allocator's own error, from the GPU if there is one."""
    torch.empty(2**50, device="cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module", params=[False, True], ids=["one step at a time", "overlapped"])
def driver(request, tiny_model, tiny_adapters):
    with run_engine(tiny_model, overlaps=request.param) as driver:
        driver.load(0, tiny_adapters["a"])
        driver.load(1, tiny_adapters["b"])
        yield driver


def failing_if(driver, is_too_much):
    """It fails late, when the step has already written its KV."""
    layers = driver.engine.runner.layers
    run = layers.run

    def run_and_fail(hidden, chunks):
        result = run(hidden, chunks)
        if is_too_much(chunks):
            exhaust_memory()
        return result

    return mock.patch.object(layers, "run", run_and_fail)


def test_a_step_that_is_too_large_runs_in_parts(driver, references):
    names = {"a": 0, "b": 1, None: None}
    cases = [(name, random_prompt(9 + 40 * n, n)) for n, name in enumerate([*names, *names])]
    with failing_if(driver, lambda chunks: sum(chunk.size for chunk in chunks) > 4):
        results = driver.run(*(driver.request(prompt, 12, names[name]) for name, prompt in cases))
    for (name, _), result in zip(cases, results, strict=True):
        assert len(result.tokens) == 12
        result.assert_matches(references[name])


def test_only_the_request_that_cannot_fit_fails_and_another_agent_may_take_it(driver, references):
    with failing_if(driver, lambda chunks: any(c.sequence.request.slot == 1 for c in chunks)):
        first, failed, last = driver.run(
            *(driver.request(random_prompt(50, 7), 30, slot) for slot in (0, 1, None))
        )
    assert failed.last.failure.code == "unavailable"
    assert "out of memory" in failed.last.failure.message
    first.assert_matches(references["a"])
    last.assert_matches(references[None])
    allocator = driver.engine.scheduler.allocator
    assert allocator.available == allocator.count
    driver.run(driver.request(random_prompt(50, 7), 5, 1))[0].assert_matches(references["b"])


@pytest.mark.parametrize("stage", ["binding", "copying"])
def test_a_load_fails_for_now_and_works_later(driver, tiny_adapters, references, stage):
    place = (engine, "bind") if stage == "binding" else (driver.engine.runner.slots, "load")
    with (
        mock.patch.object(*place, exhaust_memory),
        pytest.raises(SourceFault, match="ran out of memory while it loaded the adapter"),
    ):
        driver.load(2, tiny_adapters["c"])
    driver.load(2, tiny_adapters["c"])
    driver.run(driver.request(random_prompt(20), 5, 2))[0].assert_matches(references["c"])


def test_any_other_error_still_ends_the_engine(tiny_model):
    error = RuntimeError("CUDA error: an illegal memory access was encountered")
    with (
        run_engine(tiny_model) as driver,
        mock.patch.object(driver.engine.runner.layers, "run", side_effect=error),
        pytest.raises(RuntimeError, match="illegal memory access"),
    ):
        driver.run(driver.request([5], 1))
