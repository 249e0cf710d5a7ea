"""Erases from the archive what no Adapter names any more."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping

from lorakeet_core.archive import Archive
from lorakeet_core.block_keys import RevisionId
from lorakeet_core.errors import AdapterRefused
from lorakeet_core.outage import Outage
from lorakeet_operator.planner.model import Record

TICK_SECONDS = 5.0
# Longer than agents accept a retired revision, and than a status takes to be written.
DROPPED_SECONDS = 60.0
# What this process never knew may belong to Adapters that are yet to be restored from a backup.
STRAY_SECONDS = 24 * 3600.0
LISTING_SECONDS = 3600.0

log = logging.getLogger(__name__)


class Archivist:
    def __init__(self, open_archive: Callable[[], Awaitable[Archive]]) -> None:
        self._open = open_archive
        self._records: Mapping[str, Record] | None = None
        self._due: dict[RevisionId, float] = {}
        self._listed_at: float | None = None

    def note(self, before: Mapping[str, Record], records: Mapping[str, Record]) -> None:
        due = time.monotonic() + DROPPED_SECONDS
        for name, old in before.items():
            if (new := records.get(name)) is not old:
                for digest in _digests(old) - _digests(new):
                    self._due[RevisionId(name, digest)] = due
        if deleted := before.keys() - records.keys():
            self._due |= {revision: due for revision in self._due if revision.name in deleted}
        self._records = records

    async def run(self) -> None:
        outage = Outage(log, "tidying the archive")
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if self._records is None:
                continue
            try:
                await self._find_strays()
                await self._erase_what_is_due()
                outage.ends()
            except AdapterRefused as error:
                outage.begins(error)
                await asyncio.sleep(DROPPED_SECONDS)

    async def _find_strays(self) -> None:
        if self._listed_at is None or time.monotonic() - self._listed_at > LISTING_SECONDS:
            for revision in await (await self._open()).revisions():
                if not self._is_named(revision):
                    self._due.setdefault(revision, time.monotonic() + STRAY_SECONDS)
            self._listed_at = time.monotonic()

    async def _erase_what_is_due(self) -> None:
        for revision in [r for r, due in self._due.items() if due <= time.monotonic()]:
            archive = await self._open()
            if self._due[revision] > time.monotonic() or self._may_come_back(revision):
                continue
            if not self._is_named(revision):
                await archive.erase(revision)
            del self._due[revision]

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
