"""Makes prompts of chats, texts and token ids, for one caller of one model."""

from collections.abc import Sequence
from functools import lru_cache, partial

from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.protocol import block_keys
from lorakeet_router.inference.models import ServedModel
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.renderer import ChatRenderer
from lorakeet_router.text.prompt_cache import Prompt, PromptCache
from lorakeet_router.text.tokenizer import MAX_PROMPT_CHARACTERS, PromptScope
from lorakeet_router.text.vocabulary import off_loop

# A text that is only counted, or that will be truncated, may be longer than the context.
MAX_COUNTED_TOKENS = 2**18
# Work on more than these is done off the event loop.
_INLINE_IDS = 16_384
_INLINE_DECODED_IDS = 1024
_root_key = lru_cache(maxsize=4096)(block_keys.root_key)


def forget_salts() -> None:
    _root_key.cache_clear()


class PromptEncoder:
    def __init__(
        self, model: ServedModel, tenant: str, salt: str | None, cache: PromptCache
    ) -> None:
        self.model = model
        self.tenant = tenant
        self.purge = cache.purges.current(tenant).purge
        # An activated adapter's prompt is the base model's at first, so they share the cache.
        owner = None if model.invocation else model.target.revision
        root = _root_key(model.base.model_identity, owner, tenant, salt, self.purge)
        self._scope = PromptScope(
            cache, root, tenant, model.base.max_model_len, salt is not None, self.purge
        )

    def renderer(self) -> ChatRenderer:
        model = self.model
        return ChatRenderer(model.tokenizer, self._scope, model.sandbox, model.target.owner)

    def allow_long(self) -> None:
        """From now on, encode prompts that exceed the context."""
        self._scope.limit = max(self._scope.limit, MAX_COUNTED_TOKENS)

    async def encode(self, given: str | list[int], param: str, *, framed: bool) -> Prompt:
        """Return a prompt. A text that is `framed` gets the tokenizer's start token."""
        if isinstance(given, str):
            return await self.model.tokenizer.encode_text(given, self._scope, framed=framed)
        if len(given) > self._scope.limit:
            raise ContextTooLong(
                f"a prompt of {len(given)} tokens cannot fit the {self._scope.limit}-token context"
            )
        if len(given) <= _INLINE_IDS:
            return self._hash_ids(given, param)
        return await off_loop(self.tenant, self._hash_ids, given, param)

    async def encode_to_count(self, given: Conversation | str, *, framed: bool = True) -> Prompt:
        self.allow_long()
        try:
            if isinstance(given, str):
                return await self.encode(given, "prompt", framed=framed)
            return await self.encode(await self.renderer().render(given), "messages", framed=False)
        except ContextTooLong:
            raise ContextTooLong(f"the text has over {self._scope.limit} tokens") from None

    async def activate(self, prompt: Prompt) -> Prompt:
        revision = self.model.target.revision
        assert revision is not None
        activate = partial(prompt.activated, self._scope.root, revision, self.model.invocation)
        if len(prompt) <= _INLINE_IDS:
            return activate()
        return await off_loop(self.tenant, activate)

    async def decode(self, tokens: Sequence[int], param: str) -> str:
        """Return the text of a client's tokens, with the special ones."""
        self.check_id(max(tokens, default=0), param)
        if len(tokens) <= _INLINE_DECODED_IDS:
            return self._decode(tokens, param)
        return await off_loop(self.tenant, self._decode, tokens, param)

    def check_tokens(self, prompt: Prompt, param: str) -> None:
        """Refuse a token that the model lacks. Few tokenizers have any."""
        if self.model.tokenizer.vocabulary.size > self.model.vocab_size:
            self.check_id(max(block_keys.unpack_tokens(prompt.packed)), param)

    def check_id(self, token: int, param: str) -> None:
        last = self.model.vocab_size - 1
        if not 0 <= token <= last:
            raise BadRequest(f"{param}: token ids must be from 0 to {last}", param=param)

    def _hash_ids(self, ids: list[int], param: str) -> Prompt:
        self.check_id(min(ids, default=0), param)
        self.check_id(max(ids, default=0), param)
        packed = block_keys.pack_tokens(ids)
        return Prompt(packed, block_keys.packed_block_keys(self._scope.root, packed))

    def _decode(self, tokens: Sequence[int], param: str) -> str:
        vocabulary = self.model.tokenizer.vocabulary
        if sum(map(len, map(vocabulary.piece_of, tokens))) > MAX_PROMPT_CHARACTERS:
            message = f"{param}: their text has over {MAX_PROMPT_CHARACTERS} characters"
            raise BadRequest(message, param=param)
        return vocabulary.decode_all(tokens)
