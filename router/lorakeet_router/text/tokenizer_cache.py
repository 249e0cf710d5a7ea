"""Caches tokenizers by digest. Each is fetched from an agent and loaded once."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Sequence
from functools import partial
from typing import TypeVar

from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import ModelNotReady, RequestError, Unavailable
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.codec import decode
from lorakeet_core.protocol.digests import content_digest
from lorakeet_core.protocol.tokenizer import AdapterTokenizer
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.fair_cache import FairLru
from lorakeet_core.runtime.free_memory import free_memory
from lorakeet_core.runtime.tasks import KeyedSerialExecutor, SingleFlight
from lorakeet_core.runtime.worker import OutOfMemory
from lorakeet_core.text.template_sandbox import TemplateSandbox
from lorakeet_core.text.vocabulary import bundle_digest
from lorakeet_router.text.tokenizer import Tokenizer
from lorakeet_router.text.vocabulary import OwnVocabulary, SharedVocabulary, Vocabulary

# This limits the vocabularies that are not resident. The others are never evicted.
SPARE_VOCABULARY_BYTES = 512 * 1024**2
WORKER_MEMORY_BYTES = 4 * 1024**3
# An interpreter and its libraries take about this much address space, most of it never touched.
_LEAST_WORKER_BYTES = 256 * 1024**2

T = TypeVar("T")


class TokenizerCache:
    """Holds base models' tokenizers and adapters' own. `urls` are always agents that have one."""

    def __init__(
        self,
        client: AgentClient,
        capacity: Callable[[], int],
        resident: Callable[[], Container[str]],
    ) -> None:
        self.bases: dict[str, Tokenizer] = {}
        self.own: dict[str, Tokenizer] = {}
        self._order: FairLru[str] = FairLru()
        # This has the names of the adapters that have asked for each tokenizer.
        self._users: dict[str, set[str]] = {}
        self.loads = 0
        self.evictions = 0
        self.capacity = capacity
        self._resident = resident
        self._client = client
        self.sandbox = TemplateSandbox()
        self._vocabularies: dict[str, OwnVocabulary] = {}
        self._starts = KeyedSerialExecutor()
        # Loads are by digest and namespace, so one's refusal never reaches another with its files.
        self._loading: SingleFlight[tuple[str, str], Tokenizer] = SingleFlight()
        self._starting: SingleFlight[tuple[str, str], OwnVocabulary] = SingleFlight()
        # Sizes are by adapter and vocabulary, so one that does not fit is not started every call.
        self._refused_sizes: dict[tuple[str, str], int] = {}

    async def of_base(self, digest: str, urls: Sequence[str]) -> Tokenizer:
        return self.bases.get(digest) or await self._loading.run(
            (digest, ""), lambda: self._load_base(digest, urls)
        )

    async def of_adapter(
        self, digest: str, base: Tokenizer, adapter: str, urls: Sequence[str]
    ) -> Tokenizer:
        tokenizer = self.own.get(digest) or await self._loading.run(
            (digest, namespace_of(adapter)), lambda: self._load_own(digest, base, adapter, urls)
        )
        if digest in self.own:
            self._order.touch(digest)
            self._users[digest].add(adapter)
        return tokenizer

    def keep_only(self, adapters: Container[str]) -> None:
        """Free the tokenizers of deleted adapters, and those that left a slot and no longer fit."""
        for digest, users in list(self._users.items()):
            users -= {name for name in users if name not in adapters}
            if not users:
                self._drop(digest)
        self._refused_sizes = {
            key: size for key, size in self._refused_sizes.items() if key[0] in adapters
        }
        self._trim()

    def keep_bases(self, digests: Container[str]) -> None:
        self.bases = {digest: base for digest, base in self.bases.items() if digest in digests}

    def _trim(self) -> None:
        """Evict tokenizers down to the limits. A running request keeps the one that it has."""
        if len(self.own) <= self.capacity() and not self._vocabularies:
            return
        resident = self._resident()
        while victim := self._order.victim(self.capacity(), resident):
            self._evict(victim)
        spare = self._spare_vocabularies(resident)
        # However large it is, the adapter of the last one used is probably on its way to a slot.
        newest = list(spare)[-1:]
        room = min(SPARE_VOCABULARY_BYTES, (spare.size + free_memory()) // 2)
        while vocabulary := spare.victim(room, newest):
            spare.discard(vocabulary)
            for digest in [d for d, each in self.own.items() if each.vocabulary is vocabulary]:
                self._evict(digest)

    def _spare_vocabularies(self, resident: Container[str]) -> FairLru[Vocabulary]:
        spare: FairLru[Vocabulary] = FairLru()
        for digest in self._order:
            if isinstance(vocabulary := self.own[digest].vocabulary, OwnVocabulary):
                owner = namespace_of(min(self._users[digest]))
                is_used = not self._order.is_idle(digest)
                spare.put(vocabulary, owner, vocabulary.nbytes, is_used=is_used)
        for digest, tokenizer in self.own.items():
            if digest in resident:
                spare.discard(tokenizer.vocabulary)
        return spare

    def _evict(self, digest: str) -> None:
        self._drop(digest)
        self.evictions += 1

    def _drop(self, digest: str) -> None:
        vocabulary = self.own.pop(digest).vocabulary
        self._order.discard(digest)
        del self._users[digest]
        is_shared = any(other.vocabulary is vocabulary for other in self.own.values())
        if isinstance(vocabulary, OwnVocabulary) and not is_shared:
            vocabulary.retire()
            self._vocabularies = {
                d: v for d, v in self._vocabularies.items() if v is not vocabulary
            }

    async def _load_base(self, digest: str, urls: Sequence[str]) -> Tokenizer:
        bundle = await _fetch(self._client.tokenizer, bundle_digest, digest, urls)
        tokenizer = await asyncio.to_thread(Tokenizer.of_base, bundle)
        self.bases[digest] = tokenizer
        self.loads += 1
        return tokenizer

    async def _load_own(
        self, digest: str, base: Tokenizer, adapter: str, urls: Sequence[str]
    ) -> Tokenizer:
        owner = namespace_of(adapter)
        own = decode(AdapterTokenizer, await self._fetch_part(digest, urls))
        if own.chat_template:
            await self.sandbox.prepare(owner, own.chat_template)
        tokenizer = Tokenizer(
            await self._vocabulary(own, base, adapter, urls),
            own.frame,
            own.stop_tokens,
            own.chat_template or base.template,
            own.special_tokens,
            self.sandbox if own.chat_template else None,
        )
        if digest in self.own:  # Another namespace has loaded it meanwhile.
            return self.own[digest]
        self.own[digest] = tokenizer
        self._order.put(digest, owner)
        self._users[digest] = {adapter}
        self.loads += 1
        self._trim()
        return tokenizer

    async def _vocabulary(
        self, own: AdapterTokenizer, base: Tokenizer, adapter: str, urls: Sequence[str]
    ) -> Vocabulary:
        if (digest := own.vocabulary) is None:
            shared = base.vocabulary
            assert isinstance(shared, SharedVocabulary)
            return shared if own.added_tokens is None else shared.with_tokens(own.added_tokens)
        owner = namespace_of(adapter)
        start = partial(self._start, digest, adapter, urls)
        # A tenant starts one at a time, so that a burst is evicted as fast as it is loaded.
        vocabulary = self._vocabularies.get(digest) or await self._starting.run(
            (digest, owner), lambda: self._starts.run(owner, start)
        )
        vocabulary.is_retired = False  # It may have been evicted before this caller woke.
        return self._vocabularies.setdefault(digest, vocabulary)

    async def _start(self, digest: str, adapter: str, urls: Sequence[str]) -> OwnVocabulary:
        """Start a vocabulary's process, or raise if its namespace has had its share of memory."""
        owner = namespace_of(adapter)
        held = self._resident_bytes(owner)
        free = free_memory()
        # A vocabulary in a slot is never evicted, so a namespace must leave free what it holds.
        room = (free - held) // 2
        size = self._refused_sizes.get((adapter, digest), 0)
        if size < room:
            memory = min(WORKER_MEMORY_BYTES, max(free * 3 // 4, _LEAST_WORKER_BYTES))
            try:
                vocabulary = await OwnVocabulary.load(await self._fetch_part(digest, urls), memory)
            except OutOfMemory as error:
                if memory == WORKER_MEMORY_BYTES:
                    raise Unavailable(f"the model's tokenizer cannot be loaded: {error}") from None
                size = memory
            else:
                if (size := vocabulary.nbytes) < room:
                    return vocabulary
                vocabulary.retire()
            self._refused_sizes[adapter, digest] = size
        raise ModelNotReady(
            f"the model's vocabulary would take namespace {owner} past its share of the router's "
            f"memory, where its vocabularies in slots hold {format_size(held)}. Use fewer or "
            "smaller vocabularies, set `tokenizer: base`, or give routers more memory"
        )

    def _resident_bytes(self, owner: str) -> int:
        resident = self._resident()
        vocabularies = {
            tokenizer.vocabulary
            for digest, tokenizer in self.own.items()
            if digest in resident and owner in map(namespace_of, self._users[digest])
        }
        return sum(each.nbytes for each in vocabularies if isinstance(each, OwnVocabulary))

    async def _fetch_part(self, digest: str, urls: Sequence[str]) -> bytes:
        return await _fetch(self._client.tokenizer_part, content_digest, digest, urls)


async def _fetch(
    get: Callable[[str, str], Awaitable[T]],
    digest_of: Callable[[T], str],
    digest: str,
    urls: Sequence[str],
) -> T:
    cause = "its digest is wrong"
    for url in urls:
        try:
            content = await get(url, digest)
        except RequestError as error:
            cause = str(error)
            continue
        if await asyncio.to_thread(digest_of, content) == digest:
            return content
    raise Unavailable(f"the model's tokenizer cannot be fetched: {cause}")
