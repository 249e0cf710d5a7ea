"""Turns the arrays in which both engines score a prompt into `Logprobs`."""

from typing import Any

import numpy
from numpy.typing import NDArray

from lorakeet_core.protocol.generate import LOWEST_LOGPROB, Logprobs


def read_scores(values: NDArray[Any], numbers: NDArray[Any], count: int) -> list[Logprobs] | None:
    """Return each row's scores, or None if the logits were not finite.

    A row of `values` has a token's logprob, and then those of the likeliest tokens. A row of
    `numbers` has its rank, and then their ids.
    """
    values = numpy.maximum(values[:, : count + 1], LOWEST_LOGPROB)
    if not numpy.isfinite(values).all():
        return None
    return [
        Logprobs(own[0], tuple(zip(ids[1:], own[1:], strict=True)), ids[0])
        for own, ids in zip(values.tolist(), numbers[:, : count + 1].tolist(), strict=True)
    ]
