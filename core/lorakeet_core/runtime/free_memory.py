"""Finds how much more memory this process may take, on the machine and in its container."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# For cgroup v2 and v1: the mount, the files of limit and usage, and the prefix in memory.stat.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_NO_LIMIT = 2**62


def free_memory(root: Path = Path("/")) -> int:
    free = [free_in_container(root)]
    with suppress(OSError, LookupError, ValueError):
        free.append(_figures(root / "proc/meminfo")["MemAvailable:"] * 1024)
    return min(free)


def free_in_container(root: Path = Path("/")) -> int:
    """Return what this process may take before a memory limit kills it, if it has one."""
    free = [sys.maxsize]
    with suppress(OSError, ValueError):
        free += _free_in_cgroups(root)
    return min(free)


def _free_in_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, own = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, usage_file, prefix = _CGROUPS[controller]
        # A pod's limit is on a parent group. In a container, our group may be mounted as the root.
        for group in (relative := Path(own.lstrip("/")), *relative.parents):
            folder = root / mount / group
            with suppress(OSError, LookupError, ValueError):  # The group is absent or unlimited.
                if (limit := int((folder / limit_file).read_text())) < _NO_LIMIT:
                    figures = _figures(folder / "memory.stat")
                    # The kernel takes the page cache back before it kills anything.
                    cache = figures[f"{prefix}active_file"] + figures[f"{prefix}inactive_file"]
                    yield limit - int((folder / usage_file).read_text()) + cache


def _figures(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}
