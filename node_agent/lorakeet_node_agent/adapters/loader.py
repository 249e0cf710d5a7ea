"""Brings a revision, by digest, to the disk store and to host RAM."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Set
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from lorakeet_core.errors import AdapterRefused, Failure, Unavailable
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import KnownRevision
from lorakeet_core.protocol.digests import adapter_weights, short_digest, tokenizer_files
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_core.protocol.tokenizer import SamplingDefaults
from lorakeet_core.runtime.tasks import SingleFlight
from lorakeet_node_agent.adapters.crash_log import CrashLog
from lorakeet_node_agent.adapters.fetcher import Fetcher
from lorakeet_node_agent.adapters.host_cache import HostCache
from lorakeet_node_agent.adapters.read_plans import ReadPlans
from lorakeet_node_agent.adapters.store import Draft, Need, RevisionStore
from lorakeet_node_agent.engines.base import Engine, HostAdapter
from lorakeet_node_agent.model.generation_config import GenerationConfig, read_generation_config
from lorakeet_node_agent.model.misfit import naming_both_models
from lorakeet_node_agent.stats import MovingRate

# An engine has threads for this many. The limit bounds the memory that reading takes.
READS_AT_ONCE = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedRevision:
    """What stays known of a checked revision when its weights leave RAM."""

    vocab_size: int
    has_tokenizer_files: bool
    footprint: Footprint
    invocation: tuple[int, ...]
    sampling_defaults: SamplingDefaults | None = None
    """Its own, or None if it has the base model's."""


@dataclass(eq=False)
class AdapterLoader:
    engine: Engine
    store: RevisionStore
    ram: HostCache
    fetcher: Fetcher
    crash_log: CrashLog
    on_change: Callable[[], None]
    base_generation_config: GenerationConfig = field(default_factory=GenerationConfig)
    model_name: str = ""

    def __post_init__(self) -> None:
        self.fetch_time = MovingRate()
        self.read_time = MovingRate()
        self.checked: dict[str, CheckedRevision] = {}
        self._plans = ReadPlans()
        self._reads: SingleFlight[str, HostAdapter] = SingleFlight()
        self._checks: SingleFlight[Path, HostAdapter] = SingleFlight()
        self._read_limit = asyncio.Semaphore(READS_AT_ONCE)
        self._tenant_limits: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def footprint(self, revision: RevisionId) -> Footprint:
        checked = self.checked.get(revision.digest)
        return checked.footprint if checked else ONE_SLOT

    def has(self, digest: str) -> bool:
        """Say whether the revision is in the store, and this process has found it fit to serve."""
        return digest in self.checked and digest in self.store

    @property
    def busy_digests(self) -> Set[str]:
        return self._reads.tasks.keys()

    async def get(self, revision: KnownRevision, *, in_demand: bool) -> HostAdapter:
        """Return the weights, fetching and checking them if need be. Raises AdapterRefused."""
        digest = revision.id.digest
        self.store.touch(digest)
        if self.has(digest) and (adapter := self.ram.get(digest)) is not None:
            return adapter
        adapter = await self._reads.run(digest, lambda: self._read(revision))
        if in_demand:
            self.ram.put(digest, adapter, namespace_of(revision.id.name), in_demand=True)
            self.on_change()
        return adapter

    async def accept(self, draft: Draft, digest: str) -> HostAdapter:
        """Check a source's files and move them into the store."""
        # The engine's thread reads on if the caller is cancelled, so the check must stay counted.
        check = partial(self._check, draft.folder, digest, draft.tenant)
        adapter = await self._checks.run(draft.folder, check)
        await self.store.verify(digest)
        self.store.publish(draft, digest)
        self._note_checked(digest, adapter, draft.tenant)
        return adapter

    def invalidate(self, digest: str) -> None:
        """Make the revision pass the engine's check again before it counts as stored."""
        self.checked.pop(digest, None)
        self._plans.remove(digest)
        self.ram.remove(digest)

    def keep_only(self, digests: Set[str], on_disk_only: Set[str]) -> None:
        for digest in set(self.ram.digests()) - digests - self.busy_digests:
            self.ram.remove(digest)
        for digest in set(self.store.digests()) - digests - on_disk_only - self.busy_digests:
            self.store.remove(digest)
        self.checked = {d: found for d, found in self.checked.items() if d in digests}
        self._plans.keep_only(self.checked)

    async def _read(self, revision: KnownRevision) -> HostAdapter:
        digest = revision.id.digest
        tenant = namespace_of(revision.id.name)
        started = time.monotonic()
        try:
            if (adapter := await self._read_by_plan(digest, tenant)) is None:
                adapter = await self._read_sound_copy(digest, tenant)
            if adapter is None:
                await self.fetcher.fetch(revision, Need.SERVED)
                self.fetch_time.add(time.monotonic() - started)
                started = time.monotonic()
                adapter = await self._check(self.store.path(digest), digest, tenant)
        except AdapterRefused:
            self.checked.pop(digest, None)
            self._plans.remove(digest)
            self.on_change()
            raise
        self.read_time.add(time.monotonic() - started)
        self._note_checked(digest, adapter, tenant)
        return adapter

    async def _read_by_plan(self, digest: str, tenant: str) -> HostAdapter | None:
        """Read files that this process has checked. The plan's checksum stands for the digest."""
        if not self.has(digest) or (plan := self._plans.get(digest)) is None:
            return None
        folder = self.store.path(digest)
        async with self._turn_to_read(folder, digest, tenant):
            return await plan.read(folder)

    async def _read_sound_copy(self, digest: str, tenant: str) -> HostAdapter | None:
        """Read the store's copy, or return None if that is missing or damaged."""
        if not await self.store.verify(digest):
            return None
        try:
            return await self._check(self.store.path(digest), digest, tenant)
        except AdapterRefused:
            # The copy may have been damaged while it waited for its turn.
            if await self.store.verify(digest):
                raise
            return None

    async def _check(self, folder: Path, digest: str, tenant: str) -> HostAdapter:
        async with self._turn_to_read(folder, digest, tenant):
            with naming_both_models(self.model_name):
                return await self.engine.read_adapter(folder)

    @asynccontextmanager
    async def _turn_to_read(self, folder: Path, digest: str, tenant: str) -> AsyncIterator[None]:
        """Each tenant queues few reads, so no other waits behind all of them."""
        own_limit = self._tenant_limits.setdefault(tenant, asyncio.Semaphore(READS_AT_ONCE))
        what = f"its {adapter_weights(folder).name}"
        watch = self.crash_log.watch(digest, what, tenant, is_new=digest not in self.checked)
        async with own_limit, self._read_limit, watch:
            yield

    def _note_checked(self, digest: str, adapter: HostAdapter, tenant: str) -> None:
        has_files = bool(tokenizer_files(self.store.path(digest)))
        defaults = self._own_sampling_defaults(digest) if has_files else None
        self.checked[digest] = CheckedRevision(
            adapter.vocab_size, has_files, adapter.footprint, adapter.invocation, defaults
        )
        self._plans.note(digest, adapter, tenant)
        if digest not in self.ram:
            self.ram.put(digest, adapter, tenant, in_demand=False)
        self.on_change()

    def _own_sampling_defaults(self, digest: str) -> SamplingDefaults | None:
        if checked := self.checked.get(digest):
            return checked.sampling_defaults
        base = self.base_generation_config
        config = read_generation_config(self.store.path(digest)).over(base)
        for warning in config.warnings:
            log.warning("revision %s: %s", short_digest(digest), warning)
        defaults = config.sampling_defaults()
        return None if defaults == base.sampling_defaults() else defaults


def refusal_for(error: Exception) -> Failure:
    """Describe any error, even a bug of ours, so that no Adapter is left pending for ever."""
    if isinstance(error, AdapterRefused):
        return error.failure
    if isinstance(error, Unavailable):
        return Failure("LoadFailed", str(error))
    log.error("loading an adapter failed", exc_info=error)
    return Failure("LoadFailed", repr(error)[:300])
