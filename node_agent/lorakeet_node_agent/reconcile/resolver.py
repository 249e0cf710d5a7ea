"""Answers the operator's resolve requests: reads a source, checks and archives it, and reports."""

import asyncio
import time
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace

from lorakeet_core.errors import AdapterRefused, Failure
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import KnownRevision, ResolveRequest
from lorakeet_core.protocol.digests import revision_digest, trim_to_digest
from lorakeet_core.protocol.state_stream import Resolution
from lorakeet_core.runtime.backoff import backoff
from lorakeet_core.runtime.tasks import TaskSet
from lorakeet_core.source_uris import HTTPS, local_path
from lorakeet_node_agent.adapters.loader import refusal_for
from lorakeet_node_agent.adapters.pool import AdapterPool
from lorakeet_node_agent.adapters.store import Need
from lorakeet_node_agent.adapters.throttle import Pacer, Throttle
from lorakeet_node_agent.engines.base import HostAdapter
from lorakeet_node_agent.sources.access import REREAD_REMOTE_SECONDS, SourceAccess, SourceLocation
from lorakeet_node_agent.sources.base import Listing, SettleTimer
from lorakeet_node_agent.sources.http import with_retries
from lorakeet_node_agent.tokenizer.registry import RevisionTokenizers, TokenizerReport

FOLDER_POLL_SECONDS = 1.0
FIRST_PAUSE_SECONDS = 2.0
MAX_PAUSE_SECONDS = 60.0
# A refused source is read again when its files change, or else after this long.
REREAD_FOLDER_SECONDS = 60.0
# These failures can end with no change to the source.
_ABOUT_THE_AGENT = {"LoadFailed", "OutOfMemory", "StoreFull"}
# These failures say nothing of the files, so the same files are tried again.
_NOT_ABOUT_FILES = _ABOUT_THE_AGENT | {
    "SourceChanging",
    "SourceDenied",
    "SourceNotAllowed",
    "SourceNotFound",
    "SourceUnavailable",
    "SourceUnreadable",
}


@dataclass(eq=False)
class Resolver:
    pool: AdapterPool
    access: SourceAccess
    tokenizers: RevisionTokenizers
    pacer: Pacer
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.resolutions: dict[str, Resolution] = {}
        self._store = self.pool.loader.store
        self._throttle = Throttle(2, self.pacer)
        self._look_throttle = Throttle(2)
        # A rollback waits for no source, and for no archive.
        self._recall_throttle = Throttle(2, self.pacer)
        self._digests: dict[str, str] = {}
        self._first_digests: dict[str, str] = {}
        self._tasks = TaskSet(self._resolve)

    @property
    def digests(self) -> Set[str]:
        """Return the digests of the files that were read, which the operator may soon place."""
        return set(self._digests.values())

    def follow(self, requests: Sequence[ResolveRequest], unrecorded: Sequence[str] = ()) -> None:
        """Work on these requests. Keep their answers, and those that `unrecorded` names."""
        self._tasks.set_keys(requests)
        ids = {request.id for request in requests}.union(unrecorded)
        self.resolutions = {key: found for key, found in self.resolutions.items() if key in ids}
        self._digests = {key: digest for key, digest in self._digests.items() if key in ids}
        self._first_digests = {
            request.id: digest
            for request in requests
            if (digest := request.first_digest or self._first_digests.get(request.id))
        }

    async def _resolve(self, request: ResolveRequest) -> None:
        """Read the source, and again when it changes, as the operator may refuse what we accept."""
        location = SourceLocation(request.uri, request.prefixes, request.name, request.secret)
        pauses = backoff(FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS)
        throttle = self._recall_throttle if request.recall else self._throttle
        rereads = backoff(FIRST_PAUSE_SECONDS, REREAD_REMOTE_SECONDS)
        settling = SettleTimer(is_awaited=request.is_awaited)
        while True:
            access_state = self.access.access_state(location)
            async with throttle.take(request.name):
                resolution, seen = await self._read(request, location, settling)
            if resolution.digest and not request.recall:
                await self._archive(request, location, resolution.digest)
            has_changed = self._report(resolution)
            if resolution.is_final or (request.once and resolution.digest):
                return
            if settling.seconds_left:
                await asyncio.sleep(min(settling.seconds_left, FOLDER_POLL_SECONDS))
                continue
            if seen is None:
                await self.access.pause(location, access_state, next(pauses))
                continue
            if not has_changed and not local_path(location.uri):
                # Some servers describe the same file differently each time.
                await self.access.pause(location, access_state, next(rereads))
            seconds = REREAD_FOLDER_SECONDS if local_path(location.uri) else REREAD_REMOTE_SECONDS
            if resolution.failure and resolution.failure.code in _ABOUT_THE_AGENT:
                seconds = next(pauses)
            await self._wait_for_change(location, access_state, seen, seconds)

    def _report(self, resolution: Resolution) -> bool:
        """Publish a resolution, and return whether it differs from the last."""
        resolution = replace(resolution, first_digest=self._first_digests.get(resolution.order))
        if self.resolutions.get(resolution.order) == resolution:
            return False
        self.resolutions = self.resolutions | {resolution.order: resolution}
        self.on_change()
        return True

    async def _read(
        self, request: ResolveRequest, location: SourceLocation, settling: SettleTimer
    ) -> tuple[Resolution, Listing | Failure | None]:
        """Read once. Also return what was seen, if only a change of that is worth a new read."""
        listing = None
        tenant = namespace_of(request.name)
        try:
            wanted = request.digest
            if wanted and (request.recall or await self._unarchive(request, wanted)):
                return await self._recall(request, wanted), None
            async with self.access.open(location) as source:
                listing = await source.list_files()
                # A digest shows when the files are whole, and a packed file comes all at once.
                if not (wanted or location.uri.startswith(HTTPS)):
                    settling.require_settled(listing)
                with self._store.draft(Need.SERVED, tenant) as draft:
                    await source.copy(listing, draft)
                    expected = wanted or self._first_digests.get(request.id)
                    digest = await asyncio.to_thread(trim_to_digest, draft.folder, expected)
                    self._check_digest(request, digest)
                    tokenizer = await self.tokenizers.checker.read(draft.folder, tenant)
                    self._digests[request.id] = digest
                    adapter = await self.pool.loader.accept(draft, digest)
            return self._found(request, digest, tokenizer, adapter), listing
        except Exception as error:
            failure = refusal_for(error)
        self._digests.pop(request.id, None)
        if failure.code == "SourceNotFound":
            settling.note_missing()
        is_about_files = listing is not None and failure.code not in _NOT_ABOUT_FILES
        if is_about_files and request.once:
            message = f"{failure.message.rstrip('.')} (a new version reads the source again)"
            final = Failure(failure.code, message)
            return Resolution(request.id, failure=final, is_final=True), None
        refused = Resolution(request.id, failure=failure)
        if local_path(location.uri) and not request.recall and failure.code != "SourceChanging":
            return refused, listing or failure
        return refused, listing if is_about_files else None

    def _check_digest(self, request: ResolveRequest, digest: str) -> None:
        if request.digest not in (None, digest):
            cause = "its digest is not in this Adapter's history, and the files at its uri have"
            raise AdapterRefused("DigestMismatch", f"{cause} {digest}")
        if self._first_digests.get(request.id, digest) != digest:
            raise AdapterRefused(
                "SourceChanged", "its files have changed since this version was first read"
            )
        if request.once:
            self._first_digests[request.id] = digest

    async def _unarchive(self, request: ResolveRequest, digest: str) -> bool:
        """Copy the files from this Adapter's own folder of our archive, and say if that worked."""
        if not (request.may_be_archived and self.access.has_archive):
            return False
        tenant = namespace_of(request.name)
        with suppress(AdapterRefused), self._store.draft(Need.SERVED, tenant) as draft:
            if archive := await self.access.archive():
                await archive.claim()
                await self.access.copy_archived(RevisionId(request.name, digest), draft)
            if await asyncio.to_thread(revision_digest, draft.folder) == digest:
                self._store.publish(draft, digest)
                return True
        return False

    async def _recall(self, request: ResolveRequest, digest: str) -> Resolution:
        """Check a former revision anew, since the pool or its settings may have changed."""
        self._digests[request.id] = digest
        revision = RevisionId(request.name, digest)
        known = KnownRevision(
            revision, request.uri, prefixes=request.prefixes, secret=request.secret
        )
        adapter = await self.pool.loader.get(known, in_demand=False)
        folder = self._store.path(digest)
        tokenizer = await self.tokenizers.checker.read(folder, namespace_of(request.name))
        return self._found(request, digest, tokenizer, adapter)

    def _found(
        self, request: ResolveRequest, digest: str, tokenizer: TokenizerReport, adapter: HostAdapter
    ) -> Resolution:
        self.tokenizers.note(digest, tokenizer)
        self.pool.forget_loss(digest)
        return Resolution(
            request.id,
            digest,
            tokenizer.summary,
            tokenizer_failure=tokenizer.refusal(adapter.vocab_size),
            base_model=adapter.base_model,
            has_no_effect=adapter.has_no_effect,
        )

    async def _archive(
        self, request: ResolveRequest, location: SourceLocation, digest: str
    ) -> None:
        async def write() -> None:
            if archive := await self.access.archive():
                await archive.claim()
                await archive.write(RevisionId(request.name, digest), self._store.path(digest))

        pauses = backoff(FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS)
        while self.access.has_archive:
            access_state = self.access.access_state(location)
            try:
                async with self._throttle.take(request.name):
                    await with_retries(write)
                return
            except Exception as error:
                message = f"it cannot be written to the archive: {refusal_for(error).message}"
            self._report(Resolution(request.id, failure=Failure("ArchiveFailed", message)))
            await self.access.pause(location, access_state, next(pauses))

    async def _wait_for_change(
        self,
        location: SourceLocation,
        access_state: object,
        seen: Listing | Failure,
        seconds: float,
    ) -> None:
        is_folder = local_path(location.uri) is not None
        pauses = backoff(FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS)
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            pause = FOLDER_POLL_SECONDS if is_folder else next(pauses)
            if (
                await self.access.pause(location, access_state, pause)
                or await self._look(location) != seen
            ):
                return

    async def _look(self, location: SourceLocation) -> Listing | Failure:
        try:
            async with (
                self._look_throttle.take(location.adapter),
                self.access.open(location) as source,
            ):
                return await source.list_files()
        except Exception as error:
            return refusal_for(error)
