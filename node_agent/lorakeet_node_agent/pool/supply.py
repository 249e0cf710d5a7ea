"""Brings a revision, by digest, to the disk store and to host RAM."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Set
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lorakeet_core.digests import REVISION_FILES, revision_digest, short_digest, tokenizer_files
from lorakeet_core.errors import AdapterRefused, Failure, LorakeetError
from lorakeet_core.tasks import SingleFlight
from lorakeet_core.wire import KnownRevision
from lorakeet_node_agent.averages import MovingRate
from lorakeet_node_agent.engine.interface import Engine, HostAdapter
from lorakeet_node_agent.pool.host_cache import HostCache
from lorakeet_node_agent.pool.sources import copy_source
from lorakeet_node_agent.pool.store import RevisionStore

log = logging.getLogger(__name__)


def refusal_for(error: Exception) -> Failure:
    """Even a fault of ours is reported, or the Adapter would be left pending for ever."""
    if isinstance(error, AdapterRefused):
        return error.failure
    log.error("loading an adapter failed", exc_info=error)
    return Failure("LoadFailed", repr(error)[:300])


class PeerClient(Protocol):
    async def revision_files(self, url: str, digest: str) -> dict[str, int]: ...

    def revision_file(self, url: str, digest: str, name: str) -> AsyncGenerator[bytes, None]: ...


@dataclass(frozen=True)
class Traits:
    """What stays known of a checked revision when its weights leave RAM."""

    vocab_size: int
    has_tokenizer_files: bool


class Supply:
    def __init__(
        self, engine: Engine, store: RevisionStore, ram: HostCache, client: PeerClient
    ) -> None:
        self.store, self.ram = store, ram
        self.peers: Mapping[str, str] = {}
        self.on_change: Callable[[], None] = lambda: None
        self.fetch_time, self.read_time = MovingRate(), MovingRate()
        self._engine, self._client = engine, client
        self.checked: dict[str, Traits] = {}
        self._reads: SingleFlight[str, HostAdapter] = SingleFlight()

    def has(self, digest: str) -> bool:
        """Whether it is in the store, and this process has found it fit to serve."""
        return digest in self.checked and digest in self.store

    @property
    def busy_digests(self) -> Set[str]:
        return self._reads.flights.keys()

    async def get(self, revision: KnownRevision, *, in_demand: bool) -> HostAdapter:
        """Raises AdapterRefused."""
        digest = revision.id.digest
        self.store.touch(digest)
        if self.has(digest) and (adapter := self.ram.get(digest)) is not None:
            return adapter
        adapter = await self._reads.run(digest, lambda: self._read(revision))
        if in_demand:
            self.ram.put(digest, adapter, in_demand=True)
            self.on_change()
        return adapter

    async def accept(self, draft: Path) -> tuple[str, HostAdapter]:
        """Check a source's files and move them into the store, under the digest that it returns."""
        adapter = await self._engine.read_adapter(draft)
        digest = await asyncio.to_thread(revision_digest, draft)
        await self.store.verify(digest)
        self.store.publish(draft, digest)
        self._note_checked(digest, adapter)
        return digest, adapter

    def keep_only(self, digests: Set[str]) -> None:
        unwanted = {*self.store.digests(), *self.ram.digests()} - digests - self.busy_digests
        for digest in unwanted:
            self.store.remove(digest)
            self.ram.remove(digest)
        self.checked = {d: traits for d, traits in self.checked.items() if d in digests}

    async def _read(self, revision: KnownRevision) -> HostAdapter:
        digest = revision.id.digest
        started = time.monotonic()
        try:
            if not await self.store.verify(digest):
                await self._fetch(revision)
                self.fetch_time.add(time.monotonic() - started)
                started = time.monotonic()
            adapter = await self._engine.read_adapter(self.store.path(digest))
        except AdapterRefused:
            self.checked.pop(digest, None)
            self.on_change()
            raise
        self.read_time.add(time.monotonic() - started)
        self._note_checked(digest, adapter)
        return adapter

    def _note_checked(self, digest: str, adapter: HostAdapter) -> None:
        self.checked[digest] = Traits(
            adapter.vocab_size, bool(tokenizer_files(self.store.path(digest)))
        )
        if digest not in self.ram:
            self.ram.put(digest, adapter, in_demand=False)
        self.on_change()

    async def _fetch(self, revision: KnownRevision) -> None:
        """Peers come first, since the source may have been overwritten."""
        digest = revision.id.digest
        for name, url in sorted(self.peers.items(), key=lambda p: p[0] not in revision.holders):
            try:
                return await self._copy_from_peer(url, digest)
            except (LorakeetError, OSError) as error:
                log.debug("no copy of %s from %s: %s", digest, name, error)
        try:
            async with copy_source(revision.uri, self.store, revision.prefixes) as draft:
                await self._publish(draft, digest)
        except AdapterRefused as error:
            if error.reason == "StoreFull":
                raise
            raise AdapterRefused(
                "RevisionLost",
                f"no agent has revision {short_digest(digest)}, nor has its source ({error}). "
                "Change source.version to read the source again",
            ) from None

    async def _copy_from_peer(self, url: str, digest: str) -> None:
        sizes = await self._client.revision_files(url, digest)
        with self.store.draft(sum(sizes.values())) as draft:
            for name in sizes.keys() & REVISION_FILES:
                with (draft / name).open("wb") as file:
                    async with aclosing(self._client.revision_file(url, digest, name)) as chunks:
                        async for chunk in chunks:
                            await asyncio.to_thread(file.write, chunk)
            await self._publish(draft, digest)

    async def _publish(self, draft: Path, digest: str) -> None:
        if await asyncio.to_thread(revision_digest, draft) != digest:
            raise AdapterRefused("DigestMismatch", "its files have changed")
        self.store.publish(draft, digest)
