from collections import Counter

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.native.sampler import NO_TOKEN, sample

LOGITS = torch.tensor([[0.5, 2.0, -1.0, 1.5, 0.0, 1.0]])
DRAWS = 3000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.5, 0, 1.0), (1.0, 3, 1.0), (1.0, 0, 0.8), (2.0, 4, 0.7), (1.0, 99, 0.0)],
)
def test_draws_follow_the_distribution_of_transformers(temperature, top_k, top_p):
    scores = LOGITS
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or 6),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].tolist()
    sampling = SamplingParams(1, temperature, top_p, top_k, seed=1)
    draws = [(sampling, position) for position in range(DRAWS)]
    counts = Counter(sample(LOGITS.expand(DRAWS, -1), draws).tolist())
    assert set(counts) == {token for token, share in enumerate(expected) if share}
    assert [counts[token] / DRAWS for token in range(6)] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("temperature", [0.0, 1e-300])
def test_no_temperature_is_greedy(temperature):
    assert sample(LOGITS, [(SamplingParams(1, temperature), 0)]).tolist() == [1]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_gives_no_token(bad):
    logits = LOGITS.repeat(2, 1)
    logits[0, 3] = bad
    assert sample(logits, [(SamplingParams(1, 1.0), 0), (SamplingParams(1), 0)]).tolist() == [
        NO_TOKEN,
        1,
    ]


def test_a_seed_gives_the_tokens_that_it_always_has():
    """A reply may be continued by an agent of the next release."""
    limits = [(1, 0), (0.3, 0), (1, 50), (0.5, 900)]
    draws = [(SamplingParams(1, 0.8, top_p, top_k, seed=11), 3) for top_p, top_k in limits]
    draws += [(SamplingParams(1, 1.0, seed=2**40), position) for position in (1, 2)]
    logits = torch.arange(5000.0).sin().expand(len(draws), -1)
    assert sample(logits, draws).tolist() == [637, 1566, 3206, 1566, 4970, 1403]
