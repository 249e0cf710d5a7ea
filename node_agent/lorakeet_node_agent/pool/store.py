"""The agent's own copies of adapter files: `v1/<digest>/`, published whole and never changed."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from pathlib import Path

from lorakeet_core.digests import is_digest, revision_digest, revision_files
from lorakeet_core.errors import AdapterRefused
from lorakeet_core.quantities import format_size

LAYOUT = "v1"


class RevisionStore:
    def __init__(self, root: Path, limit: int) -> None:
        self.protected: Callable[[], Set[str]] = frozenset
        """The digests that may not give up their room."""
        self._limit = limit
        self._reserved = 0
        self._revisions, self._incoming = root / LAYOUT, root / "incoming"
        shutil.rmtree(self._incoming, ignore_errors=True)
        for folder in (self._revisions, self._incoming):
            folder.mkdir(parents=True, exist_ok=True)
        # Least recently used first.
        self._sizes = {
            digest: folder_size(folder)
            for folder in self._revisions.iterdir()
            if is_digest(digest := f"sha256:{folder.name}")
        }

    def __contains__(self, digest: str) -> bool:
        return digest in self._sizes

    def digests(self) -> list[str]:
        return list(self._sizes)

    def path(self, digest: str) -> Path:
        if not is_digest(digest):
            raise AdapterRefused("InvalidDigest", "a revision's digest is malformed")
        return self._revisions / digest.removeprefix("sha256:")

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
    def draft(self, size: int) -> Iterator[Path]:
        """An empty folder with room for `size` bytes. Unless it is published, it is erased."""
        self._make_room(size)
        folder = Path(tempfile.mkdtemp(dir=self._incoming))
        self._reserved += size
        try:
            yield folder
        finally:
            self._reserved -= size
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Path, digest: str) -> None:
        if digest not in self:
            draft.rename(self.path(digest))
            self._sizes[digest] = folder_size(self.path(digest))

    def remove(self, digest: str) -> None:
        self._sizes.pop(digest, None)
        shutil.rmtree(self.path(digest), ignore_errors=True)

    def _make_room(self, size: int) -> None:
        lacking = sum(self._sizes.values()) + self._reserved + size - self._limit
        if lacking <= 0:
            return
        protected = self.protected()
        spare = [digest for digest in self._sizes if digest not in protected]
        if sum(self._sizes[digest] for digest in spare) < lacking:
            raise AdapterRefused(
                "StoreFull",
                f"its {format_size(size)} do not fit in the agent's store "
                f"(adapters.diskSize is {format_size(self._limit)})",
            )
        for digest in spare:
            if lacking > 0:
                lacking -= self._sizes[digest]
                self.remove(digest)


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in revision_files(folder))
