"""How many threads each agent may use."""

import os
from contextlib import suppress
from pathlib import Path

CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # Outside a container, or with a quota of "max".
        quota, period = map(int, CGROUP_QUOTA.read_text().split())
        cores = min(cores, quota // period)
    return max(cores, 1)


def share_cores(cores: int, agents: int) -> list[int]:
    """More threads than cores would slow every agent several times over."""
    each, extra = divmod(cores, agents)
    return [max(each + (index < extra), 1) for index in range(agents)]
