"""Works towards the desired state: keeps files, warms and pins revisions."""

import asyncio
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lorakeet_core.errors import SetupError, StaleDesiredState, Unavailable, WaitedTooLong
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.common import Overrides
from lorakeet_core.protocol.desired_state import (
    Credentials,
    DesiredChange,
    DesiredState,
    KnownRevision,
)
from lorakeet_core.protocol.digests import hex_of
from lorakeet_core.protocol.generate import DEFAULT_MAX_WAIT_SECONDS, SamplingParams
from lorakeet_core.protocol.load import RequestProgress
from lorakeet_core.protocol.purges import Purges
from lorakeet_core.runtime.backoff import backoff
from lorakeet_core.runtime.tasks import TaskSet
from lorakeet_core.storage.state_files import load_state, write_state
from lorakeet_node_agent.adapters.pool import AdapterPool
from lorakeet_node_agent.adapters.store import Needs
from lorakeet_node_agent.adapters.throttle import Pacer, Throttle
from lorakeet_node_agent.admission.ticket import Ticket
from lorakeet_node_agent.reconcile.prefetch import Prefetcher
from lorakeet_node_agent.reconcile.resolver import Resolver
from lorakeet_node_agent.sources.access import SourceAccess, SourceLocation
from lorakeet_node_agent.tokenizer.registry import RevisionTokenizers

TICK_SECONDS = 1.0
RETRY_SECONDS = 60.0
# The operator keeps an adapter off an agent that reports a failure of it, so reports must lapse.
FORGET_FAILURES_TICKS = 300
# Going through every revision takes the model's time, so it is rare unless something has changed.
SWEEP_TICKS = 30
# Admission paces trials. It gets only a few of each namespace, so none waits behind another's all.
QUEUED_TRIALS = 16

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Reconciler:
    agent_name: str
    pool: AdapterPool
    tokenizers: RevisionTokenizers
    access: SourceAccess
    state_file: Path
    on_change: Callable[[], None]
    """This is called for a new desired state, a new resolution, or a copy that was given up."""

    def __post_init__(self) -> None:
        self.received: DesiredState | None = None
        """The operator sent this to this process. `_desired` may be an old one from disk."""
        self._desired: DesiredState | None = None
        self._loader = self.pool.loader
        self._is_sweep_due = True
        self._listed: dict[RevisionId, KnownRevision] = {}
        self._held: list[RevisionId] = []
        self._storing = TaskSet(self._store)
        self._warming = TaskSet(self._warm)
        self._trying = TaskSet(self._try)
        self._saving = asyncio.Lock()
        # Background work is narrow, so that it leaves the disk and the cores to requests.
        self.pacer = Pacer()
        self._store_throttle = Throttle(1, self.pacer)
        self._trial_throttle = Throttle(QUEUED_TRIALS)
        self.resolver = Resolver(
            self.pool, self.access, self.tokenizers, self.pacer, self.on_change
        )
        self.prefetcher = Prefetcher(
            self.agent_name, self._loader, self.access, Throttle(1, self.pacer), self.on_change
        )

    def restore(self) -> None:
        """Follow the desired state on disk, if it can be read, until the operator sends one."""
        path = self.state_file
        try:
            saved = load_state(path, DesiredState)
        except SetupError:
            log.warning("%s cannot be read, so this agent waits for the operator's orders", path)
            return
        if saved:
            self._adopt(saved, _by_id(saved.revisions))

    @property
    def overrides(self) -> Overrides | None:
        """Return the overrides, or None if no operator has sent any, even to an earlier process."""
        desired = self._desired
        return desired.overrides if desired and not desired.overrides_unknown else None

    @property
    def purges(self) -> Purges | None:
        return self._desired.purges if self._desired else None

    @property
    def retired_in_use(self) -> tuple[RevisionId, ...]:
        return tuple(revision for revision in self.pool.leased if revision not in self._listed)

    async def apply(self, desired: DesiredState) -> None:
        await self._apply(desired, _by_id(desired.revisions))

    async def _apply(self, desired: DesiredState, listed: dict[RevisionId, KnownRevision]) -> None:
        if self._desired and desired.stamp < self._desired.stamp:
            raise StaleDesiredState(f"this agent already follows {self._desired.stamp}")
        if desired.overrides_unknown and (own := self.overrides) is not None:
            desired = replace(desired, overrides=own, overrides_unknown=False)
        if desired.purges is None:
            desired = replace(desired, purges=self.purges)
        self.received = desired
        self._adopt(desired, listed)
        async with self._saving:
            assert self._desired
            # Credentials stay in memory, and a source is not read without them.
            without_secrets = replace(self._desired, credentials=Credentials(), resolve=())
            try:
                await asyncio.to_thread(write_state, self.state_file, without_secrets)
            except OSError as error:  # A full disk must not stop the agent.
                log.warning("cannot save %s: %s", self.state_file, error.strerror)

    async def apply_change(self, change: DesiredChange) -> None:
        if self.received is None or self.received.stamp != change.base:
            raise StaleDesiredState(f"this agent does not hold {change.base}")
        revisions = self._listed | _by_id(change.state.revisions)
        for revision in change.dropped:
            revisions.pop(revision, None)
        await self._apply(replace(change.state, revisions=tuple(revisions.values())), revisions)

    def has_caught_up(self) -> bool:
        """Say whether each pin and file that the agent was told to hold is here, or has failed."""
        if self.received is None or not self.prefetcher.has_caught_up:
            return False
        holdings = self.pool.holdings()
        pins = set(self.received.pin) - self.pool.unpinnable
        return all(
            (held := holdings.get(revision))
            and (held.pinned or held.failure or revision not in pins)
            for revision in self._held
        )

    def sweep_soon(self) -> None:
        self._is_sweep_due = True

    def erase_deleted(self, namespaces: Set[str]) -> str | None:
        """Erase the files of these namespaces' deleted Adapters. Return what that waits for."""
        if self.received is None:
            return "the operator, which has not reached it"
        live = {revision.name for revision in self._listed}
        deleted = {
            revision
            for revision in self.pool.known
            if namespace_of(revision.name) in namespaces and revision.name not in live
        }
        self.pool.forget_retired(restart_grace=False, at_once=deleted)
        self._erase_unwanted()
        self.tokenizers.sync(self._held)
        if not deleted.isdisjoint(self.pool.known):
            return "replies that run on a deleted Adapter"
        known = {revision.digest for revision in self.pool.known}
        return None if self._loader.busy_digests <= known else "the read of a deleted Adapter"

    def store_needs(self) -> Needs:
        desired = self._desired or DesiredState()
        tenants: dict[str, set[str]] = {}
        for known in self.pool.known.values():
            for digest in (known.id.digest, *known.history):
                tenants.setdefault(digest, set()).add(namespace_of(known.id.name))
        held = sorted(self._held, key=self._eviction_rank)
        in_use = (*desired.pin, *desired.lingering, *self.pool.leased)
        return Needs(
            served=[*self.resolver.digests, *(revision.digest for revision in (*held, *in_use))],
            history=self.prefetcher.history_by_age(),
            deleted=set(desired.shelved),
            being_read=self._loader.busy_digests,
            last_copies=self._last_copies(held),
            tenants=tenants,
        )

    async def run(self) -> None:
        for tick in itertools.count(1):
            await asyncio.sleep(TICK_SECONDS)
            if self._desired is None:
                continue  # With no desired state yet, what is in the store may well be wanted.
            # A new agent hurries, since an upgrade waits for it.
            self.pacer.is_on = self.pacer.is_on or self.has_caught_up()
            if tick % FORGET_FAILURES_TICKS == 0:
                self.pool.forget_failures(but=set(self._held))
            self.pool.forget_retired(restart_grace=self._desired.keep_retired)
            if not self._is_sweep_due and tick % SWEEP_TICKS:
                continue
            self._is_sweep_due = False
            self._erase_unwanted()
            self.prefetcher.refresh()
            self.tokenizers.sync(self._held)
            self._store_what_is_missing()

    def close(self) -> None:
        for tasks in (self._storing, self._warming, self._trying):
            tasks.set_keys(())
        self.resolver.follow(())
        self.prefetcher.follow(())
        self.tokenizers.close()

    def _erase_unwanted(self) -> None:
        if self.received is None:
            return  # The state on disk may lack the newest revisions, if saving it failed.
        known = {revision.digest for revision in self.pool.known}
        # Even other agents' share of the history is kept, since a copy here may be the last one.
        history = {digest for each in self.pool.known.values() for digest in each.history}
        self._loader.keep_only(known | self.resolver.digests, history.union(self.received.shelved))

    def _adopt(self, desired: DesiredState, listed: dict[RevisionId, KnownRevision]) -> None:
        self._desired = desired
        self._listed = listed
        # A revision that this process never knew has no source, only peers and the archive.
        lingering = [
            self.pool.known.get(revision) or KnownRevision(revision, uri="")
            for revision in desired.lingering
        ]
        held = [known.id for known in desired.revisions if self.agent_name in known.holders]
        self._loader.fetcher.peers = desired.peers
        self._loader.crash_log.adopt(desired.fatal_files)
        self.access.update(desired.sources, desired.credentials)
        self.pool.desire(_by_id(lingering) | listed, desired)
        self._held = [r for r in (*desired.pin, *held) if r in self.pool.known]
        self.resolver.follow(desired.resolve, desired.unrecorded)
        self.prefetcher.follow(desired.revisions)
        trials = set(desired.trials)
        self._warming.set_keys(revision for revision in desired.warm if revision not in trials)
        self._trying.set_keys(desired.trials)
        self._store_what_is_missing()
        self.on_change()

    def _store_what_is_missing(self) -> None:
        self._storing.set_keys(r for r in self._held if not self.pool.is_stored(r))

    def _last_copies(self, in_eviction_order: list[RevisionId]) -> set[str]:
        """Return the unarchived digests to keep. Two holders each keep half of a tenant's."""
        groups: dict[tuple[str, tuple[str, ...]], list[RevisionId]] = defaultdict(list)
        for revision in dict.fromkeys(in_eviction_order):
            holders = tuple(sorted(self.pool.known[revision].holders))
            groups[namespace_of(revision.name), holders].append(revision)
        kept: set[RevisionId] = set()
        for (_, holders), group in groups.items():
            # With an odd count, the first holder may evict the one in the middle.
            middle = 1 if holders[:1] == (self.agent_name,) else 0
            may_go = (len(group) + middle) // 2 if len(holders) > 1 else 0
            kept.update(group[may_go:])
        return {revision.digest for revision in kept - self.prefetcher.archived()}

    def _eviction_rank(self, revision: RevisionId) -> int:
        """Rank files so that two holders evict from opposite ends, and one always keeps a copy."""
        number = int(hex_of(revision.digest), 16)
        is_first = self.agent_name == min(self.pool.known[revision].holders, default="")
        return number if is_first else 2**256 - number

    async def _store(self, revision: RevisionId) -> None:
        pause = TICK_SECONDS
        pauses = backoff(2 * TICK_SECONDS, RETRY_SECONDS)
        while True:
            location = SourceLocation.of(self.pool.known[revision])
            access_state = self.access.access_state(location)
            try:
                if not self.pool.is_stored(revision):
                    async with self._store_throttle.take(revision.name):
                        await self.pool.store(revision, in_demand=False)
            except Unavailable:
                pause = next(pauses)
            # This runs until it is cancelled, since a slot may yet fail to take what is stored.
            await self.access.pause(location, access_state, pause)

    async def _warm(self, revision: RevisionId) -> None:
        while not await self._load_once(revision, is_trial=False):  # noqa: ASYNC110
            await asyncio.sleep(5 * TICK_SECONDS)

    async def _try(self, revision: RevisionId) -> None:
        """Have the engine load a revision, once `_store` has brought its files at its own pace.

        No token is run. Every adapter runs on the same kernels and buffers, so one would show
        nothing more, and an error within a step would end vLLM and every reply in it.
        """
        while True:
            if self.pool.is_stored(revision):
                async with self._trial_throttle.take(revision.name):
                    if await self._load_once(revision, is_trial=True):
                        return
            await asyncio.sleep(TICK_SECONDS)

    async def _load_once(self, revision: RevisionId, *, is_trial: bool) -> bool:
        no_tokens = RequestProgress(0, SamplingParams(max_tokens=0))
        ticket = Ticket(revision, time.monotonic(), no_tokens, is_trial=is_trial)
        max_wait = math.inf if is_trial else DEFAULT_MAX_WAIT_SECONDS
        with suppress(Unavailable, WaitedTooLong):
            async with self.pool.lease(ticket, max_wait):
                self.pool.note_warmed(revision)
                return True
        return False


def _by_id(revisions: Iterable[KnownRevision]) -> dict[RevisionId, KnownRevision]:
    return {known.id: known for known in revisions}
