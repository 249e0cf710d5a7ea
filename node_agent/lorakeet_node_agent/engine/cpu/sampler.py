"""Sampling on all of the team's threads, with the tokens of the plain sampler."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorakeet_node_agent.engine.cpu import abi
from lorakeet_node_agent.engine.cpu.team import Team
from lorakeet_node_agent.engine.sampler import Draw, noise_seed, top_k_of


def sample_on(team: Team, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    wide, (rows, width) = logits.float(), logits.shape
    assert wide.stride(1) == 1 and rows == len(draws)
    described = (abi.Draw * rows)()
    for own, (how, position) in zip(described, draws, strict=True):
        if not how.is_greedy:
            own.temperature, own.top_p, own.top_k = how.temperature, how.top_p, top_k_of(how, width)
            own.seed = noise_seed(how, position)
    tokens = torch.empty(rows, dtype=torch.long)
    team.library.run_sampler(
        team.handle, tokens.data_ptr(), wide.data_ptr(), wide.stride(0), width, described, rows
    )
    return tokens
