"""One agent's folder on one disk. Reads come from any thread, and all else from one."""
# MERGED One agent to a folder. The lock ends with its process, however that ends.
# MERGED Expires the files of agents that are gone, as after scaling in on a shared disk.

import errno
import fcntl
import math
import mmap
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from lorakeet_node_agent.kv.file_format import (
    DRAFT_SUFFIX,
    SAFELY,
    Contents,
    DamagedHeader,
    FoundFile,
    Header,
    checksum,
    own_files,
    pack_header,
    read_header,
)
from lorakeet_node_agent.kv.io import FolderTaken

LOCK = "lorakeet.lock"
# An agent that has just been killed may hold its lock a moment longer.
LOCK_WAIT_SECONDS = 2.0

# It runs on the writer's thread, and what is left waits for the next time.
SECONDS_AT_MOST = 2.0

LEDGER = "lorakeet-budget.json"
SWEEP_SECONDS = 600.0
# Ours take under 4 KiB.
LONGEST_LEDGER = 1024**2
_DIRECT = getattr(os, "O_DIRECT", 0)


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


class Folder:
    def __init__(self, path: Path, ttl: float = math.inf) -> None:
        self._path = path
        self._ttl = ttl
        self._swept_at = -math.inf
        self._direct = _DIRECT
        self._lock: int | None = None
        self._ledger = b""
        self._undeleted: set[str] = set()

    def open(self) -> Contents:
        self._claim()
        contents = Contents()
        if (self._path / LEDGER).is_file():  # Opening a pipe would block for good.
            with suppress(FileNotFoundError), (self._path / LEDGER).open("rb") as file:
                self._ledger = contents.ledger = file.read(LONGEST_LEDGER)
        for entry in own_files(self._path):
            if not entry.name.endswith(DRAFT_SUFFIX):
                with suppress(OSError, DamagedHeader):
                    contents.files.append(self._inspect(entry))
                    continue
                contents.damaged += 1
            self._undeleted.add(entry.name)
        with suppress(OSError):  # A read-only disk is still worth reading.
            self._finish_deleting()
        return contents

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def write(self, header: Header, blocks: Sequence[memoryview], ledger: bytes | None) -> Header:
        self._claim()
        self._finish_deleting()
        if ledger is not None:
            self._save(ledger)  # First, so that a crash never leaves a write uncharged.
        header = replace(header, checksums=b"".join(map(checksum, header.keys, blocks)))
        page = mmap.mmap(-1, header.offset(0))
        page.write(pack_header(header))
        draft = (self._path / header.name).with_suffix(DRAFT_SUFFIX)
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            if self._move(os.pwritev, draft, flags, [memoryview(page), *blocks], 0) < header.size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            # No fsync: what a power cut tears fails its checksum, and is a miss.
            draft.replace(self._path / header.name)
        except OSError:
            self._undeleted.add(draft.name)
            with suppress(OSError):
                self._finish_deleting()
            raise
        return header

    def read(self, header: Header, first: int, blocks: Sequence[memoryview]) -> int:
        path = self._path / header.name
        whole = self._move(os.preadv, path, os.O_RDONLY, blocks, header.offset(first))
        whole //= header.stride
        return next(
            (i for i in range(whole) if not header.vouches_for(first + i, blocks[i])), whole
        )

    def delete(self, file: FoundFile | Header) -> None:
        self._undeleted.add(file.name)
        self._unlink(file.name)

    def tidy(self, last_used: Mapping[str, float], ledger: bytes) -> None:
        """A file's modification time is its last use, so that the next start knows it."""
        self._claim()
        for name, at in last_used.items():
            with suppress(FileNotFoundError):
                os.utime(self._path / name, (at, at), follow_symlinks=False)
        self._finish_deleting()
        if ledger != self._ledger or not (self._path / LEDGER).exists():
            self._save(ledger)
        if time.monotonic() - self._swept_at >= SWEEP_SECONDS:
            self._swept_at = time.monotonic()
            expire_abandoned(self._path)

    def set_ttl(self, ttl: float) -> None:
        self._ttl = ttl
        if self._lock is not None:
            record_ttl(self._lock, ttl)

    def _claim(self) -> None:
        """Also mends a folder that was emptied or removed under us."""
        if self._lock is None or not still_holds(self._lock, self._path):
            self.close()
            try:
                self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            except FileExistsError:  # A file, or a link to nowhere.
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
            self._lock = take_lock(self._path, self._ttl)

    def _save(self, ledger: bytes) -> None:
        # Whatever has taken the draft's name is neither waited for nor written through.
        (draft := self._path / f"{LEDGER}-draft").unlink(missing_ok=True)
        draft.write_bytes(ledger)
        draft.replace(self._path / LEDGER)
        self._ledger = ledger

    def _inspect(self, entry: os.DirEntry[str]) -> FoundFile:
        with _opened(Path(entry.path), os.O_RDONLY) as file:
            if hasattr(os, "posix_fadvise"):
                # Or it reads ahead into the data.
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
            header = read_header(lambda size: os.read(file, size))
            status = os.fstat(file)
        if header and (header.name, header.size) != (entry.name, status.st_size):
            raise DamagedHeader("it is another file's, or the file is cut short")
        return FoundFile(entry.name, status.st_size, status.st_mtime, header)

    def _finish_deleting(self) -> None:
        for name in list(self._undeleted):
            self._unlink(name)

    def _unlink(self, name: str) -> None:
        with suppress(FileNotFoundError, IsADirectoryError):
            (self._path / name).unlink()
        self._undeleted.remove(name)

    def _move(
        self,
        call: Callable[[int, Sequence[memoryview], int], int],
        path: Path,
        flags: int,
        buffers: Sequence[memoryview],
        offset: int,
    ) -> int:
        if direct := self._direct:
            try:
                with _opened(path, flags | direct) as file:
                    return call(file, buffers, offset)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        with _opened(path, flags) as file:
            moved = call(file, buffers, offset)
        self._direct = 0  # It was the file system that refused, and not the file.
        return moved


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    file = os.open(path, flags | SAFELY, 0o600)
    try:
        yield file
    finally:
        os.close(file)
