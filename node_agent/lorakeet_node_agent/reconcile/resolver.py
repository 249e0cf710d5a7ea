"""Carries out resolve orders: gets the files, checks and archives them, and reports."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import replace

from lorakeet_core.errors import AdapterRefused, Failure
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import KnownRevision, ResolveRequest
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_core.protocol.state_stream import Resolution
from lorakeet_core.runtime.tasks import TaskSet
from lorakeet_core.source_uris import HTTPS, local_path
from lorakeet_node_agent.adapters.loader import AdapterLoader, refusal_for
from lorakeet_node_agent.adapters.store import Need
from lorakeet_node_agent.adapters.throttle import Pace, Throttle
from lorakeet_node_agent.engines.base import HostAdapter
from lorakeet_node_agent.sources.access import REREAD_REMOTE_SECONDS, Place, SourceAccess
from lorakeet_node_agent.sources.base import Listing, Settling
from lorakeet_node_agent.sources.http import with_retries
from lorakeet_node_agent.tokenizer.registry import RevisionTokenizers, TokenizerReport

FIRST_PAUSE_SECONDS = 1.0
MAX_PAUSE_SECONDS = 60.0
# A refused source is read again when its files change, or else after this long.
REREAD_FOLDER_SECONDS = 60.0
# No look at the source shows that these have passed.
_ABOUT_THE_AGENT = {"LoadFailed", "OutOfMemory", "StoreFull"}
# These say nothing of the files, so the same files are tried again.
_NOT_ABOUT_FILES = _ABOUT_THE_AGENT | {
    "SourceChanging",
    "SourceDenied",
    "SourceNotAllowed",
    "SourceNotFound",
    "SourceUnavailable",
    "SourceUnreadable",
}


class Resolver:
    def __init__(
        self,
        loader: AdapterLoader,
        access: SourceAccess,
        tokenizers: RevisionTokenizers,
        pace: Pace,
    ) -> None:
        self.resolutions: dict[str, Resolution] = {}
        self.on_change: Callable[[], None] = lambda: None
        self.on_found: Callable[[str], None] = lambda digest: None
        self._loader = loader
        self._access = access
        self._tokenizers = tokenizers
        self._turns = Throttle(2, pace)
        self._looking_turns = Throttle(2)
        # A rollback waits for no source, and for no archive.
        self._recall_turns = Throttle(2, pace)
        self._digests: dict[str, str] = {}
        self._first_digests: dict[str, str] = {}
        self._tasks = TaskSet(self._resolve)

    @property
    def digests(self) -> Set[str]:
        """Of the files that orders have brought, which the operator may be about to place."""
        return set(self._digests.values())

    def follow(self, orders: Iterable[ResolveRequest]) -> None:
        self._tasks.want(orders := list(orders))
        ids = {order.id for order in orders}
        self.resolutions = {key: found for key, found in self.resolutions.items() if key in ids}
        self._digests = {key: digest for key, digest in self._digests.items() if key in ids}
        self._first_digests = {
            order.id: digest
            for order in orders
            if (digest := order.first_digest or self._first_digests.get(order.id))
        }

    async def _resolve(self, order: ResolveRequest) -> None:
        """The operator may refuse what we accept. If it does not, it withdraws the order."""
        place = Place(order.uri, order.prefixes, order.name, order.secret)
        pauses = _pauses()
        turns = self._recall_turns if order.recall else self._turns
        rereads = _pauses(REREAD_REMOTE_SECONDS)
        settling = Settling(is_awaited=order.is_awaited)
        while True:
            terms = self._access.terms(place)
            async with turns.take(order.name):
                resolution, seen = await self._read(order, place, settling)
            if resolution.digest and not order.recall:
                await self._archive(order, place, resolution.digest)
            is_news = self._report(resolution)
            if resolution.is_final or (order.once and resolution.digest):
                return
            if settling.seconds_left:
                await asyncio.sleep(min(settling.seconds_left, FIRST_PAUSE_SECONDS))
                continue
            if seen is None:
                await self._access.pause(place, terms, next(pauses))
                continue
            if not is_news and not local_path(place.uri):
                # Some servers describe the same file differently each time.
                await self._access.pause(place, terms, next(rereads))
            seconds = REREAD_FOLDER_SECONDS if local_path(place.uri) else REREAD_REMOTE_SECONDS
            if resolution.failure and resolution.failure.code in _ABOUT_THE_AGENT:
                seconds = next(pauses)
            await self._wait_for_change(place, terms, seen, seconds)

    def _report(self, resolution: Resolution) -> bool:
        """Returns whether it is news."""
        resolution = replace(resolution, first_digest=self._first_digests.get(resolution.order))
        if self.resolutions.get(resolution.order) == resolution:
            return False
        self.resolutions = self.resolutions | {resolution.order: resolution}
        self.on_change()
        return True

    async def _read(
        self, order: ResolveRequest, place: Place, settling: Settling
    ) -> tuple[Resolution, Listing | Failure | None]:
        """With what the source looked like, if only a change of that is worth another read."""
        listing = None
        tenant = namespace_of(order.name)
        try:
            if order.digest and (order.recall or await self._unarchive(order, order.digest)):
                return await self._recall(order, order.digest), None
            async with self._access.open(place) as source:
                listing = await source.look()
                # A digest shows when the files are whole, and a packed file comes all at once.
                if not (order.digest or place.uri.startswith(HTTPS)):
                    settling.require_settled(listing)
                with self._loader.store.draft(Need.SERVED, tenant) as draft:
                    await source.copy(listing, draft)
                    digest = await asyncio.to_thread(revision_digest, draft.folder)
                    _check_digest(order, digest)
                    self._hold_to_first_files(order, digest)
                    findings = await self._tokenizers.checker.read(draft.folder, tenant)
                    self._digests[order.id] = digest
                    adapter = await self._loader.accept(draft.folder, digest)
            return self._found(order, digest, findings, adapter), listing
        except Exception as error:
            failure = refusal_for(error)
        self._digests.pop(order.id, None)
        if failure.code == "SourceNotFound":
            settling.note_missing()
        is_about_files = listing is not None and failure.code not in _NOT_ABOUT_FILES
        if is_about_files and order.once:
            message = f"{failure.message.rstrip('.')} (a new version reads the source again)"
            return Resolution(order.id, failure=Failure(failure.code, message), is_final=True), None
        refused = Resolution(order.id, failure=failure)
        if local_path(place.uri) and not order.recall and failure.code != "SourceChanging":
            return refused, listing or failure
        return refused, listing if is_about_files else None

    def _hold_to_first_files(self, order: ResolveRequest, digest: str) -> None:
        if self._first_digests.get(order.id, digest) != digest:
            raise AdapterRefused(
                "SourceChanged", "its files have changed since this version was first read"
            )
        if order.once:
            self._first_digests[order.id] = digest

    async def _unarchive(self, order: ResolveRequest, digest: str) -> bool:
        """Whether the files came from this Adapter's own folder of this installation's archive."""
        if not (order.may_be_archived and self._access.has_archive):
            return False
        store = self._loader.store
        with suppress(AdapterRefused), store.draft(Need.SERVED, namespace_of(order.name)) as draft:
            if archive := await self._access.archive():
                await archive.claim()
                await self._access.copy_archived(RevisionId(order.name, digest), draft)
            if await asyncio.to_thread(revision_digest, draft.folder) == digest:
                store.publish(draft.folder, digest)
                return True
        return False

    async def _recall(self, order: ResolveRequest, digest: str) -> Resolution:
        """It is checked anew, since the pool or its settings may not be those of its first time."""
        self._digests[order.id] = digest
        known = KnownRevision(
            RevisionId(order.name, digest), order.uri, prefixes=order.prefixes, secret=order.secret
        )
        adapter = await self._loader.get(known, in_demand=False)
        folder = self._loader.store.path(digest)
        findings = await self._tokenizers.checker.read(folder, namespace_of(order.name))
        return self._found(order, digest, findings, adapter)

    def _found(
        self, order: ResolveRequest, digest: str, findings: TokenizerReport, adapter: HostAdapter
    ) -> Resolution:
        self._tokenizers.note(digest, findings)
        self.on_found(digest)
        return Resolution(
            order.id,
            digest,
            findings.summary,
            tokenizer_failure=findings.refusal(adapter.vocab_size),
            base_model=adapter.base_model,
        )

    async def _archive(self, order: ResolveRequest, place: Place, digest: str) -> None:
        async def write() -> None:
            if archive := await self._access.archive():
                await archive.claim()
                await archive.write(RevisionId(order.name, digest), self._loader.store.path(digest))

        pauses = _pauses()
        while self._access.has_archive:
            terms = self._access.terms(place)
            try:
                async with self._turns.take(order.name):
                    await with_retries(write)
                return
            except Exception as error:
                message = f"it cannot be written to the archive: {refusal_for(error).message}"
            self._report(Resolution(order.id, failure=Failure("ArchiveFailed", message)))
            await self._access.pause(place, terms, next(pauses))

    async def _wait_for_change(
        self, place: Place, terms: object, seen: Listing | Failure, seconds: float
    ) -> None:
        is_folder = local_path(place.uri) is not None
        pauses = _pauses()
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            pause = FIRST_PAUSE_SECONDS if is_folder else next(pauses)
            if await self._access.pause(place, terms, pause) or await self._look(place) != seen:
                return

    async def _look(self, place: Place) -> Listing | Failure:
        try:
            async with self._looking_turns.take(place.adapter), self._access.open(place) as source:
                return await source.look()
        except Exception as error:
            return refusal_for(error)


def _check_digest(order: ResolveRequest, digest: str) -> None:
    if order.digest not in (None, digest):
        raise AdapterRefused(
            "DigestMismatch",
            f"its digest is not in this Adapter's history, and the files at its uri have {digest}",
        )


def _pauses(longest: float | None = None) -> Iterator[float]:
    pause = FIRST_PAUSE_SECONDS
    while True:
        yield (pause := min(2 * pause, longest or MAX_PAUSE_SECONDS))
