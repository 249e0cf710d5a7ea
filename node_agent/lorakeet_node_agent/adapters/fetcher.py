"""Brings a revision's files to the store by digest: from a peer, the archive or its source."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Protocol
from weakref import WeakValueDictionary

from lorakeet_core.errors import AdapterRefused, LorakeetError
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import KnownRevision
from lorakeet_core.protocol.digests import (
    REVISION_FILES,
    path_to_write,
    revision_digest,
    short_digest,
)
from lorakeet_node_agent.adapters.store import Draft, Need, RevisionStore
from lorakeet_node_agent.adapters.throttle import Throttle

PEER_COPIES = 8
REMOTE_COPIES = 4

log = logging.getLogger(__name__)


class PeerClient(Protocol):
    async def revision_files(self, url: str, digest: str) -> dict[str, int]: ...

    def revision_file(self, url: str, digest: str, name: str) -> AsyncGenerator[bytes, None]: ...


class Remote(Protocol):
    @property
    def has_archive(self) -> bool: ...

    async def copy_archived(self, revision: RevisionId, draft: Draft) -> None: ...

    async def copy_source(self, revision: KnownRevision, draft: Draft) -> None: ...


class Fetcher:
    def __init__(self, store: RevisionStore, client: PeerClient, remote: Remote) -> None:
        self.peers: Mapping[str, str] = {}
        self._store = store
        self._client = client
        self._remote = remote
        self._peer_limit = asyncio.Semaphore(PEER_COPIES)
        self._remote_throttle = Throttle(REMOTE_COPIES)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def fetch(self, revision: KnownRevision, need: Need) -> None:
        """Try more places the greater the need. Raises AdapterRefused if none has the files."""
        digest = revision.id.digest
        async with self._locks.setdefault(digest, asyncio.Lock()):
            if digest in self._store or await self._from_peers(revision, need):
                return
            # The source is last, since it may have been overwritten.
            remotes: dict[str, Callable[[Draft], Awaitable[None]]] = {}
            if need >= Need.HISTORY and self._remote.has_archive:
                remotes["the archive"] = partial(self._remote.copy_archived, revision.id)
            if need == Need.SERVED:
                remotes["its source"] = partial(self._remote.copy_source, revision)
            causes = ""
            for what, copy in remotes.items():
                async with self._remote_throttle.take(revision.id.name):
                    if not (cause := await self._try(copy, revision.id, need)):
                        return
                causes += f", nor has {what} ({cause})"
        if digest in self._store:
            return  # A resolve request has brought it meanwhile.
        raise AdapterRefused(
            "RevisionLost",
            f"no agent has revision {short_digest(digest)}{causes}. "
            "Change source.version, with no digest, to read the source again",
        )

    async def _from_peers(self, revision: KnownRevision, need: Need) -> bool:
        digest = revision.id.digest
        for name, url in sorted(self.peers.items(), key=lambda p: p[0] not in revision.holders):
            if need == Need.SPARE and name not in revision.holders:
                break
            async with self._peer_limit:
                copy = partial(self._copy_from_peer, url, digest)
                cause = await self._try(copy, revision.id, need)
            if not cause:
                return True
            log.debug("no copy of %s from %s: %s", digest, name, cause)
        return False

    async def _try(
        self, copy: Callable[[Draft], Awaitable[None]], revision: RevisionId, need: Need
    ) -> str | None:
        """Copy from one place. Return None, or what went wrong if another place may do better."""
        digest = revision.digest
        try:
            with self._store.draft(need, namespace_of(revision.name)) as draft:
                await copy(draft)
                if await asyncio.to_thread(revision_digest, draft.folder) != digest:
                    return "its files have changed"
                self._store.publish(draft, digest)
        except (LorakeetError, OSError) as error:
            if isinstance(error, AdapterRefused) and error.reason == "StoreFull":
                raise
            return str(error) or repr(error)
        return None

    async def _copy_from_peer(self, url: str, digest: str, draft: Draft) -> None:
        sizes = await self._client.revision_files(url, digest)
        draft.reserve(sum(sizes.values()))
        for name in sizes.keys() & REVISION_FILES:
            with path_to_write(draft.folder, name).open("wb") as file:
                async with aclosing(self._client.revision_file(url, digest, name)) as chunks:
                    async for chunk in chunks:
                        await asyncio.to_thread(file.write, chunk)
