"""Samples each next token. The randomness depends on the seed and the position alone.

Nothing here reads a result, so on a GPU the host never waits. On a CPU, numpy sorts and finds a
maximum many times faster than torch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b

import numpy
import torch
from torch import Tensor

from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.native.device import upload

NO_TOKEN = -1
# The logits processors put this in place of the token of a row whose every token is banned.
ALL_BANNED = -2
# A group of rows has at most this many scores, to fit a CPU's cache or a GPU's spare memory.
_CPU_GROUP_SCORES = 2**17
_GPU_GROUP_SCORES = 2**26

Draw = tuple[SamplingParams, int]
Sampler = Callable[[Tensor, Sequence[Draw]], Tensor]
AddNoise = Callable[[Tensor, Sequence[int]], None]
"""A function that adds Gumbel noise to contiguous scores, given each row's seed."""


def top_k_of(params: SamplingParams, width: int) -> int:
    """Return the top-k to apply, or 0 if it would cut nothing."""
    return params.top_k if 0 < params.top_k < width else 0


def noise_seed(params: SamplingParams, position: int) -> int:
    return (
        int.from_bytes(blake2b(f"{params.seed}:{position}".encode(), digest_size=8).digest()) >> 1
    )


def add_torch_noise(scores: Tensor, seeds: Sequence[int]) -> None:
    uniform = torch.empty_like(scores)
    generator = torch.Generator(scores.device)
    for row, seed in zip(uniform, seeds, strict=True):
        row.uniform_(generator=generator.manual_seed(seed))
    scores.sub_(uniform.clamp_(min=1e-20).log_().neg_().log_())


def sample(logits: Tensor, draws: Sequence[Draw], add_noise: AddNoise = add_torch_noise) -> Tensor:
    """Return a token for each row and its (params, position), or NO_TOKEN if it is not finite.

    The argmax of score plus Gumbel noise is a fair draw. Unlike a search of the cumulative
    distribution, it moves only on a near tie, so the rounding that differs from batch to batch
    almost never changes a seeded reply.
    """
    tokens = _argmax(logits)
    best = logits.gather(1, tokens[:, None])
    for group in _random_groups(logits, draws):
        rows = upload(group, logits.device)
        settings = [draws[row][0] for row in group]
        temperatures = upload(
            [params.temperature for params in settings], logits.device, torch.float32
        )
        scores = logits.index_select(0, rows).float().sub_(best[rows]).div_(temperatures[:, None])
        if settings[0].top_p < 1 or top_k_of(settings[0], logits.shape[1]):
            scores.masked_fill_(scores < _lowest_kept(scores, settings), -math.inf)
        add_noise(scores, [noise_seed(*draws[row]) for row in group])
        tokens.index_copy_(0, rows, _argmax(scores))
    return tokens.masked_fill_(~best[:, 0].isfinite(), NO_TOKEN)


def _random_groups(logits: Tensor, draws: Sequence[Draw]) -> Iterator[list[int]]:
    """Group the non-greedy rows by kind, since only top-p without top-k sorts a whole row."""
    width = logits.shape[1]
    kinds = defaultdict(list)
    for row, (params, _) in enumerate(draws):
        if params.is_greedy:
            continue
        if top_k_of(params, width):
            kinds["top-k"].append(row)
        else:
            kinds["top-p" if params.top_p < 1 else "all"].append(row)
    size = max((_CPU_GROUP_SCORES if logits.is_cpu else _GPU_GROUP_SCORES) // width, 1)
    for rows in kinds.values():
        for start in range(0, len(rows), size):
            yield rows[start : start + size]


def _lowest_kept(scores: Tensor, settings: list[SamplingParams]) -> Tensor:
    """Return each row's lowest score that top-k and then top-p keep. Ties with it stay in."""
    width = scores.shape[1]
    device = scores.device
    top_ks = [top_k_of(params, width) or width for params in settings]
    ranked = _highest(scores, max(top_ks))
    last = upload(top_ks, device)[:, None] - 1
    if any(params.top_p < 1 for params in settings):
        # Rounding must cut nothing from a row that has no top-p.
        top_ps = [params.top_p if params.top_p < 1 else math.inf for params in settings]
        mass = ranked.exp().cumsum(-1)
        wanted = mass.gather(1, last) * upload(top_ps, device, torch.float32)[:, None]
        last = torch.minimum(last, torch.searchsorted(mass, wanted))
    return ranked.gather(1, last)


def _argmax(scores: Tensor) -> Tensor:
    """Return each row's argmax, where a NaN counts as the highest."""
    if scores.is_cpu:
        return torch.from_numpy(scores.float().numpy().argmax(-1))
    return scores.argmax(-1)


def _highest(scores: Tensor, count: int) -> Tensor:
    """Return each row's highest scores, in descending order."""
    if count < scores.shape[1]:
        return scores.topk(count).values
    if scores.is_cpu:
        return torch.from_numpy(numpy.sort(-scores.numpy())).neg_()
    return scores.sort(descending=True).values
