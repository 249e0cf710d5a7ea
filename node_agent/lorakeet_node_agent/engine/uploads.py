"""Small tensors that the host makes for a step."""

from collections.abc import Sequence

import torch


def upload(
    numbers: Sequence[float], device: torch.device, dtype: torch.dtype = torch.long
) -> torch.Tensor:
    """Through pinned memory: a plain copy to a GPU waits for the step that is running there."""
    host = torch.tensor(numbers, dtype=dtype, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)
