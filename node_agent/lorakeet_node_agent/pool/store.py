"""The agent's own copies of adapter files: `v1/<digest>/`, published whole and never changed."""

import asyncio
import errno
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path

from lorakeet_core.digests import (
    digest_from_hex,
    hex_of,
    is_digest,
    revision_digest,
    revision_files,
)
from lorakeet_core.errors import AdapterRefused
from lorakeet_core.quantities import format_size

LAYOUT = "v1"


class Need(IntEnum):
    """Files take room only from those that are needed less, and spare ones only free room."""

    SPARE = 0
    HISTORY = 1
    SERVED = 2


class Draft:
    """A folder for files on their way in."""

    def __init__(self, folder: Path, take_room: Callable[[int], None]) -> None:
        self.folder, self.reserved = folder, 0
        self._take_room = take_room

    def reserve(self, size: int) -> None:
        """Room for so many bytes in all. Raises AdapterRefused."""
        if size > self.reserved:
            self._take_room(size)
            self.reserved = size


class RevisionStore:
    def __init__(self, root: Path, limit: int) -> None:
        self.protected: Callable[[], Set[str]] = frozenset
        """The digests that may not give up their room."""
        self.history: Callable[[], Sequence[str]] = tuple
        """Those that give it up only after all the rest, in this order."""
        self.on_change: Callable[[], None] = lambda: None
        self._evicted: set[str] = set()
        self.limit = limit
        self._drafts: list[Draft] = []
        self._revisions, self._incoming = root / LAYOUT, root / "incoming"
        shutil.rmtree(self._incoming, ignore_errors=True)
        for folder in (self._revisions, self._incoming):
            folder.mkdir(parents=True, exist_ok=True)
        # Least recently used first.
        self._sizes = {
            digest: folder_size(folder)
            for folder in self._revisions.iterdir()
            if is_digest(digest := digest_from_hex(folder.name))
        }
        self.bytes = sum(self._sizes.values())

    def __contains__(self, digest: str) -> bool:
        return digest in self._sizes

    def digests(self) -> list[str]:
        return list(self._sizes)

    def path(self, digest: str) -> Path:
        if not is_digest(digest):
            raise AdapterRefused("InvalidDigest", "a revision's digest is malformed")
        return self._revisions / hex_of(digest)

    def touch(self, digest: str) -> None:
        if digest in self._sizes:
            self._sizes[digest] = self._sizes.pop(digest)

    async def verify(self, digest: str) -> bool:
        """Whether a sound copy is here. A damaged one is removed."""
        if digest not in self:
            return False
        try:
            if await asyncio.to_thread(revision_digest, self.path(digest)) == digest:
                return True
        except OSError:
            pass
        self.remove(digest)
        return False

    @contextmanager
    def draft(self, need: Need) -> Iterator[Draft]:
        """Unless it is published, it is erased."""
        with _full_disk_refused():
            folder = Path(tempfile.mkdtemp(dir=self._incoming))
            draft = Draft(folder, lambda size: self._make_room(draft, size, need))
            self._drafts.append(draft)
            try:
                yield draft
            finally:
                self._drafts.remove(draft)
                shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Path, digest: str) -> None:
        if digest not in self:
            draft.rename(self.path(digest))
            self._sizes[digest] = folder_size(self.path(digest))
            self.bytes += self._sizes[digest]
            self.on_change()

    def remove(self, digest: str) -> None:
        shutil.rmtree(self.path(digest), ignore_errors=True)
        if digest in self:
            self.bytes -= self._sizes.pop(digest)
            self.on_change()

    def take_evicted(self) -> set[str]:
        """Those that have given up their room since the last call."""
        evicted, self._evicted = self._evicted, set()
        return evicted

    def _make_room(self, draft: Draft, size: int, need: Need) -> None:
        reserved = sum(other.reserved for other in self._drafts if other is not draft)
        lacking = self.bytes + reserved + size - self.limit
        if lacking <= 0:
            return
        victims = self._victims(need)
        if sum(self._sizes[digest] for digest in victims) < lacking:
            raise AdapterRefused(
                "StoreFull",
                f"its {format_size(size)} do not fit in the agent's store "
                f"(adapters.diskSize is {format_size(self.limit)})",
            )
        for digest in victims:
            if lacking > 0:
                lacking -= self._sizes[digest]
                self._evicted.add(digest)
                self.remove(digest)

    def _victims(self, need: Need) -> list[str]:
        if need == Need.SPARE:
            return []
        protected, history = self.protected(), dict.fromkeys(self.history())
        spare = [digest for digest in self._sizes if digest not in history]
        if need > Need.HISTORY:
            spare += [digest for digest in history if digest in self]
        return [digest for digest in spare if digest not in protected]


@contextmanager
def _full_disk_refused() -> Iterator[None]:
    """Whoever was copying takes any failure for the fault of its source or peer."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
                message = f"the disk of the agent's store is full ({cause.strerror})"
                raise AdapterRefused("StoreFull", message) from None
            cause = cause.__context__
        raise


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in revision_files(folder))
