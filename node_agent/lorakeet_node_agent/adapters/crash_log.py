"""Notes on disk which files are being read, so that files which kill an agent are found out.

After one death, what was being read is read again alone. If the agent dies of that too, the files
are refused for a time that grows with each death, since its memory may be raised meanwhile.
"""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.digests import digest_from_hex, hex_of, short_digest

REFUSED_SECONDS = (0, 3600, 24 * 3600, 30 * 24 * 3600)
"""By how many deaths came before."""
_KEPT_SECONDS = 30 * 24 * 3600

log = logging.getLogger(__name__)


class Readings:
    def __init__(self, folder: Path) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Called when `checking_for` may have changed."""
        self._notes = folder / "reading"
        self._file = folder / "deaths.json"
        self._notes.mkdir(parents=True, exist_ok=True)
        # By digest: how many deaths in a row, and until when it is refused.
        self._deaths = self._load()
        self._elsewhere: dict[str, float] = {}
        self._active: Counter[str] = Counter()
        self._new: Counter[str] = Counter()
        self._door = asyncio.Lock()
        self._quiet = asyncio.Event()
        self._quiet.set()
        self._count_last_death()

    @property
    def fatal_files(self) -> tuple[tuple[str, float], ...]:
        """Those that this agent has died of, each with the end of its refusal."""
        now = time.time()
        return tuple((digest, until) for digest, (_, until) in self._deaths.items() if until > now)

    @property
    def checking_for(self) -> tuple[str, ...]:
        """The tenants whose files are being read for the first time."""
        return tuple(sorted(self._new))

    def adopt(self, fatal_files: Iterable[tuple[str, float]]) -> None:
        """Another agent's verdict stands while that agent is away."""
        now = time.time()
        known = self._elsewhere | dict(fatal_files)
        self._elsewhere = {digest: until for digest, until in known.items() if until > now}

    def refused_until(self, digest: str) -> float | None:
        _, until = self._deaths.get(digest, (0, 0.0))
        until = max(until, self._elsewhere.get(digest, 0.0))
        return until if until > time.time() else None

    @asynccontextmanager
    async def watch(
        self, digest: str, what: str, tenant: str = "", *, is_new: bool = True
    ) -> AsyncIterator[None]:
        """Raises AdapterRefused, unless this process has already read the files and lived."""
        if is_new and (until := self.refused_until(digest)):
            when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(until))
            raise AdapterRefused(
                "KillsAgents",
                f"an agent died twice while it read {what}, most likely for want of memory. "
                f"Save a smaller adapter, or give agents more memory before the next try at {when}",
            )
        async with self._turn(is_alone=digest in self._deaths):
            try:
                with self._noted(digest, tenant, is_new):
                    yield
            finally:
                if self._deaths.pop(digest, None):
                    self._save()

    @asynccontextmanager
    async def _turn(self, *, is_alone: bool) -> AsyncIterator[None]:
        async with self._door:
            if is_alone:
                await self._quiet.wait()
                yield
                return
        yield

    @contextmanager
    def _noted(self, digest: str, tenant: str, is_new: bool) -> Iterator[None]:
        note = self._notes / hex_of(digest)
        with suppress(OSError):  # A full disk must not stop what is stored from being served.
            note.touch()
        self._active[digest] += 1
        self._quiet.clear()
        self._count_new(tenant, is_new)
        try:
            yield
        finally:
            self._active -= Counter([digest])
            self._count_new(tenant, -is_new)
            if not self._active:
                self._quiet.set()
            if digest not in self._active:
                with suppress(OSError):
                    note.unlink()

    def _count_new(self, tenant: str, change: int) -> None:
        before = self.checking_for
        self._new += Counter({tenant: change})
        if self.checking_for != before:
            self.on_change()

    def _count_last_death(self) -> None:
        notes = list(self._notes.iterdir())
        for note in notes:
            digest = digest_from_hex(note.name)
            count, _ = self._deaths.get(digest, (0, 0.0))
            seconds = REFUSED_SECONDS[min(count, len(REFUSED_SECONDS) - 1)]
            self._deaths[digest] = (count + 1, time.time() + seconds)
            log.warning("the last process died while it read %s", short_digest(digest))
            note.unlink()
        if notes:
            self._save()

    def _load(self) -> dict[str, tuple[int, float]]:
        try:
            saved = json.loads(self._file.read_bytes())
        except (OSError, ValueError):
            return {}  # At worst, the same files are found out again.
        oldest = time.time() - _KEPT_SECONDS
        return {digest: (count, end) for digest, (count, end) in saved.items() if end > oldest}

    def _save(self) -> None:
        try:
            self._file.write_text(json.dumps(self._deaths))
        except OSError as error:
            log.warning("cannot save %s: %s", self._file, error.strerror)
