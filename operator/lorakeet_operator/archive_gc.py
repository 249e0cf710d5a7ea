"""Garbage collection of the archive: erases the revisions that no Adapter refers to any more."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import Problem
from lorakeet_core.storage.archive import FOREIGN, Archive
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_operator.planner.changes import changed_keys
from lorakeet_operator.planner.model import Record

TICK_SECONDS = 5.0
# This is longer than agents accept a retired revision, and than a status takes to be written.
DROPPED_SECONDS = 60.0
# An orphan is a revision that this process never knew. Its Adapter may yet come back from a backup.
ORPHAN_SECONDS = 24 * 3600.0
LISTING_SECONDS = 3600.0
OWNER_CHECK_SECONDS = 60.0

log = logging.getLogger(__name__)


class ArchiveGC:
    """Erases a dropped revision after a short delay, and an orphan after a long one."""

    def __init__(self, open_archive: Callable[[], Awaitable[Archive]]) -> None:
        self.problem: Problem | None = None
        self._open = open_archive
        self._owner_checked_at = -math.inf
        self._listed_at = -math.inf
        self._has_records = False
        self._records: Mapping[str, Record] = {}
        self._due: dict[RevisionId, float] = {}
        self._orphans: dict[RevisionId, float] = {}

    def update(self, before: Mapping[str, Record], records: Mapping[str, Record]) -> None:
        """Take the records of a new plan, and schedule the erasure of what they have dropped."""
        due = time.monotonic() + DROPPED_SECONDS
        changed = changed_keys(before, records)
        for name in changed:
            for digest in _digests(before.get(name)) - _digests(records.get(name)):
                self._due[RevisionId(name, digest)] = due
        if deleted := {name for name in changed if name not in records}:
            known = (*self._due, *self._orphans)
            self._due |= {revision: due for revision in known if revision.name in deleted}
        self._records = records
        self._has_records = True

    async def run(self) -> None:
        outage = OutageLog(log, "tidying the archive")
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                await self.collect()
                outage.ends()
            except AdapterRefused as error:
                if error.reason == FOREIGN:
                    self.problem = Problem("the archive", str(error))
                outage.begins(error)
                await asyncio.sleep(DROPPED_SECONDS)

    async def collect(self) -> None:
        """Erase the revisions that are due, if the archive belongs to this installation."""
        if not self._has_records:
            return
        await self._find_orphans()
        due = [revision for revision, at in self._due.items() if at <= time.monotonic()]
        if due or time.monotonic() - self._owner_checked_at > OWNER_CHECK_SECONDS:
            # Another installation may have adopted the archive since the last check.
            is_ours = await (await self._open()).is_ours()
            self._owner_checked_at = time.monotonic()
            self.problem = None
            if is_ours:
                await self._erase(due)

    async def purge(self, namespace: str) -> None:
        """Erase the revisions of a namespace's deleted Adapters now. Raises AdapterRefused."""
        assert self._has_records
        archive = await self._open()
        deleted = list(filter(self._is_deleted, await archive.revisions(namespace)))
        if deleted and not await archive.is_ours():
            raise AdapterRefused(FOREIGN, "this installation has yet to claim it")
        # An Adapter may come back while the others are erased.
        for revision in filter(self._is_deleted, deleted):
            await archive.erase(revision)

    def _is_deleted(self, revision: RevisionId) -> bool:
        name = revision.name
        if name not in self._records:
            return True
        # Another Adapter may have taken the name since.
        is_dropped = revision in self._due and not self._is_referenced(revision)
        return is_dropped and not self._is_resolving(name)

    async def _find_orphans(self) -> None:
        if time.monotonic() - self._listed_at > LISTING_SECONDS:
            for revision in await (await self._open()).revisions():
                if not self._is_referenced(revision):
                    self._orphans.setdefault(revision, time.monotonic() + ORPHAN_SECONDS)
            self._listed_at = time.monotonic()
        for revision, at in self._orphans.items():
            # An Adapter that was restored without its status may have no other copy of its history.
            if at <= time.monotonic() and revision.name not in self._records:
                self._due.setdefault(revision, at)

    async def _erase(self, revisions: list[RevisionId]) -> None:
        for revision in revisions:
            archive = await self._open()
            if self._due[revision] > time.monotonic() or self._is_resolving(revision.name):
                continue
            if not self._is_referenced(revision):
                await archive.erase(revision)
            del self._due[revision]
            self._orphans.pop(revision, None)

    def _is_referenced(self, revision: RevisionId) -> bool:
        return revision.digest in _digests(self._records.get(revision.name))

    def _is_resolving(self, name: str) -> bool:
        """Return whether an agent is reading the adapter's source, and may rely on the archive."""
        rollouts = self._records[name].rollouts if name in self._records else []
        return any(r.resolver and not (r.revision or r.refusal) for r in rollouts)


def _digests(record: Record | None) -> set[str]:
    if record is None:
        return set()
    coming = {digest for rollout in record.rollouts if (digest := rollout.wanted_digest)}
    return coming | {each.digest for each in record.revisions} | {p.digest for p in record.history}
