"""Expires the files of agents that are gone, as after scaling in on a shared disk."""

import os
import time
from contextlib import suppress
from pathlib import Path

from lorakeet_node_agent.kv.files import own_files
from lorakeet_node_agent.kv.locks import LOCK, try_lock

# It runs on the writer's thread, and what is left waits for the next time.
SECONDS_AT_MOST = 2.0


def expire_abandoned(own: Path) -> None:
    """`own` is `<path>/<agent>/<tier>`. Each folder is judged by the ttl in its lock file."""
    deadline = time.monotonic() + SECONDS_AT_MOST
    with suppress(OSError):
        for agent in own.parent.parent.iterdir():
            if agent != own.parent and not agent.is_symlink():
                with suppress(OSError, ValueError):
                    _expire(agent / own.name, deadline)


def _expire(folder: Path, deadline: float) -> None:
    if folder.is_symlink() or not (folder / LOCK).is_file() or (lock := try_lock(folder)) is None:
        return
    try:
        ttl = float(os.read(lock, 64))
    finally:
        os.close(lock)  # At once, since its agent may be starting.
    for entry in own_files(folder):
        if time.monotonic() > deadline:
            return
        if time.time() - entry.stat().st_mtime >= ttl:
            Path(entry.path).unlink()
