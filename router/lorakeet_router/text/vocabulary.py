"""Between text and token ids, in this process or in one of the vocabulary's own."""
# MERGED Threads for long prompts. Each tenant has its own, so that one cannot keep another waiting.

import asyncio
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, Self, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

import tokenizers

from lorakeet_core.errors import BadRequest, ContextTooLong, OverLimit, Unavailable
from lorakeet_core.protocol.tokenizer import NewToken
from lorakeet_core.runtime.tasks import OneEach
from lorakeet_core.runtime.worker import OutOfMemory, Worker
from lorakeet_core.text.vocabulary import (
    MARKUP,
    decoder_of,
    speller_of,
    with_other_tokens,
    without_vocabulary,
)
from lorakeet_router.text.vocabulary_worker import Markers, Splitter, TokenTable, encode_pieces
from lorakeet_router.text.words import splits_into_words

THREADS_EACH = 2

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_threads = ThreadPoolExecutor(256, "prompt")
_shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

# About 2 ms of work. Longer text is tokenised on a thread, so that streams keep flowing.
_INLINE_CHARACTERS = 4000
# A fifth of the usual speed.
_CPU_SECONDS = 2.0
_CHARACTERS_PER_SECOND = 400_000
_serials = itertools.count()


async def off_loop(tenant: str, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    share = _shares.setdefault(tenant, asyncio.Semaphore(THREADS_EACH))
    await share.acquire()
    running = asyncio.wrap_future(_threads.submit(work, *arguments))
    # Work whose caller has left still takes up its thread.
    running.add_done_callback(lambda _: share.release())
    return await asyncio.shield(running)


class Vocabulary(Protocol):
    special_tokens: set[int]
    longest_token: int
    markers: Markers
    markup: dict[int, str]
    """The special tokens that are part of a tool call."""
    tags: dict[str, int]
    """The added tokens in angle brackets that may be part of a reply."""
    splits_into_words: bool
    serial: int
    """Stands for it in a cache, without keeping it alive."""

    async def encode(self, pieces: Sequence[str], limit: int, tenant: str) -> list[list[int]]: ...

    def decode(self, tokens: Sequence[int]) -> str:
        """Without the special tokens."""

    def piece_of(self, token: int) -> str:
        """As the vocabulary spells it."""

    def bytes_of(self, token: int) -> bytes: ...


class SharedVocabulary:
    """A base model's, perhaps with an adapter's added tokens."""

    def __init__(self, backend: tokenizers.Tokenizer, longest_token: int) -> None:
        added = backend.get_added_tokens_decoder()
        self.special_tokens = {token for token, details in added.items() if details.special}
        self.longest_token = max([longest_token, *(len(t.content) for t in added.values())])
        self.markers = Markers(added.values())
        self.splits_into_words = splits_into_words(backend)
        self.serial = next(_serials)
        self._backend = backend
        self.markup = {
            t: added[t].content for t in self.special_tokens if added[t].content in MARKUP
        }
        self.tags = {
            each.content: t
            for t, each in added.items()
            if each.content[:1] + each.content[-1:] == "<>"
            and (t in self.markup or not each.special)
        }
        self._spell = speller_of(decoder_of(backend)) or str.encode

    def with_tokens(self, added: Iterable[NewToken]) -> "SharedVocabulary":
        return SharedVocabulary(with_other_tokens(self._backend, added), self.longest_token)

    async def encode(self, pieces: Sequence[str], limit: int, tenant: str) -> list[list[int]]:
        if sum(map(len, pieces)) <= _INLINE_CHARACTERS:
            return self._encode(pieces, limit)
        return await off_loop(tenant, self._encode, pieces, limit)

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=True)
        return text

    def piece_of(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def bytes_of(self, token: int) -> bytes:
        return self._spell(self.piece_of(token))

    def _encode(self, pieces: Sequence[str], limit: int) -> list[list[int]]:
        try:
            return encode_pieces(self._backend, pieces, limit)
        except ContextTooLong:
            raise
        except BaseException as error:  # Added tokens that overlap can make the library panic.
            raise _cannot_split(error) from None


class OwnVocabulary:
    """A tenant's. Loading one holds the GIL throughout, and its patterns may never finish."""

    def __init__(self, worker: Worker, table: TokenTable, nbytes: int) -> None:
        self.nbytes = nbytes
        """What it takes, in its process and in ours."""
        self.is_retired = False
        self.special_tokens = table.special_tokens
        self.longest_token = table.longest_token
        self.markers = table.markers
        self.splits_into_words = False
        self.serial = next(_serials)
        self._worker = worker
        self._table = table
        self._turns = OneEach()
        self._decoder = without_vocabulary({"decoder": table.decoder}).decoder
        self.markup = {
            t: text for t in table.special_tokens if (text := table.text_of(t)) in MARKUP
        }
        self.tags: dict[str, int] = {}  # Only our own engine keeps to a schema with this one.
        self._spell = speller_of(table.decoder) or str.encode

    @classmethod
    async def load(cls, tokenizer_json: bytes, memory: int) -> Self:
        """Raises OutOfMemory if it needs over `memory` bytes."""
        worker = Worker(Splitter, tokenizer_json, memory=memory)
        try:
            table: TokenTable = await worker.call("table", cpu_seconds=60)
            apart: int = await worker.call("memory", cpu_seconds=_CPU_SECONDS)
        except OutOfMemory:
            raise
        except (OverLimit, ValueError) as error:
            raise Unavailable(f"the model's tokenizer cannot be loaded: {error}") from None
        here = len(tokenizer_json) + sys.getsizeof(table.texts) + sys.getsizeof(table.starts)
        return cls(worker, table, apart + here)

    def retire(self) -> None:
        """Ends its process. Replies decode without one, and a prompt would start it briefly."""
        self.is_retired = True
        self._worker.rest()

    async def encode(self, pieces: Sequence[str], limit: int, tenant: str) -> list[list[int]]:
        seconds = _CPU_SECONDS + sum(map(len, pieces)) / _CHARACTERS_PER_SECOND
        try:
            ids: list[list[int]] = await self._turns.run(
                tenant, lambda: self._worker.call("encode", pieces, limit, cpu_seconds=seconds)
            )
        except OverLimit as error:
            raise _cannot_split(f"it {error}") from None
        except ValueError as error:
            raise _cannot_split(error) from None
        finally:
            if self.is_retired:
                self._worker.rest()
        return ids

    def decode(self, tokens: Sequence[int]) -> str:
        pieces = (self._table.text_of(t) for t in tokens if t not in self.special_tokens)
        text: str = self._decoder.decode(list(filter(None, pieces)))
        return text

    def piece_of(self, token: int) -> str:
        return self._table.text_of(token)

    def bytes_of(self, token: int) -> bytes:
        return self._spell(self.piece_of(token))


def _cannot_split(cause: object) -> BadRequest:
    return BadRequest(f"the model's tokenizer cannot split this text: {str(cause)[:200]}")
