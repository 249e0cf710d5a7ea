"""Tokenizers, fetched from agents by digest and loaded once."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

import tokenizers

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.errors import ContextTooLong, RequestError, Unavailable
from lorakeet_core.tasks import SingleFlight
from lorakeet_core.tokenizer_files import bundle_digest
from lorakeet_core.wire import TokenizerBundle
from lorakeet_router.text.chat_template import ChatTemplate

# About 2 ms of work. Longer text is tokenised on a thread, so that streams keep flowing.
_INLINE_CHARACTERS = 4000


class Tokenizer:
    def __init__(self, bundle: TokenizerBundle) -> None:
        self.stop_tokens = bundle.stop_tokens
        self._template = ChatTemplate(bundle.chat_template, bundle.special_tokens)
        self._backend = tokenizers.Tokenizer.from_str(bundle.tokenizer_json)
        self._longest_token = max(map(len, self._backend.get_vocab()))
        added = self._backend.get_added_tokens_decoder()
        self.special_tokens = {token for token, details in added.items() if details.special}

    async def encode_chat(self, messages: Sequence[Mapping[str, str]], limit: int) -> list[int]:
        # The template writes the special tokens itself.
        return await self._encode(self._template.render(messages), limit, framed=False)

    async def encode_text(self, text: str, limit: int) -> list[int]:
        return await self._encode(text, limit, framed=True)

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=True)
        return text

    async def _encode(self, text: str, limit: int, *, framed: bool) -> list[int]:
        if len(text) > limit * self._longest_token:
            raise ContextTooLong(
                f"a prompt of {len(text)} characters cannot fit the {limit}-token context"
            )

        def encode() -> list[int]:
            # Unlike `encode`, the batch form releases the GIL.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=framed)
            ids: list[int] = encoding.ids
            return ids

        return encode() if len(text) <= _INLINE_CHARACTERS else await asyncio.to_thread(encode)


class Tokenizers:
    def __init__(self, client: AgentClient) -> None:
        self._client = client
        self._loaded: dict[str, Tokenizer] = {}
        self._loading: SingleFlight[str, Tokenizer] = SingleFlight()

    def __contains__(self, digest: str) -> bool:
        return digest in self._loaded

    async def get(self, digest: str, urls: Iterable[str]) -> Tokenizer:
        """`urls` are agents that have it."""
        if digest not in self._loaded:
            self._loaded[digest] = await self._loading.run(digest, lambda: self._load(digest, urls))
        return self._loaded[digest]

    async def _load(self, digest: str, urls: Iterable[str]) -> Tokenizer:
        cause = "its digest is wrong"
        for url in urls:
            try:
                bundle = await self._client.tokenizer(url, digest)
            except RequestError as error:
                cause = str(error)
                continue
            if await asyncio.to_thread(bundle_digest, bundle) == digest:
                return await asyncio.to_thread(Tokenizer, bundle)
        raise Unavailable(f"the model's tokenizer cannot be fetched: {cause}")
