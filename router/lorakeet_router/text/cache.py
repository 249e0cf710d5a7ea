"""Tokenizers by content, fetched from agents and loaded once."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Container, Sequence
from typing import TypeVar
from weakref import WeakValueDictionary

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.codec import decode
from lorakeet_core.digests import content_digest
from lorakeet_core.errors import RequestError, Unavailable
from lorakeet_core.tasks import SingleFlight
from lorakeet_core.text.template_sandbox import TemplateSandbox
from lorakeet_core.text.vocabularies import bundle_digest
from lorakeet_core.wire import OwnTokenizer
from lorakeet_router.text.tokenizer import Tokenizer
from lorakeet_router.text.vocabulary import OwnVocabulary, SharedVocabulary, Vocabulary

T = TypeVar("T")


class TokenizerCache:
    """Each method's `urls` are agents that have the tokenizer."""

    def __init__(
        self,
        client: AgentClient,
        capacity: Callable[[], int],
        resident: Callable[[], Container[str]],
    ) -> None:
        self.bases: dict[str, Tokenizer] = {}
        self.own: OrderedDict[str, Tokenizer] = OrderedDict()
        """Adapters', the least recently used first."""
        self.loads = self.evictions = 0
        self.capacity, self._resident = capacity, resident
        self._client = client
        self.sandbox = TemplateSandbox()
        self._vocabularies: WeakValueDictionary[str, OwnVocabulary] = WeakValueDictionary()
        self._loading: SingleFlight[str, Tokenizer] = SingleFlight()
        self._starting: SingleFlight[str, OwnVocabulary] = SingleFlight()

    async def of_base(self, digest: str, urls: Sequence[str]) -> Tokenizer:
        return self.bases.get(digest) or await self._loading.run(
            digest, lambda: self._load_base(digest, urls)
        )

    async def of_adapter(
        self, digest: str, base: Tokenizer, owner: str, urls: Sequence[str]
    ) -> Tokenizer:
        if digest in self.own:
            self.own.move_to_end(digest)
            return self.own[digest]
        return await self._loading.run(digest, lambda: self._load_own(digest, base, owner, urls))

    def keep_bases(self, digests: Container[str]) -> None:
        self.bases = {digest: base for digest, base in self.bases.items() if digest in digests}

    def _trim(self) -> None:
        """A request keeps the one that it has, evicted or not."""
        if (excess := len(self.own) - self.capacity()) > 0:
            resident = self._resident()
            for digest in [digest for digest in self.own if digest not in resident][:excess]:
                del self.own[digest]
                self.evictions += 1

    async def _load_base(self, digest: str, urls: Sequence[str]) -> Tokenizer:
        bundle = await _fetch(self._client.tokenizer, bundle_digest, digest, urls)
        tokenizer = await asyncio.to_thread(Tokenizer.of_base, bundle)
        self.bases[digest] = tokenizer
        self.loads += 1
        return tokenizer

    async def _load_own(
        self, digest: str, base: Tokenizer, owner: str, urls: Sequence[str]
    ) -> Tokenizer:
        own = decode(OwnTokenizer, await self._fetch_part(digest, urls))
        tokenizer = Tokenizer(
            await self._vocabulary(own, base, urls),
            own.frame,
            own.stop_tokens,
            own.chat_template or base.template,
            own.special_tokens,
            self.sandbox if own.chat_template else None,
        )
        if own.chat_template:
            await self.sandbox.prepare(owner, own.chat_template)
        self.own[digest] = tokenizer
        self.loads += 1
        self._trim()
        return tokenizer

    async def _vocabulary(
        self, own: OwnTokenizer, base: Tokenizer, urls: Sequence[str]
    ) -> Vocabulary:
        if (digest := own.vocabulary) is None:
            shared = base.vocabulary
            assert isinstance(shared, SharedVocabulary)
            return shared if own.added_tokens is None else shared.with_tokens(own.added_tokens)

        async def start() -> OwnVocabulary:
            vocabulary = await OwnVocabulary.load(await self._fetch_part(digest, urls))
            return self._vocabularies.setdefault(digest, vocabulary)

        return self._vocabularies.get(digest) or await self._starting.run(digest, start)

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
