"""Chooses the device, and says why a GPU cannot be used."""

import re

import torch

from lorakeet_core.errors import SetupError
from lorakeet_node_agent.engine.kernels import KernelsUnusable

# The kernels multiply bfloat16 on tensor cores, which came with Ampere.
_KERNEL_CAPABILITY = (8, 0)


def require_gpu() -> None:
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
    """Agents on one machine take its GPUs in turn."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", index % torch.cuda.device_count())
    built_for = re.findall(r"_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    oldest = min(((int(major), int(minor)) for major, minor in built_for), default=(0, 0))
    if shortfall := _older_than(oldest, device):
        raise SetupError(f"this build of torch needs {shortfall}")
    return device


def require_tensor_cores(device: torch.device) -> None:
    if shortfall := _older_than(_KERNEL_CAPABILITY, device):
        raise KernelsUnusable(f"the kernels need {shortfall}")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def _older_than(wanted: tuple[int, int], device: torch.device) -> str | None:
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= wanted:
        return None
    return (
        f"a GPU of compute capability {wanted[0]}.{wanted[1]} or newer, "
        f"and {device_name(device)} has {major}.{minor}"
    )
