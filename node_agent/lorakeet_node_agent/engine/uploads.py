"""Small tensors that the host makes for a step."""

from collections.abc import Sequence

import numpy
import torch
from numpy.typing import NDArray

_NUMPY_TYPES = {
    torch.long: numpy.int64,
    torch.int32: numpy.int32,
    torch.uint8: numpy.uint8,
    torch.float32: numpy.float32,
}


def upload(
    numbers: Sequence[float] | NDArray[numpy.generic],
    device: torch.device,
    dtype: torch.dtype = torch.long,
) -> torch.Tensor:
    """Through pinned memory: a plain copy to a GPU waits for the step that is running there."""
    # numpy takes an array's bytes as they are, where torch would read each number as an object.
    host = torch.from_numpy(numpy.asarray(numbers, _NUMPY_TYPES[dtype]))
    if device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True)
