"""Between text and token ids, in this process or in one of the vocabulary's own."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Protocol, Self

import tokenizers

from lorakeet_core.errors import BadRequest, OverLimit, Unavailable
from lorakeet_core.text.vocabularies import with_other_tokens, without_vocabulary
from lorakeet_core.wire import NewToken
from lorakeet_core.workers import Worker
from lorakeet_router.text.splitter import Splitter, TokenTable

# About 2 ms of work. Longer text is tokenised on a thread, so that streams keep flowing.
_INLINE_CHARACTERS = 4000
WORKER_MEMORY_BYTES = 4 * 1024**3
# A fifth of the usual speed.
_CPU_SECONDS, _CHARACTERS_PER_SECOND = 2.0, 400_000


class Vocabulary(Protocol):
    special_tokens: set[int]
    longest_token: int

    async def encode(self, text: str, limit: int) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str:
        """Without the special tokens."""


class SharedVocabulary:
    """A base model's, perhaps with an adapter's added tokens."""

    def __init__(self, backend: tokenizers.Tokenizer, longest_token: int) -> None:
        added = backend.get_added_tokens_decoder()
        self.special_tokens = {token for token, details in added.items() if details.special}
        self.longest_token = max([longest_token, *(len(t.content) for t in added.values())])
        self._backend = backend

    def with_tokens(self, added: Iterable[NewToken]) -> "SharedVocabulary":
        return SharedVocabulary(with_other_tokens(self._backend, added), self.longest_token)

    async def encode(self, text: str, limit: int) -> list[int]:
        if len(text) <= _INLINE_CHARACTERS:
            return self._encode(text)
        return await asyncio.to_thread(self._encode, text)

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=True)
        return text

    def _encode(self, text: str) -> list[int]:
        try:
            # Unlike `encode`, the batch form releases the GIL.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        except BaseException as error:  # Added tokens that overlap can make the library panic.
            raise _cannot_split(error) from None
        ids: list[int] = encoding.ids
        return ids


class OwnVocabulary:
    """A tenant's. Loading one holds the GIL throughout, and its patterns may never finish."""

    def __init__(self, worker: Worker, table: TokenTable) -> None:
        self.special_tokens, self.longest_token = table.special_tokens, table.longest_token
        self._worker, self._table = worker, table
        self._decoder = without_vocabulary({"decoder": table.decoder}).decoder

    @classmethod
    async def load(cls, tokenizer_json: bytes) -> Self:
        worker = Worker(Splitter, tokenizer_json, memory=WORKER_MEMORY_BYTES)
        try:
            return cls(worker, await worker.call("table", cpu_seconds=60))
        except (OverLimit, ValueError) as error:
            raise Unavailable(f"the model's tokenizer cannot be loaded: {error}") from None

    async def encode(self, text: str, limit: int) -> list[int]:
        seconds = _CPU_SECONDS + len(text) / _CHARACTERS_PER_SECOND
        try:
            ids: list[int] = await self._worker.call("encode", text, limit, cpu_seconds=seconds)
        except OverLimit as error:
            raise _cannot_split(f"it {error}") from None
        except ValueError as error:
            raise _cannot_split(error) from None
        return ids

    def decode(self, tokens: Sequence[int]) -> str:
        pieces = (self._table.text_of(t) for t in tokens if t not in self.special_tokens)
        text: str = self._decoder.decode(list(filter(None, pieces)))
        return text


def _cannot_split(cause: object) -> BadRequest:
    return BadRequest(f"the model's tokenizer cannot split this text: {str(cause)[:200]}")
