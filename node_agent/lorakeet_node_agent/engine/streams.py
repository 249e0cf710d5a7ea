"""Waiting for a GPU, whose default stream has the batch. A CPU's work is done when it returns."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Moment:
    """When the device has done all that the calling thread has given it so far."""

    def __init__(self, device: torch.device) -> None:
        self._on_host, self._event = time.perf_counter(), None
        if device.type == "cuda":
            # Unless it blocks, a thread that waits for it spins on a whole core.
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._on_host - earlier._on_host


def take_side_stream(device: torch.device) -> None:
    """For the calling thread, from now on."""
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(device))


def wait_for_own_stream(device: torch.device) -> None:
    Moment(device).wait()


@contextmanager
def between_steps(device: torch.device) -> Iterator[None]:
    """The work follows the steps launched so far, and is over before the caller goes on."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).wait_stream(torch.cuda.default_stream(device))
    try:
        yield
    finally:
        wait_for_own_stream(device)
