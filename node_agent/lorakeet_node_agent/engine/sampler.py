"""Picks each next token. The randomness depends on (seed, position) and on nothing else."""

import math
from collections.abc import Sequence
from hashlib import blake2b

import torch
from torch import Tensor

from lorakeet_core.wire import Sampling

# Below this, dividing by the temperature overflows, and the result is greedy anyway.
_GREEDY_BELOW = 1e-5


def sample(logits: Tensor, draws: Sequence[tuple[Sampling, int]]) -> list[int | None]:
    """A token for each row and its (settings, position), or None if its logits are not finite."""
    best, tokens = logits.max(-1)
    finite: list[bool] = best.isfinite().tolist()
    for row, (sampling, position) in enumerate(draws):
        if finite[row] and sampling.temperature >= _GREEDY_BELOW:
            scores = (logits[row].float() - best[row]) / sampling.temperature
            noise = _gumbel_noise(scores, sampling.seed, position)
            tokens[row] = (_truncate(scores, sampling) + noise).argmax()
    return [token if ok else None for token, ok in zip(tokens.tolist(), finite, strict=True)]


def _truncate(scores: Tensor, sampling: Sampling) -> Tensor:
    """Top-k, then top-p. Ties at the boundary stay in."""
    top_k = sampling.top_k if 0 < sampling.top_k < len(scores) else None
    if top_k is None and sampling.top_p >= 1:
        return scores
    ranked = scores.topk(top_k).values if top_k else scores.sort(descending=True).values
    if sampling.top_p < 1:
        mass = ranked.softmax(-1).cumsum(-1)
        ranked = ranked[: int((mass < sampling.top_p).sum()) + 1]
    return scores.masked_fill(scores < ranked[-1], -math.inf)


def _gumbel_noise(like: Tensor, seed: int, position: int) -> Tensor:
    """The argmax of score plus this noise is a fair draw.

    Unlike a search of the cumulative distribution, it moves only on a near tie, so the rounding
    that differs from batch to batch almost never changes a seeded reply.
    """
    mixed = blake2b(f"{seed}:{position}".encode(), digest_size=8).digest()
    generator = torch.Generator(like.device).manual_seed(int.from_bytes(mixed) >> 1)
    uniform = torch.rand(like.shape, generator=generator, device=like.device)
    return -(-uniform.clamp_(min=1e-20).log()).log()
