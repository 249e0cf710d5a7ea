"""Works towards the desired state: keeps files, warms and pins revisions."""

import asyncio
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lorakeet_core.errors import SetupError, StaleOrder, Unavailable, WaitedTooLong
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
from lorakeet_core.protocol.load import Progress
from lorakeet_core.runtime.tasks import TaskSet
from lorakeet_core.storage.state_files import load_state, write_state
from lorakeet_node_agent.adapters.loader import AdapterLoader
from lorakeet_node_agent.adapters.pool import AdapterPool
from lorakeet_node_agent.adapters.store import Needs
from lorakeet_node_agent.adapters.throttle import Pace, Throttle
from lorakeet_node_agent.admission.ticket import Ticket
from lorakeet_node_agent.reconcile.prefetch import Prefetcher
from lorakeet_node_agent.reconcile.resolver import Resolver
from lorakeet_node_agent.sources.access import Place, SourceAccess
from lorakeet_node_agent.tokenizer.registry import RevisionTokenizers

TICK_SECONDS = 1.0
RETRY_SECONDS = 60.0
# The operator keeps an adapter off an agent that reports a failure of it, so reports must lapse.
FORGIVING_TICKS = 300
# Going through every revision takes the model's time, so it is rare unless something has changed.
SWEEP_TICKS = 30

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        name: str,
        pool: AdapterPool,
        loader: AdapterLoader,
        tokenizers: RevisionTokenizers,
        access: SourceAccess,
        state_file: Path,
    ) -> None:
        self.orders: DesiredState | None = None
        """The last that this process was sent. Those on disk may be long out of date."""
        self.on_change: Callable[[], None] = lambda: None
        self._is_sweep_due = True
        self._name = name
        self._pool = pool
        self._loader = loader
        self._tokenizers = tokenizers
        self._access = access
        self._state_file = state_file
        self._desired: DesiredState | None = None
        self._listed: set[RevisionId] = set()
        self._held: list[RevisionId] = []
        self._storing = TaskSet(self._store)
        self._warming = TaskSet(self._warm)
        # Background work is narrow, so that it leaves the disk and the cores to requests.
        self.pace = Pace()
        self._store_turns = Throttle(1, self.pace)
        self.resolver = Resolver(loader, access, tokenizers, self.pace)
        self.resolver.on_found = pool.forget_loss
        self.prefetcher = Prefetcher(name, loader, access, Throttle(1, self.pace))
        self._saving = asyncio.Lock()
        loader.store.needs = self._needs
        if saved := _load_orders(state_file):
            self._adopt(saved)

    @property
    def overrides(self) -> Overrides | None:
        """None if no operator has told it any, not even in the orders on disk."""
        desired = self._desired
        return desired.overrides if desired and not desired.overrides_unknown else None

    @property
    def retired_in_use(self) -> tuple[RevisionId, ...]:
        return tuple(revision for revision in self._pool.leased if revision not in self._listed)

    async def apply(self, desired: DesiredState) -> None:
        if self._desired and desired.stamp < self._desired.stamp:
            raise StaleOrder(f"this agent already follows {self._desired.stamp}")
        if desired.overrides_unknown and (own := self.overrides) is not None:
            desired = replace(desired, overrides=own, overrides_unknown=False)
        self.orders = desired
        self._adopt(desired)
        async with self._saving:
            assert self._desired
            # Credentials stay in memory, and a source is not read without them.
            lasting = replace(self._desired, credentials=Credentials(), resolve=())
            await asyncio.to_thread(_save_orders, self._state_file, lasting)

    async def apply_change(self, change: DesiredChange) -> None:
        if self.orders is None or self.orders.stamp != change.base:
            raise StaleOrder(f"this agent does not hold {change.base}")
        revisions = {known.id: known for known in (*self.orders.revisions, *change.state.revisions)}
        for revision in change.dropped:
            revisions.pop(revision, None)
        await self.apply(replace(change.state, revisions=tuple(revisions.values())))

    def has_caught_up(self) -> bool:
        """Whether each pin and file that it was told to hold is here, or has failed."""
        if self.orders is None or not self.prefetcher.has_caught_up:
            return False
        holdings = self._pool.holdings()
        pins = set(self.orders.pin) - self._pool.unpinnable
        return all(
            (held := holdings.get(revision))
            and (held.pinned or held.failure or revision not in pins)
            for revision in self._held
        )

    def sweep_soon(self) -> None:
        self._is_sweep_due = True

    async def run(self) -> None:
        for tick in itertools.count(1):
            await asyncio.sleep(TICK_SECONDS)
            if self._desired is None:
                continue  # With no orders yet, what is in the store may well be wanted.
            # A new agent hurries, since an upgrade waits for it.
            self.pace.is_on = self.pace.is_on or self.has_caught_up()
            if tick % FORGIVING_TICKS == 0:
                self._pool.forget_failures(but=set(self._held))
            if self._desired.keep_retired:
                self._pool.reprieve_retired()
            self._pool.forget_retired()
            if not self._is_sweep_due and tick % SWEEP_TICKS:
                continue
            self._is_sweep_due = False
            self._erase_unwanted()
            self.prefetcher.refresh()
            self._tokenizers.keep_up(self._held)
            self._store_what_is_missing()

    def close(self) -> None:
        for tasks in (self._storing, self._warming):
            tasks.want(())
        self.resolver.follow(())
        self.prefetcher.follow(())
        self._tokenizers.close()

    def _erase_unwanted(self) -> None:
        if self.orders is None:
            return  # The orders on disk may lack the newest revisions, if they could not be saved.
        known = {revision.digest for revision in self._pool.known}
        # Not only our own share: a copy here may be the last one.
        history = {digest for each in self._pool.known.values() for digest in each.history}
        self._loader.keep_only(known | self.resolver.digests, history.union(self.orders.shelved))

    def _adopt(self, desired: DesiredState) -> None:
        self._desired = desired
        self._listed = {known.id for known in desired.revisions}
        # One that this process never knew has no source, and comes from a peer or the archive.
        lingering = [
            self._pool.known.get(revision) or KnownRevision(revision, uri="")
            for revision in desired.lingering
        ]
        held = [known.id for known in desired.revisions if self._name in known.holders]
        self._loader.fetcher.peers = desired.peers
        self._loader.readings.adopt(desired.fatal_files)
        self._access.update(desired.sources, desired.credentials)
        self._pool.forget_warmed(but=desired.warm)
        self._pool.desire((*lingering, *desired.revisions), desired.pin)
        self._held = [r for r in (*desired.pin, *held) if r in self._pool.known]
        self.resolver.follow(desired.resolve)
        self.prefetcher.follow(desired.revisions)
        self._warming.want(desired.warm)
        self._store_what_is_missing()
        self.on_change()

    def _store_what_is_missing(self) -> None:
        self._storing.want(r for r in self._held if not self._pool.is_stored(r))

    def _needs(self) -> Needs:
        desired = self._desired or DesiredState()
        tenants: dict[str, set[str]] = {}
        for known in self._pool.known.values():
            for digest in (known.id.digest, *known.history):
                tenants.setdefault(digest, set()).add(namespace_of(known.id.name))
        held = sorted(self._held, key=self._place_in_line)
        in_use = (*desired.pin, *desired.lingering, *self._pool.leased)
        return Needs(
            served=[*self.resolver.digests, *(revision.digest for revision in (*held, *in_use))],
            history=self.prefetcher.history_by_age(),
            shelved=set(desired.shelved),
            being_read=self._loader.busy_digests,
            last_copies=self._last_copies(held),
            tenants=tenants,
        )

    def _last_copies(self, in_line: list[RevisionId]) -> set[str]:
        """With no copy in the archive, two holders each answer for half of a tenant's revisions."""
        lines: dict[tuple[str, tuple[str, ...]], list[RevisionId]] = defaultdict(list)
        for revision in dict.fromkeys(in_line):
            holders = tuple(sorted(self._pool.known[revision].holders))
            lines[namespace_of(revision.name), holders].append(revision)
        kept: set[RevisionId] = set()
        for (_, holders), line in lines.items():
            is_first = holders[:1] == (self._name,)
            may_go = (len(line) + is_first) // 2 if len(holders) > 1 else 0
            kept.update(line[may_go:])
        return {revision.digest for revision in kept - self.prefetcher.archived()}

    def _place_in_line(self, revision: RevisionId) -> int:
        """Two holders give up a tenant's files from opposite ends, so that each keeps a copy."""
        number = int(hex_of(revision.digest), 16)
        is_first = self._name == min(self._pool.known[revision].holders, default="")
        return number if is_first else 2**256 - number

    async def _store(self, revision: RevisionId) -> None:
        pause = TICK_SECONDS
        while True:
            place = Place.of(self._pool.known[revision])
            terms = self._access.terms(place)
            try:
                if not self._pool.is_stored(revision):
                    async with self._store_turns.take(revision.name):
                        await self._pool.store(revision, in_demand=False)
            except Unavailable:
                pause = min(2 * pause, RETRY_SECONDS)
            # Runs until it is no longer wanted, since a slot may yet fail to take what is stored.
            await self._access.pause(place, terms, pause)

    async def _warm(self, revision: RevisionId) -> None:
        while True:
            with suppress(Unavailable, WaitedTooLong):
                ticket = Ticket(
                    revision, time.monotonic(), Progress(0, SamplingParams(max_tokens=0))
                )
                async with self._pool.lease(ticket, DEFAULT_MAX_WAIT_SECONDS):
                    return self._pool.note_warmed(revision)
            await asyncio.sleep(5 * TICK_SECONDS)


def _load_orders(path: Path) -> DesiredState | None:
    """The operator sends them again, so a file that cannot be read stops nothing."""
    try:
        return load_state(path, DesiredState)
    except SetupError:
        log.warning("%s cannot be read, so this agent waits for the operator's orders", path)
        return None


def _save_orders(path: Path, orders: DesiredState) -> None:
    """A full disk must not stop the agent, so a failure is only logged."""
    try:
        write_state(path, orders)
    except OSError as error:
        log.warning("cannot save %s: %s", path, error.strerror)
