"""How much more memory this process may take: the machine's, or its container's if that is less."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By cgroup version: its folder, its limit, its usage, and the prefix of its page cache's figures.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_NO_LIMIT = 2**62


def free_memory(root: Path = Path("/")) -> int:
    free = [sys.maxsize]
    with suppress(OSError, LookupError, ValueError):
        free.append(_figures(root / "proc/meminfo")["MemAvailable:"] * 1024)
    with suppress(OSError, ValueError):
        free += _free_in_cgroups(root)
    return min(free)


def _free_in_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, own = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, usage_file, prefix = _CGROUPS[controller]
        # A pod's limit is on a parent. In a container, our own may be mounted as the root.
        for group in (relative := Path(own.lstrip("/")), *relative.parents):
            folder = root / mount / group
            with suppress(OSError, LookupError, ValueError):  # No such group, or "max".
                if (limit := int((folder / limit_file).read_text())) < _NO_LIMIT:
                    figures = _figures(folder / "memory.stat")
                    # The kernel takes the page cache back before it kills anything.
                    cache = figures[f"{prefix}active_file"] + figures[f"{prefix}inactive_file"]
                    yield limit - int((folder / usage_file).read_text()) + cache


def _figures(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}
