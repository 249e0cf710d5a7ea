"""Converts between text and token ids: in this process, or in a worker for a tenant's own."""

import asyncio
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

import tokenizers

from lorakeet_core.errors import BadRequest, ContextTooLong, OverLimit, Unavailable
from lorakeet_core.protocol.tokenizer import AddedTokenSpec
from lorakeet_core.runtime.tasks import KeyedSerialExecutor
from lorakeet_core.runtime.worker import OutOfMemory, Worker
from lorakeet_core.text.vocabulary import (
    decoder_of,
    make_token_to_bytes,
    with_other_tokens,
    without_vocabulary,
)
from lorakeet_router.text.cuts import Cuts
from lorakeet_router.text.vocabulary_worker import (
    TokenizerWorker,
    TokenTable,
    encode_pieces,
)
from lorakeet_router.text.word_cache import stay_within_words
from lorakeet_router.text.word_ends import WordEnds, word_ends_of

THREADS_PER_TENANT = 2
# This is about 2 ms of work. Longer text is tokenised on a thread, so that streams keep flowing.
_INLINE_CHARACTERS = 4000
# A worker has this much time, and more for each character at a fifth of the usual speed.
_CPU_SECONDS = 2.0
_CHARACTERS_PER_SECOND = 400_000

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_threads = ThreadPoolExecutor(256, "prompt")
_shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
_serials = itertools.count()


async def off_loop(tenant: str, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Run `work` on one of the tenant's own threads, so that it keeps no other tenant waiting."""
    share = _shares.setdefault(tenant, asyncio.Semaphore(THREADS_PER_TENANT))
    await share.acquire()
    running = asyncio.wrap_future(_threads.submit(work, *arguments))
    # Work whose caller has left still takes up its thread.
    running.add_done_callback(lambda _: share.release())
    return await asyncio.shield(running)


class Vocabulary(ABC):
    size: int
    """This counts the token ids, with the added ones."""
    longest_token: int
    cuts: Cuts
    splits_into_words = False

    def __init__(
        self, added: dict[str, int], special: set[int], decoder: dict[str, Any] | None
    ) -> None:
        self.added = added
        self.special_tokens = special
        # A cache keys on this number, so that it does not keep the vocabulary alive.
        self.serial = next(_serials)
        # These added tokens in angle brackets are ordinary text, but vLLM knows them only by id.
        self.tags: dict[str, int] = {}
        # If so, the text after a whole character does not depend on the tokens before it.
        self.is_byte_level = decoder is not None and decoder["type"] == "ByteLevel"
        self._spell = make_token_to_bytes(decoder) or str.encode

    @abstractmethod
    async def encode(self, pieces: Sequence[str], limit: int, tenant: str) -> list[list[int]]:
        """Return each piece's tokens, or raise ContextTooLong if there are over `limit` in all."""

    @abstractmethod
    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        """Return the text of `tokens`."""

    @abstractmethod
    def decode_all(self, tokens: Sequence[int]) -> str:
        """Return the text of any number of `tokens`, with the special ones."""

    @abstractmethod
    def piece_of(self, token: int) -> str:
        """Return a token as the vocabulary spells it."""

    def bytes_of(self, token: int) -> bytes:
        return self._spell(self.piece_of(token))


class SharedVocabulary(Vocabulary):
    """A base model's vocabulary, perhaps with an adapter's added tokens, in this process."""

    def __init__(
        self, backend: tokenizers.Tokenizer, longest_token: int, word_ends: WordEnds | None = None
    ) -> None:
        """Give `word_ends` if they are known, since finding them may read the whole vocabulary."""
        word_ends = word_ends or word_ends_of(backend)
        added = backend.get_added_tokens_decoder()
        ids = {details.content: token for token, details in added.items()}
        special = {token for token, details in added.items() if details.special}
        super().__init__(ids, special, decoder_of(backend))
        self.longest_token = max([longest_token, *(len(t.content) for t in added.values())])
        self.size = max(backend.get_vocab_size(False), max(added, default=0) + 1)
        self.cuts = Cuts(added.values(), word_ends)
        self.splits_into_words = word_ends is WordEnds.ALL and stay_within_words(added.values())
        self._word_ends = word_ends
        self._backend = backend
        for text, token in ids.items():
            if text.startswith("<") and text.endswith(">") and token not in special:
                self.tags[text] = token

    def with_tokens(self, added: Iterable[AddedTokenSpec]) -> "SharedVocabulary":
        backend = with_other_tokens(self._backend, added)
        return SharedVocabulary(backend, self.longest_token, self._word_ends)

    async def encode(self, pieces: Sequence[str], limit: int, tenant: str) -> list[list[int]]:
        if sum(map(len, pieces)) <= _INLINE_CHARACTERS:
            return self._encode(pieces, limit)
        return await off_loop(tenant, self._encode, pieces, limit)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens)
        return text

    def decode_all(self, tokens: Sequence[int]) -> str:
        # Unlike `decode`, the batch form releases the GIL.
        texts: list[str] = self._backend.decode_batch([tokens], skip_special_tokens=False)
        return texts[0]

    def piece_of(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def _encode(self, pieces: Sequence[str], limit: int) -> list[list[int]]:
        try:
            return encode_pieces(self._backend, pieces, limit)
        except ContextTooLong:
            raise
        except BaseException as error:  # Added tokens that overlap can make the library panic.
            raise _cannot_split(error) from None


class OwnVocabulary(Vocabulary):
    """A tenant's vocabulary, in a worker: loading holds the GIL, and its patterns may never end."""

    def __init__(self, worker: Worker, table: TokenTable, nbytes: int) -> None:
        super().__init__(table.added, table.special_tokens, table.decoder)
        self.nbytes = nbytes
        """This is the memory that it takes, in its worker and in this process."""
        self.is_retired = False
        self.longest_token = table.longest_token
        self.size = len(table.starts) - 1
        self.cuts = table.cuts
        self._worker = worker
        self._table = table
        self._turns = KeyedSerialExecutor()
        self._decoder = without_vocabulary({"decoder": table.decoder}).decoder

    @classmethod
    async def load(cls, tokenizer_json: bytes, memory: int) -> Self:
        """Start a worker for a tokenizer. Raise OutOfMemory if it needs over `memory` bytes."""
        worker = Worker(TokenizerWorker, tokenizer_json, memory=memory)
        try:
            table: TokenTable = await worker.call("table", cpu_seconds=60)
            in_worker: int = await worker.call("memory", cpu_seconds=_CPU_SECONDS)
        except OutOfMemory:
            raise
        except (OverLimit, ValueError) as error:
            raise Unavailable(f"the model's tokenizer cannot be loaded: {error}") from None
        here = len(tokenizer_json) + sys.getsizeof(table.texts) + sys.getsizeof(table.starts)
        return cls(worker, table, in_worker + here)

    def retire(self) -> None:
        """End the worker. Replies decode without it, and a prompt would start it briefly."""
        self.is_retired = True
        self._worker.stop_if_idle()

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
                self._worker.stop_if_idle()
        return ids

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        skipped = self.special_tokens if skip_special_tokens else ()
        pieces = (self._table.text_of(t) for t in tokens if t not in skipped)
        text: str = self._decoder.decode(list(filter(None, pieces)))
        return text

    def decode_all(self, tokens: Sequence[int]) -> str:
        return self.decode(tokens, skip_special_tokens=False)

    def piece_of(self, token: int) -> str:
        return self._table.text_of(token)


def _cannot_split(cause: object) -> BadRequest:
    return BadRequest(f"the model's tokenizer cannot split this text: {str(cause)[:200]}")
