"""Chooses the device, uploads small tensors to it, and waits for its streams."""

import re
import time
from collections.abc import Sequence

import numpy
import torch
from numpy.typing import NDArray

from lorakeet_core.errors import SetupError

_NUMPY_TYPES = {
    torch.long: numpy.int64,
    torch.int32: numpy.int32,
    torch.uint8: numpy.uint8,
    torch.float32: numpy.float32,
}


def require_gpu() -> None:
    """Raise a SetupError that says why CUDA cannot be used, if it cannot."""
    if torch.version.cuda is None:
        raise SetupError(
            f"a GPU is required, but torch {torch.__version__} was built without CUDA: "
            "install a build that has it, or set gpus: 0 to serve on the CPU"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        # The rest of torch's message is advice for a workstation.
        cause = re.split(r"\.\s|\n", str(error))[0]
        raise SetupError(
            f"a GPU is required, but CUDA {torch.version.cuda} cannot start: {cause}. "
            "Check the node's driver and the pod's runtimeClassName"
        ) from None


def choose_device(index: int) -> torch.device:
    """Return a GPU by index, modulo how many there are, or the CPU if there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", index % torch.cuda.device_count())
    built_for = re.findall(r"_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    oldest = min(((int(major), int(minor)) for major, minor in built_for), default=(0, 0))
    if shortfall := capability_shortfall(oldest, device):
        raise SetupError(f"this build of torch needs {shortfall}")
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def capability_shortfall(wanted: tuple[int, int], device: torch.device) -> str | None:
    """Describe how a GPU falls short of a compute capability, or return None if it has it."""
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= wanted:
        return None
    return (
        f"a GPU of compute capability {wanted[0]}.{wanted[1]} or newer, "
        f"and {device_name(device)} has {major}.{minor}"
    )


class DeviceEvent:
    """The end of the calling thread's work so far: a CUDA event, or on a CPU simply now."""

    def __init__(self, device: torch.device) -> None:
        self._on_host = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            # Without `blocking`, a thread that waits for the event spins on a whole core.
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._on_host - earlier._on_host


def wait_for_own_stream(device: torch.device) -> None:
    DeviceEvent(device).wait()


def upload(
    numbers: Sequence[float] | NDArray[numpy.generic],
    device: torch.device,
    dtype: torch.dtype = torch.long,
) -> torch.Tensor:
    """Copy numbers to the device through pinned memory, so as not to wait for a running step."""
    # numpy takes an array's bytes as they are, where torch would read each number as an object.
    host = torch.from_numpy(numpy.asarray(numbers, _NUMPY_TYPES[dtype]))
    if device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True)
