"""The kernel that makes the sampler's noise."""

import pytest
import torch

from integration.gpu.rigs import DEVICE, running_kernels
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.native.kernels.base import KernelsUnusable
from lorakeet_node_agent.engines.native.kernels.self_check import check_noise
from lorakeet_node_agent.engines.native.kernels.triton.elementwise import add_noise
from lorakeet_node_agent.engines.native.sampler import add_torch_noise, sample


@pytest.fixture(autouse=True)
def kernels():
    with running_kernels():
        yield


@pytest.mark.parametrize(
    "wrong",
    [
        lambda scores, seeds: add_noise(scores, seeds) or scores.mul_(1.2),
        lambda scores, seeds: add_noise(scores, [seeds[0]] * len(seeds)),
        lambda scores, seeds: add_noise(scores, range(len(seeds))),
    ],
    ids=["another distribution", "one seed for all", "by row"],
)
def test_the_self_check_passes_and_is_no_formality(wrong):
    for right in (add_noise, add_torch_noise):
        check_noise(right, DEVICE)
    with pytest.raises(KernelsUnusable, match="noise"):
        check_noise(wrong, DEVICE)


def test_a_draw_is_the_same_in_any_batch_and_keeps_to_its_top_k():
    logits = torch.arange(2500.0, device=DEVICE).sin().expand(12, -1)
    draws = [(SamplingParams(1, 1.0, top_k=row % 2 * 9, seed=5), row) for row in range(12)]
    tokens = sample(logits, draws, add_noise).tolist()
    assert tokens == [sample(logits[:1], [draw], add_noise).item() for draw in draws]
    assert set(tokens[1::2]) <= set(logits[0].topk(9).indices.tolist())
    assert len(set(tokens)) > 6
