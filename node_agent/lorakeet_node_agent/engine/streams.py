"""Work on a GPU beside the batch, which has the default stream. On a CPU these do nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def take_side_stream(device: torch.device) -> None:
    """For the calling thread, from now on."""
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(device))


def wait_for_own_stream(device: torch.device) -> None:
    if device.type == "cuda":
        done = torch.cuda.Event(blocking=True)
        done.record(torch.cuda.current_stream(device))
        done.synchronize()


@contextmanager
def between_steps(device: torch.device) -> Iterator[None]:
    """The work follows the steps launched so far, and is over before the caller goes on."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).wait_stream(torch.cuda.default_stream(device))
    yield
    wait_for_own_stream(device)
