"""Checks a CPU's model against its container's memory limit, which the kernel enforces by killing.

The chart fits the sizes to the limit, but only the agent knows what the weights take.
"""

import logging

from lorakeet_core.errors import SetupError
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.free_memory import free_in_container

log = logging.getLogger(__name__)


def require_room_in_container(weight_bytes: int) -> None:
    if weight_bytes > (free := free_in_container()):
        raise SetupError(
            f"the model's weights take {format_size(weight_bytes)}, and the container's memory "
            f"limit leaves {format_size(max(free, 0))}: raise the limit, or use a smaller model"
        )


def warn_if_over_limit(kv_bytes: int, adapter_bytes: int) -> None:
    """Call it once the weights are loaded. These two fill later, and never give memory back."""
    if kv_bytes + adapter_bytes > (free := free_in_container()):
        log.warning(
            "the KV cache may take %s and adapters %s, but the container's memory limit leaves %s, "
            "so the agent may be killed: lower kv.device.size, adapters.deviceSize and "
            "adapters.ramSize, or in the chart set modelSize",
            format_size(kv_bytes),
            format_size(adapter_bytes),
            format_size(max(free, 0)),
        )
