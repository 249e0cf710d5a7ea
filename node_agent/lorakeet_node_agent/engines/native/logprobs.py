"""MERGED: write a docstring."""

# MERGED The log-probabilities of a step's tokens, for all the rows that ask for them at once.

import torch
from torch import Tensor

from lorakeet_core.protocol.generate import Logprobs
from lorakeet_node_agent.engines.native.scheduler import Sequence


class PendingLogprobs:
    """On their way to the host."""

    def __init__(self, logprobs: Tensor, tokens: Tensor, wanted: dict[Sequence, int]) -> None:
        """`wanted` has, for each row in turn, how many of the likeliest tokens to report."""
        self._wanted = wanted
        top = logprobs.topk(min(max(wanted.values()), logprobs.shape[1]))
        chosen = logprobs.gather(1, tokens.clamp(min=0)[:, None])
        self._values = torch.cat([chosen, top.values], 1).to("cpu", non_blocking=True)
        self._tokens = top.indices.to("cpu", non_blocking=True)

    def read(self) -> dict[Sequence, Logprobs]:
        """Once the step has ended."""
        rows = zip(self._wanted.items(), self._values.tolist(), self._tokens.tolist(), strict=True)
        return {
            sequence: Logprobs(values[0], tuple(zip(tokens, values[1 : count + 1], strict=False)))
            for (sequence, count), values, tokens in rows
        }
