"""A worker process shares the agent's container, so its memory limit must fit in what is free."""

from lorakeet_core.runtime.free_memory import free_memory

# An interpreter and its libraries take about this much address space, most of it never touched.
_LEAST_BYTES = 256 * 1024**2
_SHARE_OF_FREE_MEMORY = 0.75
# With less than this to spare, running out says more about the agent than about the input.
AMPLE_BYTES = 2 * 1024**3


def worker_memory(most: int) -> int:
    return min(most, max(int(_SHARE_OF_FREE_MEMORY * free_memory()), _LEAST_BYTES))
