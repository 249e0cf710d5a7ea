"""Erases from the archive what no Adapter names any more."""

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
from lorakeet_operator.planner.model import Record

TICK_SECONDS = 5.0
# Longer than agents accept a retired revision, and than a status takes to be written.
DROPPED_SECONDS = 60.0
# What this process never knew may belong to Adapters that are yet to be restored from a backup.
STRAY_SECONDS = 24 * 3600.0
LISTING_SECONDS = 3600.0
OWNER_CHECK_SECONDS = 60.0

log = logging.getLogger(__name__)


class ArchiveGC:
    def __init__(self, open_archive: Callable[[], Awaitable[Archive]]) -> None:
        self.problem: Problem | None = None
        self._open = open_archive
        self._owner_checked_at = -math.inf
        self._records: Mapping[str, Record] | None = None
        self._due: dict[RevisionId, float] = {}
        self._strays: dict[RevisionId, float] = {}
        self._listed_at: float | None = None

    def note(self, before: Mapping[str, Record], records: Mapping[str, Record]) -> None:
        due = time.monotonic() + DROPPED_SECONDS
        for name, old in before.items():
            if (new := records.get(name)) is not old:
                for digest in _digests(old) - _digests(new):
                    self._due[RevisionId(name, digest)] = due
        if deleted := before.keys() - records.keys():
            known = (*self._due, *self._strays)
            self._due |= {revision: due for revision in known if revision.name in deleted}
        self._records = records

    async def run(self) -> None:
        outage = OutageLog(log, "tidying the archive")
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if self._records is None:
                continue
            try:
                await self._tidy()
                outage.ends()
            except AdapterRefused as error:
                if error.reason == FOREIGN:
                    self.problem = Problem("the archive", str(error))
                outage.begins(error)
                await asyncio.sleep(DROPPED_SECONDS)

    async def _tidy(self) -> None:
        await self._find_strays()
        due = [revision for revision, at in self._due.items() if at <= time.monotonic()]
        if due or time.monotonic() - self._owner_checked_at > OWNER_CHECK_SECONDS:
            # It may have been adopted since the last look.
            is_ours = await (await self._open()).is_ours()
            self._owner_checked_at = time.monotonic()
            self.problem = None
            if is_ours:
                await self._erase(due)

    async def _find_strays(self) -> None:
        if self._listed_at is None or time.monotonic() - self._listed_at > LISTING_SECONDS:
            for revision in await (await self._open()).revisions():
                if not self._is_named(revision):
                    self._strays.setdefault(revision, time.monotonic() + STRAY_SECONDS)
            self._listed_at = time.monotonic()
        for revision, at in self._strays.items():
            # An Adapter that was restored without its status may have no other copy of its history.
            if at <= time.monotonic() and revision.name not in (self._records or {}):
                self._due.setdefault(revision, at)

    async def _erase(self, revisions: list[RevisionId]) -> None:
        for revision in revisions:
            archive = await self._open()
            if self._due[revision] > time.monotonic() or self._may_come_back(revision):
                continue
            if not self._is_named(revision):
                await archive.erase(revision)
            del self._due[revision]
            self._strays.pop(revision, None)

    def _is_named(self, revision: RevisionId) -> bool:
        return revision.digest in _digests((self._records or {}).get(revision.name))

    def _may_come_back(self, revision: RevisionId) -> bool:
        """An agent that is reading the same files again has perhaps found them archived."""
        record = (self._records or {}).get(revision.name)
        rollouts = (record.rollout, record.canary.rollout) if record else ()
        return any(r and r.resolver and not (r.revision or r.refusal) for r in rollouts)


def _digests(record: Record | None) -> set[str]:
    if record is None:
        return set()
    rollouts = filter(None, (record.rollout, record.canary.rollout))
    coming = {digest for rollout in rollouts if (digest := rollout.wanted_digest)}
    return coming | {each.digest for each in record.revisions} | {p.digest for p in record.history}
