"""A worker process shares the agent's container, so its limit must fit in what that has free."""

from lorakeet_node_agent.kv.free_memory import free_memory

# An interpreter and its libraries take about this much address space, most of it never touched.
_LEAST_BYTES = 256 * 1024**2
_SHARE_OF_FREE_MEMORY = 0.75


def worker_memory(most: int) -> int:
    return min(most, max(int(_SHARE_OF_FREE_MEMORY * free_memory()), _LEAST_BYTES))
