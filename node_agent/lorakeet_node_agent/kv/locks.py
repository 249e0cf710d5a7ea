"""One agent to a folder. The lock ends with its process, however that ends."""

import errno
import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from lorakeet_node_agent.kv.files import SAFELY
from lorakeet_node_agent.kv.machine import FolderTaken

LOCK = "lorakeet.lock"
# An agent that has just been killed may hold its lock a moment longer.
LOCK_WAIT_SECONDS = 2.0


def take_lock(folder: Path, ttl: float) -> int:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while (lock := try_lock(folder)) is None:
        if time.monotonic() > deadline:
            raise FolderTaken(errno.EBUSY, "another agent is using it")
        time.sleep(0.05)
    record_ttl(lock, ttl)
    return lock


def record_ttl(lock: int, ttl: float) -> None:
    """For whoever finds the folder abandoned."""
    with suppress(OSError):  # A full or read-only disk is still worth reading.
        os.ftruncate(lock, 0)
        os.pwrite(lock, b"%r\n" % ttl, 0)


def still_holds(lock: int, folder: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(lock), (folder / LOCK).stat())
    except FileNotFoundError:
        return False


def try_lock(folder: Path) -> int | None:
    """The descriptor that holds the folder's lock, or None if another does."""
    try:
        lock = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT | SAFELY, 0o600)
    except OSError:
        if not (folder / LOCK).exists():
            raise
        lock = os.open(folder / LOCK, os.O_RDONLY | SAFELY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(lock)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return lock
