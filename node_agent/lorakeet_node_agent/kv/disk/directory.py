"""The real `Disk`: one agent's folder, its lock, and the expiry of abandoned folders beside it."""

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

from lorakeet_core.protocol.purges import Purges
from lorakeet_node_agent.kv.file_format import (
    DRAFT_SUFFIX,
    SAFE_OPEN_FLAGS,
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
BUDGET_STATE_FILE = "lorakeet-budget.json"
# A sound state file takes under 4 KiB.
MAX_STATE_BYTES = 1024**2
SWEEP_EVERY_SECONDS = 600.0
# A sweep runs on the writer's thread, so what is left after this long waits for the next.
MAX_SWEEP_SECONDS = 2.0
_DIRECT = getattr(os, "O_DIRECT", 0)


class Folder:
    """One agent's KV files on one disk. Reads come from any thread, and all else from one."""

    def __init__(self, path: Path, ttl: float = math.inf) -> None:
        self._path = path
        self._ttl = ttl
        self._swept_at = -math.inf
        self._direct = _DIRECT
        self._lock: int | None = None
        self._budget_state = b""
        self._undeleted: set[str] = set()

    def open(self) -> Contents:
        self._hold_lock()
        contents = Contents()
        if (self._path / BUDGET_STATE_FILE).is_file():  # Opening a pipe would block for good.
            with suppress(FileNotFoundError), (self._path / BUDGET_STATE_FILE).open("rb") as file:
                contents.budget_state = file.read(MAX_STATE_BYTES)
                self._budget_state = contents.budget_state
        for entry in own_files(self._path):
            if not entry.name.endswith(DRAFT_SUFFIX):
                with suppress(OSError, DamagedHeader):
                    contents.files.append(_inspect(entry))
                    continue
                contents.damaged += 1
            self._undeleted.add(entry.name)
        with suppress(OSError):  # A read-only disk is still worth reading.
            self.finish_deleting()
        return contents

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def write(
        self, header: Header, blocks: Sequence[memoryview], budget_state: bytes | None
    ) -> Header:
        self._hold_lock()
        self.finish_deleting()
        if budget_state is not None:
            self._save(budget_state)  # It goes first, so that a crash leaves no write uncharged.
        header = replace(header, checksums=b"".join(map(checksum, header.keys, blocks)))
        page = mmap.mmap(-1, header.offset(0))
        page.write(pack_header(header))
        draft = (self._path / header.name).with_suffix(DRAFT_SUFFIX)
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            if (
                self._transfer(os.pwritev, draft, flags, [memoryview(page), *blocks], 0)
                < header.size
            ):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            # There is no fsync: what a power cut tears fails its checksum, and is a miss.
            draft.replace(self._path / header.name)
        except OSError:
            self._undeleted.add(draft.name)
            with suppress(OSError):
                self.finish_deleting()
            raise
        return header

    def read(self, header: Header, first: int, blocks: Sequence[memoryview]) -> int:
        path = self._path / header.name
        whole = self._transfer(os.preadv, path, os.O_RDONLY, blocks, header.offset(first))
        whole //= header.stride
        damaged = (i for i in range(whole) if not header.matches_checksum(first + i, blocks[i]))
        return next(damaged, whole)

    def delete(self, file: FoundFile | Header) -> None:
        self._undeleted.add(file.name)
        self._unlink(file.name)

    def finish_deleting(self) -> None:
        for name in list(self._undeleted):
            self._unlink(name)

    def purge_unlisted(self, purges: Purges, *, is_listed: bool) -> None:
        """This shares nothing with the other calls, so it may run on a thread of its own."""
        if not is_listed:
            _purge_folder(self._path, purges)
        for folder, _ in _abandoned_folders(self._path):
            _purge_folder(folder, purges)

    def save_metadata(self, last_used: Mapping[str, float], budget_state: bytes) -> None:
        """Save the budget's state, and each file's last use as its mtime, for the next start."""
        self._hold_lock()
        for name, at in last_used.items():
            with suppress(FileNotFoundError):
                os.utime(self._path / name, (at, at), follow_symlinks=False)
        self.finish_deleting()
        if budget_state != self._budget_state or not (self._path / BUDGET_STATE_FILE).exists():
            self._save(budget_state)
        if time.monotonic() - self._swept_at >= SWEEP_EVERY_SECONDS:
            self._swept_at = time.monotonic()
            expire_abandoned(self._path)

    def set_ttl(self, ttl: float) -> None:
        """Record the ttl in the lock file, for whoever finds the folder abandoned."""
        self._ttl = ttl
        if self._lock is not None:
            with suppress(OSError):  # A full or read-only disk is still worth reading.
                os.ftruncate(self._lock, 0)
                os.pwrite(self._lock, b"%r\n" % ttl, 0)

    def _hold_lock(self) -> None:
        """Hold the folder's lock. This also mends a folder that was emptied or removed."""
        if self._lock is None or not still_holds(self._lock, self._path):
            self.close()
            try:
                self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            except FileExistsError:  # The path is a file, or a broken link.
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
            self._lock = take_lock(self._path)
            self.set_ttl(self._ttl)

    def _save(self, budget_state: bytes) -> None:
        # Whatever has taken the draft's name is neither waited for nor written through.
        draft = self._path / f"{BUDGET_STATE_FILE}-draft"
        draft.unlink(missing_ok=True)
        draft.write_bytes(budget_state)
        draft.replace(self._path / BUDGET_STATE_FILE)
        self._budget_state = budget_state

    def _unlink(self, name: str) -> None:
        with suppress(FileNotFoundError, IsADirectoryError):
            (self._path / name).unlink()
        self._undeleted.remove(name)

    def _transfer(
        self,
        call: Callable[[int, Sequence[memoryview], int], int],
        path: Path,
        flags: int,
        buffers: Sequence[memoryview],
        offset: int,
    ) -> int:
        """Read or write a file, with O_DIRECT unless the file system refuses that."""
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


def take_lock(folder: Path) -> int:
    """Lock the folder for one agent. The lock ends with its process, however that ends."""
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while (lock := try_lock(folder)) is None:
        if time.monotonic() > deadline:
            raise FolderTaken(errno.EBUSY, "another agent is using it")
        time.sleep(0.05)
    return lock


def still_holds(lock: int, folder: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(lock), (folder / LOCK).stat())
    except FileNotFoundError:
        return False


def try_lock(folder: Path) -> int | None:
    """Return a descriptor that holds the folder's lock, or None if another holds it."""
    try:
        lock = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT | SAFE_OPEN_FLAGS, 0o600)
    except OSError:
        if not (folder / LOCK).exists():
            raise
        lock = os.open(folder / LOCK, os.O_RDONLY | SAFE_OPEN_FLAGS)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(lock)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return lock


def expire_abandoned(own: Path) -> None:
    """Expire departed agents' files. Each folder is judged by the ttl in its lock file."""
    deadline = time.monotonic() + MAX_SWEEP_SECONDS
    with suppress(OSError):
        for folder, ttl in _abandoned_folders(own):
            with suppress(OSError, ValueError):
                _expire(folder, float(ttl), deadline)


def _abandoned_folders(own: Path) -> Iterator[tuple[Path, bytes]]:
    """Yield the folders of agents that are gone, as after scaling in on a shared disk.

    `own` is `<path>/<agent>/<tier>`. Each folder comes with the text of its lock file.
    """
    agents = []
    with suppress(FileNotFoundError):
        agents = list(own.parent.parent.iterdir())
    for agent in agents:
        folder = agent / own.name
        with suppress(OSError):
            if agent == own.parent or agent.is_symlink() or folder.is_symlink():
                continue
            if (folder / LOCK).is_file() and (lock := try_lock(folder)) is not None:
                try:
                    text = os.read(lock, 64)
                finally:
                    os.close(lock)  # It is released at once, since its agent may be starting.
                yield folder, text


def _expire(folder: Path, ttl: float, deadline: float) -> None:
    for entry in own_files(folder):
        if time.monotonic() > deadline:
            return
        if time.time() - entry.stat().st_mtime >= ttl:
            Path(entry.path).unlink()


def _purge_folder(folder: Path, purges: Purges) -> None:
    with suppress(FileNotFoundError):  # A disk that has never been on has no folder.
        for entry in own_files(folder):
            # A draft or a damaged file may be anyone's, and is of use to nobody.
            with suppress(FileNotFoundError, DamagedHeader):
                if not purges.covers(_inspect(entry).tenancy):
                    continue
            Path(entry.path).unlink(missing_ok=True)


def _inspect(entry: os.DirEntry[str]) -> FoundFile:
    with _opened(Path(entry.path), os.O_RDONLY) as file:
        if hasattr(os, "posix_fadvise"):
            # Otherwise the kernel reads ahead into the blocks.
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
        header = read_header(lambda size: os.read(file, size))
        status = os.fstat(file)
    if header and (header.name, header.size) != (entry.name, status.st_size):
        raise DamagedHeader("it is another file's, or the file is cut short")
    return FoundFile(entry.name, status.st_size, status.st_mtime, header)


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    file = os.open(path, flags | SAFE_OPEN_FLAGS, 0o600)
    try:
        yield file
    finally:
        os.close(file)
