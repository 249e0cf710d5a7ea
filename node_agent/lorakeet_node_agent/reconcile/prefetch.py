"""Makes copies that no request needs yet: of history, of adapters in demand, and in the archive."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, repeat

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import KnownRevision
from lorakeet_core.runtime.backoff import backoff
from lorakeet_core.runtime.tasks import TaskSet
from lorakeet_core.storage.archive import Archive
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_node_agent.adapters.loader import AdapterLoader
from lorakeet_node_agent.adapters.store import Need
from lorakeet_node_agent.adapters.throttle import Throttle
from lorakeet_node_agent.sources.access import SourceAccess

FIRST_PAUSE_SECONDS = 2.0
MAX_PAUSE_SECONDS = 300.0
ATTEMPTS = 3
ARCHIVE_CHECK_SECONDS = 30.0
# Each check looks again at this many copies, since a bucket charges for every listing.
ARCHIVE_RECHECKS = 20
# New revisions' own copies matter more, so each new revision delays the spare copies a little.
DELAY_SECONDS_EACH = 0.1
MOST_DELAY_SECONDS = 20.0
MOST_DELAYS = 6

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Prefetcher:
    agent_name: str
    loader: AdapterLoader
    access: SourceAccess
    throttle: Throttle
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self._store = self.loader.store
        self._held: list[KnownRevision] = []
        # This maps a former revision's digest to the current revision that lists it.
        self._history: dict[str, KnownRevision] = {}
        self._in_demand: dict[str, KnownRevision] = {}
        self._missed: set[str] = set()
        # Each key has its archive's uri. The one that was checked longest ago is first.
        self._archived: dict[tuple[str, RevisionId], None] = {}
        self._listed = 0
        self._spares_start_at = 0.0
        self._history_tasks = TaskSet(self._fetch_history)
        self._spare_tasks = TaskSet(self._fetch_spare)

    def follow(self, revisions: Sequence[KnownRevision]) -> None:
        if (added := len(revisions) - self._listed) > 0:
            now = time.monotonic()
            delay = max(self._spares_start_at - now, 0) + added * DELAY_SECONDS_EACH
            self._spares_start_at = now + min(delay, MOST_DELAY_SECONDS)
        self._listed = len(revisions)
        self._held = []
        self._in_demand = {}
        for known in revisions:
            if self.agent_name in known.holders:
                self._held.append(known)
            elif known.in_demand:
                self._in_demand[known.id.digest] = known
        self._history = {digest: known for known in self._held for digest in known.history}
        self._missed.intersection_update(self._history)
        self.refresh()

    def refresh(self) -> None:
        # Otherwise history and the copy that took its room would go on replacing each other.
        self._missed |= self._store.take_evicted() & self._history.keys()
        self._history_tasks.set_keys(
            digest for digest in self._history if digest not in self._store
        )
        self._spare_tasks.set_keys(d for d in self._in_demand if not self.loader.has(d))

    @property
    def has_caught_up(self) -> bool:
        return all(digest in self._store or digest in self._missed for digest in self._history)

    def copies(self) -> dict[str, bool]:
        return dict.fromkeys(self._missed, False) | dict.fromkeys(self._store.digests(), True)

    def archived(self) -> set[RevisionId]:
        """Return the revisions that were in the archive when it was last checked."""
        return {revision for _, revision in self._archived} if self.access.has_archive else set()

    def history_by_age(self) -> list[str]:
        """List the digests of former revisions, the furthest back first."""
        return sorted(self._history, key=lambda d: -self._history[d].history.index(d))

    async def fill_archive(self) -> None:
        """Keep archiving revisions from before there was an archive, and any that it has lost."""
        outage = OutageLog(log, "filling the archive")
        while True:
            await asyncio.sleep(ARCHIVE_CHECK_SECONDS)
            try:
                if archive := await self.access.archive():
                    await archive.claim()
                    await self._fill(archive)
                outage.ends()
            except (AdapterRefused, OSError) as error:
                outage.begins(error)

    async def _fill(self, archive: Archive) -> None:
        ours = {
            (archive.uri, RevisionId(known.id.name, digest))
            for known in self._held
            for digest in (known.id.digest, *known.history)
        }
        archived = [key for key in self._archived if key in ours]
        to_recheck = archived[:ARCHIVE_RECHECKS]
        self._archived = dict.fromkeys(archived)
        for key in (*to_recheck, *ours.difference(archived)):
            _, revision = key
            async with self.throttle.take(revision.name):
                if revision.digest not in self._store:
                    self._archived.pop(key, None)
                    continue
                was_missing = await archive.write(revision, self._store.path(revision.digest))
            if was_missing and key in self._archived:
                self._archived.clear()  # Others may have gone with it, so all are checked next.
            self._archived.pop(key, None)
            self._archived[key] = None

    async def _fetch_history(self, digest: str) -> None:
        pauses: Iterable[float] = chain([0.0], backoff(FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS))
        if digest in self._missed:
            pauses = repeat(MAX_PAUSE_SECONDS)
        # This runs until it is cancelled, since the copy may be evicted at once.
        for attempt, pause in enumerate(pauses, 1):
            await asyncio.sleep(pause)
            current = self._history[digest]
            past = replace(current, id=RevisionId(current.id.name, digest))
            try:
                async with self.throttle.take(past.id.name):
                    await self.loader.fetcher.fetch(past, Need.HISTORY)
                self._missed.discard(digest)
            except AdapterRefused as error:
                log.debug("no copy of %s: %s", digest, error)
                # Once it is reported, the agent that has the last copy may erase it.
                is_final = error.reason == "StoreFull" or attempt >= ATTEMPTS
                if is_final and digest not in self._missed:
                    self._missed.add(digest)
                    self.on_change()

    async def _fetch_spare(self, digest: str) -> None:
        for _ in range(MOST_DELAYS):
            await asyncio.sleep(max(self._spares_start_at - time.monotonic(), 0))
        for pause in backoff(FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS):
            # Whatever fails here is reported when a request runs into it.
            with suppress(Exception):
                known = self._in_demand[digest]
                async with self.throttle.take(known.id.name):
                    await self.loader.fetcher.fetch(known, Need.SPARE)
                    await self.loader.get(known, in_demand=False)
            await asyncio.sleep(pause)
