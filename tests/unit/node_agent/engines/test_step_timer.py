"""The rates that follow from steps' times, and the prompt tokens that a step may run."""

import random

import pytest

from lorakeet_node_agent.engines.native.step_budget import prompt_budget
from lorakeet_node_agent.engines.step_timer import StepTimer

SIZE = 80_000_000
BYTE = 1 / 2.5e12


def measured(byte, *, noise=0.0, adapters=12, context=500):
    """Time a batch whose sequences come and go, with a stall now and then."""
    rng = random.Random(0)
    timer = StepTimer()
    batch = []
    for step in range(3000):
        if len(batch) > rng.randint(1, 24):
            batch.pop(rng.randrange(len(batch)))
        else:
            adapter = rng.randrange(adapters)
            # Contexts differ by adapter, and their time must not be put down to its read.
            batch.append((adapter, rng.randint(1, context) * (adapter % 12 + 1)))
        read = SIZE * len({adapter for adapter, _ in batch})
        tokens = sum(length for _, length in batch)
        seconds = 7e-3 + 36e-6 * len(batch) + 52e-9 * tokens + byte * read + rng.gauss(0, noise)
        timer.record(len(batch), len(batch), seconds + (step % 500 == 499), read, tokens)
    return timer.rates.adapter_byte


@pytest.mark.parametrize("context", [500, 20_000])
def test_an_adapters_read_is_told_from_the_rest_of_a_step(context):
    assert measured(BYTE, context=context) / BYTE == pytest.approx(1)
    assert measured(BYTE, noise=20e-6, context=context) / BYTE == pytest.approx(1, rel=0.2)


def test_a_read_that_cannot_be_told_apart_is_not_reported():
    assert measured(0, noise=20e-6) == 0
    assert measured(BYTE, noise=2e-3) == 0
    assert measured(BYTE, adapters=2**60) == 0


def test_a_larger_batch_waits_for_fewer_prompt_tokens_but_prompts_go_on():
    budgets = [prompt_budget(4096, decoding) for decoding in (0, 32, 64, 128, 4096)]
    assert budgets == [4096, 4096, 2048, 1024, 1024]
    assert prompt_budget(1, 4096) == 1
