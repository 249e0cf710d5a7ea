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

# Files are refused for this long after their first, second, third and any later death.
REFUSED_SECONDS = (0, 3600, 24 * 3600, 30 * 24 * 3600)
_KEPT_SECONDS = 30 * 24 * 3600

log = logging.getLogger(__name__)


class CrashLog:
    def __init__(self, folder: Path, on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is called when `checking_for` has changed."""
        self._on_change = on_change
        self._notes = folder / "reading"
        self._file = folder / "deaths.json"
        self._notes.mkdir(parents=True, exist_ok=True)
        # This maps a digest to its deaths in a row, and to the end of its refusal.
        self._deaths = self._load()
        self._refused_elsewhere: dict[str, float] = {}
        self._active: Counter[str] = Counter()
        self._new: Counter[str] = Counter()
        self._lock = asyncio.Lock()
        self._is_idle = asyncio.Event()
        self._is_idle.set()
        self._count_last_death()

    @property
    def fatal_files(self) -> tuple[tuple[str, float], ...]:
        """List the digests that this agent has died of, each with the end of its refusal."""
        now = time.time()
        return tuple((digest, until) for digest, (_, until) in self._deaths.items() if until > now)

    @property
    def checking_for(self) -> tuple[str, ...]:
        """List the tenants whose files are being read for the first time."""
        return tuple(sorted(self._new))

    def adopt(self, fatal_files: Iterable[tuple[str, float]]) -> None:
        """Take over other agents' refusals, which stand even while those agents are away."""
        now = time.time()
        known = self._refused_elsewhere | dict(fatal_files)
        self._refused_elsewhere = {digest: until for digest, until in known.items() if until > now}

    def refused_until(self, digest: str) -> float | None:
        _, until = self._deaths.get(digest, (0, 0.0))
        until = max(until, self._refused_elsewhere.get(digest, 0.0))
        return until if until > time.time() else None

    @asynccontextmanager
    async def watch(
        self, digest: str, what: str, tenant: str = "", *, is_new: bool = True
    ) -> AsyncIterator[None]:
        """Note a read. Files that kill agents raise AdapterRefused, if new to this process."""
        if is_new and (until := self.refused_until(digest)):
            when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(until))
            raise AdapterRefused(
                "KillsAgents",
                f"an agent died twice while it read {what}, most likely for want of memory. "
                f"Save a smaller adapter, or give agents more memory before the next try at {when}",
            )
        async with self._exclusive_if(digest in self._deaths):
            with self._noted(digest, tenant, is_new):
                yield

    @asynccontextmanager
    async def _exclusive_if(self, is_suspect: bool) -> AsyncIterator[None]:
        async with self._lock:
            if is_suspect:
                await self._is_idle.wait()
                yield
                return
        yield

    @contextmanager
    def _noted(self, digest: str, tenant: str, is_new: bool) -> Iterator[None]:
        note = self._notes / hex_of(digest)
        with suppress(OSError):  # A full disk must not stop what is stored from being served.
            note.touch()
        self._active[digest] += 1
        self._is_idle.clear()
        new = Counter([tenant] if is_new else [])
        self._set_new(self._new + new)
        try:
            yield
        finally:
            self._active -= Counter([digest])
            self._set_new(self._new - new)
            if not self._active:
                self._is_idle.set()
            if digest not in self._active:
                with suppress(OSError):
                    note.unlink()
            if self._deaths.pop(digest, None):
                self._save()

    def _set_new(self, new: Counter[str]) -> None:
        before = self.checking_for
        self._new = new
        if self.checking_for != before:
            self._on_change()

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
